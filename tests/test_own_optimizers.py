import inspect
import json
import sys

import pytest
import torch
from helpers import TINY, command, run_in_process
from own_optimizer import write_signum

import raybench
from raybench.errors import BadInput
from raybench.optimizers import own
from raybench.optimizers.registry import OWN
from raybench.spec import loading, yaml


def test_a_neighbour_of_the_same_name_in_another_folder_is_not_mistaken_for_this_ones(tmp_path):
    entries = [write_signum(tmp_path / name) for name in ("one", "other")]
    with (tmp_path / "other/sign_rule.py").open("a") as file:
        file.write("\nSCALE = 2")
    assert len({own.register(entry["class"], []) for entry in entries}) == 2


def test_a_class_in_a_file_joins_the_contest_and_is_never_mixed_with_its_next_version(tmp_path):
    spec = {"optimizers": ["sgd", write_signum(tmp_path / "code")], "modes": "full"}
    results = run_in_process(tmp_path / "out", spec)
    search = results.searches[-1]
    assert search.cell.optimizer == "signum" and search.objective < results.searches[0].objective
    assert results.final_of(search).hyperparameters == search.params and search.params.keys() == {"lr", "momentum"}
    trial = results.trials[-1]
    named = f"optimizers.1.class={spec['optimizers'][1]['class']}"
    alone = json.loads(command("train", tmp_path / "out", "--trial", trial.id, "--set", named, "--json").out)
    assert alone["validation"]["loss"] == trial.objective

    for file in (tmp_path / "code/sign_rule.py", tmp_path / "code/sign.py"):
        code = file.read_text()
        file.write_text(code + "\nSCALE = 2")
        with pytest.raises(BadInput, match="code of optimizer signum changed"):
            run_in_process(tmp_path / "out", spec)
        edited = command("train", tmp_path / "out", "--trial", trial.id, "--set", named)
        assert edited.status == 0 and "so the scores may differ" in edited.err  # as after adding a breakpoint
        file.write_text(code)
    rated = ["--set", named, "--set", "optimizers.signum.fixed.lr=0.002", "--json"]
    assert (
        json.loads(command("train", tmp_path / "out", "--trial", trial.id, *rated).out)["hyperparameters"]["lr"]
        == 0.002
    )
    file.write_text("raise SystemExit('imported')")
    assert command("report", tmp_path / "out").status == 0
    assert command("train", tmp_path / "out", "--trial", results.trials[0].id).status == 0  # one of sgd's


def test_an_edited_neighbour_is_imported_again(tmp_path):
    entry = write_signum(tmp_path)
    own.register(entry["class"], [])
    (tmp_path / "sign_rule.py").write_text("def direction(average):\n    return 'edited'\n")
    step = inspect.unwrap(OWN[own.register(entry["class"], [])].constructor.step)
    assert step.__globals__["direction"](None) == "edited"


def test_a_module_that_was_edited_since_its_import_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "edited_later.py").write_text("import torch\nclass Mine(torch.optim.SGD): pass\n")
    before = own.register("edited_later:Mine", [])
    file.write_text(file.read_text() + "SCALE = 2\n")
    with pytest.raises(ValueError, match="has changed since it was imported"):
        own.register("edited_later:Mine", [])
    del sys.modules["edited_later"]
    assert own.register("edited_later:Mine", []) != before


CELL = """
import torch
POWER, log = 1, []
def direction(gradient): return gradient.sign()
def make(scale):
    class Base(torch.optim.Optimizer):
        floor = 0.0
        def __init__(self, params, lr=0.1, rule=direction): super().__init__(params, {"lr": lr})
        @torch.no_grad()
        def step(self): log.append(scale * POWER + self.floor)
    class Mine(Base): pass
    return Mine
Mine = make(0.5)
"""


def in_a_notebook(cell):
    exec(cell, names := {"__name__": "__main__"})
    return names["Mine"]


@pytest.mark.parametrize("edit", [("= 1,", "= 2,"), (".sign()", ".tanh()"), ("0.0", "0.1"), ("(0.5)", "(0.9)")])
def test_a_class_in_a_notebook_is_known_by_all_that_it_uses(edit):
    first = own.register(mine := in_a_notebook(CELL), [])
    mine([torch.ones(1)]).step()
    assert own.register(mine, []) == own.register(in_a_notebook(f"{CELL}\nUNUSED = 1"), []) == first
    assert own.register(in_a_notebook(CELL.replace(*edit)), []) != first


def test_an_installed_class_equals_its_row_of_the_table(tmp_path):
    entries = [
        {"name": f"mine{n}", "class": c}
        for n, c in enumerate(["torch.optim:NAdam", "torch.optim.NAdam", torch.optim.NAdam])
    ]
    results = run_in_process(tmp_path, {"optimizers": ["nadam", *entries], "modes": "default"})
    assert len({search.objective for search in results.searches[1:]}) == 1


def test_a_class_given_in_python_survives_until_it_is_written():
    spec = loading.load(raybench.Experiment(optimizers=[{"name": "mine", "class": torch.optim.NAdam}], modes="default"))
    assert spec.optimizers[0].constructor is torch.optim.NAdam
    assert "torch.optim.nadam:NAdam" in loading.to_yaml(spec)


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"class": "missing.py:Signum"}, "there is no file"),
        ({"class": "sign.py:Signun"}, "has no attribute 'Signun'"),
        ({"class": "sign.py:direction"}, "is not a subclass of torch.optim.Optimizer"),
        ({"class": "sign.py:Forgetful"}, "doesn't resume exactly"),
        ({"class": "torch.optim:LBFGS", "space": {"lr": {"log": [0.1, 1]}}}, "can't take a step"),
        ({"fixed": {"momentun": 0.5}}, "Did you mean 'momentum'?"),
        (
            {"class": "pytorch_optimizer:Lamb", "fixed": {"weight_decy": 1}, "space": {"lr": {"log": [0.1, 1]}}},
            "Did you mean 'weight_decay'?",
        ),
        ({"space": {}}, "nothing to tune in signum. Give it `space"),
        ({"name": "adam"}, "taken by a built-in"),
    ],
)
def test_a_bad_class_is_refused_before_training(change, expected, tmp_path):
    entry = write_signum(tmp_path) | {"class": "sign.py:Signum"} | change
    (tmp_path / "spec.yaml").write_text(yaml.dump(TINY | {"optimizers": [entry]}))
    outcome = command("run", tmp_path / "spec.yaml", "--dry-run")
    assert outcome.status == 2 and expected in outcome.err and "spec.yaml, line" in outcome.err
