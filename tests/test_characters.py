"""A pretrained model can write its targets."""

import pytest
import torch
from helpers import model_and_recipe, weights
from small_tokenizers import TEXT, save_model, write_corpus
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from raybench.models import registry as models
from raybench.training.trainer import Trainer

ENGLISH = ["open", "the opening", "a b c", "x is below 5", "one half §", "yes , new ?"]
GERMAN = ["Öffnen", "die Öffnung", "a{b}c ÄÖ", "x < 5", "½m²…", "ja , neu ?"]
KINDS = ["t5", "flan", "mbart", "mbart50", "nllb", "marian"]


def model_for(tmp_path, pretrained, steps=1, **model):
    corpus = tmp_path / f"corpus{len(list(tmp_path.iterdir()))}"
    overrides = {"data": write_corpus(corpus, en=ENGLISH, de=GERMAN), "train.steps": steps, "train.evals": 1}
    overrides |= {"model": {"pretrained": pretrained, "dropout": 0, **model}, "generate.max_new_tokens": 16}
    return model_and_recipe(overrides | {"optimizers.adam.fixed.lr": 0.005})


@pytest.mark.parametrize("kind", KINDS)
def test_every_target_is_spelled_and_nothing_else_changes(kind, tmp_path):
    folder = save_model(tmp_path / "start", kind)
    model_and_data, recipe = model_for(tmp_path, folder)
    model, original = model_and_data.model, model_for(tmp_path, folder, add_characters=False)[0].model
    assert [model.decode(example.target) for example in model_and_data.examples["train"]] == GERMAN
    assert all(model.unknown not in example.source for example in model_and_data.examples["train"])
    assert model.encode_targets([*TEXT, "ﬁn"]) == original.encode_targets([*TEXT, "ﬁn"])
    assert model.fingerprint() == original.fingerprint()

    known = len(original.tokenizer)
    for layer in ("get_input_embeddings", "get_output_embeddings"):
        before, after = (getattr(one.network, layer)().weight for one in (original, model))
        assert torch.equal(before[:known], after[:known])
        assert len(after[known:].unique(dim=0)) == len(after) - known > 2
    assert (model.output_weight is model.network.get_input_embeddings().weight) == (kind != "flan")
    torch.manual_seed(5)
    assert torch.equal(weights(model), weights(models.create(recipe.model, model_and_data.dataset)))
    shapes = models.create(recipe.model, model_and_data.dataset, weights=False)
    assert [p.shape for p in shapes.parameters()] == [p.shape for p in model.parameters()]

    models.save(model, recipe.model, recipe.generate, model_and_data.dataset.directions, tmp_path / "saved")
    plain = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "saved")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert torch.equal(plain.get_output_embeddings().weight, model.output_weight)
    assert tokenizer(text_target=GERMAN).input_ids == model.encode_targets(GERMAN)
    assert tokenizer.batch_decode(model.encode_targets(GERMAN), skip_special_tokens=True) == GERMAN


@pytest.mark.parametrize("kind", ["t5", "flan"])
def test_a_model_that_has_learnt_its_targets_writes_them_exactly(kind, tmp_path):
    model_and_data, recipe = model_for(tmp_path, save_model(tmp_path / "start", kind), steps=400)
    Trainer(model_and_data, recipe).train(400)
    assert [output.text for output in model_and_data.score("test", recipe.metrics, recipe.generate)[1]] == GERMAN


def test_what_cannot_be_written_is_marked_unless_outputs_are_cleaned_up(tmp_path):
    folder = save_model(tmp_path / "start", "t5")
    for clean_up, expected in {False: "die ⁇ffnung , ja ?", True: "die ffnung, ja?"}.items():
        model = model_for(tmp_path, folder, add_characters=False, clean_up_outputs=clean_up)[0].model
        assert model.decode(model.encode_targets(["die Öffnung , ja ?"])[0]) == expected


def test_only_the_training_split_adds_characters_and_tokens_follow_it(tmp_path):
    model = {"pretrained": save_model(tmp_path / "start", "t5")}
    for name, trained, expected in (("one", "Öl", "Öl ⁇ra"), ("other", "Ära", "⁇l Ära")):
        data = write_corpus(tmp_path / name, en=["oil era"], de=["Öl Ära"])
        (tmp_path / name / "train.de").write_text(trained, "utf-8")
        model_and_data, _ = model_and_recipe({"data": data, "model": model})
        assert model_and_data.model.decode(model_and_data.examples["test"][0].target) == expected
