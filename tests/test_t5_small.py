"""The real google-t5/t5-small, which is downloaded once."""

import io
import json

import pytest
from helpers import command, model_and_recipe

from raybench.training.trainer import Trainer


def test_untrained_t5_small_has_its_known_scores_on_flores(corpora, tmp_path):
    for side, label in (("en", "eng_Latn"), ("de", "deu_Latn")):
        lines = (corpora / f"flores200_dataset/devtest/{label}.devtest").read_text("utf-8").splitlines(keepends=True)
        for split, part in (("test", lines[:100]), ("dev", lines[100:101]), ("train", lines[101:102])):
            (tmp_path / f"{split}.{side}").write_text("".join(part), "utf-8")
    settings = [
        f"data.path={tmp_path}",
        "data.source=en",
        "data.target=de",
        "train.steps=0",
        "resources.threads=1",  # the other core runs other tests
        "generate.max_new_tokens=128",
    ]
    test = json.loads(command("train", "t5-small", "--json", *(f"--set={s}" for s in settings)).out)["test"]
    assert test["loss"] == pytest.approx(0.964, abs=0.0005)
    assert test["bleu"] == pytest.approx(29.0, abs=0.05)


def test_evaluate_and_generate_take_a_hub_models_name(tmp_path, monkeypatch):
    (tmp_path / "a.csv").write_text("en,de\nThe house is wonderful.,Das Haus ist wunderbar.\n", "utf-8")
    sides = ["--source", "en", "--target", "de"]
    scores = command("evaluate", "google-t5/t5-small", "--data", tmp_path, *sides, "--metrics", "chrf", "--json").out
    monkeypatch.setattr("sys.stdin", io.StringIO("\nThe house is wonderful.\n"))
    assert command("generate", "google-t5/t5-small", *sides).out == "\nDas Haus ist wunderbar.\n"
    assert json.loads(scores) == {"chrf": 100}


@pytest.mark.parametrize(
    "data",
    [
        {"name": "cnn_dailymail"},
        {"name": "xsum", "splits": {"train": "validation"}},
        {"name": "samsum"},
        {"name": "iwslt2017", "target": "de,fr,ro", "splits": {"train": "dev2010", "test": "tst2010"}},
        {"name": "flores200", "target": "de,fr,ro"},
    ],
    ids=lambda data: data["name"],
)
def test_it_learns_from_each_corpus_of_the_optimizer_study(corpora, data):
    [folder] = corpora.glob(f"{data['name']}*")
    data = data | {"path": folder, "limit": {"train": 1, "validation": 1, "test": 1}}
    model = {"family": "t5", "max_source_tokens": 48, "max_target_tokens": 16, "dropout": 0}
    overrides = {"data": data, "model": model, "optimizers": {"name": "sgd", "fixed": {"lr": 0.003}}}
    model_and_data, recipe = model_and_recipe(overrides)
    training = Trainer(model_and_data, recipe)
    before = model_and_data.loss("train")
    training.train(2)
    assert model_and_data.loss("train") < before
