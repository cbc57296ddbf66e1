"""The rows of the journal, which is one JSON object a line. A row's `kind` names its class here.

The CSV files, the report and MLflow are views of these rows. `training`, `decoding` and `final` are the keys that
spec/recipe.py computes. Steps are optimizer steps, except in `Nominal` and in a search's budget and charges.

The plan is that of the last `start` row and the `round` rows after it. If one of these gives a search another budget,
space or sweep, or an entrant other `params`, the `trial` and `search` rows that it has so far no longer count, and it
writes new ones. A `start` also retracts the searches that had failed trials, so that those are tried again.

Release 0.1.0 wrote format 1. Its rows lack `data`, `optimizer_states`, `priors`, `margin`, `flat`, `by_pair`,
`validation_tokens`, `reason`, `full_length`, `nominal` and a failure's `step`. Resuming appends rows of today's format
and leaves the earlier ones as they are, so the first line still says 1.
"""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, TypeAdapter, model_validator

from raybench.digests import digest
from raybench.params import MIN_RACE_SEEDS, Params

FORMAT = 2

Scores = dict[str, float]
Status = Literal["completed", "pruned", "diverged", "failed"]


class Cell(NamedTuple):
    """Names one search."""

    dataset: str
    optimizer: str
    mode: str
    strategy: str
    seed: int
    model: str = ""  # its name, where the spec's `model` is a list

    def __str__(self) -> str:
        return f"{self.dataset_and_model}/{self.optimizer}/{self.mode}/{self.strategy}/{self.seed}"

    @property
    def dataset_and_model(self) -> str:
        """Names the searches whose losses can be compared, and whose steps take as long."""
        return f"{self.dataset}/{self.model}" if self.model else self.dataset

    def stated(self) -> dict[str, str | int]:
        """Returns the fields as they are stored, which is without `model` unless that has a name."""
        return {field: value for field, value in self._asdict().items() if field != "model" or value}

    @classmethod
    def untrained(cls, dataset: str, seed: int, model: str = "") -> "Cell":
        return cls(dataset, UNTRAINED, "default", "none", seed, model)

    @property
    def baseline(self) -> "Cell":
        """The untrained model that this search starts from."""
        return self.untrained(self.dataset, self.seed, self.model)


StoredCell = Annotated[Cell, PlainSerializer(lambda cell: tuple(cell.stated().values()))]

UNTRAINED = "untrained"


class _Row(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class Header(_Row):
    """The journal's first row."""

    kind: Literal["journal"] = "journal"
    format: int = FORMAT
    id: str  # tells this folder's MLflow runs from those of another with the same name


class Measure(_Row):
    """The direction and the scale of a metric."""

    maximize: bool
    scale: int | None  # 1, or 100 for a score out of 100. That of a user's own metric is unknown


class SplitSize(_Row):
    """The size of one split, in pairs, as the experiment's first seed drew it."""

    used: int
    available: int  # before `data.limit`
    cut_from_train: bool


class DataSummary(_Row):
    """What was found in one corpus before any training."""

    splits: dict[str, SplitSize]
    findings: list[str]  # whole sentences
    validation: dict[int, str]  # by seed: the fingerprint of its validation pairs
    corrections: list[str] = Field(default_factory=list)  # why its scores can't stand beside those of format 1


def migrated_spec(spec: dict[str, Any]) -> dict[str, Any]:
    """Adds to a spec of format 1 the keys that it lacks, with the values that say what that release did."""
    data = [{"overlap": "keep", "validation_sample": "by_seed"} | entry for entry in spec["data"]]
    model = spec["model"]
    if model["family"] == "t5":
        model = {"add_characters": False, "clean_up_outputs": True} | model
    search = {"tune_weight_decay": False} | spec.get("search", {})
    return spec | {"data": data, "model": model, "search": search}


class Prior(_Row):
    """Where the strategy `auto` starts its search for one optimizer's learning rate."""

    lr: float
    width: float  # the factor between its first rates
    source: Literal["measured", "warm_start", "start_lr", "default", "range"]
    bounded: bool = False  # the spec gives the range, so the search stays within it


class ModelPlan(_Row):
    """What is particular to one entry of the spec's list of models."""

    spaces: dict[str, dict[str, Any]]  # as in `Start`
    priors: dict[str, dict[str, Prior]]
    sizes: dict[str, tuple[int, int]] = Field(default_factory=dict)  # by dataset: the most parameters, and trained ones


class Start(_Row):
    """The plan and the setting of a run. One is written each time the experiment is started or resumed."""

    kind: Literal["start"] = "start"
    format: int = FORMAT  # of the rows from here on, since a later release may resume this journal
    time: float
    name: str
    spec: dict[str, Any]  # spec.yaml is a copy for people, who may edit it
    cells: list[StoredCell]  # in the plan's order
    objective: str
    measures: dict[str, Measure]  # by metric
    spaces: dict[str, dict[str, Any]]  # by optimizer and key: each range that mode `full` would tune, as in a spec
    sweeps: dict[str, Any]  # by optimizer: the range of its learning-rate sweep
    grids: dict[str, list[int]]  # by dataset: the steps at which a full training is evaluated
    random_start: int  # the trials that TPE draws at random
    fingerprints: dict[str, str]  # by a description, which is part of the format: one that is reworded isn't compared
    versions: dict[str, str]
    device: str
    precision: str = "auto"  # as the spec asks. What that comes to on a worker is in `Setup.device`
    slots: int
    workers: int
    threads: int
    data: dict[str, DataSummary] = Field(default_factory=dict)  # by dataset. Format 1 has none
    optimizer_states: dict[str, float] = Field(default_factory=dict)  # their sizes, as multiples of the weights'
    priors: dict[str, dict[str, Prior]] = Field(default_factory=dict)  # by dataset and optimizer
    margin: float = 0.0  # a gain in the objective that `auto` spends no more trials on
    models: dict[str, ModelPlan] = Field(default_factory=dict)  # by name, where the spec's `model` is a list

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, row: Any) -> Any:
        if not isinstance(row, dict) or row.get("format") != 1 or "spec" not in row:
            return row
        return row | {"spec": migrated_spec(row["spec"]), "cells": [Cell(*cell) for cell in row["cells"]]}

    @property
    def seed_limits(self) -> dict[str, int]:
        """`min_seeds` and `max_seeds` of the race, or nothing if the seeds are listed."""
        if self.spec["seeds"] != "auto":
            return {}
        search = self.spec["search"]
        return {"min_seeds": search.get("min_seeds", MIN_RACE_SEEDS), "max_seeds": search["max_seeds"]}

    def for_model(self, name: str) -> "Start":
        """Returns the start that one of the listed models would have alone. With no list, its name is empty."""
        if not name:
            return self
        [entry] = [entry for entry in self.spec["model"] if entry["name"] == name]
        own = {
            "spec": self.spec | {"model": {key: value for key, value in entry.items() if key != "name"}},
            "cells": [cell._replace(model="") for cell in self.cells if cell.model == name],
            "spaces": self.models[name].spaces,
            "priors": self.models[name].priors,
            "models": {},
        }
        return self.model_copy(update=own)

    @property
    def cell_columns(self) -> tuple[str, ...]:
        """The fields of a cell that a table needs."""
        return Cell._fields if self.models else Cell._fields[:-1]

    @property
    def metrics(self) -> list[str]:
        return list(self.measures)

    @property
    def maximize(self) -> bool:
        return self.measures[self.objective].maximize


class Entrant(_Row):
    """One training of a race: an arm's tuned settings on a fresh seed, or that seed's untrained model."""

    cell: StoredCell
    params: Params


class Round(_Row):
    """Adds a round of `seeds: auto` to the plan. A resumed run writes its rounds again, as it does its start."""

    kind: Literal["round"] = "round"
    dataset: str
    entrants: list[Entrant]


class Evaluation(_Row):
    """A training's scores on validation at one step."""

    kind: Literal["evaluation"] = "evaluation"
    training: str
    decoding: str
    step: int
    on_grid: bool = True  # false at the end of a short training that stops between two evaluations
    diverged: bool = False
    train_loss: float | None = None  # per target token, since the evaluation before
    scores: Scores = Field(default_factory=dict)
    test: Scores = Field(default_factory=dict)  # with `search.test_trials`, where a trial ends. It decides nothing
    train_seconds: float = 0.0
    eval_seconds: float = 0.0

    def is_on_curve(self, decoding: str, end: int) -> bool:
        """Returns whether this belongs to the curve of a trial with this decoding that stopped at step `end`."""
        return self.decoding == decoding and (0 < self.step == end or (0 < self.step < end and self.on_grid))


class PairScores(_Row):
    """How a final's scores on one split are spread over its text pairs."""

    fingerprint: str  # of the pairs
    pairs: int
    blocks: dict[str, list[float]]  # by metric: a value for each block of pairs, which varies as its share does


class Final(_Row):
    """A training with every metric, tested at its best evaluation. It has no test if it diverged."""

    kind: Literal["final"] = "final"
    key: str
    curve: list[Evaluation]
    best_step: int | None = None
    validation: Scores = Field(default_factory=dict)
    test: Scores = Field(default_factory=dict)
    signatures: dict[str, str] = Field(default_factory=dict)
    empty_share: float | None = None
    capped_share: float | None = None
    hyperparameters: Params = Field(default_factory=dict)  # read back from the optimizer object
    target_tokens_per_second: float = 0.0
    validation_tokens: int | None = None  # the target tokens over which the validation loss is a mean
    by_pair: dict[str, PairScores] = Field(default_factory=dict)  # by split. Format 1 has none
    parameters: int | None = None  # with those of an adapter. Format 1 has neither count
    trained_parameters: int | None = None


class Prediction(_Row):
    """A line of a final's outputs file."""

    source: str
    references: list[str]
    output: str
    capped: bool
    scores: Scores


class Nominal(_Row):
    """A trial's steps as its search counts them: those that the spec's batch size takes through the same data."""

    steps: int  # the steps that its search paid for
    length: int
    full_length: int


class TrialRecord(_Row):
    """A finished trial."""

    kind: Literal["trial"] = "trial"
    cell: StoredCell
    number: int
    training: str
    decoding: str
    params: Params
    length: int
    stage: Literal["search", "sweep", "race", "earlier"] = "search"  # only the index calls a trial `earlier`
    status: Status
    steps: int
    objective: float | None
    seconds: float
    reason: str = ""  # why it failed: the last line of its traceback
    full_length: int | None = None  # the steps of a full training at its batch size. Format 1 has neither of these
    nominal: Nominal | None = None

    @property
    def charged(self) -> int:
        """The steps that its search paid for it."""
        return self.nominal.steps if self.nominal else self.steps

    @property
    def nominal_length(self) -> int:
        return self.nominal.length if self.nominal else self.length

    @property
    def id(self) -> str:
        if self.stage == "earlier":  # its number may now be another trial's
            return f"{self.cell}/{self.number}-{digest(self.training, self.decoding, self.steps)[:6]}"
        return f"{self.cell}/{self.number}"

    @property
    def optimizer(self) -> str:
        """The name of its optimizer in the spec. In a joint search, that is one of its parameters."""
        return str(self.params.get("optimizer", self.cell.optimizer))


class SearchRecord(_Row):
    """A finished search, or an untrained baseline. A search whose trials all diverged has no winner."""

    kind: Literal["search"] = "search"
    cell: StoredCell
    budget: int = 0  # in optimizer steps, like `charged`
    charged: int = 0
    swept: int = 0  # the steps of the learning-rate sweep, which are outside the budget
    flat: bool = False  # it left some of its budget unspent, since more trials could not gain the margin
    winner: int | None = None
    objective: float | None = None
    before_sweep: float | None = None  # the objective that the strategy itself reached, if a sweep followed
    params: Params = Field(default_factory=dict)
    final: str | None = None


class Underway(_Row):
    """A trial was handed to a slot. It tells MLflow whose curve is growing. Like `Work`, it depends on timing."""

    kind: Literal["underway"] = "underway"
    cell: StoredCell
    number: int
    training: str
    decoding: str
    params: Params
    until: int  # the step of its next decision point


class Work(_Row):
    """What one job cost."""

    kind: Literal["work"] = "work"
    training: str
    trained: int = 0  # steps that gave new evaluations
    rebuilt: int = 0  # steps repeated because no checkpoint was left
    final_steps: int = 0
    slot: int
    started: float
    ended: float
    node: str = ""


class Setup(_Row):
    """What a worker trains with. It is recorded before anything that the worker finds or saves is used."""

    kind: Literal["setup"] = "setup"
    device: str  # such as the card's name and the precision
    versions: dict[str, str]  # of torch and transformers


class Failure(_Row):
    """A job raised. That fails the trials of its training, unless `decoding` or `final` narrows it."""

    kind: Literal["failure"] = "failure"
    training: str
    decoding: str = ""  # it raised in decoding, so only the trials with this decoding fail
    final: str = ""  # it raised in this final, which alone fails
    traceback: str
    step: int | None = None  # the steps that the training had completed, if that is known


Row = Annotated[
    Header | Start | Round | Evaluation | Final | TrialRecord | SearchRecord | Underway | Work | Setup | Failure,
    Field(discriminator="kind"),
]
ROW: TypeAdapter[Row] = TypeAdapter(Row)
