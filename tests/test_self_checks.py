"""Each fast path that rests on private code is broken on purpose, and must say so once and fall back."""

import copy

import pytest
import torch
from helpers import CPU, model_and_recipe
from torch.nn import functional
from transformers.cache_utils import EncoderDecoderCache

from raybench import fast_paths
from raybench.models import decoding
from raybench.models.cpu import dropout, matmul
from raybench.models.cpu.linear import linear, recurrence
from raybench.models.families.lstm import layers
from raybench.models.families.t5 import packed, steppers
from raybench.optimizers import traced

CHECKS = [
    dropout.relu_dropout_works,
    layers.fused_lstm_works,
    packed.loss_works,
    steppers.packed_stepper_works,
    steppers.fixed_cache_works,
    traced.rules_work,
]
if torch.backends.mkldnn.is_available():
    CHECKS.append(matmul.onednn_works)


@pytest.fixture(autouse=True)
def as_in_a_new_process():
    for check in CHECKS:
        check.cache_clear()
    yield
    for check in CHECKS:
        check.cache_clear()


@pytest.fixture(params=["raises", "is wrong"])
def damage(request, monkeypatch, caplog):
    """Gives a function that breaks `owner.name`. At the test's end, exactly one warning must have been logged."""

    def apply(owner, name, spoil=lambda result: 1.1 * result):
        original = getattr(owner, name)

        def broken(*arguments, **options):
            if request.param == "raises":
                raise AttributeError("it was removed")
            return spoil(original(*arguments, **options))

        monkeypatch.setattr(owner, name, broken)

    yield apply
    [warning] = [record.message for record in caplog.get_records("call") if "self-check" in record.message]
    cause = "it was removed" if request.param == "raises" else "results differ"
    assert cause in warning
    assert any(status.name in warning and not status.on and cause in status.reason for status in fast_paths.record())


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_a_check_passes_in_any_mode_and_leaves_the_random_state(check, caplog):
    random_state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"), recurrence():
        assert check(), caplog.text
    assert torch.equal(torch.get_rng_state(), random_state)
    with fast_paths.turned_off(check.name):
        assert not check() and (check.name, False, "it is turned off") in fast_paths.record()
    assert check() and (check.name, True, "it passed its self-check") in fast_paths.record()


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_a_broken_onednn_matmul_falls_back(damage, monkeypatch):
    monkeypatch.setattr(matmul, "ONEDNN", True)
    damage(torch.ops.mkldnn, "_linear_pointwise")
    inputs, weight = torch.randn(3, 400), torch.randn(400, 400)
    for _ in range(2):
        assert torch.equal(linear(inputs, weight), functional.linear(inputs, weight))


def test_a_broken_relu_dropout_falls_back(damage):
    damage(torch.ops.aten, "threshold_backward")
    values = torch.randn(20, 20, requires_grad=True)
    outputs = dropout.relu_dropout_(values.clone(), 0.5)
    outputs.sum().backward()
    assert torch.equal(values.grad, 2.0 * (outputs > 0))


def test_a_broken_fused_lstm_falls_back(damage):
    layer = layers.Layer(3, 4, dropout=0)
    reference = torch.nn.LSTM(3, 4, batch_first=True)
    reference.load_state_dict({f"{name}_l0": weight for name, weight in layer.cell.named_parameters()})
    inputs = torch.randn(2, 5, 3)
    expected, _ = reference(inputs)
    damage(torch, "lstm", lambda result: (1.1 * result[0], *result[1:]))
    torch.testing.assert_close(layer(inputs, (torch.zeros(2, 4), torch.zeros(2, 4))), expected)


@pytest.fixture(scope="module")
def t5(tiny_t5):
    """Gives a model, a copy of it that takes no fast path, a batch, and the decoding settings."""
    model_and_data, recipe = model_and_recipe({"model": {"pretrained": str(tiny_t5)}})
    model = model_and_data.model.eval()
    plain = copy.deepcopy(model)
    plain.packs = False
    settings = recipe.generate.model_copy(update={"method": "beam", "beam_width": 3})
    return model, plain, CPU.pad(model_and_data.examples["test"][:3]), settings


def test_a_broken_packed_loss_falls_back(damage, t5):
    model, plain, batch, _ = t5
    damage(packed, "position_bias", lambda bias: bias.flip(3))
    for _ in range(2):
        assert torch.equal(model.loss(*batch), plain.loss(*batch))


@torch.no_grad()
def test_a_broken_packed_stepper_falls_back(damage, t5):
    model, plain, (source, _), settings = t5
    damage(steppers.PackedStepper, "_cross_attention")
    assert isinstance(model.stepper(source, settings), steppers.LibraryStepper)
    assert decoding.generate(model, source, settings) == decoding.generate(plain, source, settings)


def test_a_broken_fixed_cache_falls_back(t5, monkeypatch, caplog):
    monkeypatch.setattr(steppers.FixedCache, "reorder_cache", lambda self, rows: None)
    for _ in range(2):
        assert type(steppers.fixed_cache(t5[0].network.config, 8)) is EncoderDecoderCache
    assert caplog.text.count("failed its self-check (its results differ") == 1
    assert not {status.name: status.on for status in fast_paths.record()}[steppers.fixed_cache_works.name]


def test_a_broken_traced_step_leaves_torchs_own(damage):
    damage(traced, "_update_counter")
    for _ in range(2):
        optimizer = torch.optim.Adam([torch.ones(2)])
        assert not traced.trace(optimizer, torch.clone)
        assert type(optimizer) is torch.optim.Adam
