import random
import shutil
import sqlite3
from collections import Counter
from contextlib import closing

import pytest
from helpers import command, run_in_process
from mlflow import MlflowClient
from test_execution import fail_when
from tracked import assert_level, contents, runs_of

from raybench.errors import BadInput
from raybench.results.folder import ResultsFolder
from raybench.tracking import blocks, database, names, ui
from raybench.tracking.database import embedded_uri
from raybench.tracking.embedded import Embedded
from raybench.tracking.mirror import Mirror
from raybench.tracking.outline import Outline

SPEC = {"strategies": ["asha", "random"]}


@pytest.fixture(scope="module")
def empty(tmp_path_factory):
    """MLflow takes seconds to make its tables."""
    path = tmp_path_factory.mktemp("empty") / "mlflow.db"
    MlflowClient(f"sqlite:///{path}").search_experiments()
    return path


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return run_in_process(tmp_path_factory.mktemp("finished"), SPEC)


@pytest.fixture
def folder(finished, empty, tmp_path):
    folder = ResultsFolder(shutil.copytree(finished.folder.root, tmp_path / "results"))
    shutil.copy(empty, folder.mlflow)
    return folder


def mirror(folder, uri=None):
    writer = Mirror(Outline(folder), uri or embedded_uri(folder))
    writer.catch_up()
    writer.close()
    return MlflowClient(uri or embedded_uri(folder))


def test_mlflow_ends_level_with_the_journal_whatever_came_between(tmp_path, monkeypatch):
    folder = ResultsFolder(tmp_path / "100% résults?")
    run_in_process(folder.root, SPEC, stop_after=5)
    folder.mlflow.write_bytes(b"what a power cut left" * 1000)
    statuses = {(run.info.status, run.data.tags.get("status")) for run in runs_of(mirror(folder))}
    assert ("KILLED", "interrupted") in statuses and "RUNNING" not in dict(statuses)
    assert (folder.logs / "mlflow.old.db").read_bytes().startswith(b"what a power cut left")

    fail_when(monkeypatch, lambda training: training.step == 5)
    run_in_process(folder.root, SPEC, stop_after=12)
    assert "failed" in {run.data.tags.get("status") for run in runs_of(mirror(folder))}
    monkeypatch.undo()

    for more in ({}, {"metrics": ["bleu", "chrf"]}):  # the second trains the finals again
        results = run_in_process(folder.root, SPEC | more)
        assert_level(client := mirror(folder), results)
    before = {run.info.run_id for run in runs_of(client)}
    client.delete_experiment(experiment := runs_of(client)[0].info.experiment_id)
    assert {run.info.run_id for run in runs_of(mirror(folder))} == before
    assert f"/#/experiments/{experiment}/runs?" in ui.server_for(folder, None).url


def test_writing_straight_to_sqlite_gives_what_mlflows_client_gives(folder, empty, tmp_path):
    elsewhere = f"sqlite:///{shutil.copy(empty, tmp_path / 'shared.db')}"
    assert contents(mirror(folder)) == contents(client := mirror(folder, elsewhere))
    assert all(run.info.artifact_uri.startswith((tmp_path / "mlartifacts").as_uri()) for run in runs_of(client))


@pytest.mark.parametrize("seed", range(3))
def test_a_writer_that_keeps_dying_writes_nothing_twice(seed, folder, finished, monkeypatch):
    dice, deaths = random.Random(seed), 0

    def mortal(write):
        def writing(*arguments):
            result = write(*arguments)
            if dice.random() < 0.05:
                raise TimeoutError  # it is stored, and the writer never hears so
            return result

        return writing

    for name in ("_create", "_log", "set_status"):
        monkeypatch.setattr(Embedded, name, mortal(getattr(Embedded, name)))
    while True:
        try:
            client = mirror(folder)
            break
        except TimeoutError:
            deaths += 1
    assert deaths
    assert_level(client, finished)


def test_a_folder_that_goes_back_to_an_earlier_copy_replaces_what_it_trains_otherwise(folder):
    mirror(folder)
    lines = folder.journal.read_bytes().splitlines(keepends=True)
    folder.journal.write_bytes(b"".join(lines[: len(lines) // 2]))
    results = run_in_process(folder.root, SPEC | {"resources.threads": 1})
    assert_level(client := mirror(folder), results)
    [copy] = runs_of(client, "tags.kind = 'journal'")
    assert blocks.decode(copy.data.tags) == folder.journal.read_bytes()


def test_a_copy_keeps_its_artifacts_to_itself_and_a_model_is_stored_once(folder, tmp_path):
    def files(root):
        return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}

    mirror(folder)
    copy, before = ResultsFolder(shutil.copytree(folder.root, tmp_path / "ma copie é")), files(folder.root)
    run_in_process(copy.root, SPEC | {"seeds": [1, 2]})
    client = mirror(copy)
    assert files(folder.root) == before
    shutil.rmtree(folder.root)
    for run in runs_of(client, "tags.kind = 'final'"):
        assert [file.path for file in client.list_artifacts(run.info.run_id)] == ["samples.jsonl"]
    [stored] = copy.artifacts.rglob("model.safetensors")
    assert stored.samefile(copy.models / "synthetic-en-de/model.safetensors")


@pytest.mark.parametrize(
    ("change", "sound"),
    [
        ("UPDATE runs SET artifact_uri = 'file:///etc'", True),
        ("UPDATE runs SET run_uuid = '../..' WHERE rowid = 1", False),
        ("CREATE TRIGGER t AFTER UPDATE ON runs BEGIN UPDATE runs SET artifact_uri = '/etc'; END", False),
    ],
)
def test_no_path_in_someone_elses_database_leads_outside(change, sound, folder):
    client = mirror(folder)
    with closing(sqlite3.connect(folder.mlflow)) as theirs, theirs:
        theirs.execute(change)
    assert database.settle(folder) == sound  # one that isn't is made again
    if sound:
        assert all(run.info.artifact_uri.startswith(folder.artifacts.as_uri()) for run in runs_of(client))


def test_newer_runs_are_refused(folder):
    client = mirror(folder)
    for run in runs_of(client):
        client.set_tag(run.info.run_id, names.FORMAT_TAG, "2")
    with pytest.raises(BadInput, match=r"format 2.*Upgrade"):
        mirror(folder)
    assert "has format 2" in command("report", embedded_uri(folder)).err


def test_searches_without_a_winner_and_the_protocol_show_everywhere(empty, tmp_path):
    spec = {"optimizers": "sgd", "search.space.lr.log": [1e6, 1e9], "seeds": [1, 2], "train.loss_on_padding": True}
    folder = run_in_process(tmp_path, spec | {"model.max_target_tokens": 24}).folder
    shutil.copy(empty, folder.mlflow)
    shown = command("report", tmp_path).out
    assert shown.startswith("Partly as published") and "21 tokens" not in shown and "Nothing can be" in shown
    assert Counter(line.rpartition(",")[2] for line in folder.results.read_text().splitlines())["no winner"] == 2
    tables = [*folder.report.glob("tables/scores*"), *folder.report.glob("tables/searches*")]
    assert tables and all("0 of 2: no winner" in path.read_text() for path in [*tables, folder.report / "index.html"])
    client = mirror(folder)
    lost = runs_of(client, "tags.kind = 'search' and tags.optimizer = 'sgd'")
    assert [(r.info.status, r.data.tags["status"], r.data.tags["winner"]) for r in lost] == (
        [("FAILED", "diverged", "none")] * 2
    )
    [overview] = runs_of(client, "tags.protocol = 'partly as published'")
    assert "no winner" in overview.data.tags[names.NOTE]
    assert client.get_experiment_by_name("tiny").tags[names.NOTE].startswith("Partly as published")


def test_a_trials_curve_is_there_while_it_trains(empty, tmp_path):
    def curve(run):
        return sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, "train_loss"))

    spec = {"strategies": "random", "search.budget": 1}
    results = run_in_process(tmp_path, spec)
    lines = results.folder.journal.read_bytes().splitlines(keepends=True)
    begun = next(index for index, line in enumerate(lines) if b'"kind":"underway"' in line)
    results.folder.journal.write_bytes(b"".join(lines[:begun]))
    shutil.copy(empty, results.folder.mlflow)
    live, client = (
        Mirror(Outline(results.folder), embedded_uri(results.folder)),
        MlflowClient(embedded_uri(results.folder)),
    )
    expected = [(e.step, e.train_loss) for e in results.curve(results.trials[0])]

    for end, status, steps in [(begun + 3, "running", 2), (begun + 6, "running", 5), (len(lines), "completed", 9)]:
        results.folder.journal.write_bytes(b"".join(lines[:end]))
        live.catch_up()
        [run] = runs_of(client, "tags.kind = 'trial'")
        assert (run.data.tags["status"], curve(run)) == (status, expected[:steps])
        assert float(run.data.params["lr"]) == results.trials[0].params["lr"]


def test_a_journal_survives_as_tags_while_it_grows():
    noise = random.Random(0).randbytes(blocks.BLOCK + 9000)
    tags = blocks.encode(0, noise[: blocks.BLOCK]) | blocks.encode(1, noise[blocks.BLOCK :])
    assert blocks.decode(tags) == noise and max(map(len, tags.values())) <= 5000
    assert blocks.decode(tags | blocks.encode(1, b"shorter")) == noise[: blocks.BLOCK] + b"shorter"
