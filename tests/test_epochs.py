"""A length in epochs holds for every batch size that a search tries, and each full training costs the same."""

import json
import math
from collections import Counter

import pytest
from helpers import TINY, chosen, command, model_and_recipe, read_csv, run_in_process
from hypothesis import given
from hypothesis import strategies as st

from raybench.engine.plan import make_plan, prepare
from raybench.errors import BadSpec
from raybench.replay.reading import read_tasks
from raybench.report.evidence import Evidence
from raybench.report.spending import finishers
from raybench.spec import loading, yaml
from raybench.spec.steps import StepScale, evaluation_steps
from raybench.training import trainer
from raybench.training.finals import run_final

PAIRS = 36
NOMINAL = 9  # steps in an epoch of batches of 4
SPEC = {
    "data.limit": {"train": PAIRS, "validation": 6, "test": 4},
    "model.vocabulary": "words",
    "modes": "full",
    "optimizers": [{"name": "sgd", "space": {"lr": {"log": [0.1, 3]}}}],
    "metrics": "loss",
    "train": {"epochs": 1, "batch_size": 4, "evals": 9},
    # More steps than evaluations, as many, fewer, and a single one.
    "search": {"budget": 4, "test_trials": True, "space": {"train.batch_size": {"choice": [2, 4, 12, 50]}}},
}
STRATEGIES = ["grid", "random", "asha", "successive_halving", "restart_halving"]


def epoch_of(trial):
    return math.ceil(PAIRS / trial.params["train.batch_size"])


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_in_process(tmp_path_factory.mktemp("epochs"), SPEC | {"strategies": STRATEGIES})


def test_a_full_training_reads_each_pair_once_whatever_its_batch_size(monkeypatch):
    model_and_data, recipe = model_and_recipe(SPEC)
    batch_at, read = trainer.batch_at, Counter()

    def counting(examples, *arguments):
        positions = batch_at(range(len(examples)), *arguments)
        read.update(positions)
        return [examples[position] for position in positions]

    monkeypatch.setattr(trainer, "batch_at", counting)
    for batch_size in (2, 5, 50):
        read.clear()
        run_final(model_and_data, recipe.with_params({"train.batch_size": batch_size}))
        assert read == Counter(range(PAIRS))


def test_trials_train_their_own_steps_and_pay_by_the_share_of_the_data(results):
    assert {trial.params["train.batch_size"] for trial in results.trials} == {2, 4, 12, 50}
    for trial in results.trials:
        assert trial.steps == max(1, epoch_of(trial) * trial.charged // NOMINAL)
        assert (trial.status == "completed") == (trial.charged == NOMINAL)
        assert results.curve(trial)[-1].step == trial.steps
        assert results.curve(trial)[-1].test  # search.test_trials
    for search in results.searches[1:]:
        assert sum(trial.charged for trial in results.trials_of(search.cell)) == search.charged <= 4 * NOMINAL
        winner = results.trial(search.cell, search.winner)
        assert results.final_of(search).curve[-1].step == epoch_of(winner)
        assert results.final_of(search).curve[-1].scores["loss"] == winner.objective
    assert sum(trial.cell.strategy == "random" for trial in results.trials) == 4
    assert [int(row["steps"]) for row in read_csv(results.folder.trials)] == [trial.steps for trial in results.trials]


def test_slots_and_kills_change_nothing(results, tmp_path):
    spec, shares = SPEC | {"strategies": ["asha", "successive_halving"]}, []
    run_in_process(tmp_path, spec, lanes=3, order=1, stop_after=7)
    resumed = run_in_process(tmp_path, spec, lanes=2, show=lambda progress: shares.append(progress.share))
    for trial in resumed.trials:
        expected = results.trial(trial.cell, trial.number)
        assert trial.model_dump(exclude={"seconds"}) == expected.model_dump(exclude={"seconds"})
    assert shares[-1] == 1


def test_the_best_models_spec_and_a_trials_id_train_them_again(results):
    _, best = chosen(results)
    outcome = command("train", results.folder.models / "synthetic-en-de/spec.yaml", "--json")
    assert json.loads(outcome.out)["test"] == best.test
    trial = next(trial for trial in results.trials if trial.status == "pruned" and epoch_of(trial) > NOMINAL)
    outcome = command("train", results.folder.root, "--trial", trial.id, "--json")
    again = json.loads(outcome.out)
    assert (again["steps"], again["validation"]["loss"]) == (trial.steps, trial.objective)


def test_the_report_and_replay_count_as_the_budget_does(results):
    for search in results.searches[1:]:
        spent = [steps for steps, _ in finishers(Evidence(results), search.cell)]
        if search.cell.strategy == "random":
            assert spent == [NOMINAL, 2 * NOMINAL, 3 * NOMINAL, 4 * NOMINAL]
        if search.cell.strategy == "successive_halving":
            assert spent[-1] == search.charged
    [task] = read_tasks(results.folder.root)
    assert len({curve.params["train.batch_size"] for curve in task.curves}) > 2
    assert task.caveat.startswith("They are on 36 of")  # and nothing is said of gaps or of bias
    assert all(curve.steps == list(range(1, NOMINAL + 1)) for curve in task.curves)


def test_a_diverged_trial_pays_up_to_the_share_at_which_it_was_caught(tmp_path):
    space = {"lr": {"log": [1e8, 1e9]}, "train.batch_size": {"choice": [2, 12]}}
    spec = SPEC | {"optimizers": "sgd", "strategies": "random", "search": {"budget": 1.4, "space": space}}
    trials = run_in_process(tmp_path, spec).trials
    assert {(trial.status, epoch_of(trial), trial.steps, trial.charged) for trial in trials} == {
        ("diverged", 18, 2, 1),
        ("diverged", 3, 1, 1),
    }


def test_a_length_in_steps_or_a_full_batch_optimizer_keeps_its_steps():
    for change in ({"train": {"steps": NOMINAL, "batch_size": 4}}, {"optimizers": "gd"}):
        _, recipe = model_and_recipe(SPEC | change)
        assert recipe.with_params({"train.batch_size": 2}).steps == NOMINAL


def test_a_warm_up_that_the_largest_batch_would_never_finish_is_refused():
    with pytest.raises(BadSpec, match=r"train\.warmup_steps: .*batch_size = 50 has only 1 steps"):
        make_plan(prepare(loading.load(TINY, SPEC | {"train.warmup_steps": 2})), weights=False)


def test_the_dry_run_gives_each_batch_sizes_steps(tmp_path):
    (tmp_path / "spec.yaml").write_text(yaml.dump(loading.to_document(loading.load(TINY, SPEC))))
    outcome = command("run", tmp_path / "spec.yaml", "--dry-run", "--out", tmp_path / "out")
    assert "take 1 to 18 steps for the same epochs" in outcome.out and "same price" not in outcome.err


@given(st.integers(1, 200), st.integers(1, 200), st.integers(1, 30))
def test_a_scale_keeps_the_order_the_evaluations_and_the_share(nominal, own, evals):
    scale = StepScale(nominal, own, evals)
    steps = [scale.own_step(step) for step in range(nominal + 1)]
    assert steps == sorted(steps) and steps[0] == 0 < steps[1] and steps[-1] == own
    assert sorted(set(scale.evaluations(nominal).values())) == evaluation_steps(own, min(evals, nominal))
    assert all(abs(step / own - index / nominal) <= 1 / min(own, nominal) for index, step in enumerate(steps))
    assert own != nominal or steps == list(range(nominal + 1))
