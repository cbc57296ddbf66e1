"""What things are called in MLflow."""

import re

from raybench.records.rows import UNTRAINED, Cell, Params

# The tags by which raybench finds its own runs again.
JOURNAL, SEARCH, MIRRORS, FINISHED_AS = (f"raybench.{name}" for name in ("journal", "search", "mirrors", "finished_as"))
OURS = "raybench"  # on an experiment
PARENT_RUN = "mlflow.parentRunId"
SAMPLES = "samples.jsonl"  # an artifact of each final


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
