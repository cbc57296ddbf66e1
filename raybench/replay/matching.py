"""Chooses the recorded training that stands in for each configuration that a strategy proposes."""

import random
from dataclasses import dataclass, field, replace

import numpy as np

from raybench.params import Params, Value
from raybench.search.curves import Curve
from raybench.search.learning_rate import RateSpace, rate_space
from raybench.search.problem import Problem, quantile
from raybench.search.study import Trial
from raybench.spec.space import Range, Space

EXPLANATION = (
    "A random draw is a recorded training, drawn uniformly. Any other proposal gets the nearest recorded "
    "configuration, where numbers are compared by their rank among the recorded values."
)

_RECORD = "record"  # the key under which a random draw carries its training's index


class Matcher:
    """Builds a search space from recorded configurations, and finds the record nearest to a point in it.

    In that space each value is replaced by its rank among the recorded values, so no scale has to be guessed.
    """

    def __init__(self, curves: list[Curve]) -> None:
        self.curves = curves
        self.space: Space = {}
        self.rate_ranks: dict[float, Value] = {}  # by recorded learning rate, if all are positive
        rank_columns: list[list[int]] = []
        for key in dict.fromkeys(key for curve in curves for key in curve.params):
            column = [curve.params.get(key) for curve in curves]  # None where a joint search's curve lacks the key
            values = list(dict.fromkeys(column))
            if len(values) == 1:
                continue
            if all(value is None or type(value) in (int, float) for value in values):
                values.sort(key=lambda value: (value is not None, float(value or 0)))
                rank_range = Range.model_validate({"int": [0, len(values) - 1]})
            else:
                rank_range = Range.model_validate({"choice": list(range(len(values)))})
            # Grid search looks for `lr` by name. Other keys are renamed, since their names may mean something to Ray.
            name = "lr" if key == "lr" else f"x{len(rank_columns)}"
            self.space[name] = rank_range
            rank_of = {value: rank for rank, value in enumerate(values)}
            if key == "lr" and all(isinstance(value, int | float) and value > 0 for value in values):
                self.rate_ranks = {float(value or 0): rank for value, rank in rank_of.items()}
            rank_columns.append([rank_of[value] for value in column])
        self._points = np.array(rank_columns, dtype=int).reshape(len(rank_columns), len(curves)).T  # (curves, keys)
        # Distances are scaled so that the two ends of a range are 1 apart, as are two different choices.
        self._spans = np.array([each.size - 1 if each.scale == "int" else 1 for each in self.space.values()])

    def params_of(self, record: int) -> Params:
        """Returns the point in the space of the curve with this index, tagged with the index."""
        return dict(zip(self.space, self._points[record].tolist(), strict=True)) | {_RECORD: record}

    def match(self, trial: Trial, seed: int) -> Curve:
        """Returns the curve that the trial was drawn from, or else the nearest. A tie is broken at random."""
        record = trial.params.get(_RECORD)
        if isinstance(record, int):
            return self.curves[record]
        proposal = [trial.params[key] for key in self.space]
        distances_by_key = np.minimum(np.abs(self._points - proposal) / self._spans, 1)
        distances = (distances_by_key**2).sum(axis=1)
        nearest = np.flatnonzero(distances <= distances.min() + 1e-12)
        return self.curves[int(random.Random(f"{seed} {trial.number}").choice(nearest))]


@dataclass(frozen=True)
class RecordedProblem(Problem):
    """A search problem whose random draws are recorded trainings."""

    matcher: Matcher = field(kw_only=True)

    def draw(self, number: int) -> Params:
        return self.matcher.params_of(int(quantile(self.seed, number, _RECORD) * len(self.matcher.curves)))

    def rate_space_of(self, optimizer: str) -> RateSpace | None:
        """Returns the recorded rates. The other keys have no known defaults, so they start from their middles."""
        ranks = self.matcher.rate_ranks
        if not ranks:
            return None
        rates = Range.model_validate({"choice": list(ranks)})
        others = {key: values.at(0.5) for key, values in self.space.items()}
        space = rate_space("lr", rates, self.priors.get(optimizer), others)
        return replace(space, choices=ranks) if space else None

    def lattice(self, key: str, count: int) -> list[Value]:
        """Returns a grid that each seed shifts anew. A fixed one would be equally lucky or unlucky in every repeat."""
        shift = quantile(self.seed, 0, key)
        return [self.space[key].at((shift + index / count) % 1) for index in range(count)]
