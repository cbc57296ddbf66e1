"""A model that can't fit is refused, and one that fits only with gradient checkpointing trains."""

import json
import shutil

import pytest
import torch
import transformers
from helpers import command, model_and_recipe, weights

from raybench.engine import memory_checks
from raybench.errors import BadSpec
from raybench.executors.layout import Machine, Node, SlotLayout
from raybench.training import checkpoints, footprint, memory
from raybench.training.footprint import LIBRARY_BYTES, Footprint, ModelSize
from raybench.training.trainer import Trainer

BILLION = 10**9
WHOLE = Footprint(ModelSize(BILLION, BILLION, restored=BILLION), "adam", 2.01)
ADAPTED = Footprint(ModelSize(BILLION, BILLION // 100, merged=BILLION // 2), "adam", 2.01)


def check(needed, node, device="cpu", slots=1, slots_per_gpu=1):
    memory_checks.check(needed, SlotLayout(device, slots, 1, 1, slots_per_gpu), Machine("it", [node]))


def test_the_refusal_names_only_what_would_be_enough():
    check(WHOLE, Node(4, memory=24.4e9))
    check(ADAPTED, Node(4, memory=6.5e9))
    parts = "4 GB for the weights, 4 GB for gradients, 8 GB for the state of adam, 8 GB for copies"
    with pytest.raises(BadSpec, match=rf"^model: .* 24.3 GB .*{parts}.* Use model.lora, adafactor or sgd in place"):
        check(WHOLE, Node(4, memory=24e9))
    with pytest.raises(BadSpec, match=r"Use model.lora, a smaller model"):
        check(WHOLE, Node(4, memory=16e9))
    with pytest.raises(BadSpec, match="Use a smaller model"):
        check(WHOLE, Node(4, memory=4e9))
    with pytest.raises(BadSpec, match=r"^resources.slots: .*Each of 3 slots .* at most 2"):
        check(WHOLE, Node(4, memory=50e9), slots=3)


def test_a_card_holds_no_copies():
    node = Node(8, gpus=1, memory=30e9, gpu_memory=17e9)
    check(WHOLE, node, "cuda")
    check(ADAPTED, node, "cuda", slots=4, slots_per_gpu=4)
    with pytest.raises(BadSpec, match=r"^resources.slots_per_gpu: .* 16 GB .* at most 1"):
        check(WHOLE, node, "cuda", slots=2, slots_per_gpu=2)
    with pytest.raises(BadSpec, match=r"A card has 15 GB. Use model.lora"):
        check(WHOLE, node._replace(gpu_memory=15e9), "cuda")


def test_a_model_that_is_too_large_is_refused_before_its_weights_are_read(tiny_t5, tmp_path):
    folder = shutil.copytree(tiny_t5, tmp_path / "huge", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text()) | {"d_model": 2**16, "d_ff": 2**24}
    (folder / "config.json").write_text(json.dumps(config))
    for arguments in (["train"], ["run", "--out", tmp_path / "out"]):
        refused = command(*arguments, "quickstart", f"--set=model.pretrained={folder}")
        assert refused.status == 2 and "17,592 GB for the weights" in refused.err
    listed = {"model": [{"name": path.name, "pretrained": str(path)} for path in (tiny_t5, folder)]}
    (tmp_path / "spec.yaml").write_text(json.dumps(listed))
    assert "model.1: it needs" in command("run", tmp_path / "spec.yaml", "--dry-run", "--out", tmp_path / "out").err


@pytest.fixture(scope="module")
def deep_t5(tiny_t5, tmp_path_factory):
    folder = shutil.copytree(tiny_t5, tmp_path_factory.mktemp("deep") / "t5")
    config = transformers.AutoConfig.from_pretrained(folder, num_layers=4, num_decoder_layers=4)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("lora", [None, {"rank": 2, "dropout": 0.1}])
def test_gradient_checkpointing_fits_a_training_in_and_changes_no_weight(lora, deep_t5, monkeypatch, caplog):
    loaded, recipe = model_and_recipe({"model": {"pretrained": deep_t5, "lora": lora}, "train.batch_size": 1})
    roomy = Trainer(loaded, recipe)
    roomy.train(2)
    expected = weights(loaded.model)
    assert "gradient checkpointing" not in caplog.text

    needed = Footprint(ModelSize.of(loaded.model), "adam", 2)
    held = [*loaded.model.parameters(), *(weight.grad for weight in roomy.parameters)]
    held += [tensor for tensor in checkpoints.flatten(roomy.optimizer.state_dict())[1].values() if tensor.dim()]
    assert needed.on_device == sum(tensor.nbytes for tensor in held)

    def allow(activation_bytes):
        fixed = LIBRARY_BYTES + needed.on_host(on_cpu=True) - 4 * needed.size.merged
        monkeypatch.setattr(footprint, "machine_memory", lambda: fixed + activation_bytes * memory.PEAK_PER_SAVED_BYTE)

    allow(40_000)
    Trainer(loaded, recipe).train(2)
    assert "gradient checkpointing" in caplog.text
    assert torch.equal(weights(loaded.model), expected)

    monkeypatch.setattr(loaded.model, "set_gradient_checkpointing", lambda enabled: False)
    loaded.model.network.activation_checkpointing_disable()
    with pytest.raises(BadSpec, match=r"training on one example .* Lower model.max_source_tokens"):
        Trainer(loaded, recipe).train(2)


def test_a_cpu_that_is_short_of_memory_takes_smaller_micro_batches(monkeypatch, caplog):
    loaded, recipe = model_and_recipe({"model.dropout": 0, "optimizers": "sgd", "train.batch_size": 64})
    Trainer(loaded, recipe).train(1)
    expected = [weight.grad for weight in loaded.model.trainable()]
    monkeypatch.setattr(footprint, "machine_memory", lambda: LIBRARY_BYTES + 500_000)
    Trainer(loaded, recipe).train(1)
    assert "Micro-batches now have at most" in caplog.text and "gradient checkpointing" not in caplog.text
    torch.testing.assert_close([weight.grad for weight in loaded.model.trainable()], expected)
