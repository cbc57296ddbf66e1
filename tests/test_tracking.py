"""The mirror and the folder's own database, in this process. tests/faults has the writer's process and servers."""

import json
import lzma
import random
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
from helpers import TINY, chosen, command, run_in_process
from mlflow import MlflowClient, register_model
from test_execution import fail_when
from tracked import assert_synced, contents, damage_curves, history, mirror, models_of, runs_of

from raybench import cache
from raybench.errors import BadInput
from raybench.results.folder import ResultsFolder
from raybench.results.index import FolderIndex
from raybench.tracking import database, embedded, names, overview, pages, ui, writer
from raybench.tracking.database import embedded_uri
from raybench.tracking.mirror import Mirror
from raybench.tracking.store import MlflowStore

FORMAT_1 = Path(__file__).parent / "fixtures/format-1"
SPEC = {"strategies": "random", "train.evals": 3}
WITH_PRUNING = {"strategies": ["asha", "random"]}


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return run_in_process(tmp_path_factory.mktemp("finished"), SPEC)


@pytest.fixture
def folder(finished, tmp_path):
    """A finished results folder that has no database yet."""
    return ResultsFolder(shutil.copytree(finished.folder.root, tmp_path / "results"))


@pytest.fixture(scope="module")
def snapshot(finished, tmp_path_factory):
    folder = ResultsFolder(shutil.copytree(finished.folder.root, tmp_path_factory.mktemp("synced") / "results"))
    mirror(folder)
    return folder, shutil.copytree(folder.root, folder.root.with_name("snapshot"))


@pytest.fixture
def synced(snapshot, tmp_path):
    """A finished results folder as the writer leaves it. It is put back in one place, which its database names.

    A process checks the tables' version only once for each URI, so each test reaches it through a link of its own.
    """
    original, copy = snapshot
    shutil.rmtree(original.root)
    (tmp_path / "link").symlink_to(shutil.copytree(copy, original.root))
    folder = ResultsFolder(tmp_path / "link")
    database.record_closed(folder, "1", folder.journal.stat().st_size)
    assert database.is_synced(folder)
    return folder


def run_ids(client):
    return {run.info.run_id for run in runs_of(client)}


def change_database(folder, statement):
    with closing(sqlite3.connect(folder.mlflow)) as connection, connection:
        connection.execute(statement)


def test_mlflow_ends_in_sync_with_the_journal_whatever_came_between(tmp_path, monkeypatch):
    folder = ResultsFolder(tmp_path / "100% résults?")
    run_in_process(folder.root, WITH_PRUNING, stop_after=5)
    folder.mlflow.write_bytes(b"what a power cut left" * 1000)
    statuses = {(run.info.status, run.data.tags.get("status")) for run in runs_of(mirror(folder))}
    assert ("KILLED", "interrupted") in statuses and "RUNNING" not in dict(statuses)
    assert (folder.logs / "mlflow.old.db").read_bytes().startswith(b"what a power cut left")

    fail_when(monkeypatch, lambda training: training.step == 5)
    run_in_process(folder.root, WITH_PRUNING, stop_after=12)
    assert "failed" in {run.data.tags.get("status") for run in runs_of(mirror(folder))}
    monkeypatch.undo()

    for more in ({}, {"metrics": ["bleu", "chrf"]}):  # the second trains the finals again
        results = run_in_process(folder.root, WITH_PRUNING | more)
        client = mirror(folder)
        assert_synced(client, results)
    before = run_ids(client)
    experiment = runs_of(client)[0].info.experiment_id
    client.delete_experiment(experiment)
    assert run_ids(mirror(folder)) == before

    monkeypatch.setattr(writer, "Writer", lambda *_: pytest.fail("a database that is in sync needs no writer"))
    with ui.server_for(folder, None) as server:
        assert f"/#/experiments/{experiment}/runs?" in server.url
    monkeypatch.setattr(database, "CONTENTS", database.CONTENTS + 1)  # as for a folder that an earlier release synced
    assert not database.is_synced(folder)


def test_the_folders_own_database_holds_what_any_other_store_does(folder, tmp_path):
    elsewhere = mirror(folder, f"sqlite:///{shutil.copy(embedded.empty_database(), tmp_path / 'shared.db')}")
    assert contents(mirror(folder)) == contents(elsewhere)
    assert all(run.info.artifact_uri.startswith((tmp_path / "mlartifacts").as_uri()) for run in runs_of(elsewhere))
    [weights] = (tmp_path / "mlartifacts").rglob("model.safetensors")  # the logged model only links to that run
    assert weights.relative_to(tmp_path).parts[1] in models_of(elsewhere)[0].tags[names.NOTE]
    assert str(cache.root()).encode() not in folder.mlflow.read_bytes()


def test_a_finished_trial_takes_three_requests_and_none_when_it_is_synced_again(folder, monkeypatch):
    requests = []

    def record(name, method):
        def recorded(client, *arguments, **options):
            result = method(client, *arguments, **options)
            requests.append((name, result.info.run_id if name == "create_run" else arguments[0]))
            return result

        return recorded

    for name in ("create_run", "log_batch", "set_terminated", "update_run", "set_tag", "get_run", "get_metric_history"):
        monkeypatch.setattr(MlflowClient, name, record(name, getattr(MlflowClient, name)))
    mirror(folder)
    trials = runs_of(mirror(folder), "tags.kind = 'trial'")
    calls = {tuple(name for name, run_id in requests if run_id == trial.info.run_id) for trial in trials}
    assert calls == {("create_run", "log_batch", "set_terminated")}


@pytest.mark.parametrize("seed", range(3))
def test_a_writer_that_keeps_dying_writes_nothing_twice(seed, folder, finished, monkeypatch):
    dice = random.Random(seed)
    deaths = 0

    def unreliable(write):
        def writing(*arguments, **options):
            result = write(*arguments, **options)
            if dice.random() < 0.15:
                raise TimeoutError  # the request is stored, and the writer never hears so
            return result

        return writing

    for name in ("create_run", "log", "set_status"):
        monkeypatch.setattr(MlflowStore, name, unreliable(getattr(MlflowStore, name)))
    while True:
        try:
            client = mirror(folder)
            break
        except TimeoutError:
            deaths += 1
    assert deaths
    assert_synced(client, finished)


def test_a_folder_that_goes_back_to_an_earlier_copy_replaces_what_it_trains_otherwise(folder):
    mirror(folder)
    lines = folder.journal.read_bytes().splitlines(keepends=True)
    folder.journal.write_bytes(b"".join(lines[: len(lines) // 2]))
    results = run_in_process(folder.root, SPEC | {"resources.threads": 1})
    client = mirror(folder)
    assert_synced(client, results)
    [copy] = runs_of(client, "tags.kind = 'journal'")
    assert overview.decode_journal(copy.data.tags) == folder.journal.read_bytes()


def test_a_copy_keeps_its_artifacts_to_itself_and_a_model_is_stored_once(folder, tmp_path):
    def files(root):
        return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}

    mirror(folder)
    before = files(folder.root)
    copy = ResultsFolder(shutil.copytree(folder.root, tmp_path / "ma copie é"))
    run_in_process(copy.root, SPEC | {"seeds": [1, 2]})
    client = mirror(copy)
    assert files(folder.root) == before
    shutil.rmtree(folder.root)
    for run in runs_of(client, "tags.kind = 'final'"):
        assert [file.path for file in client.list_artifacts(run.info.run_id)] == ["samples.jsonl"]
    [model] = models_of(client)
    assert "model.safetensors" in [file.path for file in client.list_logged_model_artifacts(model.model_id)]
    saved = copy.models / "synthetic-en-de/model.safetensors"
    assert all(stored.samefile(saved) for stored in copy.artifacts.rglob("model.safetensors"))
    assert len(list(copy.artifacts.glob("models/*"))) == 1


@pytest.mark.parametrize("is_registered", [False, True])
def test_the_logged_model_follows_the_saved_one_when_the_study_grows(is_registered, tmp_path, monkeypatch):
    spec = SPEC | {"modes": "default", "optimizers": ["sgd"]}
    before = run_in_process(tmp_path, spec)
    former_weights = (before.folder.models / "synthetic-en-de/model.safetensors").read_bytes()
    client = mirror(before.folder)
    [former] = models_of(client)
    if is_registered:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", client.tracking_uri)
        register_model(former.model_uri, "in use")

    results = run_in_process(tmp_path, spec | {"optimizers": ["sgd", "adam"]})
    assert_synced(mirror(results.folder), results)
    kinds = {model.params["optimizer"]: model.tags["kind"] for model in models_of(client)}
    assert kinds == {"adam": "model"} | ({"sgd": "replaced"} if is_registered else {})
    outputs = [output.model_id for run in runs_of(client) for output in run.outputs.model_outputs]
    assert sorted(outputs) == sorted(model.model_id for model in models_of(client))
    linked = [path.read_bytes() for path in results.folder.artifacts.rglob("model.safetensors")]
    assert linked.count(former_weights) == is_registered


def test_a_model_is_logged_once_if_answers_are_lost(folder, finished, monkeypatch):
    def unanswered(method):
        def calling(*arguments, **options):
            method(*arguments, **options)
            raise TimeoutError

        return calling

    for name in ("create_logged_model", "log_outputs", "finalize_logged_model"):
        with monkeypatch.context() as patch, pytest.raises(TimeoutError):
            patch.setattr(MlflowClient, name, unanswered(getattr(MlflowClient, name)))
            mirror(folder)
    assert_synced(mirror(folder), finished)


def test_runs_name_their_model_only_once_the_study_lists_several(tmp_path):
    spec = SPEC | {"modes": "default"}
    client = mirror(run_in_process(tmp_path, spec).folder)
    alone = runs_of(client)
    assert not any("model" in run.data.tags | run.data.params for run in alone)
    assert "model" not in models_of(client)[0].params

    listed = [TINY["model"] | {"name": "wide"}, TINY["model"] | {"name": "narrow", "units": 4}]
    results = run_in_process(tmp_path, spec | {"model": listed})
    runs = runs_of(mirror(results.folder))
    for model in ("wide", "narrow"):
        own = {run.info.run_name: run.data.params for run in runs if run.data.tags.get("model") == model}
        search = f"{model}: adam default, seed 1, synthetic-en-de"
        assert len(own) == 5 and search in own
        assert own[f"final ({search})"]["model"] == own[f"trial 0, lr 0.001 ({search})"]["model"] == model
    unnamed = [run.data.tags for run in runs if "model" not in run.data.tags]
    assert {tags["stage"] for tags in unnamed if "stage" in tags} == {"earlier"}
    [logged] = models_of(client)
    best = chosen(results)[0].cell
    assert logged.params["model"] == best.model
    assert client.get_run(logged.source_run_id).info.run_name == names.search_run(best)
    assert "tags.`model`" in client.get_experiment_by_name("tiny").tags["mlflow.sharedViewState.raybench"]


def test_the_experiment_links_to_a_view_that_follows_the_metrics_until_a_user_edits_it(finished):
    def columns(tags):
        return json.loads(json.loads(tags[view])["state"])["selectedColumns"]

    view = "mlflow.sharedViewState.raybench"
    released = {view: json.dumps({"selectedColumns": []})}
    tags = pages.missing_tags(finished.start, "7", released)
    assert "metrics.`test_bleu`" in columns(tags) and f"({pages.scores(7)})" in tags[names.NOTE]
    assert not pages.missing_tags(finished.start, "7", tags)

    grown = finished.start.model_copy(update={"measures": finished.start.measures | {"chrf++": None}})
    assert "metrics.`test_chrf_plus_plus`" in columns(pages.missing_tags(grown, "7", tags))
    edited = {view: json.dumps(json.loads(tags[view]) | {"updatedAt": 1}), names.NOTE: "Mine."}
    assert not pages.missing_tags(grown, "7", edited)


def test_a_folder_keeps_its_database_under_another_spelling_of_its_path(folder, tmp_path):
    before = run_ids(mirror(folder))
    (tmp_path / "link").symlink_to(folder.root)
    for path in (tmp_path / "link", folder.logs / ".."):
        database.forget_state(folder)
        assert run_ids(mirror(ResultsFolder(path))) == before


def test_what_a_user_added_survives_moving_the_folder_twice(folder, tmp_path):
    client = mirror(folder)
    noted, renamed, with_file, *_ = runs_of(client, "tags.kind = 'trial'")
    search = runs_of(client, "tags.kind = 'search' and tags.optimizer = 'adam'")[0]
    client.set_tag(noted.info.run_id, names.NOTE, "Look at this one.")
    client.update_run(renamed.info.run_id, name=f"favourite {renamed.info.run_name}")
    client.log_text(with_file.info.run_id, "Mine.", "thoughts.txt")
    client.set_tag(search.info.run_id, "paper", "table 2")
    client.log_metric(search.info.run_id, "human_rating", 4.5)
    client.set_experiment_tag(search.info.experiment_id, names.NOTE, "For the paper.")
    own_experiment = client.create_experiment("mine", folder.artifacts.as_uri())
    own_parent = client.create_run(own_experiment).info.run_id
    own_child = client.create_run(own_experiment, tags={names.PARENT_RUN: own_parent}).info.run_id
    client.log_param(own_child, "size", 7)
    client.set_logged_model_tags(models_of(client)[0].model_id, {names.NOTE: "In use."})
    before = contents(client)

    for name in ("second", "third"):
        folder = ResultsFolder(folder.root.rename(tmp_path / name))
        client = mirror(folder)
    assert contents(client) == before and len(runs_of(client)) == len(before)
    assert client.get_experiment_by_name("tiny").tags[names.NOTE] == "For the paper."
    [model] = models_of(client)
    assert (model.tags[names.NOTE], model.status, len(model.metrics)) == ("In use.", "READY", 4)
    assert [output.model_id for output in client.get_run(model.source_run_id).outputs.model_outputs] == [model.model_id]
    own_runs = [client.get_experiment_by_name("mine").experiment_id]
    [child] = client.search_runs(own_runs, "params.size = '7'")
    assert {run.info.run_id for run in client.search_runs(own_runs)} == {
        child.info.run_id,
        child.data.tags[names.PARENT_RUN],
    }
    assert {path.name for path in folder.logs.glob("*.db")} == {"mlflow.old.db", "mlflow.old.2.db"}


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE runs SET artifact_uri = 'file:///etc' WHERE rowid = 3",
        "UPDATE runs SET artifact_uri = artifact_uri || '/%2e%2e/../..', lifecycle_stage = 'deleted' WHERE rowid = 3",
        "UPDATE experiments SET artifact_location = '/etc'",
        "UPDATE logged_models SET artifact_location = 'file:///etc'",
        "UPDATE runs SET run_uuid = '../..' WHERE rowid = 1",
        "CREATE TRIGGER t AFTER UPDATE ON runs BEGIN UPDATE runs SET artifact_uri = '/etc'; END",
        "UPDATE alembic_version SET version_num = 'of another mlflow'",
    ],
)
def test_someone_elses_database_is_rebuilt_with_no_path_that_leads_outside(change, synced, finished):
    folder = synced
    change_database(folder, change)
    if "TRIGGER" in change:  # it fires as the mirror writes, and the writer's process then makes a new mirror
        with pytest.raises(ValueError, match="outside this folder"):
            mirror(folder)
        assert not database.is_synced(folder)
    assert_synced(mirror(folder), finished)
    assert (folder.logs / "mlflow.old.db").exists()
    with closing(sqlite3.connect(folder.mlflow)) as connection:
        uris = [uri for (uri,) in connection.execute("SELECT artifact_uri FROM runs")]
    root = folder.artifacts.resolve().as_uri()
    assert all(uri.startswith(root) and ".." not in uri for uri in uris)


def test_a_database_with_damaged_curves_is_rebuilt(synced, finished):
    folder = synced
    client = MlflowClient(embedded_uri(folder))
    damage_curves(folder)
    with pytest.raises(Exception, match="malformed") as failure:
        history(client, runs_of(client, "tags.kind = 'trial'")[0], "train_loss")
    assert embedded.is_damage(failure.value) and not database.is_synced(folder)
    assert_synced(mirror(folder), finished)


def test_runs_that_the_first_release_wrote_are_recognised(tmp_path):
    results = FolderIndex.read(shutil.copytree(FORMAT_1 / "folder", tmp_path / "results"))
    shutil.rmtree(results.folder.outputs)  # or samples would be uploaded to the old machine's paths
    stored = tmp_path / "shared.db"
    stored.write_bytes(lzma.decompress((FORMAT_1 / "mlflow.db.xz").read_bytes()))
    client = MlflowClient(database.sqlite_uri(stored))
    before = run_ids(client)
    finished_searches = "tags.kind = 'search' and status = 'FINISHED'"
    ended_as = {run.data.tags[names.ENDED_AS] for run in runs_of(client, finished_searches)}

    Mirror(results, client.tracking_uri).sync()
    assert run_ids(client) == before
    assert {run.data.tags[names.ENDED_AS] for run in runs_of(client, finished_searches)} == ended_as != set()


def test_newer_runs_are_refused(folder):
    client = mirror(folder)
    for run in runs_of(client):
        client.set_tag(run.info.run_id, names.FORMAT_TAG, "2")
    with pytest.raises(BadInput, match=r"format 2.*Upgrade"):
        mirror(folder)
    assert "has format 2" in command("report", embedded_uri(folder)).err
    moved = ResultsFolder(folder.root.rename(folder.root.with_name("moved")))
    with pytest.raises(BadInput, match=r"format 2.*Upgrade"):
        mirror(moved)
    assert not (moved.logs / "mlflow.old.db").exists()


def test_searches_without_a_winner_and_the_protocol_show_everywhere(tmp_path):
    spec = {"optimizers": "sgd", "search.space.lr.log": [1e6, 1e9], "seeds": [1, 2], "train.loss_on_padding": True}
    folder = run_in_process(tmp_path, spec | {"model.max_target_tokens": 24}).folder
    shown = command("report", tmp_path).out
    assert shown.startswith("Partly as published") and "21 tokens" not in shown and "Nothing can be" in shown
    assert Counter(line.split(",")[-2] for line in folder.results.read_text().splitlines())["no winner"] == 2
    tables = [*folder.report.glob("tables/scores*"), *folder.report.glob("tables/searches*")]
    assert tables and all("0 of 2: no winner" in path.read_text() for path in [*tables, folder.report / "index.html"])
    client = mirror(folder)
    lost = runs_of(client, "tags.kind = 'search' and tags.optimizer = 'sgd'")
    assert [(r.info.status, r.data.tags["status"], r.data.tags["winner"]) for r in lost] == (
        [("FAILED", "diverged", "none")] * 2
    )
    [experiment_run] = runs_of(client, "tags.protocol = 'partly as published'")
    assert "no winner" in experiment_run.data.tags[names.NOTE]
    assert client.get_experiment_by_name("tiny").tags[names.NOTE].startswith("Partly as published")


def test_a_trials_curve_is_there_while_it_trains(tmp_path):
    spec = {"strategies": "random", "search.budget": 1}
    results = run_in_process(tmp_path, spec)
    lines = results.folder.journal.read_bytes().splitlines(keepends=True)
    begun = next(index for index, line in enumerate(lines) if b'"kind":"underway"' in line)
    results.folder.journal.write_bytes(b"".join(lines[:begun]))
    live = Mirror(FolderIndex(results.folder), embedded_uri(results.folder))
    client = MlflowClient(embedded_uri(results.folder))
    expected = [(e.step, e.train_loss) for e in results.curve(results.trials[0])]

    for end, status, steps in [(begun + 3, "running", 2), (begun + 6, "running", 5), (len(lines), "completed", 9)]:
        results.folder.journal.write_bytes(b"".join(lines[:end]))
        live.sync()
        [run] = runs_of(client, "tags.kind = 'trial'")
        assert (run.data.tags["status"], history(client, run, "train_loss")) == (status, expected[:steps])
        assert float(run.data.params["lr"]) == results.trials[0].params["lr"]


def test_a_journal_survives_as_tags_while_it_grows():
    noise = random.Random(0).randbytes(overview.BLOCK_BYTES + 9000)
    tags = overview.encode_block(0, noise[: overview.BLOCK_BYTES]) | overview.encode_block(
        1, noise[overview.BLOCK_BYTES :]
    )
    assert overview.decode_journal(tags) == noise and max(map(len, tags.values())) <= 5000
    assert (
        overview.decode_journal(tags | overview.encode_block(1, b"shorter"))
        == noise[: overview.BLOCK_BYTES] + b"shorter"
    )
