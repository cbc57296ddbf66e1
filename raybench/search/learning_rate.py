"""Finds the best learning rate: brackets it, and then fits a parabola in its logarithm.

All of this is a pure function of the rates that were tried and their losses. Positions are in decades, log10(lr).
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from raybench.params import Params, Value
from raybench.results.rows import Prior
from raybench.spec.space import Range

CLOSEST = math.log10(1.25)  # two rates that are nearer than this differ by little more than noise
LONGEST_STRIDE = 1.25  # the furthest that one trial goes past those before it
WIDEST_GAP = math.log10(3.5)  # a wider one beside the best rate could hide a dip that no fit would show
LOOK_BELOW = math.log10(6)  # how far below the best rate a search must have looked, before it ends
BELOW_DIVERGED = math.log10(4)  # a short stride, since such trials end early and the best rate is near the cliff
CLIFF_STEEPNESS = 3  # a loss that rises this many times as steeply as it fell fits no parabola
OUTSIDE_RANGE = 4.0  # how far a search may go past the optimizer's usual range
UNKNOWN_WIDTH = 4.0  # the factor between the first rates, where none was measured

DOWN, UP = -1, 1


@dataclass(frozen=True)
class RateSpace:
    """The learning rates that one optimizer may take, and where to look first."""

    start: float
    width: float  # the factor between the first rates that are tried
    low: float
    high: float
    bounded: bool = False  # the user set `low` and `high`. Otherwise they are only the optimizer's usual range
    choices: Mapping[float, Value] = field(default_factory=dict)  # if only some rates exist: what stands for each
    key: str = "lr"  # in the search's space
    others: Params = field(default_factory=dict)  # the values of the other keys, while the rate is tuned

    def nearest(self, position: float) -> float:
        """Returns the allowed rate that is nearest to a position. Two digits are all that a rate needs."""
        if self.choices:
            return min(self.choices, key=lambda rate: abs(math.log10(rate) - position))
        reach = 1 if self.bounded else 10**OUTSIDE_RANGE
        return min(max(float(f"{10**position:.2g}"), self.low / reach), self.high * reach)

    def params(self, rate: float) -> Params:
        """Returns the configuration of a trial at this rate."""
        return self.others | {self.key: self.choices.get(rate, rate)}


def rate_space(key: str, values: Range, prior: Prior | None, others: Params) -> RateSpace | None:
    """Returns the rates of a range, or None if they have no logarithm. Without a prior, it starts from the middle."""
    choices: dict[float, Value] = {}
    if values.scale == "choice":
        choices = {float(rate): rate for rate in values.values if isinstance(rate, int | float) and rate > 0}
        if len(choices) < values.size:
            return None
        low, high = min(choices), max(choices)
    elif values.scale == "int" or values.bounds[1] <= 0:
        return None
    else:
        low, high = map(float, values.bounds)
        low = low if low > 0 else min(high, prior.lr if prior else high) / 10**OUTSIDE_RANGE

    prior = prior or Prior(lr=math.sqrt(low * high), width=UNKNOWN_WIDTH, source="range", bounded=True)
    if not prior.bounded:
        return RateSpace(prior.lr, prior.width, low, high, False, choices, key, others)
    # The user's range is a prior too, so the first three rates fall inside it.
    width = min(prior.width, (high / low) ** (1 / 3))
    start = prior.lr if prior.source == "start_lr" else min(max(prior.lr, low * width), high / width)
    return RateSpace(start, width, low, high, True, choices, key, others)


class _Point(NamedTuple):
    position: float
    loss: float


class _Vertex(NamedTuple):
    position: float
    gain: float  # over the lowest of the points that were fitted


class Bracket:
    """What the trials so far say of the best rate. `losses` are by rate, and infinite where a trial diverged."""

    def __init__(self, space: RateSpace, losses: Mapping[float, float], margin: float) -> None:
        self._space = space
        self._margin = margin
        self._points = sorted(_Point(math.log10(rate), loss) for rate, loss in losses.items())
        self._best = min(range(len(self._points)), key=lambda index: self._points[index].loss, default=0)

    @property
    def is_closed(self) -> bool:
        """Whether neither side of the best rate is left to explore."""
        return self._has_finite_loss and not any(self._is_open(side) for side in (DOWN, UP))

    @property
    def optimum(self) -> float:
        """The best estimate of the best rate: the parabola's vertex, or else the best rate that was tried."""
        vertex = self._vertex()
        return 10 ** (vertex or self._points[self._best]).position

    def next_rate(self, running: Iterable[float] = ()) -> float | None:
        """Returns the most useful rate to try beside those that are running, or None if the loss is flat."""
        taken = [*(point.position for point in self._points), *map(math.log10, running)]
        rates = map(self._space.nearest, self._candidates())
        return next((rate for rate in rates if self._is_new(rate, taken)), None)

    def _is_new(self, rate: float, taken: list[float]) -> bool:
        """Every choice counts as a rate of its own, and a narrow range has closer ones than a wide range."""
        space = self._space
        closest = 0 if space.choices else min(CLOSEST, math.log10(space.high / space.low) / 8)
        return all(abs(math.log10(rate) - position) > closest * 0.8 for position in taken)

    def _candidates(self) -> Iterator[float]:
        if not self._points:
            # The second rate is the lower one. It starts beside the first, so nothing could stop it early anyway.
            strides = (0, -1, 1, 2.5, -2.5, 0.5, -0.5, 4, -4)
            yield from (math.log10(self._space.start * self._space.width**stride) for stride in strides)
            return
        if not self._has_finite_loss:
            lowest = self._points[0].position
            yield lowest - BELOW_DIVERGED
            yield from (math.log10(rate) for rate in sorted(self._space.choices, reverse=True) if rate < 10**lowest)
            return

        open_sides = [side for side in (UP, DOWN) if self._is_open(side)]
        is_level = self._points[self._best].loss == max(point.loss for point in self._points)
        for side in sorted(open_sides, key=lambda side: len(self._beyond_best(side))):
            if not self._beyond_best(side) and not is_level:
                yield from self._just_inside_the_end(side)
                yield self._past_the_end(side)
        yield from self._gaps_beside_the_best(wider_than=1)  # no fit holds across a decade
        vertex = self._vertex() or self._beside_the_cliff()
        if vertex and vertex.gain > self._margin:
            yield vertex.position
        for side in sorted(open_sides, key=self._reach):
            yield self._past_the_end(side)
        yield from self._gaps_beside_the_best()

        # Far above the best rate the loss is noise, which can look like a dip. A much lower rate tells them apart.
        best = self._points[self._best].position
        if best - self._points[0].position < LOOK_BELOW:
            yield best - 1

    @property
    def _has_finite_loss(self) -> bool:
        return any(math.isfinite(point.loss) for point in self._points)

    def _beyond_best(self, side: int) -> list[_Point]:
        return self._points[self._best + 1 :] if side == UP else self._points[: self._best]

    def _from_end(self, side: int) -> list[_Point]:
        return self._points[::-1] if side == UP else self._points

    def _reach(self, side: int) -> float:
        """Returns how far the trials have gone from the start on this side."""
        return side * (self._from_end(side)[0].position - math.log10(self._space.start))

    def _is_near_best(self, point: _Point) -> bool:
        return point.loss <= self._points[self._best].loss + self._margin

    def _is_open(self, side: int) -> bool:
        """A side is closed by a clearly worse trial, by a bound, or by a plateau that reaches past the usual range."""
        if not all(map(self._is_near_best, self._beyond_best(side))):
            return False
        end, *inner = self._from_end(side)
        if not self._is_new(self._space.nearest(end.position + side * OUTSIDE_RANGE), [end.position]):
            return False
        usual_end = math.log10(self._space.high if side == UP else self._space.low)
        is_outside = side * (end.position - usual_end) >= 0
        is_plateau = any(self._is_near_best(point) and abs(point.position - end.position) > 0.9 for point in inner)
        return not (is_outside and is_plateau)

    def _stride(self, side: int) -> float:
        """Returns how far to go past the last rate on a side. Strides double, so a far optimum costs few trials."""
        first = math.log10(self._space.width)
        points = self._from_end(side)
        if len(points) < 3 or self._reach(side) < first / 2 or math.isinf(points[1].loss):
            return first
        return min(max(first, 2 * abs(points[0].position - points[1].position)), LONGEST_STRIDE)

    def _fit_at_the_end(self, side: int) -> _Vertex | None:
        """Fits the last three rates on a side, unless they have climbed far above the prior.

        Far below the best rate, the loss falls to that of word frequencies and levels off, which would pass for a dip.
        """
        is_far_above_prior = side == UP and self._reach(side) > 1.5 * math.log10(self._space.width)
        return None if is_far_above_prior else _vertex_of(sorted(self._from_end(side)[:3]))

    def _just_inside_the_end(self, side: int) -> Iterator[float]:
        """Yields the fitted optimum if it lies between the last two rates, which are then about as good."""
        vertex = self._fit_at_the_end(side)
        if vertex and vertex.gain > self._margin and side * (self._from_end(side)[0].position - vertex.position) > 0:
            yield vertex.position

    def _past_the_end(self, side: int) -> float:
        """Where the loss is already levelling off, it goes only a little past the predicted optimum."""
        points = self._from_end(side)
        stride = self._stride(side)
        vertex = self._fit_at_the_end(side)
        if vertex and points[0].loss < points[1].loss - self._margin:
            first = math.log10(self._space.width)
            stride = min(stride, max(first, side * (vertex.position - points[0].position)))
        position = points[0].position + side * stride
        further = [rate for rate in self._space.choices if side * (math.log10(rate) - points[0].position) > 0]
        return min(map(math.log10, further), key=lambda each: abs(each - position), default=position)

    def _vertex(self) -> _Vertex | None:
        """Fits a parabola to the best rate and its neighbours, unless the higher one is past a cliff."""
        if not 0 < self._best < len(self._points) - 1 or self._beside_the_cliff():
            return None
        return _vertex_of(self._points[self._best - 1 : self._best + 2])

    def _beside_the_cliff(self) -> _Vertex | None:
        """Halves a gap beside the best rate, where the next higher rate diverged, or nearly so.

        That is the upper gap while the loss is still falling, unless the lower one is much the wider.
        """
        if not 0 < self._best < len(self._points) - 1:
            return None
        below, best, above = self._points[self._best - 1 : self._best + 2]
        lower_gap, upper_gap = best.position - below.position, above.position - best.position
        fall = (below.loss - best.loss) * upper_gap / lower_gap  # if it went on as it has, up to the cliff
        if above.loss - best.loss <= max(CLIFF_STEEPNESS * fall, 20 * self._margin):
            return None
        is_falling = fall > 4 * self._margin and lower_gap < 1.5 * upper_gap
        if not is_falling and lower_gap > WIDEST_GAP / 2:
            return _Vertex(best.position - lower_gap / 2, math.inf)
        return _Vertex(best.position + upper_gap / 2, fall / 2)

    def _gaps_beside_the_best(self, wider_than: float = 0) -> list[float]:
        """Returns the middle of each wide gap beside a rate as good as the best: the widest, then the lowest."""
        gaps = []
        for left, right in zip(self._points, self._points[1:], strict=False):
            size = right.position - left.position
            is_steep = abs(left.loss - right.loss) > 10 * self._margin
            is_wide = size > max(wider_than, WIDEST_GAP / 2 if is_steep else WIDEST_GAP)
            near_best = self._is_near_best(left), self._is_near_best(right)
            if any(near_best) and is_wide and (size > 1 or not all(near_best)):
                gaps.append((-round(size, 1), left.loss + right.loss, (left.position + right.position) / 2))
        return [middle for *_, middle in sorted(gaps)]


def _vertex_of(points: list[_Point]) -> _Vertex | None:
    """Returns the lowest point of the parabola through three points in rising order, if it has one."""
    if len(points) < 3 or not all(math.isfinite(point.loss) for point in points):
        return None
    (x0, y0), (x1, y1), (x2, y2) = points
    slope_left, slope_right = (y1 - y0) / (x1 - x0), (y2 - y1) / (x2 - x1)
    curvature = (slope_right - slope_left) / (x2 - x0)
    if curvature <= 0:
        return None
    position = (x0 + x1) / 2 - slope_left / (2 * curvature)
    loss = y0 + slope_left * (position - x0) + curvature * (position - x0) * (position - x1)
    return _Vertex(position, min(y0, y1, y2) - loss)
