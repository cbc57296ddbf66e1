"""The decoding of a GPU and a TPU, run on a CPU, against the CPU's own."""

import itertools

import pytest
import torch
from causal_helpers import open_model
from decoding_cases import METHODS, SETTINGS, SOURCES, users_model
from helpers import CPU, model_and_recipe, save_tiny_model
from small_causal import save_causal
from small_models import tiny_lstm
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from raybench import fast_paths
from raybench.models import decoding, fixed_decoding
from raybench.models.contract import Padded
from raybench.models.families.lstm.model import LstmStepper
from raybench.models.vocabulary import END
from raybench.placement import Placement
from raybench.spec.model import Generate
from raybench.training.accelerators.device_decoder import DECODING, DeviceDecoder

SOURCE = Padded.of(SOURCES, CPU.device)
FAMILIES = ["lstm", "own", "t5", "bart", "m2m_100", "llama", "gpt2", "mistral", "bloom", "mamba"]


class Compiling(Placement):
    compiles = True
    widest_float = torch.float32


LIKE_A_GPU, LIKE_A_TPU = Placement(CPU.device), Compiling(CPU.device)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def models(tiny_t5, tiny_llama, tmp_path_factory):
    def seq2seq(folder):
        model = model_and_recipe({"model": {"pretrained": str(folder)}})[0].model.eval()
        model.packs = False  # only a CPU has that stepper
        for weight in model.parameters():
            weight.detach().normal_(std=0.6, generator=torch.Generator().manual_seed(weight.numel()))
        return model

    def causal(kind):
        return open_model(save_causal(tmp_path_factory.mktemp(kind), kind))

    return {
        "lstm": tiny_lstm(units=10, spread=1.5).eval(),
        "own": users_model(),
        "t5": seq2seq(tiny_t5),
        **{kind: seq2seq(save_tiny_model(tmp_path_factory.mktemp(kind), kind)) for kind in ("bart", "m2m_100")},
        "llama": open_model(tiny_llama),
        **{kind: causal(kind) for kind in ("gpt2", "mistral", "bloom", "mamba")},
    }


def fixed(model, settings, placement, source=SOURCE):
    model.fixed_shapes = True
    try:
        return fixed_decoding.decode(model, source, settings, placement)
    finally:
        model.fixed_shapes = False


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_the_plain_outputs_by_every_method(models, family):
    model, found = models[family], set()
    for keys, placement in zip(SETTINGS[1:5], itertools.cycle([LIKE_A_GPU, LIKE_A_TPU])):
        settings = Generate(max_new_tokens=11, **keys)
        expected = decoding.generate(model, SOURCE, settings)
        assert fixed(model, settings, placement) == expected
        found.add(str(expected))
    assert len(found) >= 3


@pytest.mark.parametrize(
    "keys",
    [
        *SETTINGS,
        {"no_repeat_ngram_size": 1, "min_new_tokens": 4},
        {"no_repeat_ngram_size": 2, "repetition_penalty": 0.5},
        {"no_repeat_ngram_size": 500},
        {"method": "sample", "temperature": 1e-300},
        {"method": "beam", "beam_width": 1},
        {"method": "beam", "beam_width": 25, "length_penalty": 3},  # wider than the vocabulary
    ],
)
def test_outputs_that_end_at_different_times_are_the_plain_ones(keys):
    model = tiny_lstm(units=10, spread=1.5).eval()
    source = Padded.of([*SOURCES, SOURCES[0] * 3, SOURCES[1] * 2], CPU.device)  # each has a limit of its own
    expected = decoding.generate(model, source, Generate(**keys))
    assert len({len(output.ids) for output in expected}) > 1
    for placement in (LIKE_A_GPU, LIKE_A_TPU):
        assert fixed(model, Generate(**keys), placement, source) == expected


@pytest.mark.parametrize("method", METHODS)
def test_a_diverged_model_gives_the_plain_outputs(method):
    model = tiny_lstm().eval()
    model.logits.weight.fill_(torch.nan)
    assert fixed(model, Generate(**method), LIKE_A_TPU) == decoding.generate(model, SOURCE, Generate(**method))


def test_a_gpu_drops_ended_sentences_and_a_tpu_keeps_its_rows(models):
    model, source = models["lstm"], Padded.of([[4] * 12, [5], [6], [7]], CPU.device)
    for placement, expected in ((LIKE_A_GPU, [4] * 8 + [1] * 16), (LIKE_A_TPU, [4] * 24)):
        rows = []
        with model.logits.register_forward_hook(lambda module, inputs, logits, rows=rows: rows.append(len(logits))):
            fixed(model, Generate(min_new_tokens=99), placement, source)
        assert rows == expected


class Operations(TorchDispatchMode):
    """Lists the operations, with their shapes and numbers."""

    def __init__(self):
        super().__init__()
        self.listed = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.listed.append(str([function, *(getattr(leaf, "shape", leaf) for leaf in tree_leaves((args, kwargs)))]))
        return function(*args, **(kwargs or {}))


class Reads(TorchDispatchMode):
    """Counts the operations at which a host would wait for its device."""

    reads = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        by_mask = name.startswith("index") and any(
            getattr(index, "dtype", None) == torch.bool for index in tree_leaves(args[1:2])
        )
        self.reads += by_mask or name in ("_local_scalar_dense", "nonzero", "is_nonzero", "item", "equal", "_unique2")
        return function(*args, **(kwargs or {}))


class Copies(TorchFunctionMode):
    """Counts the reads that dispatch no operation on a CPU."""

    reads = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.reads += function in (torch.Tensor.tolist, torch.Tensor.cpu)
        return function(*args, **(kwargs or {}))


def reads_of(work):
    with Reads() as operations, Copies() as copies:
        work()
    return operations.reads + copies.reads


def with_masks_of_a_gpu(model, monkeypatch):
    """On any other device, the encoder-decoders get their source's mask in a form that the library doesn't read."""
    if hasattr(model, "_encoder_inputs"):
        inputs = model._encoder_inputs
        monkeypatch.setattr(
            model, "_encoder_inputs", lambda source: inputs(source) | {"attention_mask": source.mask[:, None, None]}
        )


@pytest.mark.parametrize(
    ("family", "method"), [("lstm", 0), ("lstm", 1), ("lstm", 2), ("t5", 0), ("bart", 2), ("m2m_100", 0), ("llama", 0)]
)
def test_the_host_reads_back_once_in_eight_tokens(models, family, method, monkeypatch):
    model = models[family]
    with_masks_of_a_gpu(model, monkeypatch)

    def reads_for_eight_more_tokens(decode):
        short, long = (
            Generate(**SETTINGS[3 + method] | {"min_new_tokens": 99, "max_new_tokens": most}) for most in (2, 10)
        )
        return reads_of(lambda: decode(long)) - reads_of(lambda: decode(short))

    plain = reads_for_eight_more_tokens(lambda settings: decoding.generate(model, SOURCE, settings))
    ours = reads_for_eight_more_tokens(lambda settings: fixed(model, settings, LIKE_A_TPU))
    print(f"{family}, {Generate(**METHODS[method]).method}: {ours} in 8 tokens, against {plain}")
    assert ours == 1 and plain >= 8


@pytest.mark.parametrize(("family", "method"), [("lstm", 2), ("own", 0), ("bart", 1), ("llama", 0)])
def test_every_token_runs_the_same_operations(models, family, method):
    class Marking(Compiling):
        def end_program(self):
            operations.listed.append("|")

        def to_host(self, *tensors):
            operations.listed.append("stop")
            return super().to_host(*tensors)

    settings = Generate(**SETTINGS[3 + method], max_new_tokens=4)
    with Operations() as operations:
        fixed(models[family], settings, Marking(CPU.device))
    programs = "".join(operations.listed).partition("stop")[0].split("|")[:-1]
    for_each_token = 3 if settings.method == "beam" else 2
    assert len(programs) >= 4 * for_each_token
    assert len(set(programs[-3 * for_each_token :])) == for_each_token


def test_the_loss_of_a_split_and_of_its_parts_is_read_back_once():
    loaded, _ = model_and_recipe({"model": {"family": "lstm", "units": 4}})
    loaded.model.fixed_shapes = True  # a CPU's own loss looks for the real tokens
    loaded._evaluation_limit.tokens = 50
    calls = []
    with loaded.model.logits.register_forward_hook(lambda *_: calls.append(1)):
        assert reads_of(lambda: loaded.loss("test")) == 1 < len(calls)
    assert reads_of(lambda: loaded.summed_losses("test", [slice(start, None, 3) for start in range(3)])) == 1


def decoded_thrice(model, settings):
    """Returns how many of the batches the fast path was tried on. All must have the plain outputs."""
    decoder, tried = DeviceDecoder(LIKE_A_GPU), []
    with pytest.MonkeyPatch.context() as patch:
        decode = fixed_decoding.decode
        patch.setattr(fixed_decoding, "decode", lambda *arguments: tried.append(1) or decode(*arguments))
        for _ in range(3):
            assert decoder.decode(model, SOURCES, settings) == decoding.generate(model, SOURCE, settings)
    return len(tried)


def is_on():
    return next(status.on for status in fast_paths.record() if status.name == DECODING)


def test_the_path_is_checked_once_for_each_kind_of_decoding(models, monkeypatch, caplog):
    decoder, checked, decode = DeviceDecoder(LIKE_A_GPU), [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda *arguments: checked.append(len(arguments[2])) or decode(*arguments))
    for keys in (*METHODS, *METHODS, METHODS[2] | {"beam_width": 5}):
        decoder.decode(models["lstm"], SOURCES, Generate(**keys))
    assert checked == [4, 4, 4] and is_on() and not caplog.text
    with fast_paths.turned_off(DECODING):
        assert decoded_thrice(models["lstm"], Generate()) == 0


def broken(*arguments):
    raise RuntimeError("no such kernel")


@pytest.mark.parametrize(
    ("owner", "name", "damage", "keys", "reason"),
    [
        (fixed_decoding._Search, "constrained", lambda self, scores, _: scores, SETTINGS[3], "outputs differ"),
        (fixed_decoding._TokenByToken, "_sample", lambda self, logits: logits.argmax(1), SETTINGS[1], "outputs differ"),
        (fixed_decoding, "_of_beams", lambda rows, beams: rows[:, : beams.shape[1]], SETTINGS[5], "outputs differ"),
        (fixed_decoding, "_followed_by", broken, {}, "no such kernel"),
    ],
)
def test_a_broken_search_says_so_once_and_falls_back(models, owner, name, damage, keys, reason, monkeypatch, caplog):
    monkeypatch.setattr(owner, name, damage)
    assert decoded_thrice(models["lstm"], Generate(**keys)) == 1
    assert caplog.text.count("failed its self-check") == 1 and reason in caplog.text and not is_on()


def test_a_broken_cache_of_fixed_length_falls_back(models, monkeypatch, caplog):
    monkeypatch.setattr("raybench.models.families.causal.steppers.FixedCache.reorder_cache", reorder_wrongly)
    assert decoded_thrice(models["llama"], Generate(max_new_tokens=6, **METHODS[2])) == 1
    assert caplog.text.count("outputs differ") == 1


def reorder_wrongly(cache, rows):
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys[rows.flip(0)], layer.values[rows.flip(0)]


@pytest.mark.parametrize("method", [{}, {"method": "beam", "beam_width": 2}])
def test_a_near_tie_is_no_mismatch(method, monkeypatch, caplog):
    """Tokens 4 and 5 tie in the first sentence, and the two paths round in favour of different ones."""
    model, step = tiny_lstm().eval(), LstmStepper.step

    def tied(stepper, tokens):
        logits = torch.zeros_like(step(stepper, tokens)[0])
        is_first_sentence = stepper._state.memory.bias.isfinite().all(1)
        logits[:, END] = 5.0 * ~is_first_sentence
        logits[:, 4:6] = 3
        logits[:, 4 + model.fixed_shapes] += 1e-6
        return logits, None

    monkeypatch.setattr(LstmStepper, "step", tied)
    settings = Generate(max_new_tokens=1, **method)
    ours, plain = DeviceDecoder(LIKE_A_GPU).decode(model, SOURCES, settings), decoding.generate(model, SOURCE, settings)
    assert (ours[0].ids, plain[0].ids) == ([5], [4]) and ours[1:] == plain[1:]
    assert is_on() and not caplog.text


def test_a_model_that_ties_everywhere_proves_nothing(monkeypatch, caplog):
    model = tiny_lstm().eval()
    model.logits.weight.zero_()
    monkeypatch.setattr(fixed_decoding, "_followed_by", lambda histories, tokens: torch.full_like(histories, 7))
    assert decoded_thrice(model, Generate()) == 3 and not caplog.text


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, IndexError])
def test_a_full_card_and_the_models_own_error_are_not_the_paths_fault(error, monkeypatch, caplog):
    model, decoder = tiny_lstm().eval(), DeviceDecoder(LIKE_A_GPU)

    def fail(*arguments):
        raise error

    monkeypatch.setattr(LstmStepper, "step", fail)
    with pytest.raises(error):
        decoder.decode(model, SOURCES, Generate())
    assert not caplog.text and not model.fixed_shapes
