import socket
from collections import Counter

from helpers import run_in_process
from mlflow import MlflowClient
from test_execution import fail_when

from raybench.records.folder import Folder
from raybench.records.results import Results
from raybench.tracking.mirror import Mirror
from raybench.tracking.writer import embedded_uri, following

SPEC = {"strategies": ["asha", "random"]}


def mirror(folder):
    Mirror(Results(folder), embedded_uri(folder)).close()
    client = MlflowClient(embedded_uri(folder))
    return client, client.search_runs([client.get_experiment_by_name("tiny").experiment_id])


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
    named = {run.info.run_name: run for run in runs}
    assert {run.info.status for run in runs} == {"FINISHED"}
    assert len(named) == len(runs) == len(results.trials) + 2 * len(results.searches)
    for trial in results.trials:
        run = named[trial.id]
        assert run.data.tags["mlflow.parentRunId"] == named[str(trial.cell)].info.run_id
        assert float(run.data.params["lr"]) == trial.params["lr"]
        history = client.get_metric_history(run.info.run_id, "validation_loss")
        assert sorted((p.step, p.value) for p in history) == [(e.step, e.scores["loss"]) for e in results.curve(trial)]
    for search in results.searches:
        assert named[f"{search.cell}/final"].data.metrics["test_bleu"] == results.final_of(search).test["bleu"]


def test_a_server_that_is_down_costs_a_warning(tmp_path, caplog):
    folder = run_in_process(tmp_path, {"modes": "default"}).folder
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))  # and never listens
        with following(folder, f"http://127.0.0.1:{reserved.getsockname()[1]}"):
            pass
    assert "MLflow is behind the journal" in caplog.text
