"""Decoding and BERTScore on XLA, against a plain CPU."""

import pytest
import torch
from decoding_cases import CONSTRAINTS, METHODS, SOURCES, users_model
from helpers import CPU, model_and_recipe
from small_bert import OUTPUTS, REFERENCES, save_bert
from small_models import tiny_lstm

from raybench import fast_paths
from raybench.metrics import bertscore
from raybench.metrics.texts import Texts
from raybench.models import fixed_decoding
from raybench.spec.model import Generate
from raybench.training.accelerators.device_decoder import DECODING
from raybench.training.accelerators.xla.monitor import compiles, read_backs
from raybench.training.model_and_data import generate

GREEDY, SAMPLE, BEAM = METHODS


@pytest.fixture(autouse=True)
def no_path_fails(caplog):
    yield
    assert "self-check" not in str([record.getMessage() for record in caplog.get_records("call")])


def lstm():
    return tiny_lstm(units=10, spread=1.5, layers=1, encoder="uni", max_source_tokens=7)


def pretrained(section):
    model = model_and_recipe(section)[0].model
    for weight in model.parameters():
        weight.detach().normal_(std=0.6, generator=torch.Generator().manual_seed(weight.numel()))
    return model


def counted(model, settings, accelerator):
    """Returns the outputs, and the numbers of compilations and of reads."""
    before = compiles(), read_backs()
    outputs = generate(model, SOURCES[:7], settings, accelerator)  # four chips need a filler row
    return outputs, compiles() - before[0], read_backs() - before[1]


@pytest.mark.parametrize(
    ("family", "methods"),
    [
        ("lstm", [GREEDY, SAMPLE, BEAM | CONSTRAINTS]),
        ("small_t5", [GREEDY, BEAM]),
        ("small_llama", [BEAM, GREEDY | CONSTRAINTS]),
        ("own", [GREEDY]),
    ],
)
def test_outputs_are_the_cpus_and_no_token_compiles_or_reads_back(xla, family, methods, request):
    create = {"lstm": lstm, "own": users_model}.get(family) or (lambda: pretrained(request.getfixturevalue(family)))
    model, plain = xla.adopt(create()), create()
    for method in methods:
        # A model without a cache pads its outputs only up to their limit, so there another limit is another shape.
        first, second = (Generate(**method, max_new_tokens=most) for most in (16 if family == "own" else 3, 16))
        assert counted(model, first, xla)[0] == counted(plain, first, CPU)[0]
        outputs, compiled, reads = counted(model, second, xla)
        assert outputs == counted(plain, second, CPU)[0]
        assert compiled == 0 and reads <= 4  # for a prompt's mask, after 8 and 16 tokens, and for the outputs
    if family == "lstm":
        with fast_paths.turned_off(DECODING):
            plain_outputs, _, plain_reads = counted(model, second, xla)
        print(f"A beam search read back {reads} times, against {plain_reads}")
        assert plain_outputs == outputs and plain_reads > 4 * reads


def test_a_broken_search_falls_back_to_the_hosts(xla, monkeypatch, caplog):
    monkeypatch.setattr(fixed_decoding, "output_of", lambda tokens, end: fixed_decoding.Output([], capped=True))
    model, settings = xla.adopt(lstm()), Generate(max_new_tokens=4)
    for _ in range(2):
        assert counted(model, settings, xla)[0] == counted(lstm(), settings, CPU)[0]
    assert caplog.text.count("failed its self-check") == 1
    caplog.clear()


def test_bertscore_runs_on_the_chips_in_one_shape(xla, tiny_t5, tmp_path):
    folder = str(save_bert(tmp_path, tiny_t5))

    def scores(outputs, placement):
        return bertscore.score(Texts(outputs, REFERENCES, placement=placement), folder, 1, False).examples()

    before = compiles()
    assert scores(OUTPUTS, xla.placement) == pytest.approx(scores(OUTPUTS, CPU.placement), abs=1e-5)
    assert compiles() > before
    before = compiles(), read_backs()
    others = OUTPUTS[::-1]
    assert scores(others, xla.placement) == pytest.approx(scores(others, CPU.placement), abs=1e-5)
    assert compiles() == before[0] and read_backs() > before[1]
