"""The addresses of pages in MLflow's UI, and the experiment's tags that lead to them.

The UI keeps its mode and its columns in the browser, and no tag or server setting gives them a default. So the scores
are a saved view, and the experiment's description, which every mode shows, links to that view.
"""

import json
from collections.abc import Mapping
from contextlib import suppress

from raybench.results.rows import Start
from raybench.spec.protocol import notice
from raybench.tracking import names

VIEW_NAME = "Scores"  # in the UI's menu of saved views
_VIEW_TAG = f"mlflow.sharedViewState.{names.VIEW}"
_RUN_NAME = "attributes.`Run Name`"
_MODE = "workflowType=machine_learning"  # which the UI calls "Model training"


def scores(experiment_id: object) -> str:
    """Returns the address of the table of runs with their scores, relative to the server's."""
    return f"#/experiments/{experiment_id}/runs?{_MODE}&viewStateShareKey={names.VIEW}"


def models(experiment_id: str) -> str:
    return f"#/experiments/{experiment_id}/models?{_MODE}"


def artifacts(experiment_id: str, run_id: str) -> str:
    return f"#/experiments/{experiment_id}/runs/{run_id}/artifacts?{_MODE}"


def missing_tags(start: Start, experiment_id: str, stored: Mapping[str, str]) -> dict[str, str]:
    """Returns the tags to set on an experiment that has the tags `stored`. A user's description or view stays."""
    wanted = {}
    protocol = notice(start.spec)
    if stored.get(names.NOTE, protocol) == protocol:  # earlier releases wrote no more than that
        links = f"[Runs and their scores]({scores(experiment_id)}) · [Best models]({models(experiment_id)})"
        wanted[names.NOTE] = f"{protocol}\n\n{links}".strip()
    if not _was_edited(stored.get(_VIEW_TAG, "")):
        wanted[_VIEW_TAG] = _view(start)
    return {tag: value for tag, value in wanted.items() if stored.get(tag) != value}


def _view(start: Start) -> str:
    """Returns the saved view, in the form in which the UI itself stores one."""
    metrics = ["objective", *(f"test_{metric}" for metric in start.metrics)]
    columns = [f"metrics.`{names.key(metric)}`" for metric in metrics]
    columns += ["attributes.`Models`"]
    columns += [f"tags.`{tag}`" for tag in (*start.cell_columns, "status")]
    state = {
        "selectedColumns": columns,
        "columnOrder": [_RUN_NAME, *columns],
        "columnWidths": {_RUN_NAME: 360},  # in pixels. By default a name is cut before its seed
        "orderByKey": "attributes.start_time",
        "orderByAsc": True,
    }
    created_ms = int(1000 * start.time)
    return json.dumps({"name": VIEW_NAME, "createdAt": created_ms, "updatedAt": created_ms, "state": json.dumps(state)})


def _was_edited(view: str) -> bool:
    with suppress(ValueError, LookupError, TypeError):  # there is no view, or an earlier release's, which has no times
        times = json.loads(view)
        return bool(times["updatedAt"] != times["createdAt"])
    return False
