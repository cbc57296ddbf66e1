"""Everything that determines one training, and the keys under which its results are recorded."""

from collections.abc import Iterable
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from raybench.digests import digest
from raybench.params import Params
from raybench.spec.base import set_dotted
from raybench.spec.metric import Metric
from raybench.spec.model import Generate, Model
from raybench.spec.space import OPTIMIZER
from raybench.spec.steps import StepScale, evaluation_steps, steps_in
from raybench.spec.train import TrainConfig


def _stated(section: BaseModel, *exclude: str) -> dict[str, Any]:
    # Defaults stay out of keys, so that adding an option to the spec changes no stored key.
    return section.model_dump(mode="json", exclude_defaults=True, exclude=set(exclude))


class Recipe(BaseModel):
    """All the settings of one training. A trial and its final are built from the same recipe."""

    model_config = ConfigDict(frozen=True)

    data: str  # the dataset's fingerprint
    weights: dict[str, str]  # the fingerprint of each pretrained model that the experiment uses
    model: Model
    optimizer: str  # its name in the optimizer registry
    hyperparameters: Params
    seed: int
    train: TrainConfig
    steps: int  # of a full training
    length: int  # the steps of this one, which are fewer if a strategy asks for a short training with its own schedule
    generate: Generate
    objective: str
    metrics: list[Metric]
    tested: frozenset[int] = frozenset()  # the steps at which the objective is taken on test too. It decides nothing
    pairs: int | None = None  # in the training split, if the number of steps follows the batch size

    @property
    def grid(self) -> list[int]:
        """The steps at which a full training is evaluated: evenly spaced, and ending at its last."""
        return evaluation_steps(self.steps, self.train.evals)

    def evaluations(self, until: int) -> list[int]:
        """Returns the steps at which a training that stops at step `until` is evaluated."""
        return [step for step in self.grid if step < until] + [until]

    @property
    def training(self) -> str:
        """The stored key of this training. Recipes with the same key have the same weights at every step."""
        length = self.length if self.train.depends_on_length else None
        train = _stated(self.train, "steps", "epochs", "evals")
        weights = self.weights.get(self.model.weights_name, "")
        model = [self.model.stored_family, weights, self.model.identity()]
        return digest(self.data, model, self.optimizer, self.hyperparameters, self.seed, train, length)

    @property
    def _generate(self) -> dict[str, Any]:
        return _stated(self.generate, *self.generate.ignored_keys)

    @property
    def decoding(self) -> str:
        """The stored key of the decoding settings. It is empty if the objective is the loss, which ignores them."""
        return "" if self.objective == "loss" else digest(self._generate)

    @property
    def final(self) -> str:
        """The stored key of this recipe's final: its training, length, decoding and metrics."""
        metrics = sorted(self.metrics, key=lambda metric: metric.name)  # listing them in another order changes nothing
        scoring = [self._generate, [metric.portable for metric in metrics]]
        return digest(self.training, self.length, scoring)

    def untrained(self) -> Self:
        """Returns the recipe of the baseline. A pretrained model's is the same for all seeds with the same data."""
        seed = 0 if self.model.weights_name else self.seed
        return self.model_copy(update={"length": 0, "optimizer": "sgd", "hyperparameters": {}, "seed": seed})

    def with_length(self, length: int) -> Self:
        return self.model_copy(update={"length": length})

    def with_params(self, params: Params) -> Self:
        """Applies a trial's values: `lr` goes to the optimizer, and `model.units` to its section."""
        document = self.model_dump()
        for key, value in params.items():
            section, _, name = key.rpartition(".")
            if key.startswith("model."):
                set_dotted(document, key, value)
            elif key != OPTIMIZER:  # that key has already chosen the recipe
                document[section or "hyperparameters"][name] = value
        changed = self.model_validate(document)
        if changed.train.batch_size == self.train.batch_size:
            return changed
        return changed._with_its_own_steps()

    def values_of(self, keys: Iterable[str]) -> Params:
        """Returns this recipe's value for each of a search's keys that it has, as `with_params` would take them."""
        values: Params = {}
        for key in keys:
            section, *path = key.split(".")
            value: Any = getattr(self, section) if path else self.hyperparameters.get(key)
            for name in path:
                value = getattr(value, name, None)
            if path or key in self.hyperparameters:
                values[key] = value
        return values

    def _with_its_own_steps(self) -> Self:
        """Counts every step anew after a change of batch size, so that the epochs stay those that were asked."""
        if self.pairs is None or self.train.epochs is None:
            return self
        steps = steps_in(self.train.epochs, self.pairs, self.train.batch_size)
        scale = StepScale(self.steps, steps, self.train.evals)
        return self.model_copy(
            update={
                "steps": steps,
                "length": scale.own_step(self.length),
                "tested": frozenset(map(scale.own_step, self.tested)),
                # More steps bring no more evaluations than the search has, so that its rungs fall on them.
                "train": self.train.model_copy(update={"evals": len(self.grid)}),
            }
        )

    def can_exist(self, params: Params) -> bool:
        """Tells whether a trial's values for the model go together."""
        values = {key.removeprefix("model."): value for key, value in params.items() if key.startswith("model.")}
        try:
            if values:
                self.model.with_values(values)
        except ValidationError:
            return False
        return True
