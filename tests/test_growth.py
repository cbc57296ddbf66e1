"""A study grows in its folder. What it then gives is compared with the same spec in a new folder."""

import json
import re
import shutil
from pathlib import Path

import pytest
from helpers import TINY, Killed, chosen, command, read_csv, run_in_process
from tracked import assert_synced, mirror, runs_of

from raybench.engine.scheduler import JobScheduler
from raybench.errors import BadInput
from raybench.report.evidence import Evidence
from raybench.report.merging import MergedIndex
from raybench.report.standing import standing
from raybench.report.summary import summary
from raybench.results.folder import ResultsFolder, read_origin
from raybench.results.index import FolderIndex
from raybench.search.problem import Problem
from raybench.search.registry import STRATEGIES
from raybench.search.search import Search
from raybench.spec import loading, yaml
from raybench.spec.changes import conflicts
from raybench.spec.space import log
from raybench.storage.stores import Directory
from raybench.storage.sync import StorageSync
from raybench.tracking import names
from raybench.tracking.database import embedded_uri
from raybench.tracking.reader import read_tracked

DATASET = "synthetic-en-de"
SMALL = {
    "data.limit": {"train": 24, "validation": 3, "test": 3},
    "model.units": 4,
    "generate.max_new_tokens": 2,
    "metrics": ["loss"],
    "train.steps": 3,
    "train.evals": 3,
    "strategies": "random",
    "search.budget": 2,
    "search.space.lr": {"log": [1e-2, 1e-1]},
}
RACED = SMALL | {"optimizers": "sgd,adam", "seeds": "auto", "search.max_seeds": 3}
WIDER = {"search.space.lr": {"log": [1e-3, 1e-1]}}
USELESS = {"search.space.lr": {"log": [1e-7, 1e-6]}}
CLIP = {"train.clip": {"linear": [1, 2]}}
HALVING = {"strategies": "successive_halving"}


def claim_of(results):
    now = standing(Evidence(results), DATASET)
    return now.choice, now.seeds, now.left, now.most_lost


def outcome(results):
    """Returns all that must not depend on how a folder came to its spec."""
    folder = results.folder
    model = folder.models / DATASET
    return (
        [row for row in read_csv(folder.results) if row["stage"] != "earlier"],
        [row for row in read_csv(folder.trials, ["seconds"]) if row["stage"] != "earlier"],
        results.rounds,
        results.leaders,
        claim_of(results),
        (model / "model.safetensors").read_bytes(),
        yaml.read(folder.best_spec)[0]["optimizers"],
    )


def steps(results):
    return sum(work.trained + work.rebuilt + work.final_steps for work in results.work)


def evaluated(journal):
    rows = map(json.loads, journal.splitlines())
    return {(row["training"], row["step"]) for row in rows if row["kind"] == "evaluation"}


def dry_run(out, changes):
    spec = out.parent / "dry.yaml"
    spec.write_text(loading.to_yaml(loading.load(TINY, changes)))
    printed = command("run", spec, "--out", out, "--dry-run")
    assert printed.status == 0, printed.err
    return printed.out


def most_steps_left(printed):
    found = re.search(r"Left: +(?:nothing|at most ([\d,]+) steps)", printed)
    return int((found[1] or "0").replace(",", ""))


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return run_in_process(tmp_path_factory.mktemp("finished"), SMALL)


@pytest.fixture(scope="module")
def raced(tmp_path_factory):
    return run_in_process(tmp_path_factory.mktemp("raced"), RACED)


def copy(results, tmp_path):
    return shutil.copytree(results.folder.root, tmp_path / "out")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            {"strategies": "asha,grid,successive_halving", "search.sweep": {"lr": {"log": [0.01, 0.1]}, "points": 2}},
            {"search.budget": 3},
            "search.budget was 2, and is now 3. So 3 searches run again (adam basic asha, adam basic grid and",
        ),
        (
            {"modes": "default,basic"},
            WIDER | {"search.sweep": {"lr": {"log": [0.01, 0.1]}, "points": 2}},
            "lr was 0.01 to 0.1, and is now 0.001 to 0.1; for adam, the sweep was not set, and is now 2 points",
        ),
        (
            {"modes": "basic,full"},
            {"search.space": {"lr": SMALL["search.space.lr"]} | CLIP},
            "train.clip is now tuned too. So 1 search runs again (adam full random)",
        ),
        (
            {"search.joint": True, "optimizers": "sgd,adam"},
            {"optimizers": "sgd,adam,adamw"},
            "optimizers now has adamw too. So 1 search is new (sgd+adam+adamw basic random)",
        ),
        ({"optimizers": "sgd,adam", "seeds": [1, 101]}, RACED, "seeds was 1 and 101, and is now auto"),
        (RACED, {"seeds": [1, 101]}, "seeds was auto, and is now 1 and 101"),
        (RACED, WIDER | {"search.max_seeds": 4}, "search.max_seeds was 3, and is now 4"),
    ],
    ids=["budget", "range", "key", "joint", "to auto", "to a list", "race"],
)
def test_a_grown_folder_gives_what_a_new_one_does(old, new, words, raced, tmp_path, caplog):
    out = copy(raced, tmp_path) if old is RACED else tmp_path / "out"
    before = run_in_process(out, SMALL | old)
    journal = before.folder.journal.read_bytes()
    most = most_steps_left(dry_run(out, SMALL | old | new))
    assert before.folder.journal.read_bytes() == journal

    with caplog.at_level("INFO", "raybench"):
        if new.get("search.max_seeds") == 4:  # it is killed in its race, whose earlier rounds had other settings
            assert run_in_process(out, SMALL | old | new, stop_after=8).rounds
        grown = run_in_process(out, SMALL | old | new, lanes=2)
    assert words in caplog.text
    assert outcome(grown) == outcome(run_in_process(tmp_path / "new", SMALL | old | new))
    assert 0 < steps(grown) - steps(before) <= most

    assert not evaluated(journal) & evaluated(grown.folder.journal.read_bytes().removeprefix(journal))
    shown = [*grown.trials, *grown.earlier_trials]
    for trial in before.trials:
        assert any((t.cell, t.training) == (trial.cell, trial.training) and t.steps >= trial.steps for t in shown)
    ids = [row["trial"] for row in read_csv(grown.folder.trials)]
    assert len(set(ids)) == len(ids) == len(shown)
    assert most_steps_left(dry_run(out, SMALL | old | new)) == 0


def test_a_kill_after_any_row_of_the_grown_run_changes_nothing(finished, tmp_path):
    spec = SMALL | WIDER
    whole = run_in_process(copy(finished, tmp_path), spec)
    lines = whole.folder.journal.read_bytes().splitlines(keepends=True)
    first = len(finished.folder.journal.read_bytes().splitlines())
    for end in range(first + 1, len(lines)):
        if json.loads(lines[end - 1])["kind"] in ("start", "trial", "final"):
            out = copy(finished, tmp_path / str(end))
            (out / "journal.jsonl").write_bytes(b"".join(lines[:end]))
            resumed = run_in_process(out, spec)
            assert outcome(resumed) == outcome(whole) and resumed.earlier_trials == whole.earlier_trials


def test_a_larger_budget_trains_only_the_new_trials_and_a_metric_only_the_finals(finished, tmp_path, caplog):
    out = copy(finished, tmp_path)
    printed = dry_run(out, SMALL | {"search.budget": 3})
    assert "Changed:   search.budget was 2, and is now 3\nSo:        1 search runs again (adam basic random)" in printed
    assert most_steps_left(printed) == 9  # one trial, its final, and perhaps the model to save

    grown = run_in_process(out, SMALL | {"search.budget": 3})
    assert sum(work.trained + work.rebuilt for work in grown.work[len(finished.work) :]) == 3
    assert grown.trials[:2] == finished.trials and not grown.earlier_trials

    scored = run_in_process(out, SMALL | {"search.budget": 3, "metrics": ["loss", "chrf"]})
    assert [(work.trained + work.rebuilt, work.final_steps) for work in scored.work[len(grown.work) :]] == [
        (0, 0),
        (0, 3),
    ]
    assert not scored.folder.earlier_models.exists() and "forgot" not in caplog.text
    assert len(scored.earlier_searches) == len(grown.earlier_searches)


@pytest.mark.parametrize(
    ("strategy", "budget", "larger", "reused"),
    [
        *((name, 6, 12, "all") for name in ("random", "asha", "successive_halving", "hyperband", "restart_halving")),
        ("tpe", 5, 7, "all"),
        ("tpe", 6, 12, "some"),
        ("grid", 4, 12, "all"),
        ("grid", 4, 8, "none"),
    ],
)
def test_which_configurations_a_larger_budget_has_again(strategy, budget, larger, reused):
    def tried(trainings):
        search = Search(STRATEGIES[strategy].strategy, Problem({"lr": log(1e-4, 1)}, 1, [*range(1, 10)], 9 * trainings))
        search.advance(lambda trial: abs(trial.params["lr"] - 0.01))
        return {trial.params["lr"] for trial in search.study.trials}

    before, after = tried(budget), tried(larger)
    assert reused == ("all" if before <= after else "some" if before & after else "none")


def test_what_would_lose_or_change_results_is_refused():
    old = loading.load(TINY, RACED)

    def refused(changes):
        return list(conflicts(old, loading.load(TINY, RACED | changes)))

    assert refused({"search.budget": 1.5}) == ["search.budget was 2, and is now only 1.5"]
    assert refused({"optimizers": "adam"}) == ["optimizers had 'sgd', which is now left out"]
    assert refused({"search.eta": 2}) == ["search.eta was 3, and is now 2"]
    assert refused({"optimizers.adam.fixed.eps": 0.1}) == ["optimizers.adam.fixed.eps was not set, and is now 0.1"]


def test_a_folder_without_its_start_line_must_get_it_back_before_it_grows(finished, tmp_path):
    out = copy(finished, tmp_path)
    header, _, *rest = (out / "journal.jsonl").read_bytes().splitlines(keepends=True)
    (out / "journal.jsonl").write_bytes(b"".join([header, *rest]))
    with pytest.raises(BadInput, match="Then the study can grow"):
        run_in_process(out, SMALL | WIDER)
    run_in_process(out, SMALL)
    assert len(run_in_process(out, SMALL | WIDER).earlier_trials) == 2


def test_a_forgotten_set_is_warned_of_and_undone_without_training(finished, tmp_path, caplog):
    out = copy(finished, tmp_path)
    model = read_origin(out / "models" / DATASET)
    (out / "models" / DATASET / "notes.txt").write_text("mine")
    with caplog.at_level("INFO", "raybench"):
        narrowed = run_in_process(out, SMALL | USELESS)
    assert any("If you forgot a --set" in r.message for r in caplog.records if r.levelname == "WARNING")
    assert [trial.params for trial in narrowed.earlier_trials] == [trial.params for trial in finished.trials]
    assert MergedIndex([narrowed, narrowed]).earlier_trials == narrowed.earlier_trials

    [earlier] = narrowed.folder.earlier_models.iterdir()
    assert read_origin(earlier) == model and str(earlier) in caplog.text
    assert (earlier / "model.safetensors").read_bytes() == outcome(finished)[5] != outcome(narrowed)[5]
    assert (out / "models" / DATASET / "notes.txt").exists()

    trial = narrowed.earlier_trials[1]
    assert {"trial": trial.id, "stage": "earlier"}.items() <= read_csv(narrowed.folder.trials)[-1].items()
    again = json.loads(command("train", out, "--trial", trial.id, "--json").out)
    assert again["validation"]["loss"] == finished.trials[1].objective

    elsewhere = ResultsFolder(tmp_path / "elsewhere/out")
    storage = StorageSync(narrowed.folder, Directory(tmp_path / "storage"), "storage")
    storage.restore()
    for _ in range(2):  # the first sends only the journal
        storage.update()
    with elsewhere.claimed():
        StorageSync(elsewhere, Directory(tmp_path / "storage"), "storage").restore()

    back = run_in_process(elsewhere.root, SMALL)
    assert outcome(back) == outcome(finished) and steps(back) == steps(narrowed)
    assert [trial.params for trial in back.earlier_trials] == [trial.params for trial in narrowed.trials]


def test_a_better_model_replaces_the_earlier_one_only_when_the_searches_have_ended(tmp_path):
    before = run_in_process(tmp_path, SMALL | USELESS)
    saved = before.saved_model(DATASET)
    spec = SMALL | {"seeds": [1, 2]}
    cut = run_in_process(tmp_path, spec, stop_after=4)
    assert cut.searches[1].objective < before.searches[1].objective and cut.saved_model(DATASET) == saved
    grown = run_in_process(tmp_path, spec)
    assert grown.saved_model(DATASET) != saved and not grown.folder.earlier_models.exists()


def test_a_pause_saves_the_model_of_the_answer_so_far(tmp_path, monkeypatch):
    saved = run_in_process(tmp_path, SMALL | USELESS).saved_model(DATASET)
    receive = JobScheduler.receive

    def pause_at_the_first_final(scheduler, job, update):
        has_room = receive(scheduler, job, update)
        if update.final and job.recipe.length:
            assert scheduler.journal.saved_model(DATASET) == saved
            scheduler.pause()
            raise Killed
        return has_room

    monkeypatch.setattr(JobScheduler, "receive", pause_at_the_first_final)
    paused = run_in_process(tmp_path, SMALL | {"seeds": [1, 2]})
    assert paused.saved_model(DATASET) == chosen(paused)[1].key != saved


def test_results_csv_keeps_the_test_scores_of_earlier_searches_and_races(raced, tmp_path):
    def scores(results):
        return {(row["optimizer"], row["seed"], row["test_loss"]) for row in read_csv(results.folder.results)}

    grown = run_in_process(copy(raced, tmp_path), RACED | USELESS | {"seeds": [1]})
    assert scores(raced) < scores(grown)
    assert [row["stage"] for row in read_csv(grown.folder.results)] == ["search"] * 3 + ["earlier"] * 11
    assert "The present spec cost" in summary(grown) and "with that of earlier specs" in summary(grown)


def test_a_new_metric_that_is_not_scored_yet_is_not_asked_for_again(finished, tmp_path):
    cut = run_in_process(copy(finished, tmp_path), SMALL | {"metrics": ["loss", "chrf"]}, stop_after=0)
    assert "not scored yet: repeat the run's command" in summary(cut) and "Add it" not in summary(cut)


def test_a_model_of_an_earlier_plan_is_warned_of_when_nothing_can_be_recommended(finished, tmp_path):
    printed = summary(run_in_process(copy(finished, tmp_path), SMALL | WIDER, stop_after=0))
    assert "Nothing can be recommended" in printed and "are from before the spec was changed" in printed


def test_a_folder_of_format_1_grows(tmp_path):
    out = shutil.copytree(Path(__file__).parent / "fixtures/format-1/folder", tmp_path / "out")
    before = FolderIndex.read(out)
    changes = {"search.budget": 3, "search.space.lr": {"log": [1e-3, 1]}}
    grown = run_in_process(out, yaml.read(out / "spec.yaml")[0] | changes)
    new = run_in_process(tmp_path / "new", yaml.read(out / "spec.yaml")[0])
    tuned = [[row for row in outcome(results)[1] if row["mode"] == "basic"] for results in (grown, new)]
    assert tuned[0] == tuned[1] and grown.saved_model(DATASET) == new.saved_model(DATASET)
    assert [t.params for t in grown.earlier_trials] == [t.params for t in before.trials if t.cell.mode == "basic"]


def test_mlflow_keeps_earlier_trials_and_whatever_has_a_note(tmp_path):
    before = run_in_process(tmp_path, SMALL | HALVING)
    client = mirror(before.folder)
    trials = {run.info.run_id: run.data for run in runs_of(client, "tags.kind = 'trial'")}
    noted = [runs_of(client, f"tags.kind = '{kind}' and tags.mode = 'basic'")[0] for kind in ("search", "final")]
    for run in noted:
        client.set_tag(run.info.run_id, names.NOTE, "mine")

    for changes in ({"search.budget": 4}, {"search.budget": 4} | WIDER):
        results = run_in_process(tmp_path, SMALL | HALVING | changes)
        runs = {run.info.run_id: run for run in runs_of(mirror(results.folder))}
        assert all(runs[id_].data.metrics == data.metrics for id_, data in trials.items())
        assert {run.info.status for run in runs.values()} == {"FINISHED"}
        shown = {run.data.tags.get("trial"): run.data for run in runs.values()}
        for trial in [*results.trials, *results.earlier_trials]:
            assert (shown[trial.id].tags["stage"], shown[trial.id].metrics["steps"]) == (trial.stage, trial.steps)
        assert sum(run.data.tags["kind"] == "search" for run in runs.values()) == len(results.searches)
    assert {runs[id_].data.tags["stage"] for id_ in trials} == {"earlier"}
    assert [runs[run.info.run_id].data.tags[names.NOTE] for run in noted] == ["mine", "mine"]


def test_a_race_is_mirrored_through_a_kill_and_out_of_the_plan_and_back(raced, tmp_path):
    def stages(client):
        return {
            run.info.run_id: run.data.tags["stage"]
            for run in runs_of(client, "tags.seed = '101'")
            if "stage" in run.data.tags
        }

    mirror(run_in_process(tmp_path, RACED, stop_after=10).folder)
    results = run_in_process(tmp_path, RACED)
    assert outcome(results) == outcome(raced)
    assert {(row["seed"] == "1", row["stage"]) for row in read_csv(results.folder.results)} == {
        (True, "search"),
        (False, "race"),
    }
    client = mirror(results.folder)
    in_race = stages(client)
    assert list(in_race.values()) == ["race"] * 5

    assert stages(mirror(run_in_process(tmp_path, RACED | {"seeds": [1]}).folder)) == dict.fromkeys(in_race, "earlier")
    results = run_in_process(tmp_path, RACED)
    assert stages(mirror(results.folder)) == in_race
    assert_synced(client, results)
    [tracked] = read_tracked(embedded_uri(results.folder), []).values()
    assert (tracked.trials, claim_of(tracked)) == (results.trials, outcome(raced)[4])
