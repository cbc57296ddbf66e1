"""Any Optuna sampler as a strategy."""

import json

import optuna
import pytest
from helpers import TINY, command, read_csv, run_in_process
from test_search import SPACE, bowl, play, problem

from raybench.engine.plan import make_plan, prepare
from raybench.errors import BadSpec
from raybench.search.registry import of_sampler
from raybench.spec import loading

GP = {"name": "gp", "sampler": "optuna.samplers:GPSampler"}

UNSEEDED = """
import optuna

class Unseeded(optuna.samplers.RandomSampler):
    def __init__(self):
        super().__init__()
"""


def test_a_sampler_proposes_what_it_does_in_optunas_own_loop():
    search = play(of_sampler(optuna.samplers.TPESampler, {"n_startup_trials": 0}).strategy, problem(8, seed=3))

    def objective(trial):
        lr = trial.suggest_float("lr", *SPACE["lr"].bounds, log=True)
        return bowl({"lr": lr, "beta": trial.suggest_float("beta", *SPACE["beta"].bounds)}, 90)

    reference = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=0, seed=3))
    reference.optimize(objective, n_trials=8)
    assert [trial.params for trial in search.study.trials] == [trial.params for trial in reference.trials]


def test_a_sampler_resumes_and_is_reported_under_its_name(tmp_path):
    spec = {"strategies": ["random", GP], "search.budget": 4, "metrics": "loss"}
    whole = run_in_process(tmp_path / "whole", spec)
    run_in_process(tmp_path / "killed", spec, lanes=2, stop_after=6)
    run_in_process(tmp_path / "killed", spec)
    assert read_csv(tmp_path / "killed/trials.csv", ["seconds"]) == read_csv(whole.folder.trials, ["seconds"])
    assert sum(trial.cell.strategy == "gp" for trial in whole.trials) == 4

    assert command("report", tmp_path / "whole").status == 0
    assert "gp" in next((tmp_path / "whole/report/tables").glob("strategies*.md")).read_text()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"name": "gp"}, "For one of Optuna's, add `sampler`"),
        (GP | {"name": "tpe"}, "tpe is taken by a built-in"),
        (GP | {"sampler": "optuna.samplers:GPSamper"}, "strategies.0.sampler"),
        (GP | {"sampler": "optuna.pruners:MedianPruner"}, "not a subclass of optuna.samplers.BaseSampler"),
        (GP | {"options": {"trials": 3}}, "failed in a test search .*trials"),
        (GP | {"sampler": "unseeded.py:Unseeded"}, "proposed other trials when it was run again"),
    ],
)
def test_a_sampler_that_cannot_work_is_refused_before_training(entry, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "unseeded.py").write_text(UNSEEDED)
    with pytest.raises(BadSpec, match=message):
        make_plan(prepare(loading.load(TINY, {"strategies": [entry]})))


def test_a_sampler_from_a_file_may_move_and_is_replayed(tmp_path):
    for place in ("here", "there"):
        (tmp_path / place).mkdir()
        (tmp_path / place / "mine.py").write_text("import optuna\nclass Mine(optuna.samplers.RandomSampler): ...\n")
        strategies = ["random", {"name": "mine", "sampler": f"{tmp_path / place}/mine.py:Mine"}]
        results = run_in_process(tmp_path / "out", {"strategies": strategies, "search.budget": 6, "metrics": "loss"})
        assert sum(trial.cell.strategy == "mine" for trial in results.trials) == 6
    outcome = command("replay", tmp_path / "out", "--set", f"strategies={json.dumps(strategies)}", "--repeats", 501)
    assert outcome.status == 0
    assert "mine" in (tmp_path / "out/report/replay/strategies.csv").read_text()
