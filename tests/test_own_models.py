"""A model family that is the user's own class. Its contract is tested in test_models.py."""

import io
import json
import pickle
import shutil
from pathlib import Path

import pytest
from helpers import TINY, command, model_and_recipe, run_in_process

import raybench
from raybench.engine.plan import make_plan, prepare
from raybench.errors import BadInput
from raybench.models import own
from raybench.spec import loading

EXAMPLE = Path(__file__).parent / "own_transformer.py"
SMALL = {"width": 8, "layers": 1, "vocabulary": "words"}
MARK = '\nimport pathlib\npathlib.Path({mark!r}).write_text("imported")\n'


def written(folder, old="", new="", name="Transformer", after=""):
    source = EXAMPLE.read_text()
    assert old in source
    (folder / "mine.py").write_text((source.replace(old, new) if old else source) + after)
    return {"class": f"{folder / 'mine.py'}:{name}"} | SMALL


def test_it_is_searched_and_its_saved_model_runs_only_code_that_the_user_names(tmp_path, monkeypatch):
    mark = tmp_path / "mark"
    changes = {
        "model": written(tmp_path, after=MARK.format(mark=str(mark))),
        "modes": "full",
        "strategies": "random",
        "search.space.model.width": {"choice": [8, 12]},
        "train.steps": 3,
        "train.evals": 1,
    }
    out = tmp_path / "out"
    results = run_in_process(out, changes)
    assert {trial.params["model.width"] for trial in results.trials} == {8, 12}
    jobs = []
    run_in_process(out, changes, watch=jobs.append)
    assert not jobs
    (tmp_path / "mine.py").write_text((tmp_path / "mine.py").read_text().replace("4 * width", "2 * width"))
    with pytest.raises(BadInput, match=r"holds another experiment: model.code_fingerprint was"):
        run_in_process(out, changes)

    mark.unlink()
    monkeypatch.setattr(own, "LOADED", {})  # as in another process
    saved = out / "models" / "synthetic-en-de"
    named = f"model.class={saved / 'code' / 'mine.py'}:Transformer"
    assert raybench.load_results(out).searches is not None
    for arguments in (["generate", saved], ["evaluate", saved, "--data", "synthetic-en-de"]):
        refused = command(*arguments)
        assert refused.status == 2 and f"--set {named}" in refused.err
    assert "--set model.class=" in command("train", out, "--trial", results.trials[0].id).err
    assert not mark.exists()

    predictions = (out / "outputs" / f"{json.loads((saved / 'origin.json').read_text())['final']}.jsonl").read_text()
    first = json.loads(predictions.splitlines()[0])
    monkeypatch.setattr("sys.stdin", io.StringIO(first["source"] + "\n"))
    generated = command("generate", saved, "--set", named)
    assert (generated.status, generated.out) == (0, first["output"] + "\n")
    assert "not the code" not in generated.err


def test_a_spec_is_read_without_importing_it_and_its_path_is_relative_to_the_file(tmp_path):
    written(tmp_path, after=MARK.format(mark=str(tmp_path / "mark")))
    (tmp_path / "spec.yaml").write_text("model: {class: mine.py:TransformerConfig, widht: 8}")
    spec = loading.load(tmp_path / "spec.yaml")
    raybench.Experiment(
        model={"class": f"{tmp_path}/mine.py:Transformer"}, search={"space": {"model.width": {"int": [4, 8]}}}
    )
    assert not (tmp_path / "mark").exists()
    with pytest.raises(BadInput, match=r"model.widht: .*Did you mean 'width'"):
        prepare(spec)


def test_its_key_follows_the_code_and_not_the_path_and_it_travels_without_the_code(tmp_path, monkeypatch):
    _, recipe = model_and_recipe({"model": written(tmp_path)})
    moved = shutil.copy(tmp_path / "mine.py", tmp_path / "moved.py")
    assert model_and_recipe({"model": SMALL | {"class": f"{moved}:TransformerConfig"}})[1].training == recipe.training
    assert model_and_recipe({"model": written(tmp_path, "4 * width", "width")})[1].training != recipe.training

    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(own, "LOADED", {})
        passed_on = pickle.dumps(pickle.loads(pickle.dumps(recipe)))
    assert pickle.loads(passed_on).training == recipe.training


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tgt_mask=future, ", "", "reads later target tokens"),
        (", src_key_padding_mask=~source.mask", "", "reads the source's padding"),
        ("self.output(hidden)", "self.output(hidden).mT", r"returns logits of \(2, "),
        ("self.output(hidden)", "self.output(torch.dropout(hidden, 0.5, True))", "is random in evaluation"),
        ("nn.Linear(width, len(targets))", "nn.Linear(width + 1, len(targets))", r"fails, at mine.py, line 45 "),
        ("config.width", "config.widht", r"fails, at mine.py, line 24 \(AttributeError"),
        ("def model_class", "def other", "needs a config whose `model_class` returns the model"),
        ("class Transformer(FromScratch)", "class Transformer(nn.Module)", "is neither a Seq2Seq"),
        (
            "nn.Linear(width, len(targets))\n",
            "nn.Linear(width, len(targets))\n        self.norm = nn.BatchNorm1d(width)\n"
            "        self.output.register_forward_pre_hook(lambda _, given: self.norm(given[0].mT).mT)\n",
            "changes its buffer norm.running_mean",
        ),
    ],
)
def test_a_model_that_would_fail_or_mislead_is_refused_before_training(old, new, message, tmp_path):
    with pytest.raises(BadInput, match=f"model.class: .*{message}"):
        make_plan(prepare(loading.load(TINY, {"model": written(tmp_path, old, new)})))


def test_the_manual_shows_the_example_that_is_tested():
    assert EXAMPLE.read_text("utf-8") in (EXAMPLE.parents[1] / "docs" / "extending.md").read_text("utf-8")
