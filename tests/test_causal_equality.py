"""The family `causal` against plain transformers and peft, with and without its fast paths."""

import logging

import pytest
import torch
import transformers
from causal_helpers import PAIRS, decode, open_model, plain_model, plain_texts, section
from helpers import CPU, model_and_recipe
from small_causal import save_causal

from raybench.fast_paths import record, turned_off, with_gradients
from raybench.models.contract import Example
from raybench.models.cpu.dropout import dropout
from raybench.models.families.causal import checks, packed
from raybench.models.families.causal.steppers import CachedStepper
from raybench.spec.model import Generate

# For a model of real size. In fp32, transformers' own gradients for distilgpt2 are over 1e-3 from those in fp64.
BRIEFLY = {"pairs": PAIRS[:2], "new_tokens": 3, "also_without_fast_paths": False, "error": 5e-3}


@pytest.fixture(scope="module")
def folders(tmp_path_factory, tiny_llama):
    return {"gpt2": save_causal(tmp_path_factory.mktemp("gpt2"), "gpt2"), "llama": tiny_llama}


def assert_equals_plain(model, plain, tokenizer, pairs=PAIRS, new_tokens=6, also_without_fast_paths=True, error=1e-3):
    """Compares the loss, the gradients, and the greedy outputs of a batch with those of each text by itself."""
    plain.eval()
    expected_loss, expected_outputs = 0, []
    for source, target in pairs:
        prompt, whole = plain_texts(tokenizer, source, target)
        labels = torch.tensor([[-100] * len(prompt) + whole[len(prompt) :]])
        expected_loss += plain(input_ids=torch.tensor([whole]), labels=labels).loss * (len(whole) - len(prompt))
        settings = {"do_sample": False, "max_new_tokens": new_tokens, "eos_token_id": whole[-1], "pad_token_id": 0}
        inputs = {"input_ids": torch.tensor([prompt]), "attention_mask": torch.ones(1, len(prompt), dtype=torch.long)}
        output = plain.generate(**inputs, **settings)[0, len(prompt) :].tolist()
        expected_outputs.append([token for token in output if token != whole[-1]])
    trained_weights = [weight for weight in plain.parameters() if weight.requires_grad]
    expected_gradients = torch.autograd.grad(expected_loss, trained_weights)

    sources, targets = map(list, zip(*pairs, strict=True))
    source, target = CPU.pad(list(map(Example, model.encode_sources(sources), model.encode_targets(targets))))
    for fast_paths in {model.fast_paths, checks.FastPaths()} if also_without_fast_paths else [model.fast_paths]:
        model.fast_paths = fast_paths
        loss = model.loss(source, target)
        assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-5)
        for found, expected in zip(torch.autograd.grad(loss, model.trainable()), expected_gradients, strict=True):
            assert (found - expected).abs().max() <= error * expected.abs().max() + 1e-5
        outputs = decode(model, source, Generate(max_new_tokens=new_tokens))
        assert [output.ids for output in outputs] == expected_outputs


# Granite scales its logits and Gemma caps them. Mistral's window is shorter than the texts. BLOOM has no positions,
# and Mamba no attention.
@pytest.mark.parametrize(
    ("kind", "packing", "fused_output"),
    [
        ("gpt2", True, True),
        ("llama", True, True),
        ("granite", True, False),
        ("gemma3_text", True, False),
        ("mistral", True, True),
        ("bloom", False, True),
        ("mamba", False, True),
    ],
)
def test_loss_gradients_and_outputs_equal_plain_transformers(kind, packing, fused_output, tmp_path):
    model = open_model(save_causal(tmp_path, kind))
    assert model.fast_paths == (packing, fused_output, True)
    assert_equals_plain(model, *plain_model(tmp_path))


def with_the_same_adapter(model, plain):
    import peft

    settings = peft.LoraConfig(r=4, lora_alpha=8, target_modules="all-linear", task_type="CAUSAL_LM")
    settings.fan_in_fan_out = plain.config.model_type == "gpt2"
    plain = peft.get_peft_model(plain, settings)
    torch.manual_seed(0)
    theirs = [weight for weight in plain.parameters() if weight.requires_grad]
    for one, other in zip(model.trainable(), theirs, strict=True):
        other.detach().copy_(one.detach().normal_(std=0.03))  # B starts at 0, which would hide A's gradient
    return plain


@pytest.mark.parametrize("kind", ["llama", "distilgpt2"])
def test_an_adapter_equals_plain_peft(kind, folders):
    name = folders.get(kind, "distilbert/distilgpt2")
    model = open_model(name, lora={"rank": 4, "alpha": 8})
    plain, tokenizer = plain_model(name)
    assert_equals_plain(model, with_the_same_adapter(model, plain), tokenizer, **BRIEFLY)


def test_distilgpt2_equals_plain_transformers():
    name = "distilbert/distilgpt2"
    assert_equals_plain(open_model(name), *plain_model(name), **BRIEFLY)


def test_the_output_layer_sees_only_the_targets_positions(folders):
    model_and_data, _ = model_and_recipe({"model": section(folders["llama"])})
    model = model_and_data.model
    source, target = CPU.pad(model_and_data.examples["test"])
    seen = []
    model.network.lm_head.register_forward_hook(lambda layer, inputs, logits: seen.append(logits.shape[:2].numel()))
    for model.fast_paths in (checks.FastPaths(packing=True), checks.FastPaths()):
        model.loss(source, target)
    assert seen == [target.mask.sum(), target.mask.numel()]


def test_packed_attention_with_dropout_equals_the_formula():
    inputs = queries, keys, values = [torch.randn(1, 3, 6, 4, requires_grad=True) for _ in range(3)]
    torch.manual_seed(0)
    scores = (0.7 * queries @ keys.mT).masked_fill(torch.ones(6, 6).triu(1).bool(), -torch.inf)
    expected = dropout(scores.softmax(3), 0.25) @ values
    torch.manual_seed(0)
    found = packed._causal_attention(queries, keys, values, 0.25, 0.7)
    torch.testing.assert_close(with_gradients(found, inputs), with_gradients(expected, inputs))


def test_packing_keeps_each_kind_of_dropout(folders):
    model = open_model(folders["gpt2"])
    source, target = CPU.pad([Example([5, 6, 7], [8, 9, 0])])
    dropouts = [module for module in model.train().modules() if isinstance(module, torch.nn.Dropout)]
    for active in (None, *dropouts):
        for module in dropouts:
            module.p = 0.5 * (module is active)
        assert (model.loss(source, target) == model.loss(source, target)) == (active is None)


def test_gradient_checkpointing_gives_the_same_gradients(folders):
    model = open_model(folders["llama"], lora=True).train()
    source, target = CPU.pad([Example([5, 6, 7], [8, 9, 4]), Example([5], [4])])
    expected = with_gradients(model.loss(source, target), model.trainable())
    assert model.set_gradient_checkpointing(True)
    found = with_gradients(model.loss(source, target), model.trainable())
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_the_cache_can_be_turned_off(folders):
    model = open_model(folders["llama"])
    source, _ = CPU.pad([Example([5, 6, 7], [4]), Example([5], [4])])
    settings = Generate(max_new_tokens=4)
    expected = decode(model, source, settings)
    assert isinstance(model.stepper(source, settings), CachedStepper)
    with turned_off("decoding llama with a cache"):
        assert not isinstance(model.stepper(source, settings), CachedStepper)
        assert decode(model, source, settings) == expected


def test_a_fast_path_that_is_wrong_is_not_taken(folders, monkeypatch, caplog):
    monkeypatch.setattr(checks, "_known", {})
    monkeypatch.setattr(packed, "_causal_attention", lambda queries, keys, values, *_: values)
    monkeypatch.setattr(transformers.DynamicCache, "reorder_cache", lambda cache, rows: None)
    with caplog.at_level(logging.WARNING, "raybench"):
        model = open_model(folders["llama"])
    assert not model.fast_paths.packing and not model.fast_paths.cache
    assert caplog.text.count("failed its self-check") == 2
    off = {status.name for status in record() if not status.on}
    assert off >= {"llama's loss on a CPU", "decoding llama with a cache"}
    assert_equals_plain(model, *plain_model(folders["llama"]))
