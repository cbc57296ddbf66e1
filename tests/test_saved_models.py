"""`generate` and `evaluate` on saved models, whole and damaged."""

import io
import json
import re
import shutil
import unicodedata
from pathlib import Path

import pytest
from helpers import command, model_and_recipe
from small_tokenizers import save_model, write_corpus

from raybench.models import registry as models
from raybench.training.trainer import Trainer

# Cut at the model's limit, the first two sources are one, and so get one output.
ENGLISH = ["the fox the fox the fox " + "dog " * 40, "the fox the fox the fox " + "lazy " * 40, "schöne", "over"]
GERMAN = ["ja , Öl .", "ja , Öl .", "die Tür " * 9 + "ist", "offen"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Each family's folder, and its outputs as they were scored."""
    folder, found = tmp_path_factory.mktemp("saved"), {}
    data = write_corpus(folder / "corpus", en=ENGLISH, de=GERMAN) | {"prefix": ""}
    families = {
        "t5": {"pretrained": save_model(folder / "start", "t5"), "max_source_tokens": 10, "dropout": 0},
        "lstm": {"family": "lstm", "units": 8, "layers": 1, "encoder": "uni"},
    }
    for family, model in families.items():
        overrides = {"data": data, "model": model, "train.steps": 3000, "optimizers.adam.fixed.lr": 0.003}
        model_and_data, recipe = model_and_recipe(overrides | {"generate.max_new_tokens": 12})
        trainer = Trainer(model_and_data, recipe)
        trainer.train(1)
        # How many steps it takes to learn the targets depends on the CPU's rounding.
        while family == "t5" and trainer.step < recipe.steps and model_and_data.loss("train") > 0.08:
            trainer.train(trainer.step + 50)
        models.save(
            model_and_data.model, recipe.model, recipe.generate, model_and_data.dataset.directions, folder / family
        )
        found[family] = folder / family, model_and_data.score("test", recipe.metrics, recipe.generate)[1]
    return found


def generate(monkeypatch, folder, lines, *flags):
    monkeypatch.setattr("sys.stdin", io.StringIO("\n".join(lines)))
    return command("generate", folder, *flags)


def test_the_manuals_snippet_gives_the_outputs_that_were_scored(saved, capsys):
    folder, scored = saved["t5"]
    manual = (Path(__file__).parent.parent / "docs/results.md").read_text("utf-8")
    [code, *_] = re.findall(r"```python\n(.*?)```", manual, re.S)
    code = code.replace("results/tickets/models/corpus-en-de", str(folder))
    capsys.readouterr()
    for source in ENGLISH:
        exec(code.replace("The dog sees a cat.", source.strip()), {})
    assert capsys.readouterr().out.splitlines() == [output.text for output in scored]
    assert scored[0].text == GERMAN[0] and scored[2].capped


def test_generate_names_the_lines_that_were_cut(saved, monkeypatch):
    outcome = generate(monkeypatch, saved["t5"][0], ["", *ENGLISH])
    assert outcome.out.splitlines() == ["", *(output.text for output in saved["t5"][1])]
    assert "input of lines 2, 3 was cut" in outcome.err
    assert "output of line 4 was cut" in outcome.err
    assert generate(monkeypatch, saved["t5"][0], ["over"]) == (0, "offen\n", "")


def test_generate_reads_decomposed_letters_as_composed_ones(saved, monkeypatch):
    sampled = "--set=generate.method=sample"  # its draws are seeded by the source's tokens
    lines = ["schöne", unicodedata.normalize("NFD", "schöne"), "schone"]
    composed, decomposed, other = generate(monkeypatch, saved["lstm"][0], lines, sampled).out.splitlines()
    assert composed == decomposed != other


def test_a_model_from_before_clean_up_was_a_key_decodes_as_it_was_scored(saved, tmp_path, monkeypatch):
    folder = shutil.copytree(saved["t5"][0], tmp_path / "model")
    card, settings = (json.loads((folder / name).read_text()) for name in ("raybench.json", "tokenizer_config.json"))
    del card["model"]["clean_up_outputs"], card["model"]["add_characters"]
    (folder / "raybench.json").write_text(json.dumps(card))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"clean_up_tokenization_spaces": True}))
    assert generate(monkeypatch, folder, ENGLISH[:1]).out == "ja, Öl.\n"
    assert generate(monkeypatch, folder, ENGLISH[:1], "--set=model.clean_up_outputs=false").out == "ja , Öl .\n"


@pytest.mark.parametrize("damage", ["torn", "empty", "missing", "other"])
@pytest.mark.parametrize("family", ["t5", "lstm"])
def test_a_damaged_file_gets_a_message_or_changes_nothing(saved, family, damage, tmp_path, monkeypatch):
    original, scored = saved[family]
    for file in original.iterdir():
        folder = shutil.copytree(original, tmp_path / file.name.replace(".", "_"))
        content = file.read_bytes()
        if damage == "missing":
            (folder / file.name).unlink()
        else:
            damaged = {"torn": content[: len(content) // 2], "empty": b"", "other": b"[1]"}
            (folder / file.name).write_bytes(damaged[damage])
        outcome = generate(monkeypatch, folder, ENGLISH[-1:])
        if outcome.status == 0:
            assert outcome.out.strip() == scored[-1].text, file.name
        else:
            assert outcome.status == 2 and str(folder) in outcome.err, file.name
            assert damage != "torn" or file.name in outcome.err or "damaged weights" in outcome.err
