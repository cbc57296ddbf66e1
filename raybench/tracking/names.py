"""The names of raybench's tags, metrics and runs in MLflow. They are stored, so they must not change."""

import re
from collections.abc import Mapping

from raybench.digests import digest
from raybench.errors import NewerFormat
from raybench.params import Params
from raybench.results.rows import UNTRAINED, Cell

FORMAT = 1  # the version of the runs and their tags

# The tags by which raybench finds its own runs again. overview.py adds the journal itself, as `raybench.block.*`,
# `raybench.copied` and `raybench.checksum`, and a hash of each uploaded artifact, as `raybench.has.*`.
# logged_models.py adds a hash of the description that it wrote, as `raybench.description`.
FORMAT_TAG = "raybench.format"
JOURNAL = "raybench.journal"  # the journal's id, which tells results folders of one name apart
SEARCH = "raybench.search"  # a hash of the search's name
MIRRORS = "raybench.mirrors"  # which of the search's runs this is
ENDED_AS = "raybench.ended_as"  # a hash of the row that the run shows in full. It is empty until then
EXPERIMENT_TAG = "raybench"  # marks an experiment as raybench's
EXPERIMENT_TAGS = {EXPERIMENT_TAG: "true", "mlflow.experimentKind": "custom_model_development"}

PARENT_RUN = "mlflow.parentRunId"
NOTE = "mlflow.note.content"

MIRRORS_SEARCH = "search"  # the value of MIRRORS on a search's own run
DISCARDED = "discarded"  # the `kind` of a run that raybench has deleted
REPLACED = "replaced"  # the `kind` of a run that raybench would have deleted, had a user not added to it
SAMPLES = "samples.jsonl"  # an artifact of each final
VIEW = "raybench"  # the saved view of the UI's table of runs
JOURNAL_RUN = "journal, for raybench report"  # the name of the run that holds the journal

_CELL_TAGS = Cell._fields[:-1]  # `model` is a tag only where the spec lists several

# Any other tag or metric is a user's. Add a name here when `run_content` or `overview` starts to write it.
_OWN_TAGS = {*Cell._fields, "kind", "status", "trial", "stage", "winner", "protocol", PARENT_RUN, "mlflow.runName"}
_OWN_METRICS = {"train_loss", "objective", "steps", "steps_charged", "trials", "empty_share", "capped_share"}


def is_own_tag(name: str) -> bool:
    return name in _OWN_TAGS or name.startswith(("raybench.", "winner.", "signature."))


def is_own_metric(name: str) -> bool:
    return name in _OWN_METRICS or name.startswith(("validation_", "test_"))


def is_own_run_name(name: str, tags: Mapping[str, str]) -> bool:
    """Returns whether a run with these tags still has the name that raybench gave it."""
    if not tags.keys() >= set(_CELL_TAGS):
        return name == JOURNAL_RUN
    search = re.escape(search_run(Cell._make(tags.get(field, "") for field in Cell._fields)))
    return bool(re.fullmatch(rf"{search}|(final|trial \d+(, lr \S+)?) \({search}\)", name))


def check_format(tags: Mapping[str, str], origin: str) -> None:
    """Refuses a run that a newer raybench has written."""
    found = tags.get(FORMAT_TAG, "")
    if found.isdecimal() and int(found) > FORMAT:
        raise NewerFormat(origin, int(found), FORMAT)


def cell_tags(cell: Cell) -> dict[str, str]:
    """Returns the tags that name a search, which each of its runs has."""
    return {field: str(value) for field, value in cell.stated().items()}


def search_key(cell: Cell) -> str:
    """Returns the value of the SEARCH tag. It is a hash, since a user's names can't safely go into a filter."""
    return digest(*cell.stated().values())


def mirrors_final(final_key: str) -> str:
    """Returns the value of the MIRRORS tag on a final's run."""
    return f"final {final_key}"


def mirrors_model(folder_name: str) -> str:
    """Returns the value of the MIRRORS tag on the logged model of a folder in `models/`."""
    return f"model {folder_name}"


def key(name: str) -> str:
    """Spells out the punctuation that MLflow refuses in the name of a metric, parameter or tag."""
    spelled = name.replace("+", "_plus").replace("@", "_at_")
    return re.sub(r"[^\w. -]", lambda match: f"_{ord(match[0]):02x}", spelled)[:250]


def search_run(cell: Cell) -> str:
    """Returns the name of a search's run. What tells runs apart comes first, since the UI cuts long names."""
    if cell.optimizer == UNTRAINED:
        method = cell.optimizer
    elif cell.mode == "default":
        method = f"{cell.optimizer} {cell.mode}"
    else:
        method = f"{cell.optimizer} {cell.mode} {cell.strategy}"
    if cell.model:
        method = f"{cell.model}: {method}"
    return f"{method}, seed {cell.seed}, {cell.dataset}"


def trial_run(cell: Cell, number: int, params: Params) -> str:
    learning_rate = f", lr {params['lr']:.3g}" if isinstance(params.get("lr"), float) else ""
    return f"trial {number}{learning_rate} ({search_run(cell)})"


def final_run(cell: Cell) -> str:
    return f"final ({search_run(cell)})"
