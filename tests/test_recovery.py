"""Timed checkpoints, torn ones, failures that must stay small, and the copy in storage. No Ray is needed for these."""

import json
import random
import shutil
from pathlib import Path

import pytest
import safetensors.torch
from helpers import Killed, chosen, command, read_csv, run_in_process

from raybench.errors import BadInput, BadSpec, RaybenchError
from raybench.results.folder import ResultsFolder
from raybench.storage.stores import Directory
from raybench.storage.sync import StorageSync
from raybench.training import model_and_data
from raybench.training.trainer import Trainer

SPEC = {"modes": ["default", "basic"], "strategies": ["random", "asha"], "train.evals": 3, "search.budget": 2}
ALWAYS = SPEC | {"resources.checkpoint_every": "0.000001s"}
MODEL = "models/synthetic-en-de"


def outcome(results):
    folder = results.folder
    curves = {key: [(e.step, e.train_loss, e.scores) for e in final.curve] for key, final in results.finals.items()}
    weights = (folder.root / MODEL / "model.safetensors").read_bytes()
    return read_csv(folder.results), read_csv(folder.trials, ["seconds"]), curves, weights


@pytest.fixture
def updates(monkeypatch):
    taken, update = [], Trainer._update
    monkeypatch.setattr(Trainer, "_update", lambda training: (taken.append(training.step), update(training)))
    return taken


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return run_in_process(tmp_path_factory.mktemp("reference"), SPEC)


def killing(after, kind=lambda job, report: True):
    heard = iter(range(after, -1, -1))

    def hear(job, report):
        if kind(job, report) and not next(heard):
            raise Killed

    return hear


def test_a_kill_costs_one_checkpoints_worth_in_segments_and_finals_alike(reference, tmp_path, updates):
    dice, kills = random.Random(1), 0
    while not (tmp_path / "results.csv").exists():
        results = run_in_process(tmp_path, ALWAYS, hear=killing(dice.randrange(6, 14)))
        kills += 1
        assert len(list(tmp_path.glob("checkpoints/[!w]*.safetensors"))) <= 4  # without the kept weights
    assert kills > 5 and outcome(results) == outcome(reference)
    assert len(updates) < sum(work.trained + work.rebuilt + work.final_steps for work in reference.work) + kills


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-2000] + bytes(2000))


@pytest.mark.parametrize("tear", [zero_the_end, lambda path: path.write_bytes(path.read_bytes()[:-1])])
def test_a_torn_checkpoint_is_noticed_and_trained_again(reference, tmp_path, tear, caplog):
    run_in_process(tmp_path, ALWAYS, hear=killing(4, lambda job, report: report.saved and not job.final))
    for path in tmp_path.glob("checkpoints/*.safetensors"):
        tear(path)
    assert outcome(run_in_process(tmp_path, SPEC)) == outcome(reference)
    assert "is missing or torn" in caplog.text


def test_a_torn_checkpoint_does_not_hide_the_good_ones_after_it(tmp_path, updates):
    spec = ALWAYS | {"modes": "default"}
    run_in_process(tmp_path, spec, hear=killing(6, lambda job, report: report.saved))
    for path in tmp_path.glob("checkpoints/*.safetensors"):
        zero_the_end(path)
    run_in_process(tmp_path, spec, hear=killing(3, lambda job, report: report.saved))
    updates.clear()
    run_in_process(tmp_path, spec)
    assert updates[0] == 4


def test_a_torn_best_model_is_trained_again(reference, tmp_path):
    shutil.copytree(reference.folder.root, tmp_path, dirs_exist_ok=True)
    (tmp_path / MODEL / "model.safetensors").write_bytes(b"")
    assert outcome(run_in_process(tmp_path, SPEC)) == outcome(reference)


def test_storage_that_takes_nothing_fails_a_final_after_three_tries(tmp_path, monkeypatch, updates):
    def refuse(self, name):
        assert len(updates) < 100
        raise PermissionError(name)

    monkeypatch.setattr(Directory, "writing", refuse)
    [failure] = run_in_process(tmp_path, ALWAYS | {"modes": "default"}).failures
    assert "tried 3 times" in failure.traceback and len(updates) == 3 * 9


def test_a_cap_that_was_lowered_holds_from_the_first_job(tmp_path):
    def held():
        return sum(path.stat().st_size for path in tmp_path.glob("checkpoints/*.safetensors"))

    def watch(job):
        assert held() <= 200_000

    run_in_process(tmp_path, spec := {"strategies": "successive_halving"}, stop_after=7)
    assert held() > 400_000
    run_in_process(tmp_path, spec | {"resources.disk": "200KB"}, watch=watch)


def test_asha_stops_if_its_first_trials_all_fail_after_their_first_rung(tmp_path, monkeypatch):
    update = Trainer._update
    monkeypatch.setattr(Trainer, "_update", lambda training: 1 / 0 if training.step else update(training))
    with pytest.raises(RaybenchError, match=r"(?s)the first 3 trainings all failed.*ZeroDivisionError"):
        run_in_process(tmp_path, {"strategies": "asha"})


def test_a_device_is_recorded_although_it_finished_no_job(reference, tmp_path, monkeypatch):
    spec = ALWAYS | {"modes": "default"}
    run_in_process(tmp_path, spec, hear=killing(0, lambda job, report: report.saved))
    with monkeypatch.context() as patch:
        patch.setattr("raybench.training.accelerators.Accelerator.describe", lambda place: "Card B")
        run_in_process(tmp_path, spec, hear=killing(3, lambda job, report: report.saved))
    assert [setup.device for setup in run_in_process(tmp_path, spec).setups] == ["CPU, fp32", "Card B", "CPU, fp32"]


def test_a_local_metric_may_move(tmp_path):
    def run(name):
        metric = shutil.copytree(Path(__file__).parent / "length_gap", tmp_path / name / "length_gap")
        return run_in_process(tmp_path / "out", {"modes": "default", "metrics": str(metric)})

    assert run("here").work == run("there").work


def test_an_edit_beside_the_pretrained_weights_is_refused(tiny_t5, tmp_path):
    spec = {"modes": "default", "model": {"pretrained": str(shutil.copytree(tiny_t5, tmp_path / "t5"))}}
    run_in_process(tmp_path / "out", spec)
    config = tmp_path / "t5/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dropout_rate": 0.3}))
    with pytest.raises(BadInput, match=r"its pretrained model's config\.json changed"):
        run_in_process(tmp_path / "out", spec)


def test_a_metric_without_a_curve_is_taken_at_the_best_step(tmp_path):
    def final(curve):
        metric = {"name": "gap", "evaluate": str(Path(__file__).parent / "length_gap"), "curve": curve}
        results = run_in_process(tmp_path / str(curve), {"modes": "default", "metrics": [metric]})
        assert command("report", results.folder.root).status == 0
        return chosen(results)[1]

    along, at_last = final(True), final(False)
    assert (at_last.validation, at_last.test) == (along.validation, along.test)
    assert all("gap" in e.scores for e in along.curve) and not any("gap" in e.scores for e in at_last.curve)


def test_checkpoints_that_vanish_in_mid_run_are_trained_again(reference, tmp_path, caplog):
    def sweep(job):
        for path in tmp_path.glob("checkpoints/*.safetensors") if job.save and not job.final else ():
            if not path.name.startswith(job.key):
                path.unlink()

    spec = {"strategies": "successive_halving"}
    assert outcome(run_in_process(tmp_path, spec, watch=sweep)) == outcome(run_in_process(tmp_path / "whole", spec))
    assert "is missing or torn" in caplog.text


def test_a_newer_checkpoint_is_refused_and_kept(tmp_path):
    run_in_process(tmp_path, ALWAYS, hear=killing(2, lambda job, report: report.asks_to_save))
    [path] = tmp_path.glob("checkpoints/*.safetensors")
    safetensors.torch.save_file({}, path, {"format": "2"})
    with pytest.raises(RaybenchError, match=r"a checkpoint has format 2.*Upgrade"):
        run_in_process(tmp_path, SPEC)
    assert path.exists()


def test_timed_checkpoints_stay_under_the_cap(reference, tmp_path):
    held = []

    def hear(job, report):
        held.append(sum(path.stat().st_size for path in tmp_path.glob("checkpoints/*.safetensors")))

    assert outcome(run_in_process(tmp_path, ALWAYS | {"resources.disk": "500KB"}, hear=hear)) == outcome(reference)
    assert 0 < max(held) <= 500_000


def test_a_model_that_was_saved_but_not_yet_judged_is_not_trained_again(reference, tmp_path, monkeypatch, updates):
    def die(self, planned, recipe):
        raise Killed

    with monkeypatch.context() as patch:
        patch.setattr("raybench.engine.best_models.BestModels._keep", die)
        run_in_process(tmp_path, {"modes": "default"})
    run_in_process(tmp_path, {"modes": "default"})
    assert len(updates) == 9 and (tmp_path / MODEL / "model.safetensors").exists()


def test_the_users_own_files_survive_a_better_model_and_the_end_of_the_run(tmp_path):
    first = chosen(run_in_process(tmp_path, {"modes": "default"}))
    own = [
        tmp_path / MODEL / "notes.txt",
        tmp_path / "checkpoints/mine-1.safetensors",
        tmp_path / "checkpoints/model-x/a",
    ]
    for path in own:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    best = chosen(run_in_process(tmp_path, {"modes": ["default", "basic"]}))
    assert json.loads((tmp_path / MODEL / "origin.json").read_text())["final"] == best[1].key != first[1].key
    assert [path.read_text() for path in own] == ["mine"] * 3


def fail_to_decode(monkeypatch, condition):
    generate = model_and_data.generate

    def failing(model, sources, settings, *others):
        if condition(settings):
            raise MemoryError("too wide a beam")
        return generate(model, sources, settings, *others)

    monkeypatch.setattr(model_and_data, "generate", failing)


def test_a_decoding_that_raises_fails_no_trial_with_another(tmp_path, monkeypatch):
    fail_to_decode(monkeypatch, lambda settings: settings.max_new_tokens == 2)
    space = {"generate.max_new_tokens": {"choice": [2, 3, 5]}}
    spec = {"optimizers": [{"name": "sgd", "fixed": {"lr": 1}}], "modes": "full", "strategies": "grid"}
    results = run_in_process(tmp_path, spec | {"search": {"objective": "chrf", "budget": 3, "space": space}})
    statuses = {trial.params["generate.max_new_tokens"]: trial.status for trial in results.trials}
    assert statuses == {2: "failed", 3: "completed", 5: "completed"}


def test_a_final_that_raises_leaves_its_trial_standing(reference, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        fail_to_decode(patch, lambda settings: True)
        results = run_in_process(tmp_path, SPEC)
    assert read_csv(results.folder.trials, ["seconds"]) == read_csv(reference.folder.trials, ["seconds"])
    assert not results.finals and all(failure.final for failure in results.failures)
    assert outcome(run_in_process(tmp_path, SPEC)) == outcome(reference)


def copy_of(out, storage):
    folder = ResultsFolder(out)
    with folder.claimed():
        (copy := StorageSync(folder, Directory(storage), "the bucket")).restore()
    copy.update()
    copy.update()
    return copy


def test_a_folder_is_restored_whole_from_its_copy(reference, tmp_path):
    copy_of(shutil.copytree(reference.folder.root, tmp_path / "old head/study"), tmp_path / "storage")
    copy_of(tmp_path / "new head/study", tmp_path / "storage")
    results = run_in_process(tmp_path / "new head/study", SPEC)
    assert results.work == reference.work and outcome(results) == outcome(reference)
    assert len(list(results.folder.outputs.iterdir())) == len(reference.finals)


def test_a_restore_that_was_cut_short_goes_on(reference, tmp_path, monkeypatch):
    copy_of(shutil.copytree(reference.folder.root, tmp_path / "old head/study"), tmp_path / "storage")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Directory, "fetch", lambda *_: 1 / 0)
        copy_of(tmp_path / "new head/study", tmp_path / "storage")
    copy_of(tmp_path / "new head/study", tmp_path / "storage")
    assert outcome(run_in_process(tmp_path / "new head/study", SPEC)) == outcome(reference)


def test_storage_that_holds_anything_else_is_refused_and_untouched(reference, tmp_path):
    copy_of(shutil.copytree(reference.folder.root, tmp_path / "one/study"), storage := tmp_path / "storage")
    run_in_process(tmp_path / "other/study", {"modes": "default"})
    with pytest.raises(BadSpec, match="hold different runs"):
        copy_of(tmp_path / "other/study", storage)
    assert (storage / "study/journal.jsonl").read_bytes() == reference.folder.journal.read_bytes()
    with pytest.raises(BadSpec, match="files that raybench didn't write"):
        copy_of(tmp_path / "fresh/one", tmp_path)
    with pytest.raises(BadSpec, match="would overlap"):
        copy_of(tmp_path / "one/study", tmp_path / "one")


def test_of_two_runs_on_one_copy_the_slower_stops(reference, tmp_path):
    first = copy_of(shutil.copytree(reference.folder.root, tmp_path / "one/study"), tmp_path / "storage")
    second = copy_of(tmp_path / "two/study", tmp_path / "storage")
    for copy in (second, first):
        run_in_process(copy.folder.root, SPEC)
        copy.update()
    assert second.conflict is None and "another run writes to the bucket/study" in str(first.conflict)
    assert (tmp_path / "storage/study/journal.jsonl").read_bytes() == second.folder.journal.read_bytes()


def test_rows_that_a_later_release_added_are_refused_as_such(tmp_path):
    results = run_in_process(tmp_path, {"modes": "default"})
    with results.folder.journal.open("a") as file:
        file.write(results.start.model_copy(update={"format": 99}).model_dump_json() + "\n")
    assert "has format 99" in command("report", tmp_path).err


def test_meteor_with_and_without_wordnet_is_never_mixed(tmp_path, monkeypatch):
    spec = {"modes": "default", "metrics": "meteor"}
    monkeypatch.setattr("raybench.metrics.meteor.installed_wordnet", lambda: None)
    run_in_process(tmp_path, spec)
    monkeypatch.setattr("raybench.metrics.meteor.installed_wordnet", object)
    with pytest.raises(BadInput, match="its WordNet for METEOR changed"):
        run_in_process(tmp_path, spec)
