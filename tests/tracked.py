"""Writes a results folder to MLflow in this process, and reads what MLflow holds through its own client."""

import sqlite3
from collections import Counter
from contextlib import closing

from mlflow import MlflowClient

from raybench.results.index import FolderIndex
from raybench.tracking import names
from raybench.tracking.database import embedded_uri
from raybench.tracking.mirror import Mirror


def mirror(folder, uri=None):
    """Syncs the store at `uri`, or the folder's own, and returns a client for it."""
    uri = uri or embedded_uri(folder)
    writer = Mirror(FolderIndex(folder), uri)
    writer.sync()
    writer.close()
    return MlflowClient(uri)


def damage_curves(folder):
    """Overwrites the first page of the metrics table and of its indexes, as a bad disk might."""
    with closing(sqlite3.connect(folder.mlflow, timeout=60, isolation_level=None)) as connection:
        connection.execute("BEGIN EXCLUSIVE")
        connection.execute("UPDATE experiments SET last_update_time = 1")  # so that others drop their cached pages
        [(page_bytes,)] = connection.execute("PRAGMA page_size")
        pages = connection.execute("SELECT rootpage FROM sqlite_master WHERE tbl_name = 'metrics'").fetchall()
        with folder.mlflow.open("r+b", buffering=0) as file:  # closing it would release this process's locks
            for (page,) in pages:
                file.seek((page - 1) * page_bytes)
                file.write(b"\xff" * page_bytes)
            connection.execute("COMMIT")


def runs_of(client, wanted=""):
    experiment = client.get_experiment_by_name("tiny")
    return client.search_runs([experiment.experiment_id], wanted) if experiment else []


def models_of(client):
    return client.search_logged_models([client.get_experiment_by_name("tiny").experiment_id])


def history(client, run, key):
    return sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, key))


def contents(client):
    """Returns everything that the runs hold except ids and times, by run name."""
    runs = runs_of(client)
    named = {run.info.run_id: run.info.run_name for run in runs}
    return {
        run.info.run_name: (
            (run.info.status, run.info.user_id, bool(run.info.end_time), run.data.params, run.data.metrics),
            {key: named.get(value, value) for key, value in run.data.tags.items()},
            {key: history(client, run, key) for key in run.data.metrics},
            sorted(file.path for file in client.list_artifacts(run.info.run_id)),
        )
        for run in runs
    }


def assert_synced(client, results):
    """Asserts that there is one closed run for each trial, final and search, with each point once.

    The saved model must be there once too, as the output of a search that found it.
    """
    runs = runs_of(client)
    named = {run.info.run_name: run for run in runs}
    assert {run.info.status for run in runs} <= {"FINISHED", "FAILED"}
    assert Counter(run.data.tags["kind"] for run in runs) == {
        **{"trial": len(results.trials), "search": len(results.searches), "experiment": 1, "journal": 1},
        "final": sum(bool(search.final) for search in results.searches),
    }
    for trial in results.trials:
        run = named[names.trial_run(trial.cell, trial.number, trial.params)]
        assert (run.data.tags["status"], run.data.tags["trial"]) == (trial.status, trial.id)
        assert run.data.tags["mlflow.parentRunId"] == named[names.search_run(trial.cell)].info.run_id
        assert float(run.data.params["lr"]) == trial.params["lr"]
        curve = [(e.step, e.scores["loss"]) for e in results.curve(trial) if e.scores]
        assert history(client, run, "validation_loss") == curve
        assert history(client, run, "steps") == [(trial.steps, trial.steps)]
    for search in results.searches:
        final = results.final_of(search)
        for run in (named[names.final_run(search.cell)], named[names.search_run(search.cell)]):
            assert history(client, run, "validation_loss") == [(e.step, e.scores["loss"]) for e in final.curve]
            for metric, score in final.test.items():
                assert history(client, run, f"test_{names.key(metric)}") == [(final.best_step, score)]

    final = results.finals[results.saved_model("synthetic-en-de")]
    [model] = [model for model in models_of(client) if model.tags["kind"] == "model"]
    finders = [named[names.search_run(search.cell)] for search in results.searches if search.final == final.key]
    [finder] = [run for run in finders if run.info.run_id == model.source_run_id]
    assert [output.model_id for output in finder.outputs.model_outputs].count(model.model_id) == 1
    assert (model.status, float(model.params["lr"])) == ("READY", final.hyperparameters["lr"])
    splits = {"validation": final.validation, "test": final.test}
    scores = [(names.key(f"{split}_{name}"), value) for split in splits for name, value in splits[split].items()]
    assert sorted((metric.key, metric.value) for metric in model.metrics) == sorted(scores)
