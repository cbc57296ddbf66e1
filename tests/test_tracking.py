import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager

from helpers import command, run_in_process
from mlflow import MlflowClient
from test_execution import fail_when

from raybench.records.folder import Folder
from raybench.records.results import Results
from raybench.tracking import blocks, names, ui
from raybench.tracking.mirror import Mirror
from raybench.tracking.writer import embedded_uri, following

SPEC = {"strategies": ["asha", "random"]}


def mirror(folder):
    Mirror(Results(folder), embedded_uri(folder)).close()
    client = MlflowClient(embedded_uri(folder))
    return client, [run for run in runs_of(client) if "dataset" in run.data.tags]


def runs_of(client, wanted=""):
    return client.search_runs([client.get_experiment_by_name("tiny").experiment_id], wanted)


def test_mlflow_ends_level_with_the_journal_whatever_came_between(tmp_path, monkeypatch):
    folder = Folder(tmp_path / "100% résults?")
    run_in_process(folder.root, SPEC, stop_after=5)
    client, runs = mirror(folder)
    assert Counter(run.info.status for run in runs)["KILLED"] == 1 and folder.mlflow.exists()

    half_written = next(run for run in runs if run.data.tags["kind"] == "trial")
    client.update_run(half_written.info.run_id, status="RUNNING")
    fail_when(monkeypatch, lambda training: training.step == 5)
    run_in_process(folder.root, SPEC | {"search.budget": 3}, stop_after=12)
    mirror(folder)
    monkeypatch.undo()

    results = run_in_process(folder.root, SPEC)
    mirror(folder)
    client, runs = mirror(folder)
    assert f"/#/experiments/{runs[0].info.experiment_id}/runs?" in ui.server_for(folder, None).url
    named = {run.info.run_name: run for run in runs}
    assert {run.info.status for run in runs} == {"FINISHED"}
    assert len(named) == len(runs) == len(results.trials) + 2 * len(results.searches)
    for trial in results.trials:
        run = named[names.trial(trial.cell, trial.number, trial.params)]
        assert (run.data.tags["status"], run.data.tags["trial"]) == (trial.status, trial.id)
        assert run.data.tags["mlflow.parentRunId"] == named[names.search(trial.cell)].info.run_id
        assert float(run.data.params["lr"]) == trial.params["lr"]
        history = client.get_metric_history(run.info.run_id, "validation_loss")
        assert sorted((p.step, p.value) for p in history) == [(e.step, e.scores["loss"]) for e in results.curve(trial)]
    for search in results.searches:
        assert named[names.final(search.cell)].data.metrics["test_bleu"] == results.final_of(search).test["bleu"]


def test_a_trials_curve_is_there_while_it_trains(tmp_path):
    def curve(run):
        return sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, "train_loss"))

    spec = {"strategies": "random", "search.budget": 1}
    results = run_in_process(tmp_path, spec)
    lines = results.folder.journal.read_bytes().splitlines(keepends=True)
    begun = next(index for index, line in enumerate(lines) if b'"kind":"underway"' in line)
    results.folder.journal.write_bytes(b"".join(lines[:begun]))
    live = Mirror(Results(results.folder), embedded_uri(results.folder))
    client, expected = live.client, [(e.step, e.train_loss) for e in results.curve(results.trials[0])]

    for end, status, steps in [(begun + 3, "running", 2), (begun + 6, "running", 5), (len(lines), "completed", 9)]:
        results.folder.journal.write_bytes(b"".join(lines[:end]))
        live.catch_up()
        [run] = runs_of(client, "tags.kind = 'trial'")
        assert (run.data.tags["status"], curve(run)) == (status, expected[:steps])
        assert float(run.data.params["lr"]) == results.trials[0].params["lr"]


@contextmanager
def mlflow_server(folder, database):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--host=127.0.0.1 --port={port} --workers=1 --backend-store-uri=sqlite:///{database}"
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    arguments = [sys.executable, "-m", "mlflow", "server", *options.split()]
    with subprocess.Popen(arguments, cwd=folder, env=environment, start_new_session=True) as server:
        try:
            while server.poll() is None:
                with socket.socket() as caller:
                    if caller.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def test_the_report_from_a_server_alone_equals_the_folders(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK", 20_000)  # so that this journal takes several
    monkeypatch.setattr("raybench.report.writing._plots", lambda *_: [])  # they are slow, and drawn from the same
    spec = {"optimizers": "sgd,adam", "seeds": "1,2", "search.budget": 2, "metrics": ["chrf++"]}
    results = run_in_process(tmp_path / "results", spec)
    assert command("report", results.folder.root).status == 0 and results.bytes_read > 2 * blocks.BLOCK

    with mlflow_server(tmp_path, tmp_path / "server.db") as uri:
        Mirror(Results(results.folder), uri).close()
        kept = results.folder.root.rename(tmp_path / "elsewhere") / "report"
        assert command("report", uri, "--out", tmp_path / "out").status == 0
        assert "Did you mean 'tiny'?" in command("report", uri, "--experiment", "tini").err

        client = MlflowClient(uri)
        finals = runs_of(client, "tags.kind = 'final' and tags.optimizer = 'sgd' and tags.seed = '2'")
        assert [run.info.run_name for run in finals] == ["final (sgd basic asha, seed 2, synthetic-en-de)"]
        assert "test_chrf_plus_plus" in finals[0].data.metrics
        [overview] = runs_of(client, "tags.kind = 'experiment'")
        held = [
            f.path
            for p in ("", "report", "models/synthetic-en-de")
            for f in client.list_artifacts(overview.info.run_id, p)
        ]
        assert {"spec.yaml", "report/index.html", "models/synthetic-en-de/model.safetensors"} <= set(held)

    files = [path.relative_to(kept) for path in kept.rglob("*.*")]
    assert {"verdicts.csv", "index.html", "tables/cost-synthetic-en-de.tex"} <= set(map(str, files))
    assert all((tmp_path / "out" / name).read_bytes() == (kept / name).read_bytes() for name in files)
    assert "no such database" in command("report", f"sqlite:///{tmp_path}/none.db").err
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    gone = command("report", uri.replace("//", "//me:secret@"))
    assert gone.status == 1 and "nothing answers there" in gone.err and "secret" not in gone.err


def test_a_journal_survives_as_tags_while_it_grows():
    noise = random.Random(0).randbytes(blocks.BLOCK + 9000)
    tags = blocks.encode(0, noise[: blocks.BLOCK]) | blocks.encode(1, noise[blocks.BLOCK :])
    assert blocks.decode(tags) == noise and max(map(len, tags.values())) <= 5000
    assert blocks.decode(tags | blocks.encode(1, b"shorter")) == noise[: blocks.BLOCK] + b"shorter"


def test_a_server_that_is_down_costs_a_warning(tmp_path, caplog):
    folder = run_in_process(tmp_path, {"modes": "default"}).folder
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))  # and never listens
        with following(folder, f"http://127.0.0.1:{reserved.getsockname()[1]}"):
            pass
    assert "MLflow is behind the journal" in caplog.text
