"""Each faster way on a CPU, against the plain computation."""

import random
import subprocess
import sys

import pytest
import torch
import transformers
from helpers import CPU, model_and_recipe, save_tiny_model
from torch.nn import functional

from raybench.models import decoding
from raybench.models.contract import Padded
from raybench.models.cpu import matmul, output
from raybench.models.cpu.dropout import dropout, relu_dropout_
from raybench.models.cpu.linear import linear, recurrence, rowwise
from raybench.models.families.t5 import packed
from raybench.spec.model import Generate


@pytest.fixture(autouse=True)
def every_path_on_small_shapes(monkeypatch):
    monkeypatch.setattr(matmul, "ONEDNN", torch.backends.mkldnn.is_available())
    monkeypatch.setattr(matmul, "MIN_WEIGHTS", 1)
    monkeypatch.setattr(output, "SLICE", 7)
    monkeypatch.setattr(packed, "_GROUP_CELLS", 200)
    torch.manual_seed(0)


def with_gradients(value, *leaves):
    return value.detach(), *torch.autograd.grad(
        (value * torch.linspace(1, 2, value.numel()).view_as(value)).sum(), leaves
    )


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(("rows", "outputs"), [((5,), 4), ((2, 3), 40), ((1,), 1)])
def test_a_product_is_torchs(rows, outputs):
    given = leaves((*rows, 8), (outputs, 8), (outputs,))
    torch.testing.assert_close(*(with_gradients(f(*given), *given) for f in (linear, functional.linear)))


def test_a_recurrence_gives_each_weight_the_sum_of_its_steps():
    def unrolled(times, state, weight):
        times(state, weight)  # a use that the result doesn't depend on
        for rows in (5, 5, 3):
            state = times(state[:rows], weight).tanh()
        return state

    given = leaves((5, 6), (6, 6))
    with recurrence():
        fast = unrolled(linear, *given)
    torch.testing.assert_close(
        with_gradients(fast, *given), with_gradients(unrolled(functional.linear, *given), *given)
    )


def test_a_recurrence_gives_each_rows_matrix_the_sum_of_its_steps():
    def unrolled(times, state, matrices):
        for rows in (4, 4, 2, 1):
            state = times(state[:rows], matrices).tanh() + state.mean(0)
        return state

    given = leaves((4, 6), (5, 6, 6))
    with recurrence():
        fast = unrolled(rowwise, *given)
    plain = unrolled(lambda vectors, matrices: torch.stack([*map(torch.matmul, vectors, matrices)]), *given)
    torch.testing.assert_close(with_gradients(fast, *given), with_gradients(plain, *given))


@pytest.mark.parametrize("smoothing", [0, 0.1])
@pytest.mark.parametrize("size", [1, 30])  # the larger would overflow a softmax that didn't subtract its maximum
def test_the_output_loss_is_the_cross_entropy(smoothing, size):
    hidden, weight = leaves((9, 8), (30, 8))
    labels = torch.tensor([0, 29, 7, 7, 7, 6, 28, 13, 14])
    logits = (size * hidden @ weight.T).double()
    plain = functional.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing).float()
    fast = output.output_loss(size * hidden, weight, labels, smoothing)
    torch.testing.assert_close(*(with_gradients(x / 3, hidden, weight) for x in (fast, plain)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_keeps_the_mean_drops_independently_and_follows_the_seed(rate):
    def mask(seed):
        torch.manual_seed(seed)
        return dropout(torch.ones(1001, 999), rate)

    first, again, other, later = mask(1), mask(1), mask(2), dropout(torch.ones(1001, 999), rate)
    assert torch.equal(first, again) and first.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-4)
    assert float((first == 0).float().mean()) == pytest.approx(rate, abs=2e-3)
    masks = torch.stack([m.flatten() for m in (first, first.roll(1), first.roll(1, 0), other, later)])
    assert (masks.corrcoef() - torch.eye(5)).abs().max() < 5e-3


@pytest.mark.parametrize("rate", [0, 1e-9, 0.3, 1])
def test_relu_and_dropout_in_one_are_the_two_in_turn(rate):
    [values], results = leaves((20, 30)), []
    for way in (lambda: relu_dropout_(values * 1, rate), lambda: dropout(values.relu(), rate)):
        torch.manual_seed(1)
        results.append(with_gradients(way(), values))
    torch.testing.assert_close(*results)


KINDS = {
    "original": {},
    "gelu": {"feed_forward_proj": "gelu"},
    "1.1": {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
}


@pytest.fixture(params=KINDS)
def t5(request, tiny_t5, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_t5)
    sizes = {"d_model": 16, "d_kv": 4, "num_heads": 3, "d_ff": 40, "num_layers": 2, "num_decoder_layers": 3}
    sizes["relative_attention_num_buckets"] = 8  # so that short outputs reach the logarithmic ones
    config = transformers.T5Config(vocab_size=len(tokenizer), decoder_start_token_id=0, **sizes, **KINDS[request.param])
    torch.manual_seed(0)
    network = transformers.T5ForConditionalGeneration(config)
    for weight in network.parameters():  # or every norm's weight would be 1
        weight.data += 0.2 * torch.randn_like(weight)
    for part in network, tokenizer:
        part.save_pretrained(tmp_path)
    model = model_and_recipe({"model": {"family": "t5", "pretrained": str(tmp_path)}})[0].model
    if request.param == "1.1":
        model.network.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.output_weight))
    assert model.packs
    return model.eval()


def sentences(seed, count=12):
    dice = random.Random(seed)
    lengths = [1, *(dice.randint(1, 9) for _ in range(count - 2)), 20]
    return Padded.of([[dice.randrange(2, 30) for _ in range(length)] for length in lengths], CPU.device)


def loss_and_gradients(model):
    model.zero_grad()
    (loss := model.loss(sentences(1), sentences(2), 0.1)).backward()
    return loss.detach(), {name: weight.grad for name, weight in model.named_parameters() if weight.requires_grad}


def assert_alike(fast, plain):
    """Rounding errors go with a tensor's largest value, which here may be in the hundreds."""
    assert fast[0].item() == pytest.approx(plain[0].item(), rel=1e-5) and fast[1].keys() == plain[1].keys()
    for name, gradient in plain[1].items():
        assert (fast[1][name] - gradient).abs().max() <= 2e-4 * gradient.abs().max(), name


def test_packed_t5_has_the_librarys_loss_and_gradients(t5):
    fast = loss_and_gradients(t5)
    t5.packs = False
    assert_alike(fast, loss_and_gradients(t5))


def test_packed_t5_leaves_frozen_weights_out_and_hides_no_nan(t5):
    t5.network.shared.weight.requires_grad = False
    fast = loss_and_gradients(t5)
    t5.packs = False
    assert_alike(fast, loss_and_gradients(t5))
    t5.packs = True
    t5.network.encoder.block[0].layer[1].DenseReluDense.wo.weight.data[0, 0] = torch.nan
    assert loss_and_gradients(t5)[0].isnan()


def test_packed_t5_drops_wherever_the_library_does(t5, monkeypatch):
    """Dropout is replaced by a function that no layer's scale or order is blind to."""

    def bend(values, rate=0.5, training=True, *_):
        return values * (1 + rate * values.tanh()) if training else values

    monkeypatch.setattr(packed, "dropout", bend)
    monkeypatch.setattr(packed, "relu_dropout_", lambda values, rate: bend(values.relu(), rate))
    monkeypatch.setattr(functional, "dropout", lambda values, p, training, *_: bend(values, p, training))
    for part in t5.network, t5.network.encoder, t5.network.decoder:
        part.config._attn_implementation = "eager"  # the fused kernel has a dropout of its own
    plain, fast = loss_and_gradients(t5), loss_and_gradients(t5.train())
    t5.packs = False
    assert_alike(fast, loss_and_gradients(t5))
    assert abs(plain[0] - fast[0]) > 0.01


def test_the_packed_stepper_has_the_librarys_logits_whichever_rows_go_on(t5):
    source, settings, dice = sentences(3), Generate(max_new_tokens=8), random.Random(1)
    with torch.no_grad():
        fast = t5.stepper(source, settings)
        t5.packs = False
        steppers, rows = (fast, t5.stepper(source, settings)), len(source.ids)
        for kept in (30, None, 12, 11, 4, 6, 1, None):
            tokens = torch.randint(30, (rows,))
            torch.testing.assert_close(*(stepper.step(tokens)[0] for stepper in steppers), rtol=2e-4, atol=2e-4)
            if kept:
                chosen, rows = torch.tensor(dice.choices(range(rows), k=kept)), kept
                for stepper in steppers:
                    stepper.keep(chosen)


def test_a_network_that_the_packed_path_does_not_know_takes_the_librarys(tiny_t5, tmp_path):
    bart = model_and_recipe({"model": {"family": "t5", "pretrained": str(save_tiny_model(tmp_path, "bart"))}})[0].model
    assert not bart.packs

    class Adapted(torch.nn.Linear):
        pass

    network = transformers.AutoModelForSeq2SeqLM.from_pretrained(tiny_t5)
    assert packed.supports(network)
    with network.lm_head.register_forward_hook(lambda *_: None):
        assert not packed.supports(network)
    network.encoder.block[0].layer[0].SelfAttention.q = Adapted(16, 16, bias=False)
    assert not packed.supports(network)


def test_a_hook_that_is_added_later_is_not_skipped(tiny_t5):
    model_and_data, calls = model_and_recipe({"model": {"family": "t5", "pretrained": str(tiny_t5)}})[0], []
    plain = model_and_data.loss("validation")
    with model_and_data.model.network.lm_head.register_forward_hook(lambda *_: calls.append(1)):
        assert model_and_data.loss("validation") == pytest.approx(plain, rel=1e-5) and calls


@pytest.mark.parametrize("encoder", ["uni", "bi", "gnmt"])
@pytest.mark.parametrize(("architecture", "attention"), [("standard", "luong"), ("gnmt", "normed_bahdanau")])
def test_the_lstm_has_the_loss_gradients_and_outputs_of_its_padded_form(encoder, architecture, attention, monkeypatch):
    spec = {"family": "lstm", "units": 8, "layers": 2, "attention": attention, "architecture": architecture}
    model = model_and_recipe({"model": spec | {"encoder": encoder}})[0].model.eval()
    model.reset(1)
    for weight in model.trainable():  # or every source would have the same output
        weight.data *= 10

    def results():
        with torch.no_grad():
            outputs = decoding.generate(model, sentences(3), Generate(method="beam", beam_width=3))
        return loss_and_gradients(model), outputs

    fast = results()
    monkeypatch.setattr(matmul, "ONEDNN", False)
    model.fixed_shapes = True
    plain = results()
    torch.testing.assert_close(fast[0], plain[0], rtol=1e-3, atol=1e-3)
    assert fast[1] == plain[1] and len({tuple(output.ids) for output in fast[1]}) > 3


_MANY_SHAPES = """
import psutil, torch
from raybench.models.cpu import matmul
matmul.ONEDNN, weight, sizes = True, torch.ones(400, 400), []
torch.set_num_threads(1)
for rows in (torch.randperm(1000, generator=torch.Generator().manual_seed(0)) + 1).tolist():
    matmul.matmul(torch.ones(rows, 400), weight)
    sizes.append(psutil.Process().memory_info().rss)
print((sizes[-1] - sizes[500]) / (sizes[500] - sizes[0]))
"""


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_the_kernels_of_old_shapes_are_let_go():
    assert float(subprocess.check_output([sys.executable, "-c", _MANY_SHAPES])) < 0.5
