"""What things are called in MLflow."""

import json
import re
from collections.abc import Mapping

from raybench.digests import digest
from raybench.errors import NewerFormat
from raybench.params import Params
from raybench.results.rows import UNTRAINED, Cell

FORMAT = 1  # of the runs and their tags

# The tags by which raybench finds its own runs again.
JOURNAL, SEARCH, MIRRORS, ENDED_AS = (f"raybench.{name}" for name in ("journal", "search", "mirrors", "ended_as"))
FORMAT_TAG, LEVEL = "raybench.format", "raybench.level"
OURS = "raybench"  # on an experiment
DISCARDED = "discarded"  # the kind of a run that raybench has deleted
PARENT_RUN, NOTE = "mlflow.parentRunId", "mlflow.note.content"
SAMPLES = "samples.jsonl"  # an artifact of each final
VIEW = "raybench"  # of the UI's table


def check_format(tags: Mapping[str, str], origin: str) -> None:
    if (found := tags.get(FORMAT_TAG, "")).isdecimal() and int(found) > FORMAT:
        raise NewerFormat(origin, int(found), FORMAT)


def experiment_tags(metrics: list[str], note: str) -> dict[str, str]:
    """Without these, the UI opens on its pages for language-model traces, and its table of runs shows no score."""
    columns = [f"tags.`{tag}`" for tag in (*Cell._fields, "status")]
    columns += [f"metrics.`{key(name)}`" for name in ("objective", *(f"test_{metric}" for metric in metrics))]
    view = {"selectedColumns": columns, "orderByKey": "attributes.start_time", "orderByAsc": True}
    kind = {"mlflow.experimentKind": "custom_model_development"}
    return {OURS: "true", **kind, f"mlflow.sharedViewState.{VIEW}": json.dumps(view)} | ({NOTE: note} if note else {})


def search_key(cell: Cell) -> str:
    """A user's names can't go into a query."""
    return digest(*cell)


def key(name: str) -> str:
    """MLflow refuses most punctuation in the names of metrics, parameters and tags."""
    spelled = name.replace("+", "_plus").replace("@", "_at_")
    return re.sub(r"[^\w. -]", lambda match: f"_{ord(match[0]):02x}", spelled)[:250]


def search(cell: Cell) -> str:
    """What tells runs apart comes first, since the UI cuts long names."""
    words = cell[1:2] if cell.optimizer == UNTRAINED else cell[1:3] if cell.mode == "default" else cell[1:4]
    return f"{' '.join(words)}, seed {cell.seed}, {cell.dataset}"


def trial(cell: Cell, number: int, params: Params) -> str:
    rate = f", lr {params['lr']:.3g}" if isinstance(params.get("lr"), float) else ""
    return f"trial {number}{rate} ({search(cell)})"


def final(cell: Cell) -> str:
    return f"final ({search(cell)})"


def mirrors_final(key: str) -> str:
    return f"final {key}"
