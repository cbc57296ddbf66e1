"""LoRA on the seq2seq family, against plain transformers and peft."""

import copy
import json
import shutil

import peft
import pytest
import torch
import transformers
from helpers import CPU, TINY, model_and_recipe, run_in_process, save_tiny_model, weights
from small_models import trained
from small_tokenizers import save_model, write_corpus

from raybench.errors import BadInput
from raybench.models import lora
from raybench.models import registry as models
from raybench.optimizers.registry import OPTIMIZERS
from raybench.spec import loading
from raybench.training import checkpoints
from raybench.training.trainer import Trainer


def section(folder, **adapter):
    return {"pretrained": str(folder), "dropout": 0, "lora": {"rank": 4, "alpha": 6} | adapter}


def plain_inputs(folder, pairs, prefix=""):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer([prefix + pair.source for pair in pairs], padding=True, return_tensors="pt")
    labels = tokenizer([pair.target for pair in pairs], padding=True, return_tensors="pt").input_ids
    inputs = {key: inputs[key] for key in ("input_ids", "attention_mask")}
    return tokenizer, inputs, labels.masked_fill(labels == tokenizer.pad_token_id, -100)


@pytest.mark.parametrize(("kind", "modules"), [("t5", "all-linear"), ("t5", ["q", "wo"]), ("bart", "all-linear")])
def test_loss_gradients_and_outputs_are_those_of_plain_peft_and_of_the_merged_model(kind, modules, tmp_path):
    base = save_tiny_model(tmp_path / "base", kind)
    loaded, recipe = trained(section(base, modules=modules), steps=15)
    model = loaded.model
    assert model._packs_loss == (kind == "t5")
    models.save(model, recipe.model, recipe.generate, [], tmp_path / "saved")
    untrained = transformers.AutoModelForSeq2SeqLM.from_pretrained(base)
    settings = peft.LoraConfig(r=4, lora_alpha=6, target_modules=modules, task_type="SEQ_2_SEQ_LM")
    expected_count, _ = peft.get_peft_model(copy.deepcopy(untrained), settings).get_nb_trainable_parameters()
    assert sum(weight.numel() for weight in model.trainable()) == expected_count

    adapter = tmp_path / "saved" / "adapter"
    assert json.loads((adapter / "adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
    adapted = peft.PeftModel.from_pretrained(copy.deepcopy(untrained), adapter, is_trainable=True).eval()
    merged = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "saved")
    prefix = "translate English to German: " if kind == "t5" else ""
    tokenizer, inputs, labels = plain_inputs(base, list(loaded.dataset.splits["test"]), prefix)

    model.zero_grad()
    ours = model.loss(*CPU.pad(loaded.examples["test"][:])) / (labels != -100).sum()
    theirs = adapted(**inputs, labels=labels).loss
    assert ours.item() == pytest.approx(theirs.item(), rel=1e-5)
    assert ours.item() == pytest.approx(merged(**inputs, labels=labels).loss.item(), rel=1e-5)
    assert ours.item() < untrained(**inputs, labels=labels).loss.item() - 0.05
    (ours + theirs).backward()
    gradients = {name: weight.grad for name, weight in adapted.base_model.model.named_parameters()}
    for name, weight in model.network.named_parameters():
        assert (weight.grad is not None) == (".lora_" in name)
        torch.testing.assert_close(weight.grad, gradients[name], rtol=1e-3, atol=1e-6)

    outputs = [output.text for output in loaded.score("test", recipe.metrics, recipe.generate)[1]]
    assert any(outputs)
    for plain in (adapted.get_base_model(), merged):
        plain.generation_config = merged.generation_config
        assert outputs == tokenizer.batch_decode(plain.generate(**inputs), skip_special_tokens=True)


def test_the_fast_projection_drops_out_only_the_adapters_input_and_only_in_training(tiny_t5):
    model = model_and_recipe({"model": section(tiny_t5, dropout=0.5)})[0].model
    layer = model.network.encoder.block[0].layer[0].SelfAttention.q
    inputs = torch.randn(2, 4000, 16)
    assert torch.allclose(lora.project(layer.train(), inputs), layer.base_layer(inputs), atol=1e-6)  # B is 0
    torch.nn.init.normal_(layer.lora_B["default"].weight)
    exact = layer.eval()(inputs)
    torch.testing.assert_close(lora.project(layer, inputs), exact)
    ours, theirs = lora.project(layer.train(), inputs) - exact, layer(inputs) - exact
    assert ours.std().item() == pytest.approx(theirs.std().item(), rel=0.05)


def test_an_adapter_that_peft_has_switched_off_leaves_the_fast_path(tiny_t5):
    model = model_and_recipe({"model": section(tiny_t5)})[0].model
    model.network.encoder.block[0].layer[0].SelfAttention.q.enable_adapters(False)
    assert not model._can_pack


def test_a_trial_follows_its_seed_whatever_trial_ran_before_it(tiny_t5, tmp_path):
    fresh, recipe = model_and_recipe({"model": section(tiny_t5, dropout=0.1)})
    Trainer(fresh, recipe).train(3)
    used, other = trained(section(tiny_t5, rank=2, modules="q,v"), steps=3)
    models.save(used.model, other.model, other.generate, [], tmp_path)
    frozen = used.model.output_weight
    assert used.switch_to(recipe.model)
    assert used.model.output_weight is frozen
    Trainer(used, recipe).train(3)
    assert torch.equal(weights(used.model), weights(fresh.model))

    starts = [weights(Trainer(used, recipe.model_copy(update={"seed": seed})).model) for seed in (1, 2, 1)]
    assert torch.equal(starts[0], starts[2]) and not torch.equal(starts[0], starts[1])
    whole, _ = model_and_recipe({"model": {"pretrained": str(tiny_t5)}})
    assert used.model.fingerprint() == whole.model.fingerprint()
    assert not used.switch_to(recipe.model.with_values({"dropout": 0.3}))
    assert not used.switch_to(whole.spec)


@pytest.fixture(scope="module")
def adapted(tiny_t5):
    return model_and_recipe({"model": section(tiny_t5, modules="q,wi")})


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_trains_it_and_resumes_from_a_checkpoint_of_the_adapter_alone(name, adapted, tmp_path):
    loaded, recipe = adapted
    recipe = recipe.model_copy(update={"optimizer": name, "hyperparameters": OPTIMIZERS[name].defaults})
    unbroken = Trainer(loaded, recipe)
    start = weights(loaded.model)
    unbroken.train(2)
    checkpoints.save(unbroken.state_dict(), tmp_path / "checkpoint")
    unbroken.train(3)
    expected = weights(loaded.model)
    assert expected.isfinite().all() and not torch.equal(expected, start)

    state = checkpoints.load(tmp_path / "checkpoint")
    assert len(state["weights"]) == 10 and all(".lora_" in name for name in state["weights"])
    resumed = Trainer(loaded, recipe)
    resumed.load_state_dict(state)
    resumed.train(3)
    assert torch.equal(weights(loaded.model), expected)


def test_its_keys_are_searched_on_weights_that_are_loaded_once(tiny_t5, tmp_path, monkeypatch):
    created = []
    create = models.create
    monkeypatch.setattr(
        models, "create", lambda *given, weights=True: created.append(weights) or create(*given, weights=weights)
    )
    space = {
        "model.lora.rank": {"choice": [2, 4]},
        "model.lora.alpha": {"log": [4, 16]},
        "model.lora.dropout": {"linear": [0, 0.1]},
        "model.lora.modules": {"choice": ["q,v", "all-linear"]},
    }
    changes = {"modes": "full", "strategies": "random", "search.space": space, "train.steps": 2, "train.evals": 1}
    before_training = []
    results = run_in_process(
        tmp_path,
        {"model": {"pretrained": str(tiny_t5)}, "search.budget": 5} | changes,
        hear=lambda job, update: before_training.append(sum(created)),
    )
    assert {trial.status for trial in results.trials} == {"completed"}
    assert all(len({trial.params[key] for trial in results.trials}) > 1 for key in space)
    assert sum(created) - before_training[0] == 1
    saved = tmp_path / "models" / "synthetic-en-de"
    settings = json.loads((saved / "adapter" / "adapter_config.json").read_text())
    winner = results.searches[-1].params
    assert (settings["r"], settings["lora_alpha"]) == (winner["model.lora.rank"], winner["model.lora.alpha"])
    shutil.rmtree(saved / "adapter")
    assert models.load(saved)[0].adapter is None


def test_the_section_as_people_write_it(tiny_t5):
    def model(adapter):
        return loading.load(TINY, {"model": {"pretrained": str(tiny_t5), "lora": adapter}}).model

    assert model(True) == model({}) != model(False) == model(None)
    assert model(None).identity() == {"add_characters": True, "clean_up_outputs": False}
    assert loading.load({"model": {"family": "t5", "lora": True}}, {"model.lora.rank": 4}).model.lora.rank == 4
    assert model({"modules": ["v", "q"]}) == model({"modules": "q, v"})
    with pytest.raises(BadInput, match=r"model.lora.lora_alpha: .*Use model.lora.alpha"):
        model({"lora_alpha": 8})
    with pytest.raises(BadInput, match=r"model.lora.modules: unknown linear layer 'q_proj'.*k, o, q, v, wi, wo"):
        model_and_recipe({"model": section(tiny_t5, modules="q_proj")})


@pytest.mark.parametrize("kind", ["marian", "nllb", "mbart50", "t5"])
def test_an_adapter_brings_the_embeddings_of_added_characters(kind, tmp_path):
    base = save_model(tmp_path / "base", kind)
    data = write_corpus(tmp_path / "corpus", en=["the door"], de=["die Öse ☃"])
    loaded, recipe = model_and_recipe({"data": data, "model": section(base), "optimizers.adam.fixed.lr": 0.02})
    Trainer(loaded, recipe).train(2)
    assert loaded.model.has_new_embeddings
    models.save(loaded.model, recipe.model, recipe.generate, [], tmp_path / "saved")

    merged = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "saved")
    untrained = transformers.AutoModelForSeq2SeqLM.from_pretrained(base)
    untrained.resize_token_embeddings(merged.config.vocab_size, mean_resizing=False)
    adapted = peft.PeftModel.from_pretrained(untrained, tmp_path / "saved" / "adapter")
    [example] = loaded.examples["test"]
    inputs = {"input_ids": torch.tensor([example.source]), "labels": torch.tensor([example.target])}
    for plain in (merged, adapted):
        assert plain(**inputs).loss.item() == pytest.approx(loaded.loss("test"), rel=1e-5)
