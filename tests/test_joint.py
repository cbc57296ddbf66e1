"""Searches over optimizers and architectures at once, and the NMT study that is made of them."""

import runpy
from collections import Counter
from pathlib import Path

import pytest
import torch
from helpers import TINY, chosen, command, model_and_recipe, run_in_process
from scipy.stats import chisquare
from test_search import noise, play, story

from raybench.engine.plan import make_plan, prepare
from raybench.search.registry import STRATEGIES
from raybench.search.search import Search
from raybench.spec import loading
from raybench.training.trainer import Trainer

JOINT = {
    "optimizers": [
        {"name": "sgd", "space": {"lr": {"log": [0.1, 1]}}, "sweep": {"lr": {"linear": [0.5, 1]}, "points": 2}},
        {
            "name": "adam",
            "space": {"lr": {"log": [1e-3, 1e-2]}},
            "fixed": {"beta1": 0.9, "beta2": 0.99, "eps": 1e-8},
            "sweep": {"lr": {"linear": [0.02, 0.03]}, "points": 2},
        },
    ],
    "modes": "full",
    "train": {"steps": 8, "batch_size": 8, "evals": 4},
    "search": {
        "joint": True,
        "tune_weight_decay": False,
        "budget": 6,
        "eta": 2,
        "space": {
            "model.layers": {"choice": [1, 2]},
            "model.encoder": {"choice": ["uni", "bi"]},
            "model.attention": {"choice": ["none", "bahdanau"]},
            "model.architecture": {"choice": ["standard", "gnmt"]},
        },
    },
}
POSSIBLE = {
    (*encoder, *decoder)
    for encoder in [(1, "uni"), (2, "uni"), (2, "bi")]
    for decoder in [("none", "standard"), ("bahdanau", "standard"), ("bahdanau", "gnmt")]
}


def model_of(params):
    return tuple(params[key] for key in JOINT["search"]["space"])


def planned(overrides):
    return make_plan(prepare(loading.load(TINY, JOINT | overrides))).searches[1:]


@pytest.fixture(scope="module")
def problem():
    return planned({"search.budget": 18})[0].problem


def test_the_models_that_can_exist_are_drawn_evenly(problem):
    counts = Counter(model_of(problem.draw(number)) for number in range(900))
    assert counts.keys() == POSSIBLE and chisquare(list(counts.values())).pvalue > 0.01


@pytest.mark.parametrize("name", STRATEGIES)
def test_every_strategy_tries_only_what_can_exist_in_each_optimizers_own_range(problem, name):
    def objective(params, step):  # lures a sampler towards a gnmt with no attention
        return noise(params, step) - (params["model.attention"] == "none") - (params["model.architecture"] == "gnmt")

    search = play(name, problem, objective)
    tried = [trial.params for trial in search.study.trials]
    assert set(map(model_of, tried)) <= POSSIBLE and search.study.charged > problem.budget - problem.full
    for params in tried:
        assert params.keys() == {"optimizer", "lr", *JOINT["search"]["space"]}
        low, high = {"sgd": (0.1, 1), "adam": (1e-3, 1e-2)}[params["optimizer"]]
        assert low <= params["lr"] <= high
    if name == "grid":
        assert len({(params["optimizer"], model_of(params)) for params in tried}) == 18
    assert story(play(name, problem, objective, order=1)) == story(search)


def test_untuned_optimizers_stay_apart():
    cells = [search.cell[1:3] for search in planned({"modes": ["default", "basic"]})]
    assert cells == [("sgd", "default"), ("adam", "default"), ("sgd+adam", "basic")]


def test_a_choice_that_is_never_drawn_and_a_key_that_nothing_reads_are_warned_of(caplog):
    planned({"search.space.model.layers.choice": [1], "generate.beam_width": 3})
    assert "No trial will have model.encoder = bi" in caplog.text
    assert "generate.beam_width has no effect unless generate.method is beam" in caplog.text


STUDY = JOINT | {"strategies": ["successive_halving", "restart_halving"], "search.test_trials": True}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    torch.set_num_threads(1)  # as in the tests that repeat its trainings bit for bit
    return run_in_process(tmp_path_factory.mktemp("study"), STUDY, lanes=2)


def test_each_trial_is_trained_with_its_optimizer_and_tested_where_it_ends(study):
    assert not study.failures and all(study.curve(trial)[-1].test for trial in study.trials)
    rounds = [trial for trial in study.trials if (trial.cell.strategy, trial.stage) == ("restart_halving", "search")]
    assert [trial.steps for trial in rounds] == [2] * 8 + [4] * 4 + [8] * 2

    for name in ("sgd", "adam"):
        trial = next(trial for trial in rounds if trial.params["optimizer"] == name)
        keys = {key: value for key, value in trial.params.items() if "." in key}
        fixed = {key: value for key, value in trial.params.items() if key not in (*keys, "optimizer")}
        model_and_data, recipe = model_and_recipe(keys | {"optimizers": [{"name": name, "fixed": fixed}]})
        Trainer(model_and_data, recipe).train(trial.steps)
        assert (trial.objective, study.curve(trial)[-1].test) == (
            model_and_data.loss("validation"),
            {"loss": model_and_data.loss("test")},
        )


def test_the_sweep_is_the_winning_optimizers_and_the_winner_can_be_trained_again(study):
    for search in study.searches[1:]:
        swept = [trial.params for trial in study.trials_of(search.cell) if trial.stage == "sweep"]
        assert [params["lr"] for params in swept] == {"sgd": [0.5, 1], "adam": [0.02, 0.03]}[search.params["optimizer"]]
    search, final = chosen(study)
    again = command("train", study.folder.models / "synthetic-en-de/spec.yaml", "--json")
    assert str(final.test["loss"]) in again.out
    for name in ("sgd", "adam"):
        trial = next(trial for trial in study.trials if trial.params["optimizer"] == name)
        assert command("train", study.folder.root, "--trial", trial.id).status == 0


def test_test_scores_change_no_decision(study, tmp_path):
    blind = run_in_process(tmp_path, STUDY | {"search.test_trials": False, "strategies": "restart_halving"})
    assert not any(evaluation.test for trial in blind.trials for evaluation in blind.curve(trial))
    seeing = [trial for trial in study.trials if trial.cell.strategy == "restart_halving"]
    assert [(t.params, t.objective) for t in blind.trials] == [(t.params, t.objective) for t in seeing]


def script(monkeypatch, *arguments):
    """The searches that the study's script asks for, on the synthetic corpus and with a narrow model."""
    asked = []
    monkeypatch.setattr("raybench.cli.commands.run.command", lambda given: asked.append((given.spec, given.overrides)))
    monkeypatch.setattr("sys.argv", ["nmt_search.py", *arguments])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(str(Path(__file__).parent.parent / "experiments/nmt_search.py"), run_name="__main__")
    [(spec, overrides)] = asked
    small = {"data": TINY["data"], "model.units": 8}
    return make_plan(prepare(loading.load(spec, overrides | small)), weights=False).searches[1:]


def test_the_script_runs_the_study_as_published(monkeypatch):
    searches = script(monkeypatch, "--as-published")
    assert [search.cell.strategy for search in searches] == [
        "restart_halving",
        "random",
        "successive_halving",
        "hyperband",
    ]
    assert {search.problem.budget for search in searches} == {6 * 24000}
    space = searches[0].problem.space
    assert list(space) == [
        "optimizer",
        "lr",
        "model.attention",
        "model.architecture",
        "model.encoder",
        "generate.method",
    ]
    assert (space["lr"].scale, space["lr"].bounds) == ("linear", (1e-4, 0.1))
    trials = play(searches[0].strategy, searches[0].problem, noise).study.trials
    assert [trial.step for trial in trials if not trial.in_sweep] == [6000] * 8 + [12000] * 4 + [24000] * 2
    assert trials[-1].in_sweep


@pytest.mark.parametrize("preset", ["nmt-iwslt15", "nmt-wmt", "nmt-multi30k"])
def test_by_default_sgd_reaches_1(monkeypatch, preset):
    assert script(monkeypatch, "--preset", preset)[0].problem.space["sgd:lr"].bounds[1] >= 1


@pytest.mark.parametrize("budget", [2, 6, 10])
def test_a_grid_over_depths_spends_its_budget_on_those_that_can_exist(budget):
    overrides = {"model.encoder": "bi", "model.layers": 2, "optimizers": "sgd", "modes": "full", "strategies": "grid"}
    overrides |= {"search.budget": budget, "search.space": {"model.layers": {"int": [2, 8]}}}
    planned = make_plan(prepare(loading.load(TINY, overrides))).searches[1]
    depths = [trial.params["model.layers"] for trial in Search(planned.strategy, planned.problem).study.trials]
    assert len(depths) > budget / 2 and all(depth % 2 == 0 for depth in depths)


def test_setting_a_searched_key_fixes_it():
    spec = loading.load("nmt-iwslt15", {"model.attention": "luong", "generate.method": "beam"})
    assert set(spec.search.space) == {"model.architecture", "model.encoder"}
