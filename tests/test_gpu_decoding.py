"""Decoding and BERTScore on CUDA, against the CPU. Every test skips without a GPU, and none downloads anything."""

import warnings

import pytest
import torch
from causal_helpers import open_model
from decoding_cases import SETTINGS, SOURCES, users_model
from helpers import CPU, model_and_recipe
from small_models import tiny_lstm

from raybench.spec.model import Generate
from raybench.spec.resources import Resources
from raybench.training.accelerators import open_accelerator
from raybench.training.model_and_data import generate

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def gpu():
    return open_accelerator("cuda", Resources())


@pytest.fixture(params=["lstm", "own", "t5", "llama"])
def create(request, tiny_t5, tiny_llama):
    return {
        "lstm": lambda: tiny_lstm(units=10, spread=1.5),
        "own": users_model,
        "t5": lambda: model_and_recipe({"model": {"pretrained": str(tiny_t5)}})[0].model,
        "llama": lambda: open_model(tiny_llama),
    }[request.param]


def waits_of(work):
    """Counts the times that the host waits for the card."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def test_every_method_gives_the_cpus_outputs(gpu, create, caplog):
    model, plain = gpu.adopt(create()), create()
    for keys in SETTINGS:
        settings = Generate(max_new_tokens=20, **keys)
        assert generate(model, SOURCES, settings, gpu) == generate(plain, SOURCES, settings, CPU)
    assert "self-check" not in caplog.text


def test_the_host_waits_once_in_eight_tokens(gpu, create):
    model = gpu.adopt(create())

    def waits(keys, tokens):
        settings = Generate(**keys | {"min_new_tokens": 99, "max_new_tokens": tokens})
        return waits_of(lambda: generate(model, SOURCES, settings, gpu))

    for keys in SETTINGS[:3]:
        waits(keys, 8)  # the self-check
        assert waits(keys, 24) - waits(keys, 8) == 2


def test_bertscore_gives_the_librarys_scores_and_leaves_the_card(gpu, tiny_t5, tmp_path, caplog):
    import bert_score
    from small_bert import OUTPUTS, REFERENCES, save_bert

    from raybench.metrics import bertscore
    from raybench.metrics.texts import Texts

    folder = str(save_bert(tmp_path, tiny_t5))
    expected = bert_score.score(OUTPUTS, REFERENCES, folder, 2, batch_size=1, device="cpu")[2].tolist()
    texts = Texts(OUTPUTS, REFERENCES, placement=gpu.placement)
    assert bertscore.score(texts, folder, 2, False).examples() == pytest.approx(expected, abs=1e-5)
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()  # with the libraries' workspaces
    assert bertscore.score(texts, folder, 2, False).examples() == pytest.approx(expected, abs=1e-5)
    assert torch.cuda.max_memory_allocated() > held >= torch.cuda.memory_allocated()
    assert "self-check" not in caplog.text
