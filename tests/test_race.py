"""`seeds: auto`, on real trainings of a few steps. Where a test needs a certain course, it replaces their scores."""

import json
import random
import shutil
import time
from collections import Counter
from contextlib import nullcontext

import pytest
from helpers import TINY, Killed, command, read_csv, run_in_process

import raybench
from raybench.cli.display import describe
from raybench.engine.cost import race_steps
from raybench.engine.plan import make_plan, prepare
from raybench.engine.scheduler import JobScheduler
from raybench.replay.reading import read_tasks
from raybench.spec import loading, yaml
from raybench.training.trainer import Trainer

DATA = "synthetic-en-de"
STEPS = 3
SMALL = {
    "data.limit": {"train": 40, "validation": 6, "test": 2},
    "seeds": "auto",
    "train.steps": STEPS,
    "train.evals": 1,
    "metrics": "loss",
}
TUNED = SMALL | {"optimizers": ["adam", "sgdm", "sgd"], "strategies": "random", "search.max_seeds": 5}
UNTUNED = SMALL | {"optimizers": ["adam", "sgdm", "sgd"], "modes": "default", "search.max_seeds": 6}


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr("raybench.report.writing._plots", lambda *_: [])  # they are slow


@pytest.fixture
def updates(monkeypatch):
    """The step of every update of any training."""
    taken, update = [], Trainer._update
    monkeypatch.setattr(Trainer, "_update", lambda trainer: (taken.append(trainer.step), update(trainer)))
    return taken


@pytest.fixture(scope="module")
def shown():
    return []


@pytest.fixture(scope="module")
def reference(tmp_path_factory, shown):
    return run_in_process(tmp_path_factory.mktemp("reference"), TUNED, hear=comeback, show=shown.append)


def answer_of(results):
    return raybench.load_results(results.folder.root).answer


def rounds_of(results, dataset=DATA):
    """Each round's trainings, as the fresh seeds, counted from 1, of each optimizer."""
    rounds = []
    for each in results.rounds:
        seeds = {}
        for cell in (entrant.cell for entrant in each.entrants if entrant.cell.optimizer != "untrained"):
            seeds.setdefault(cell.optimizer, []).append(cell.seed - 100)
        rounds += [seeds] if each.dataset == dataset else []
    return rounds


def outcome(results):
    folder = results.folder
    weights = (folder.models / DATA / "model.safetensors").read_bytes()
    tables = read_csv(folder.results), read_csv(folder.trials, ["seconds"])
    return rounds_of(results), answer_of(results).lines[:2], tables, weights, folder.best_spec.read_text()


def scripted(**losses):
    """Returns a `hear` that gives each optimizer's finals these validation losses, seed by seed, on every pair."""

    def hear(job, update):
        if update.final and job.recipe.length:
            by_seed = losses[job.recipe.optimizer]
            loss = by_seed[job.recipe.seed - 101] if job.recipe.seed > 100 else 9.0
            update.final.validation["loss"] = loss
            update.final.by_pair["validation"].blocks["loss"] = [loss] * 6

    return hear


# sgd is retired behind adam, which then loses the lead.
comeback = scripted(adam=[1.0, 1.0, 1.0, 3.0, 1.0], sgdm=[0.5, 1.5, 1.3, 1.0, 1.0], sgd=[1.4] * 5)


def test_the_race_trains_the_tuned_settings_once_on_each_fresh_seed(reference):
    winners = {search.cell.optimizer: search.params for search in reference.searches if search.cell.seed == 1}
    raced = [trial for trial in reference.trials if trial.cell.seed != 1]
    assert all((trial.stage, trial.params) == ("race", winners[trial.cell.optimizer]) for trial in raced)
    assert len({trial.cell for trial in raced}) == len({trial.objective for trial in raced}) == len(raced) == 15


@pytest.mark.parametrize(("lanes", "order"), [(2, 1), (7, 2)])
def test_neither_the_slots_nor_the_order_changes_a_result(lanes, order, reference, tmp_path):
    assert outcome(run_in_process(tmp_path, TUNED, hear=comeback, lanes=lanes, order=order)) == outcome(reference)


def test_kills_change_no_result_and_lose_no_timed_checkpoint(reference, tmp_path, updates):
    dice = random.Random(0)
    kills = Counter()

    def hear(job, update):
        comeback(job, update)
        if update.step > job.start + 1 and dice.random() < 0.2:
            kills["race" if job.recipe.seed > 100 else "search"] += 1
            raise Killed

    while not (tmp_path / "results.csv").exists():
        results = run_in_process(tmp_path, TUNED | {"resources.checkpoint_every": "0.000001s"}, hear=hear)
    assert outcome(results)[:4] == outcome(reference)[:4] and kills["race"] >= 5 and kills["search"]
    undisturbed = sum(work.trained + work.rebuilt + work.final_steps for work in reference.work)
    assert len(updates) <= undisturbed + kills.total()


def test_a_journal_that_is_cut_at_a_round_resumes_to_the_same_end(reference, tmp_path):
    lines = reference.folder.journal.read_text().splitlines(keepends=True)
    *_, last_round = (index for index, line in enumerate(lines) if json.loads(line)["kind"] == "round")
    for kept in (last_round, last_round + 1):
        folder = tmp_path / str(kept)
        folder.mkdir()
        (folder / "journal.jsonl").write_text("".join(lines[:kept]))
        assert outcome(run_in_process(folder, TUNED, hear=comeback)) == outcome(reference)


def test_a_finished_folder_trains_nothing(reference, tmp_path):
    def refuse(job):
        pytest.fail(f"{job.key} was run")

    again = run_in_process(shutil.copytree(reference.folder.root, tmp_path / "copy"), TUNED, watch=refuse)
    assert outcome(again) == outcome(reference)


def test_a_rival_that_is_clearly_behind_is_retired(tmp_path):
    hear = scripted(adam=[1.0, 1.0, 1.0, 1.0], sgdm=[1.9, 2.0, 2.1, 2.0], sgd=[3.0, 3.01, 3.02])
    results = run_in_process(tmp_path, UNTUNED, hear=hear)
    assert rounds_of(results)[1:] == [{"adam": [4], "sgdm": [4]}]
    answer = answer_of(results)
    assert (answer.choice, answer.decided, answer.seeds, answer.rivals_left) == ("adam", True, 4, ())
    assert answer.lines[1].startswith("Decided on 4 fresh seeds and 6 validation pairs: with these settings")


def test_a_retired_rival_comes_back_against_a_new_leader_on_all_the_seeds_that_it_missed(reference):
    assert rounds_of(reference) == [
        {"adam": [1, 2, 3], "sgdm": [1, 2, 3], "sgd": [1, 2, 3]},
        {"adam": [4], "sgdm": [4]},
        {"adam": [5], "sgdm": [5], "sgd": [4, 5]},
    ]


@pytest.mark.parametrize("behind", [0.004, 0.0])
def test_of_equivalent_or_tied_rivals_the_cheaper_is_chosen_and_not_the_first_listed(behind, tmp_path):
    hear = scripted(adam=[1.0] * 3, sgdm=[1.0 + behind] * 3, sgd=[2.0] * 3)  # sgdm keeps half of adam's state
    answer = answer_of(run_in_process(tmp_path, UNTUNED, hear=hear))
    assert (answer.choice, answer.decided, answer.seeds) == ("sgdm", True, 3)
    assert answer.lines[1].endswith("It is equivalent to adam, and is the cheaper.")
    assert json.loads((tmp_path / "models" / DATA / "origin.json").read_text())["optimizer"] == "sgdm"


def test_a_tie_on_one_seed_goes_to_the_cheaper_too(tmp_path):
    answer = answer_of(run_in_process(tmp_path, UNTUNED | {"seeds": 1}, hear=scripted(adam=[], sgdm=[], sgd=[])))
    assert (answer.choice, answer.decided) == ("sgd", False)


CLOSE = {"adam": [1.0] * 6, "sgdm": [0.9, 1.2, 1.0, 1.1, 0.9, 1.1], "sgd": [3.0] * 6}


def test_at_max_seeds_the_answer_names_those_left_and_the_most_lost(tmp_path):
    answer = answer_of(run_in_process(tmp_path, UNTUNED | {"search.max_seeds": 4}, hear=scripted(**CLOSE)))
    assert (answer.choice, answer.decided, answer.seeds, answer.rivals_left) == ("adam", False, 4, ("sgdm",))
    # The gap is 0.05, with a standard error of 0.0645. The t quantile for 4 seeds is 8.05.
    assert answer.most_lost == pytest.approx(0.05 + 0.0645 * 8.05, abs=0.001)
    assert answer.lines[1] == (
        "Undecided on 4 fresh seeds and 6 validation pairs: sgdm may be better. "
        "A wrong pick among these loses at most 0.570 in loss. To race on, raise search.max_seeds."
    )


def test_a_bound_beyond_the_whole_gain_is_left_out(tmp_path):
    hear = scripted(adam=[1.0] * 3, sgdm=[0.1, 3.0, 0.2], sgd=[3.0] * 3)
    answer = answer_of(run_in_process(tmp_path, UNTUNED | {"search.max_seeds": 3}, hear=hear))
    assert 6 < answer.most_lost < float("inf") and "loses at most" not in answer.lines[1]


@pytest.mark.parametrize(("pairs", "seeds"), [(5, 3), (6, 5)])
def test_the_race_ends_when_only_the_pairs_are_lacking(pairs, seeds, tmp_path):
    def hear(job, update):
        scripted(adam=[1.0] * 6, sgd=[2.0] * 6)(job, update)
        if update.final and job.recipe.length:  # one pair holds all of the gap
            gap = pairs * (job.recipe.optimizer == "sgd")
            update.final.by_pair["validation"].blocks["loss"] = [1.0 + gap] + [1.0] * (pairs - 1)

    spec = UNTUNED | {"optimizers": ["adam", "sgd"], "data.limit.validation": pairs}
    for _ in range(2):  # a second run must end where the first did
        answer = answer_of(run_in_process(tmp_path, spec, hear=hear))
        assert (answer.decided, answer.seeds) == (False, seeds)
    assert answer.lines[1].endswith("Use more validation pairs, in a new folder.")


def test_a_higher_max_seeds_races_on_in_the_same_folder(tmp_path, updates):
    for seeds in (3, 4):
        updates.clear()
        results = run_in_process(tmp_path, UNTUNED | {"search.max_seeds": seeds}, hear=scripted(**CLOSE))
        assert answer_of(results).seeds == seeds
    assert len(updates) == 2 * STEPS


@pytest.mark.parametrize(("bad_seed", "decided"), [(21.0, True), (3.5, False)])
def test_a_seed_that_ruins_a_rival_does_not_hide_how_far_behind_it_is(bad_seed, decided, tmp_path):
    """The untrained model's loss is between the two, so only the first is left out of the interval."""
    spec = UNTUNED | {"optimizers": ["adam", "sgd"], "search.max_seeds": 4}
    hear = scripted(adam=[1.0] * 4, sgd=[1.5, bad_seed, 1.501, 1.502])
    assert answer_of(run_in_process(tmp_path, spec, hear=hear)).decided == decided


def test_min_seeds_keeps_a_beaten_rival_in_the_race_and_can_be_raised_in_the_same_folder(tmp_path, updates):
    clear_lead = scripted(adam=[1.0] * 5, sgdm=[2.0] * 5, sgd=[3.0] * 5)
    for least, trainings in ((3, 3 + 9), (5, 6)):  # the first run also trains the tuning seed
        updates.clear()
        results = run_in_process(tmp_path, UNTUNED | {"search.min_seeds": least}, hear=clear_lead)
        seeds = list(range(1, least + 1))
        assert rounds_of(results) == [{"adam": seeds, "sgdm": seeds, "sgd": seeds}]
        assert (answer_of(results).decided, answer_of(results).seeds) == (True, least)
        assert len(updates) == trainings * STEPS


def test_at_the_time_limit_the_answer_rests_on_the_finished_rounds(tmp_path, monkeypatch):
    receive, monotonic, late = JobScheduler.receive, time.monotonic, []

    def receive_until_seed_5(scheduler, job, update):
        scripted(**CLOSE)(job, update)
        if job.recipe.seed == 105 and job.recipe.length and update.last:
            late.append(job)
        return receive(scheduler, job, update)

    monkeypatch.setattr(JobScheduler, "receive", receive_until_seed_5)
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 600 * bool(late))
    monkeypatch.setattr("raybench.tracking.writer.following", lambda *_: nullcontext())  # MLflow is slow to start
    limited = UNTUNED | {"resources.time_limit": "9min", "resources.executor": "local", "resources.slots": 1}
    (tmp_path / "limited.yaml").write_text(loading.to_yaml(loading.load(TINY, limited)))
    stopped = command("run", tmp_path / "limited.yaml", "--out", tmp_path / "out")
    assert stopped.status == 130 and "the time limit" in stopped.err
    assert "sgdm may be better. A wrong pick among these loses at most 0.570" in stopped.out
    summary = (tmp_path / "out/report/summary.md").read_text()
    assert "This experiment is not finished: 1 of its 16 searches and race trainings" in summary
    assert "Undecided on 4 fresh seeds and 6 validation pairs: sgdm may be better." in summary
    assert "loses at most 0.570 in loss" in summary and "max_seeds" not in summary


def test_the_test_split_changes_no_choice_round_or_seed(reference, tmp_path):
    dice = random.Random(0)

    def turn_test_around(job, update):
        comeback(job, update)
        if update.final:
            update.final.test["loss"] = 20 - update.final.test["loss"] + dice.random()
        if update.final and job.recipe.length:
            update.final.by_pair["test"].blocks["loss"] = [dice.random() for _ in range(7)]

    other = run_in_process(tmp_path, TUNED | {"data.limit.test": 7}, hear=turn_test_around)
    ours, theirs = answer_of(other), answer_of(reference)
    assert ours.score != theirs.score and rounds_of(other) == rounds_of(reference)
    assert (ours.choice, ours.settings, ours.lines[1]) == (theirs.choice, theirs.settings, theirs.lines[1])
    assert outcome(other)[3] == outcome(reference)[3]


DIVERGES = {"name": "sgd", "fixed": {"lr": 1e30}}


def test_a_rival_without_a_winner_stays_out_of_the_race(tmp_path):
    results = run_in_process(tmp_path, UNTUNED | {"optimizers": [DIVERGES, "adam", "sgdm"], "search.max_seeds": 3})
    assert rounds_of(results) == [{"adam": [1, 2, 3], "sgdm": [1, 2, 3]}]
    report = command("report", tmp_path)
    assert report.status == 0 and "no winner" in report.out and "sgd" not in answer_of(results).rivals_left


@pytest.mark.parametrize("optimizers", [["adam"], [DIVERGES, "adam"]])
def test_a_single_rival_needs_no_race(optimizers, tmp_path):
    results = run_in_process(tmp_path, UNTUNED | {"optimizers": optimizers})
    answer = answer_of(results)
    assert not results.rounds and (answer.choice, answer.decided) == ("adam", True)
    assert answer.lines[1].startswith("It had no rival with a model")


def test_settings_that_diverge_on_a_fresh_seed_lose_the_lead(tmp_path, monkeypatch):
    evaluate = Trainer.evaluate

    def diverge(trainer, *arguments, **options):
        if (trainer.recipe.optimizer, trainer.recipe.seed) == ("adam", 102) and trainer.step:
            next(iter(trainer.parameters)).detach().fill_(float("nan"))
        return evaluate(trainer, *arguments, **options)

    def hear(job, update):
        if update.final and update.final.test:
            scripted(adam=[1.0] * 3, sgdm=[2.0] * 3, sgd=[3.0] * 3)(job, update)

    monkeypatch.setattr(Trainer, "evaluate", diverge)
    answer = answer_of(run_in_process(tmp_path, UNTUNED | {"search.max_seeds": 3}, hear=hear))
    assert (answer.choice, answer.rivals_left) == ("sgdm", ("adam",))
    assert "diverged on fresh seeds: adam" in command("report", tmp_path).out


def assert_one_answer(results, dataset=DATA):
    """The answer, its score, the saved model and the spec that trains it again all agree."""
    answer = raybench.load_results(results.folder.root).answers[dataset]
    model = results.folder.models / dataset
    origin = json.loads((model / "origin.json").read_text())
    assert f"test loss {answer.score:.3f}" in answer.lines[0] and origin["test"]["loss"] == answer.score
    assert origin["params"].pop("optimizer", origin["optimizer"]) == answer.choice
    assert origin["params"] == answer.settings and f"lr {answer.settings['lr']:.3g}" in answer.lines[0]

    spec = results.folder.best_spec if dataset == DATA else model / "spec.yaml"
    [optimizer] = yaml.read(spec)[0]["optimizers"]
    assert (optimizer["name"], optimizer["fixed"]["lr"]) == (answer.choice, answer.settings["lr"])
    assert json.loads(command("train", spec, "--json").out)["test"]["loss"] == answer.score
    if dataset == DATA:
        options = "--data", DATA, "--metrics", "loss", "--set", "data.limit.test=2", "--json"
        options += "--set", f"seeds={origin['seed']}"  # which draws the test pairs
        assert json.loads(command("evaluate", model, *options).out)["loss"] == pytest.approx(answer.score)


def test_the_answer_of_a_race_is_one_answer(reference):
    assert_one_answer(reference)


def test_the_answer_of_a_list_of_seeds_is_one_answer(tmp_path):
    results = run_in_process(tmp_path, TUNED | {"optimizers": ["sgd", "adam"], "seeds": [1, 2, 3]})
    assert not results.rounds and len({search.params.get("lr") for search in results.searches}) > 4
    assert_one_answer(results)


def test_a_joint_search_races_the_optimizer_and_the_batch_size_that_won(tmp_path):
    search = {"joint": True, "budget": 3, "max_seeds": 3, "space": {"train.batch_size": {"choice": [4, 16]}}}
    spec = SMALL | {"optimizers": ["sgd", "adam"], "modes": ["default", "full"], "strategies": "random"}
    results = run_in_process(tmp_path, spec | {"search": search, "train.steps": None, "train.epochs": 0.8})
    tuned, *raced = (search for search in results.searches if search.cell.optimizer == "sgd+adam")
    assert [search.params for search in raced] == [tuned.params] * 3
    steps = {results.final_of(search).curve[-1].step for search in raced}
    assert steps == {32 // tuned.params["train.batch_size"]}
    assert answer_of(results).mode == "full"
    assert_one_answer(results)


def test_each_dataset_has_a_race_of_its_own(tmp_path):
    (tmp_path / "own.csv").write_text("en,de\n" + "".join(f"cat {n},Katze {n}\n" for n in range(100)))
    limit = SMALL["data.limit"]
    own = {"name": "own", "path": str(tmp_path / "own.csv"), "source": "en", "target": "de", "limit": limit}
    spec = UNTUNED | {"optimizers": ["adam", "sgd"], "search.max_seeds": 4}
    del spec["data.limit"]
    spec["data"] = [{"name": DATA, "limit": limit}, own]
    plan = make_plan(prepare(loading.load(TINY, spec)))
    of_own = {dataset.fingerprint for (name, _), dataset in plan.datasets.items() if name == "own"}

    def hear(job, update):
        sgd = [0.1, 0.9, 0.4, 0.6] if job.recipe.data in of_own else [2.0] * 3
        scripted(adam=[1.0] * 4, sgd=sgd)(job, update)

    results = run_in_process(tmp_path / "out", spec, hear=hear, lanes=3)
    assert [len(rounds_of(results, dataset)) for dataset in (DATA, "own")] == [1, 2]
    loaded = raybench.load_results(tmp_path / "out")
    assert [(each.choice, each.decided) for each in loaded.answers.values()] == [("adam", True), ("sgd", False)]
    assert (loaded.answer.dataset, loaded.answer.decided) == (None, False)
    assert command("report", tmp_path / "out").out.startswith("Over 2 datasets")
    assert loaded.answer.lines[1].startswith("Undecided on 3 to 4 fresh seeds a dataset")
    for dataset in (DATA, "own"):
        assert_one_answer(results, dataset)
    folder = run_in_process(tmp_path / "out", spec | {"data": spec["data"][::-1]}, hear=hear).folder
    assert folder.best_spec.read_text() == (folder.models / "own/spec.yaml").read_text()


def test_progress_names_who_is_in_the_race_and_only_grows(reference, shown):
    shares = [progress.share for progress in shown]
    assert shares == sorted(shares) and shares[-1] == 1
    assert all(progress.share < 1 for progress in shown if progress.racing)
    lines = list(dict.fromkeys(describe(progress).partition(", about")[0] for progress in shown if progress.racing))
    assert lines[0] == "seed 3 of at most 5, in the race: adam, sgdm and sgd"
    assert lines[1] == "seed 4 of at most 5, in the race: adam and sgdm" and len(lines) == 3
    assert (shown[-1].searches_done, shown[-1].searches, shown[-1].racing) == (3, 3, {})


def test_the_dry_run_bounds_what_the_race_spends(reference):
    least, most = race_steps(make_plan(prepare(loading.load(TINY, TUNED))))
    assert (least, most) == (3 * 3 * STEPS, 3 * 5 * STEPS)
    raced = [trial for trial in reference.trials if trial.stage == "race"]  # every rival came to the last seed
    assert sum(trial.charged for trial in raced) == most
    assert sum(trial.charged for trial in raced if trial.cell.seed <= 103) == least
    printed = command("run", reference.folder.spec, "--dry-run", "--out", reference.folder.root / "unused").out
    assert f"on 3 to 5 fresh seeds, for at least {least} and at most {most} steps" in printed
    untuned = "--set", "modes=default", "--out", reference.folder.root / "unused"
    printed = command("run", reference.folder.spec, "--dry-run", *untuned).out
    assert f"In all:    at most {3 * STEPS + least} steps if the race ends after its first round" in printed


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("seeds=automatic", "seeds: write auto, or whole numbers such as [1, 10, 100], not 'automatic'"),
        ("seeds=[auto, 1]", "not 'auto'"),
        ("seeds=[]", "seeds: list at least one"),
        ("seeds=-1", "seeds: must be greater than or equal to 0"),
        ("seeds=[1, 1]", "seeds: 1 is listed twice"),
        ("search.max_seeds=2", "search.max_seeds: must be greater than or equal to 3"),
        ("search.min_seeds=21", "search.min_seeds: 21 is more than search.max_seeds, which is 5"),
        ("search.max_seeds=201", "search.max_seeds: must be less than or equal to 200"),
    ],
)
def test_a_bad_value_gets_one_clear_line(setting, expected, reference):
    refused = command("run", reference.folder.spec, "--dry-run", "--set", setting)
    assert refused.status == 2 and expected in refused.err and refused.err.count("\n") == 1


def test_train_takes_a_racing_spec_and_repeats_a_trial_of_the_race(reference):
    assert command("train", reference.folder.spec).status == 0
    trial = next(trial for trial in reversed(reference.trials) if trial.stage == "race")
    again = command("train", reference.folder.root, "--trial", trial.id, "--json")
    assert json.loads(again.out)["validation"]["loss"] == trial.objective and "may differ" not in again.err


def test_replay_reads_the_searches_and_not_the_race(reference):
    tasks = read_tasks(reference.folder.root)
    assert [len(task.curves) for task in tasks] == [3, 3, 3]
