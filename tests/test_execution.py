"""Whole experiments through the coordinator and real workers. Ray, which only carries the jobs, has its own tests."""

import json
import shutil

import pytest
import torch
from helpers import chosen, command, model_and_recipe, read_csv, run_in_process

from raybench.errors import BadInput, RaybenchError
from raybench.report.summary import summary
from raybench.results.index import FolderIndex
from raybench.training.finals import run_final
from raybench.training.trainer import Trainer

WIDE = {
    "optimizers": [{"name": "sgd", "space": {"lr": {"log": [1e-1, 1e4]}}}, "adam"],
    "modes": ["default", "basic"],
    "strategies": ["successive_halving", "asha", "random", "tpe"],
}


def tables(results):
    return read_csv(results.folder.results), read_csv(results.folder.trials, without=["seconds"])


def total(results, column):
    return sum(getattr(work, column) for work in results.work)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    torch.set_num_threads(1)  # as in the tests that repeat it bit for bit
    return run_in_process(tmp_path_factory.mktemp("reference"), WIDE)


@pytest.fixture
def copy(reference, tmp_path):
    return shutil.copytree(reference.folder.root, tmp_path / "a copy, née 100%")


def test_the_tables_have_their_columns_and_rows(reference):
    results, trials = tables(reference)
    assert list(read_csv(reference.folder.trials)[0])[:11] == (
        [
            "dataset",
            "optimizer",
            "mode",
            "strategy",
            "seed",
            "trial",
            "status",
            "steps",
            "objective",
            "params",
            "seconds",
        ]
    )
    assert list(results[0])[:10] == (
        [
            "dataset",
            "optimizer",
            "mode",
            "strategy",
            "seed",
            "steps_charged",
            "objective",
            "params",
            "test_loss",
            "test_bleu",
        ]
    )
    assert [row["optimizer"] for row in results] == ["untrained"] + ["sgd"] * 5 + ["adam"] * 5
    assert {row["status"] for row in trials} == {"completed", "pruned", "diverged"}
    assert len({row["trial"] for row in trials}) == len(trials)


def test_no_search_overspends_and_its_best_full_trial_wins(reference):
    for search in reference.searches[1:]:
        trials = reference.trials_of(search.cell)
        assert sum(trial.steps for trial in trials) == search.charged <= (9 if search.cell.mode == "default" else 27)
        completed = [trial for trial in trials if trial.status == "completed"]
        assert search.objective == min((trial.objective for trial in completed), default=None)


def test_a_final_repeats_its_winner_with_every_metric(reference):
    for search in (search for search in reference.searches[1:] if search.winner is not None):
        final, winner = reference.final_of(search), reference.trial(search.cell, search.winner)
        assert final.hyperparameters == winner.params == search.params
        assert [e.scores["loss"] for e in final.curve] == [e.scores["loss"] for e in reference.curve(winner)]
        assert all("bleu" in evaluation.scores for evaluation in final.curve)
    pruned = [trial for trial in reference.trials if trial.status == "pruned"]
    assert all(e.scores.keys() == {"loss"} for trial in pruned for e in reference.curve(trial))


def test_what_searches_share_is_trained_once(reference):
    furthest = {}
    for trial in reference.trials:
        if trial.cell.mode != "default":
            furthest[trial.training] = max(trial.steps, furthest.get(trial.training, 0))
    assert total(reference, "trained") == sum(furthest.values()) < sum(s.charged for s in reference.searches) - 18


@pytest.mark.parametrize(("lanes", "order"), [(2, 1), (5, 2)])
def test_the_order_of_arrival_changes_nothing(reference, lanes, order, tmp_path):
    results = run_in_process(tmp_path, WIDE, lanes=lanes, order=order)
    assert tables(results) == tables(reference)
    kept = [(r.folder.models / "synthetic-en-de/model.safetensors").read_bytes() for r in (results, reference)]
    assert kept[0] == kept[1]


def test_kills_change_nothing(reference, tmp_path):
    for stop_after in (3, 9, 0, 14, 20):
        run_in_process(tmp_path, WIDE, lanes=2, stop_after=stop_after)
        with (tmp_path / "journal.jsonl").open("a") as journal:
            journal.write('{"kind": "evalua')
    assert "not finished" in summary(FolderIndex.read(tmp_path))
    results = run_in_process(tmp_path, WIDE)
    assert tables(results) == tables(reference)
    assert total(results, "trained") <= total(reference, "trained")  # a killed job's checkpoint is used, and uncounted
    assert not results.folder.checkpoints.exists()


def test_a_small_disk_costs_training_and_changes_nothing(reference, tmp_path):
    held = []

    def watch(job):
        held.append(sum(path.stat().st_size for path in tmp_path.glob("checkpoints/*.safetensors")))

    results = run_in_process(tmp_path, WIDE | {"resources.disk": "500KB"}, watch=watch)
    assert 0 < max(held) <= 500_000
    assert total(results, "rebuilt") > total(reference, "rebuilt")
    assert tables(results) == tables(reference)


def test_a_finished_experiment_trains_nothing_again(reference, copy):
    assert run_in_process(copy, WIDE).work == reference.work


def test_a_deleted_best_model_is_trained_again(reference, copy):
    shutil.rmtree(copy / "models")
    assert len(run_in_process(copy, WIDE).work) == len(reference.work) + 1
    assert (copy / "models/synthetic-en-de/model.safetensors").exists()


def test_another_spec_is_refused_and_nothing_is_touched(copy):
    before = [(copy / name).read_bytes() for name in ("journal.jsonl", "spec.yaml")]
    with pytest.raises(BadInput, match=r"search.budget was 3, and is now only 2"):
        run_in_process(copy, WIDE | {"search.budget": 2})
    assert [(copy / name).read_bytes() for name in ("journal.jsonl", "spec.yaml")] == before


def test_changed_data_is_refused(tmp_path):
    records = [{"en": f"a {n}", "de": f"b {n}"} for n in range(30)]
    spec = {"data": {"path": tmp_path / "a.json", "source": "en", "target": "de"}, "modes": "default"}
    (tmp_path / "a.json").write_text(json.dumps(records))
    run_in_process(tmp_path / "out", spec)
    (tmp_path / "a.json").write_text(json.dumps(records[1:]))
    with pytest.raises(BadInput, match="data a-en-de, seed 1 changed"):
        run_in_process(tmp_path / "out", spec)


def test_a_newer_journal_is_refused(copy):
    journal = copy / "journal.jsonl"
    journal.write_text(journal.read_text().replace('"format":2', '"format":99', 1))
    with pytest.raises(BadInput, match=r"format 99.*Upgrade"):
        FolderIndex.read(copy)


def test_the_best_models_spec_trains_it_again(reference):
    _, best = chosen(reference)
    assert best.validation["loss"] == min(f.validation["loss"] for f in reference.finals.values() if f.test)
    outcome = command("train", reference.folder.models / "synthetic-en-de/spec.yaml", "--json")
    assert json.loads(outcome.out)["test"] == best.test


def test_the_test_split_decides_nothing(reference, tmp_path):
    other = run_in_process(tmp_path, WIDE | {"data.limit.test": 5})
    assert tables(other)[1] == tables(reference)[1]


def test_an_objective_to_maximize(tmp_path):
    results = run_in_process(tmp_path, {"search.objective": "chrf", "strategies": "random", "search.budget": 4})
    objectives = [trial.objective for trial in results.trials]
    assert min(objectives) < results.searches[1].objective == max(objectives)


def test_a_search_whose_trials_all_diverge_has_no_winner(tmp_path):
    results = run_in_process(tmp_path, {"optimizers": "sgd", "search.space.lr.log": [1e6, 1e9]})
    assert {trial.status for trial in results.trials} == {"diverged"}
    assert read_csv(results.folder.results)[1]["test_loss"] == ""
    assert "no winner" in summary(results) and not results.folder.models.exists()


def fail_when(monkeypatch, condition):
    update = Trainer._update

    def failing(training):
        if condition(training):
            raise MemoryError("out of memory")
        update(training)

    monkeypatch.setattr(Trainer, "_update", failing)


def test_a_trial_that_raises_fails_alone_and_is_tried_again_on_resuming(reference, tmp_path, monkeypatch):
    victim = reference.trials_of(reference.searches[-2].cell)[1].training
    fail_when(monkeypatch, lambda training: training.recipe.training == victim)
    results = run_in_process(tmp_path, WIDE)
    assert {trial.training for trial in results.trials if trial.status == "failed"} == {victim}
    assert "MemoryError" in results.failed[victim].traceback and len(results.searches) == 11
    monkeypatch.undo()
    assert tables(run_in_process(tmp_path, WIDE)) == tables(reference)


def test_a_run_stops_if_its_first_trials_all_fail(tmp_path, monkeypatch):
    fail_when(monkeypatch, lambda training: True)
    with pytest.raises(RaybenchError, match=r"(?s)all failed.*out of memory"):
        run_in_process(tmp_path, WIDE)


def test_the_summary_gives_the_mean_and_sample_deviation(tmp_path):
    results = run_in_process(tmp_path, {"modes": "default", "seeds": [1, 2], "optimizers.adam.fixed.lr": 0.05})
    a, b = (float(row["test_loss"]) for row in read_csv(results.folder.results) if row["optimizer"] == "adam")
    assert f"{(a + b) / 2:.3f} ± {abs(a - b) / 2**0.5:.3f}" in summary(results)


def test_additions_reuse_all_that_is_recorded(tmp_path):
    more = {"strategies": ["asha", "random"], "optimizers": ["sgdm", "adam"], "seeds": [2, 1]}
    run_in_process(tmp_path / "extended", {"strategies": "random"})
    extended, afresh = (run_in_process(tmp_path / name, more) for name in ("extended", "afresh"))
    assert tables(extended) == tables(afresh)
    assert (total(extended, "trained"), total(extended, "final_steps")) == (
        total(afresh, "trained"),
        total(afresh, "final_steps"),
    )
    assert f"{total(afresh, 'trained'):,} trained, {total(afresh, 'rebuilt'):,} rebuilt" in summary(afresh)


def test_model_and_training_keys_can_be_searched(tmp_path):
    space = {
        "model.units": {"int": [4, 9]},
        "model.attention": {"choice": ["luong", "scaled_luong"]},
        "train.schedule": {"choice": ["constant", "cosine"]},
        "train.batch_size": {"choice": [2, 5]},
    }
    results = run_in_process(tmp_path, {"modes": ["basic", "full"], "search.space": space, "search.budget": 4})
    basic, full = (results.trials_of(search.cell) for search in results.searches[1:])
    assert not basic[0].params.keys() & space.keys() and len({trial.params["model.units"] for trial in full}) > 1

    trial = full[-1]
    fixed = {key: value for key, value in trial.params.items() if key not in space}
    by_hand = {key: trial.params[key] for key in space} | {"optimizers": [{"name": "adam", "fixed": fixed}]}
    assert run_final(*model_and_recipe(by_hand), until=trial.steps)[0].curve[-1].scores["loss"] == trial.objective


@pytest.mark.parametrize("strategy", ["grid", "tpe", "successive_halving"])
def test_trials_that_differ_only_in_decoding_share_their_training(strategy, tmp_path):
    spec = {
        "optimizers": [{"name": "sgd", "fixed": {"lr": 1, "weight_decay": 0}}],
        "modes": "full",
        "strategies": strategy,
        "search": {"objective": "chrf", "budget": 5, "space": {"generate.max_new_tokens": {"choice": [1, 2, 3, 5, 9]}}},
    }
    results = run_in_process(tmp_path / "shared", spec, lanes=2)
    assert (total(results, "trained"), total(results, "rebuilt")) == (9, 0)
    assert len({trial.objective for trial in results.trials}) > 2
    assert tables(results) == tables(run_in_process(tmp_path / "no checkpoints", spec | {"resources.disk": 0}))


@pytest.mark.parametrize(("schedule", "trained"), [("constant", 4 * 5 + 2 * 10 + 2 * 20), ("linear", 120)])
def test_a_restart_is_charged_again_and_trained_again_only_if_its_schedule_changes(schedule, trained, tmp_path):
    train = {"steps": 20, "batch_size": 4, "evals": 3, "schedule": schedule}  # its rounds end between evaluations
    spec = {"strategies": "restart_halving", "search.budget": 6, "train": train}
    results = run_in_process(tmp_path / "alone", spec)
    assert (results.searches[1].charged, total(results, "trained"), total(results, "rebuilt")) == (120, trained, 0)
    mixed = run_in_process(tmp_path / "mixed", spec | {"strategies": ["asha", "random", "restart_halving"]}, lanes=3)
    for one, other in zip(results.trials, mixed.trials_of(mixed.searches[-1].cell), strict=True):
        curves = [
            [(e.step, e.train_loss, e.scores["loss"]) for e in r.curve(t)] for r, t in ((results, one), (mixed, other))
        ]
        assert curves[0] == curves[1]


def test_a_sweep_shows_apart_in_the_tables(tmp_path):
    results = run_in_process(
        tmp_path, {"strategies": "random", "search.sweep": {"lr": {"linear": [0.02, 0.06]}, "points": 3}}
    )
    [_, result], trials = tables(results)
    assert (result["steps_charged"], result["steps_swept"]) == ("27", "27")
    assert result["objective_before_sweep"] == min(t["objective"] for t in trials if t["stage"] == "search")
    assert "27 + 27" in summary(results)
    assert [json.loads(t["params"])["lr"] for t in trials if t["stage"] == "sweep"] == pytest.approx([0.02, 0.04, 0.06])


def test_the_cost_of_gd_is_flagged(tmp_path, caplog):
    results = run_in_process(tmp_path, {"optimizers": "gd", "modes": "default"})
    assert "which is 15 batches" in caplog.text and "far more compute" in summary(results)


def test_editing_the_stored_spec_hides_no_change(copy):
    stored = copy / "spec.yaml"
    stored.write_text(stored.read_text().replace("steps: 9", "steps: 18"))
    with pytest.raises(BadInput, match=r"train.steps was 9, and is now 18"):
        run_in_process(copy, WIDE | {"train.steps": 18})


def test_old_failures_do_not_stop_a_resumed_run(tmp_path, monkeypatch):
    fail_when(monkeypatch, lambda training: training.recipe.optimizer == "sgd")
    for _ in range(2):
        results = run_in_process(tmp_path, {"optimizers": ["adam", "sgd", "nadam"], "strategies": "random"})
        assert len(results.searches) == 4 and len(results.failures) >= 3


def test_a_strategy_that_now_decides_otherwise_is_never_mixed_with_its_record(copy, monkeypatch):
    monkeypatch.setattr("raybench.search.samplers.random_start", lambda problem: 3)
    with pytest.raises(BadInput, match="tpe/1 no longer decides as it did"):
        run_in_process(copy, WIDE)


def test_progress_counts_a_training_once_while_its_final_is_tested(tmp_path, monkeypatch):
    monkeypatch.setattr("raybench.training.jobs.HEARTBEAT_SECONDS", 0)
    shown = []
    run_in_process(tmp_path, {"optimizers": ["sgd", "sgdm", "adam"], "modes": "default"}, show=shown.append)
    furthest = [max(progress.share for progress in shown if progress.searches_done == done) for done in range(3)]
    assert furthest == pytest.approx([1 / 3, 2 / 3, 1])
