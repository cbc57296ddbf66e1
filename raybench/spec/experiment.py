"""The spec of an experiment."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    SerializerFunctionWrapHandler,
    TypeAdapter,
    ValidationError,
    field_validator,
    model_serializer,
    model_validator,
)

from raybench.errors import BadSpec
from raybench.params import AUTO, MIN_RACE_SEEDS, Params
from raybench.spec import limits
from raybench.spec.base import Many, Mode, Section
from raybench.spec.classes import ClassReference
from raybench.spec.data import NAME, SYNTHETIC, Data
from raybench.spec.metric import Metric
from raybench.spec.model import Generate, Model
from raybench.spec.model_list import UNNAMED, Models, has_key
from raybench.spec.report import ReportConfig
from raybench.spec.resources import Resources
from raybench.spec.space import Range, Space
from raybench.spec.train import TrainConfig
from raybench.spec.validation_errors import explain

Seed = Annotated[int, Field(ge=0, lt=2**32)]
_SEED_LIST: TypeAdapter[list[int]] = TypeAdapter(Annotated[Many[Seed], Field(min_length=1)])

# With `seeds: auto`, every search runs on one seed, and their winners race on others.
TUNING_SEED = 1
FIRST_RACE_SEED = 101


def _named(value: Any) -> Any:
    """Lets a list entry be written as its name alone."""
    return {"name": value} if isinstance(value, str) else value


class Sweep(Section):
    """Asks for the winner to be trained again at evenly spaced learning rates."""

    lr: Range
    """A range of learning rates, at which each search's winner is trained again."""
    points: int = Field(ge=2)
    """How many evenly spaced rates the sweep tries."""

    @field_validator("lr")
    @classmethod
    def _evenly_spaced(cls, values: Range) -> Range:
        if values.scale not in ("linear", "log"):
            raise ValueError("a sweep's range is linear or log")
        return values


class Optimizer(Section):
    """One entry of `optimizers`, as the user wrote it."""

    name: str = Field(pattern=NAME)
    """A built-in optimizer, or a label for yours."""
    constructor: ClassReference = Field(None, alias="class")
    """Your own optimizer, as `file.py:Class` or `module:Class`."""
    fixed: Params = Field(default_factory=dict)
    """Hyperparameters that no mode tunes, with their values."""
    space: Space = Field(default_factory=dict)
    """Ranges for this optimizer alone."""
    sweep: Sweep | None = None
    """Replaces `search.sweep` for this optimizer."""
    start_lr: PositiveFloat | None = None
    """The learning rate that `auto` tries first. Default: a measured prior."""


class StrategyEntry(Section):
    """One entry of `strategies`: a built-in one's name, or an Optuna sampler under a name of the user's choice."""

    name: str = Field(pattern=NAME)
    """A built-in strategy, or a label for your sampler."""
    sampler: ClassReference = None
    """An Optuna sampler, as `module:Class` or `file.py:Class`."""
    options: Params = Field(default_factory=dict)
    """Arguments for the sampler's constructor."""

    @model_serializer(mode="wrap")
    def _built_in_by_name(self, serialize: SerializerFunctionWrapHandler) -> Any:
        return serialize(self) if self.sampler or self.options else self.name


class SearchConfig(Section):
    """The `search` section, which applies to every strategy."""

    budget: float = Field(10, ge=1)
    """What each search may spend, in full trainings. It may be fractional."""
    objective: str = "loss"
    """The metric that a search optimizes, on the validation split."""
    eta: int = Field(3, ge=2)
    """Each rung of early stopping keeps about one trial in `eta`."""
    first_rung: PositiveInt = 1
    """No trial is stopped before this evaluation."""
    parallel: PositiveInt = 1
    """How many trials of one sequential search train at once."""
    space: Space = Field(default_factory=dict)
    """Ranges for optimizers that have none of their own, and for keys such as `model.units`."""
    sweep: Sweep | None = None
    joint: bool = False
    """Makes the optimizer one more key of a single search."""
    test_trials: bool = False
    """Also scores each trial on the test split. These scores decide nothing."""
    tune_weight_decay: bool = True
    """Whether mode `full` tunes `weight_decay`."""
    warm_start: str | None = None
    """A results folder whose tuned learning rates `auto` starts from."""
    min_seeds: int = Field(MIN_RACE_SEEDS, ge=MIN_RACE_SEEDS, le=200)
    """With `seeds: auto`, the fresh seeds that every rival runs before any is retired."""
    max_seeds: int = Field(20, ge=MIN_RACE_SEEDS, le=200)
    """With `seeds: auto`, the most fresh seeds that a rival runs, from 3 to 200."""

    @model_validator(mode="after")
    def _seed_limits_are_in_order(self) -> Self:
        if self.min_seeds > self.max_seeds:
            problem = f"{self.min_seeds} is more than search.max_seeds, which is {self.max_seeds}. Raise that too."
            raise BadSpec("search.min_seeds", problem)
        return self

    @field_validator("warm_start", mode="before")
    @classmethod
    def _absolute(cls, folder: Any) -> Any:
        return str(Path(folder).expanduser().absolute()) if isinstance(folder, str | Path) else folder


_WithSpace = TypeVar("_WithSpace", Optimizer, SearchConfig)


class TrackingConfig(Section):
    """The `tracking` section, which says where MLflow's records go."""

    uri: str | None = None
    """The MLflow server or store. Default: `MLFLOW_TRACKING_URI`, else SQLite in the results folder."""


class ExperimentSpec(Section):
    """Datasets × models × optimizers × modes × strategies × seeds."""

    model_config = ConfigDict(validate_default=True)

    name: str = Field("experiment", pattern=NAME)
    """Names the MLflow experiment, and the folder `results/NAME`. Default: the file's name."""
    data: Many[Data] = Field([Data(name=SYNTHETIC)], min_length=1)
    """One corpus, or a list. Default: `synthetic-en-de`."""
    models: Models = Field(default_factory=dict, alias="model")  # by name
    """One model, or a list in which each has a `name`. Default: an LSTM."""
    optimizers: Many[Annotated[Optimizer, BeforeValidator(_named)]] = Field([Optimizer(name="adam")], min_length=1)
    """The optimizers to compare, as names or entries. Default: `adam`."""
    modes: Many[Mode] = Field(["basic"], min_length=1)
    """`default` tunes nothing, `basic` the learning rate, and `full` everything."""
    strategies: Many[Annotated[StrategyEntry, BeforeValidator(_named)]] = Field(
        [StrategyEntry(name=AUTO)], min_length=1
    )
    """The search strategies to compare, as names or entries. Default: `auto`."""
    seeds: list[int] | Literal["auto"] = Field([1])
    """Each seed repeats every search. `auto` tunes once, then races the winners on fresh seeds until the answer is
    decided."""
    train: TrainConfig = TrainConfig()
    search: SearchConfig = SearchConfig()
    metrics: Many[Annotated[Metric, BeforeValidator(_named)]] | None = None
    """Names, or entries such as `{name: rouge1, stem: false}`. The loss and the objective are always added.
    Default: by the task."""
    generate: Generate = Generate()
    resources: Resources = Field(default_factory=dict)  # type: ignore[assignment]  # it reads the environment
    tracking: TrackingConfig = TrackingConfig()
    report: ReportConfig = ReportConfig()

    def __init__(self, /, **keys: Any) -> None:
        """Takes the keys as a file has them, and raises `BadInput` for a bad one."""
        limits.check_document(keys)
        data = keys.get("data")
        if isinstance(data, dict) and data.keys() == {"limit"}:
            keys["data"] = {"name": SYNTHETIC} | data  # a limit on the default corpus
        try:
            super().__init__(**keys)
        except ValidationError as error:
            raise explain(error, ExperimentSpec) from None
        limits.check_amounts(self)

    @property
    def lists_models(self) -> bool:
        return UNNAMED not in self.models

    @property
    def model(self) -> Model:
        """The one model. Where there are several, take it from `for_model`."""
        if len(self.models) > 1:
            raise BadSpec("model", f"this takes one model, and the spec lists {', '.join(self.models)}.")
        return next(iter(self.models.values()))

    def with_model(self, model: Model) -> Self:
        return self.model_copy(update={"models": {UNNAMED: model}})

    def for_model(self, name: str) -> Self:
        """Returns the spec of one of the models alone, without the ranges of keys that only the others have.

        Nothing is taken for granted of a user's class that has not been imported: neither its keys nor its defaults.
        """
        if not self.lists_models:
            return self
        model = self.models[name]

        def applies(key: str) -> bool:
            section, _, rest = key.partition(".")
            if section != "model":
                return True
            if model.takes_any_key:
                return len(self.models) == 1
            return has_key(model, rest) or not any(has_key(other, rest) for other in self.models.values())

        def narrowed(section: _WithSpace) -> _WithSpace:
            space = {key: values for key, values in section.space.items() if applies(key)}
            return section.model_copy(update={"space": space})

        own: dict[str, Any] = {"optimizers": list(map(narrowed, self.optimizers)), "search": narrowed(self.search)}
        if self.train.clip is None and not model.takes_any_key:
            own["train"] = self.train.model_copy(update={"clip": model.default_clip})
        return self.with_model(model).model_copy(update=own)

    @property
    def strategy_names(self) -> list[str]:
        return [entry.name for entry in self.strategies]

    @property
    def races(self) -> bool:
        return self.seeds == "auto"

    @property
    def search_seeds(self) -> list[int]:
        """The seeds on which whole searches run."""
        return [TUNING_SEED] if self.seeds == "auto" else self.seeds

    @property
    def race_seeds(self) -> list[int]:
        """The seeds that a race may come to, in order."""
        return list(range(FIRST_RACE_SEED, FIRST_RACE_SEED + self.search.max_seeds)) if self.races else []

    @field_validator("seeds", mode="plain")
    @classmethod
    def _auto_or_list(cls, value: Any) -> Any:
        if value in ("auto", ["auto"]):
            return "auto"
        if isinstance(value, str) and value.isalpha():
            raise ValueError(f"write auto, or whole numbers such as [1, 10, 100], not {value!r}")
        return _SEED_LIST.validate_python(value)

    @field_validator("optimizers", "modes", "strategies", "seeds", "metrics")
    @classmethod
    def _each_once(cls, items: list[Any] | None) -> list[Any] | None:
        seen = set()
        for name in (getattr(item, "name", item) for item in items or []):
            if name in seen:
                raise ValueError(f"{name!r} is listed twice. Remove one")
            seen.add(name)
        return items
