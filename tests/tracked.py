"""What MLflow holds, read through its own client."""

from collections import Counter

from raybench.tracking import names


def runs_of(client, wanted=""):
    experiment = client.get_experiment_by_name("tiny")
    return client.search_runs([experiment.experiment_id], wanted) if experiment else []


def history(client, run, key):
    return sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, key))


def contents(client):
    """All but ids and times."""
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


def assert_level(client, results):
    """One closed run for each trial, final and search, with each point once."""
    runs = runs_of(client)
    named = {run.info.run_name: run for run in runs}
    assert {run.info.status for run in runs} <= {"FINISHED", "FAILED"}
    assert Counter(run.data.tags["kind"] for run in runs) == {
        **{"trial": len(results.trials), "search": len(results.searches), "experiment": 1, "journal": 1},
        "final": sum(bool(search.final) for search in results.searches),
    }
    for trial in results.trials:
        run = named[names.trial(trial.cell, trial.number, trial.params)]
        assert (run.data.tags["status"], run.data.tags["trial"]) == (trial.status, trial.id)
        assert run.data.tags["mlflow.parentRunId"] == named[names.search(trial.cell)].info.run_id
        assert float(run.data.params["lr"]) == trial.params["lr"]
        curve = [(e.step, e.scores["loss"]) for e in results.curve(trial) if e.scores]
        assert history(client, run, "validation_loss") == curve
        assert history(client, run, "steps") == [(trial.steps, trial.steps)]
    for search in results.searches:
        final = results.final_of(search)
        for run in (named[names.final(search.cell)], named[names.search(search.cell)]):
            assert history(client, run, "validation_loss") == [(e.step, e.scores["loss"]) for e in final.curve]
            for metric, score in final.test.items():
                assert history(client, run, f"test_{names.key(metric)}") == [(final.best_step, score)]
