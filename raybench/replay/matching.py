"""Which recorded training stands in for a strategy's proposal."""

import random
from dataclasses import dataclass, field

import numpy as np

from raybench.search.curves import Curve
from raybench.search.problem import Problem, quantile
from raybench.search.study import Trial
from raybench.spec.base import Params, Value
from raybench.spec.space import Range, Space

EXPLANATION = (
    "A random draw is a recorded training, drawn uniformly. Any other proposal gets the nearest recorded "
    "configuration, where numbers are compared by their rank among the recorded values."
)

_RECORD = "record"  # the key under which a random draw carries its training's index


class Matcher:
    """The space that the records span. A number is replaced by its rank, so no scale has to be guessed."""

    def __init__(self, curves: list[Curve]) -> None:
        self.curves = curves
        self.space: Space = {}
        columns: list[list[int]] = []
        for key in dict.fromkeys(key for curve in curves for key in curve.params):
            column = [curve.params.get(key) for curve in curves]
            levels = list(dict.fromkeys(column))
            if len(levels) > 1:
                # In a joint search, only some curves have a key.
                if ordered := all(level is None or type(level) in (int, float) for level in levels):
                    levels.sort(key=lambda level: (level is not None, float(level or 0)))
                ranks = {level: rank for rank, level in enumerate(levels)}
                written = {"int": [0, len(levels) - 1]} if ordered else {"choice": list(range(len(levels)))}
                # The rate keeps its name, for which the grid looks. Other names may mean something to Ray.
                self.space["lr" if key == "lr" else f"x{len(columns)}"] = Range.model_validate(written)
                columns.append([ranks[value] for value in column])
        self._points = np.array(columns, dtype=int).reshape(len(columns), len(curves)).T
        # From one end of a range to the other is as far as from one choice to another.
        self._spans = np.array([values.size - 1 if values.scale == "int" else 1 for values in self.space.values()])

    def params_of(self, record: int) -> Params:
        return dict(zip(self.space, self._points[record].tolist(), strict=True)) | {_RECORD: record}

    def match(self, trial: Trial, seed: int) -> Curve:
        if isinstance(record := trial.params.get(_RECORD), int):
            return self.curves[record]
        apart = np.minimum(np.abs(self._points - [trial.params[key] for key in self.space]) / self._spans, 1)
        distances = (apart**2).sum(1)
        nearest = np.flatnonzero(distances <= distances.min() + 1e-12)
        return self.curves[int(random.Random(f"{seed} {trial.number}").choice(nearest))]


@dataclass(frozen=True)
class RecordedProblem(Problem):
    matcher: Matcher = field(kw_only=True)

    def draw(self, number: int) -> Params:
        return self.matcher.params_of(int(quantile(self.seed, number, _RECORD) * len(self.matcher.curves)))

    def lattice(self, key: str, count: int) -> list[Value]:
        """Shifted anew for each seed. One fixed grid would make every repeat the same lucky or unlucky search."""
        shift = quantile(self.seed, 0, key)
        return [self.space[key].at((shift + index / count) % 1) for index in range(count)]
