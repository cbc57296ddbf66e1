"""Packed rows, as an accelerator with fixed shapes takes them, against the plain batch. It all runs on a CPU."""

import copy

import padding
import pytest
import torch
import transformers
from helpers import CPU, model_and_recipe, weights
from small_causal import SETTINGS, save_causal
from torch.utils._python_dispatch import TorchDispatchMode

from raybench import fast_paths
from raybench.fast_paths import FP32, FastPath, undisturbed, with_gradients
from raybench.models.contract import Example, Packed, PackedBatch, PaddedBatch, Seq2Seq
from raybench.models.families.t5 import shared_rows
from raybench.models.families.t5.model import HuggingFaceSeq2Seq
from raybench.training.accelerators import Accelerator
from raybench.training.packing import PACKING, packed_batch
from raybench.training.trainer import Trainer

# Adam's steps would hide a gradient's scale.
SGD = {"train.batch_size": 22, "optimizers": [{"name": "sgd", "fixed": {"lr": 0.1}}], "metrics": "loss"}


def fixed_shapes(chips=1, tokens=None):
    accelerator = Accelerator(torch.device("cpu"), tokens)
    accelerator.fixed_shapes, accelerator.chips = True, chips
    return accelerator


def status():
    return next(status for status in fast_paths.record() if status.name == PACKING)


class NoReads(TorchDispatchMode):
    """Refuses the operations that bring a value to the host, or whose shape depends on values."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        by_mask = function is torch.ops.aten.index.Tensor and any(
            i is not None and i.dtype == torch.bool for i in args[1]
        )
        reads = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero", "repeat_interleave")
        assert not by_mask and function.overloadpacket.__name__ not in reads, function
        return function(*args, **(kwargs or {}))


def assert_packed_equals_plain(model):
    """The third row is filler, the first has no padding in its source, and one target ends in counted padding."""
    assert model.why_not_packed(100) is None
    torch.manual_seed(0)
    for weight in model.trainable():  # an adapter's B starts at 0, and small weights would hide a mistake
        weight.detach().add_(0.1 * torch.randn_like(weight))
    lengths = [(40, 3), (1, 1), (29, 12), (5, 14), (17, 2)]  # together, more than a tiny BART's 64 positions
    examples = [Example(*(torch.randint(4, 30, (count,)).tolist() for count in pair)) for pair in lengths]
    examples[3].target[-3:] = [model.padding] * 3
    plain = sum(Seq2Seq.loss(model.eval(), *CPU.pad([example]), 0.1) for example in examples)
    batch = packed_batch(model, [examples[:3], examples[3:]], (3, 70, 18))
    with NoReads():
        found = with_gradients(batch.loss(model, torch.tensor(0.1)).sqrt(), model.trainable())
    expected = with_gradients(plain.sqrt(), model.trainable())
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("kind", ["t5", "mt5", "umt5", "bart", "mbart", "marian", "pegasus", "m2m_100"])
def test_an_encoder_decoders_packed_rows_give_the_plain_loss_and_gradients(kind, t5):
    sizes = {"d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    if "t5" not in kind:
        sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 32}
        sizes = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sizes.items()}
        sizes["max_position_embeddings"] = 64
    ids = {"pad_token_id": 0, "eos_token_id": 1, "decoder_start_token_id": 1}
    config = transformers.AutoConfig.for_model(kind, vocab_size=t5.vocabulary_size, d_model=16, **ids, **sizes)
    network = transformers.AutoModelForSeq2SeqLM.from_config(config)
    assert_packed_equals_plain(HuggingFaceSeq2Seq(t5.config, network, t5.tokenizer, ""))


@pytest.fixture(scope="module")
def t5(tiny_t5):
    return model_and_recipe({"model": {"pretrained": str(tiny_t5)}})[0].model


@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral", "gemma3_text"])
def test_a_causal_models_packed_rows_give_the_plain_loss_and_gradients(kind, tmp_path, monkeypatch):
    """All of Mistral's layers have a window that is shorter than the texts, and one of Gemma's two."""
    windows = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
    monkeypatch.setitem(SETTINGS, "gemma3_text", SETTINGS["gemma3_text"] | windows)
    section = {"family": "causal", "pretrained": str(save_causal(tmp_path, kind)), "lora": kind == "llama"}
    assert_packed_equals_plain(model_and_recipe({"model": section})[0].model)


@pytest.mark.parametrize(
    ("changes", "chips", "tokens"),
    [({}, 1, None), ({"model.lora": {"rank": 2}}, 4, 150), ({"train.loss_on_padding": True}, 1, 400)],
)
def test_a_training_in_fixed_shapes_equals_the_plain_one(changes, chips, tokens, tiny_t5):
    section = {"pretrained": str(tiny_t5), "dropout": 0, "max_target_tokens": 24}
    overrides = SGD | {"model": section, "train.label_smoothing": 0.1} | changes
    (ours, recipe), (plain, _) = model_and_recipe(overrides, fixed_shapes(chips, tokens)), model_and_recipe(overrides)
    for loaded in (ours, plain):
        Trainer(loaded, recipe).train(6)  # an epoch, which ends on a short batch
    assert status().on
    torch.testing.assert_close(weights(ours.model), weights(plain.model), rtol=0, atol=1e-5)
    assert ours.loss("test") == pytest.approx(plain.loss("test"), rel=1e-5)
    assert all(isinstance(piece, PackedBatch) for piece in ours.pieces(ours.examples["test"][:]))


def test_the_lstm_is_padded_to_fixed_shapes_without_a_warning(caplog):
    overrides = SGD | {"model.dropout": 0}
    (ours, recipe), (plain, _) = model_and_recipe(overrides, fixed_shapes(4)), model_and_recipe(overrides)
    for loaded in (ours, plain):
        Trainer(loaded, recipe).train(6)
    torch.testing.assert_close(weights(ours.model), weights(plain.model), rtol=0, atol=1e-5)
    assert status() == (PACKING, False, "this model takes one example in each row") and not caplog.text


def test_a_subclass_with_its_own_loss_is_not_packed(t5):
    class Regularized(HuggingFaceSeq2Seq):
        def loss(self, source, target, smoothing=0.0):
            return super().loss(source, target, smoothing) + self.training * self.output_weight.norm()

    assert Regularized(t5.config, copy.deepcopy(t5.network), t5.tokenizer, "").why_not_packed(100)


def trained_with_dropout(tiny_t5):
    loaded, recipe = model_and_recipe(SGD | {"model": {"pretrained": str(tiny_t5), "dropout": 0.2}}, fixed_shapes())
    Trainer(loaded, recipe).train(2)
    return loaded, recipe


def test_the_check_is_made_once_and_changes_no_result(tiny_t5, monkeypatch):
    loaded, recipe = trained_with_dropout(tiny_t5)
    assert status().on
    with_check = weights(loaded.model)
    monkeypatch.delattr(FastPath, "check")
    Trainer(loaded, recipe).train(2)
    assert torch.equal(weights(loaded.model), with_check)


@pytest.fixture(scope="module")
def unpacked_weights(tiny_t5):
    with fast_paths.turned_off(PACKING):
        loaded, _ = trained_with_dropout(tiny_t5)
        assert all(isinstance(piece, PaddedBatch) for piece in loaded.pieces(loaded.examples["test"][:]))
    return weights(loaded.model)


def sees_other_examples(queries, keys):
    return keys.mask[:, None, None, :] | ~queries.mask[:, None, :, None]


def raises(*_):
    raise TypeError("it takes no such mask")


def loses_a_gradient(network, batch, logits=shared_rows.logits):
    with network.encoder.final_layer_norm.register_forward_hook(lambda _, inputs, output: output.detach()):
        return logits(network, batch)


@pytest.mark.parametrize(
    ("owner", "name", "broken", "cause"),
    [
        (Packed, "attention_to", sees_other_examples, "results differ"),
        (shared_rows, "logits", loses_a_gradient, "results differ"),
        (shared_rows, "logits", raises, "no such mask"),
    ],
)
def test_broken_packing_says_so_once_and_trains_plainly(
    owner, name, broken, cause, tiny_t5, unpacked_weights, monkeypatch, caplog
):
    monkeypatch.setattr(owner, name, broken)
    loaded, _ = trained_with_dropout(tiny_t5)
    loaded.loss("validation")
    [warning] = caplog.messages
    assert PACKING in warning and cause in warning
    assert not status().on and cause in status().reason
    assert torch.equal(weights(loaded.model), unpacked_weights)


@pytest.mark.parametrize("broken", [sees_other_examples, Packed.attention_to])
def test_an_evaluation_checks_the_loss_and_a_training_still_checks_the_gradients(broken, tiny_t5, monkeypatch):
    overrides = SGD | {"model": {"pretrained": str(tiny_t5)}, "train.batch_size": 1}  # so no batch shares a row
    loaded, recipe = model_and_recipe(overrides, fixed_shapes())
    monkeypatch.setattr(Packed, "attention_to", broken)
    monkeypatch.setattr(shared_rows, "logits", loses_a_gradient)
    assert loaded.loss("test") == pytest.approx(model_and_recipe(overrides)[0].loss("test"), rel=1e-5)
    assert status().on == (broken is not sees_other_examples)
    Trainer(loaded, recipe).train(1)
    assert not status().on


def test_running_out_of_memory_is_no_mismatch(tiny_t5, monkeypatch, caplog):
    def small_device(network, batch, logits=shared_rows.logits):
        if batch.source.ids.numel() + batch.target.ids.numel() > 150:
            raise torch.OutOfMemoryError
        return logits(network, batch)

    monkeypatch.setattr(shared_rows, "logits", small_device)
    trained_with_dropout(tiny_t5)
    assert status().on and "Out of memory in training" in caplog.text and "self-check" not in caplog.text


def test_a_check_sees_no_dropout_and_leaves_the_model_and_the_random_state():
    model = torch.nn.ModuleList([torch.nn.LSTM(4, 4, 2, dropout=0.5), torch.nn.TransformerEncoderLayer(4, 1, 8, 0.5)])
    inputs = torch.randn(3, 2, 4)

    def run():
        torch.rand(1)
        loss = model[1](model[0](inputs)[0])[..., 0].sum()
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    model[0](inputs)[0].sum().backward()
    gradients, random_state = [weight.grad for weight in model.parameters()], torch.get_rng_state()
    with undisturbed(model):
        assert model[0].training and FastPath("a test").check(run, run, FP32)
    assert all(weight.grad is gradient for weight, gradient in zip(model.parameters(), gradients, strict=True))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not FastPath("a test").check(run, run, FP32)  # dropout is back


def test_a_plain_result_that_is_not_finite_decides_nothing(caplog):
    path = FastPath("a test")
    assert not path.check(raises, lambda: [torch.tensor(torch.nan)], FP32)
    assert path.needs_check and not caplog.text


def test_under_a_fifth_of_the_tokens_are_padding_in_no_more_shapes(corpora):
    rows = []
    for corpus in padding.CORPORA:
        tokenized = padding.tokenized(corpora, corpus, padding.MODELS["t5"] | {"add_characters": False}, pairs=2048)
        rows += padding.compare(*tokenized, epochs=2, packed=True)
    for size, chips, ours, peer in rows:
        assert ours.padding < 0.2 < peer.padding and ours.shapes <= 4, (size, chips)
    # Not in each case: on four chips the peer pads nearly all of SAMSum's batches of 64 to its one widest shape.
    assert sum(ours.shapes for *_, ours, _ in rows) <= sum(peer.shapes for *_, peer in rows)
