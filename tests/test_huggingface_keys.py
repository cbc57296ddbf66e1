"""Keys that people know from transformers are answered with ours."""

import re

import pytest

import raybench
from raybench.cli.arguments import parser
from raybench.spec import huggingface_keys, loading


@pytest.mark.parametrize(
    ("key", "ours"),
    [
        ("learning_rate", "fixed: {lr"),
        ("train.learning_rate", "fixed: {lr"),
        ("train.lr", "fixed: {lr"),
        ("optimizers.learning_rate", "fixed: {lr"),
        ("optimizers.adam.learning_rate", "fixed: {lr"),
        ("optimizers.adam.fixed.learning_rate", "fixed: {lr"),
        ("optimizers.adam.fixed.adam_beta2", "`beta2`"),
        ("search.space.learning_rate.choice", "search.space.lr"),
        ("optimizers.adam.space.train.gradient_accumulation_steps.choice", "train.batch_size"),
        ("train.gradient_accumulation_steps", "train.batch_size"),
        ("train.weight_decay", "`fixed`"),
        ("tracking.report_to", "callbacks"),
        ("seed", "`seeds`"),
        ("generate.num_beams", "generate.beam_width"),
        ("model.model_name_or_path", "model.pretrained"),
        ("train.no_repeat_ngram_size", "generate.no_repeat_ngram_size"),
    ],
)
def test_wherever_a_key_is_put_ours_is_named(key, ours):
    with pytest.raises(raybench.BadInput, match=re.escape(ours)):
        raybench.Experiment(**loading.to_document(loading.load({}, {key: 1})))


def test_a_flag_is_answered_too(capsys):
    with pytest.raises(SystemExit):
        parser().parse_args(["train", "quickstart", "--num_train_epochs=3"])
    assert "train.epochs" in capsys.readouterr().err


def test_every_key_that_the_advice_names_exists():
    document = loading.to_document(loading.load({"model": {"pretrained": "any"}}))
    named = set(
        re.findall(r"\b((?:data|model|train|search|generate|resources|tracking)\.\w+)", str(huggingface_keys._ADVICE))
    )
    document["data"] = document["data"][0]
    assert len(named) > 20 and not [key for key in named if key.split(".")[1] not in document[key.split(".")[0]]]
