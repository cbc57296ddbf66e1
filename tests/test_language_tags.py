"""Multilingual models get each direction's own tags."""

import io

import pytest
import torch
from helpers import CPU, command, model_and_recipe
from small_tokenizers import save_model, write_corpus
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from raybench.errors import BadSpec
from raybench.models import registry as models
from raybench.training.shapes import BatchShape, filled_sources, filled_targets
from raybench.training.trainer import Trainer

SIDES = {"en": ["the door"], "de": ["die Tür"], "fr": ["la porte"]}
TAGS = {
    "nllb": ("eng_Latn", "deu_Latn", "fra_Latn"),
    "m2m100": ("en", "de", "fr"),
    "mbart": ("en_XX", "de_DE", "fr_XX"),
    "mbart50": ("en_XX", "de_DE", "fr_XX"),
    "marian": (None, ">>deu<<", ">>fra<<"),
}


def model_for(tmp_path, kind, sides=SIDES, changes=()):
    model = {"family": "seq2seq", "pretrained": save_model(tmp_path / "start", kind), "dropout": 0}
    overrides = {"data": write_corpus(tmp_path / "corpus", **sides), "model": model, "generate.max_new_tokens": 12}
    return model_and_recipe(overrides | {"optimizers.adam.fixed.lr": 0.003, "train.steps": 150} | dict(changes))


@pytest.mark.parametrize("kind", TAGS)
def test_each_direction_is_trained_decoded_and_saved_under_its_own_tags(kind, tmp_path, monkeypatch):
    model_and_data, recipe = model_for(tmp_path, kind)
    english, *tags = TAGS[kind]
    for example, tag, [target] in zip(model_and_data.examples["train"], tags, [SIDES["de"], SIDES["fr"]], strict=True):
        if kind == "marian":
            expected = AutoTokenizer.from_pretrained(tmp_path / "start")(f"{tag} the door", text_target=target)
        else:
            tokenizer = AutoTokenizer.from_pretrained(tmp_path / "start", src_lang=english, tgt_lang=tag)
            expected = tokenizer("the door", text_target=target)
        assert example == (expected["input_ids"], expected["labels"])

    Trainer(model_and_data, recipe).train(150)
    outputs = model_and_data.score("test", recipe.metrics, recipe.generate)[1]
    assert [output.text for output in outputs] == ["die Tür", "la porte"]

    saved = tmp_path / "saved"
    models.save(model_and_data.model, recipe.model, recipe.generate, model_and_data.dataset.directions, saved)
    for language in ("fr", "de"):
        monkeypatch.setattr("sys.stdin", io.StringIO("the door\n"))
        assert command("generate", saved, "--target", language).out.splitlines() == SIDES[language]
    plain, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(saved), AutoTokenizer.from_pretrained(saved)
    inputs = tokenizer([">>deu<< the door" if kind == "marian" else "the door"], return_tensors="pt")
    assert tokenizer.batch_decode(plain.generate(**inputs), skip_special_tokens=True) == ["die Tür"]


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("nllb", {"model.tokenizer.tgt_lang": "de"}, "no language tag 'de'. Write deu_Latn"),
        ("nllb", {"model.tokenizer.tgt_lang": "deu_Latn"}, "deu_Latn is not the tag of fr, which is fra_Latn"),
        ("mbart50", {"model.tokenizer.src_lang": "en"}, "src_lang: .* Write en_XX"),
        ("m2m100", {"model.tokenizer.src_lang": "zz"}, "unknown language tag 'zz'"),
        ("marian", {"data.prefix": ">>de<< "}, "data.prefix: .* Write deu"),
    ],
)
def test_a_wrong_tag_is_refused(kind, changes, message, tmp_path):
    with pytest.raises(BadSpec, match=message):
        model_for(tmp_path, kind, changes=changes)


def test_a_language_that_the_model_lacks_needs_a_stand_in(tmp_path):
    sides = {"en": ["the door"], "da": ["døren"]}
    with pytest.raises(BadSpec, match="no tag for the language da"):
        model_for(tmp_path, "mbart", sides)
    (tmp_path / "again").mkdir()
    model_and_data, _ = model_for(tmp_path / "again", "mbart", sides, {"model.tokenizer.tgt_lang": "de_DE"})
    assert (
        model_and_data.model.tokenizer.convert_ids_to_tokens(model_and_data.examples["train"][0].target[-1]) == "de_DE"
    )


@pytest.mark.parametrize(
    ("language", "text", "tag"),
    [("zh", "这扇门开着", "zho_Hans"), ("zh", "這扇門開著", "zho_Hant"), ("ar", "الباب", "arb_Arab")],
)
def test_the_texts_script_chooses_among_a_languages_tags(language, text, tag, tmp_path):
    model_and_data, _ = model_for(tmp_path, "nllb", {"en": ["the door"], language: [text]})
    assert model_and_data.model.tokenizer.convert_ids_to_tokens(model_and_data.examples["train"][0].target[0]) == tag


def test_filler_rows_add_nothing_to_mbarts_loss(tmp_path):
    model_and_data, _ = model_for(tmp_path, "mbart")
    examples, shape = list(model_and_data.examples["train"]), BatchShape(4, 16, 16)
    sources, targets = zip(*examples, strict=True)
    filled = model_and_data.model.loss(filled_sources(sources, shape), filled_targets(targets, shape))
    torch.testing.assert_close(filled, model_and_data.model.loss(*CPU.pad(examples)))
