"""Warns of winners that lie at an end of their search range, and suggests a range that reaches further."""

import math
from collections import defaultdict
from collections.abc import Iterator
from decimal import ROUND_DOWN, Context
from typing import NamedTuple

from raybench.params import AUTO
from raybench.report.evidence import Evidence
from raybench.report.known_trials import KnownTrials
from raybench.report.text import hyperparameter
from raybench.results.rows import TrialRecord
from raybench.spec.space import Range, log

# The share of a range that counts as its end. It is narrower for the other hyperparameters, since one that hardly
# matters lands there by chance.
LEARNING_RATE_EDGE = 0.1
OTHER_EDGE = 0.05
# A small search may try no learning rate near an end. For a winner this close, with nothing tried
# beyond it, the remedy is a larger budget.
UNTRIED_EDGE = 1 / 3


class _Tuned(NamedTuple):
    """Names one range that was searched."""

    optimizer: str
    stage: str  # `search`, or `sweep` for the learning-rate sweep's own range
    key: str


class _End(NamedTuple):
    """Says towards which end of its range a winner lies."""

    side: str  # `upper` or `lower`
    untried_beyond: float | None = None  # the winner's value, if it is short of the bound and the outermost tried


def winners_at_bounds(evidence: Evidence, dataset: str) -> Iterator[str]:
    """Yields a warning for each range that has many of its distinct winners at one end.

    For the learning rate, half of them are enough. For any other hyperparameter it takes more than half.
    A winner doesn't count if any of the study's trials shows that training gets worse or diverges beyond it.
    """
    known = {optimizer: KnownTrials(evidence, dataset, optimizer) for optimizer in evidence.start.spaces}
    for tuned, ends in _winners_ends(evidence, dataset, known).items():
        optimizer, stage, key = tuned
        sides = [each.side for each in ends if each]
        end = max(("upper", "lower"), key=sides.count)
        is_frequent = _are_many(sides.count(end), len(ends), key)
        searched = _range_of(evidence, tuned)
        suggested = _extended_bounds(searched, key, end) if is_frequent else None
        if suggested and key == "lr":
            suggested = _short_of_divergence(searched, suggested, end, known[optimizer].diverges_from())
        if not suggested:
            continue
        count = ends.count(_End(end))
        if _are_many(count, len(ends), key):
            winners = _winners_phrase(count, len(ends))
            verb = "lie" if count > 1 else "lies"
            range_name = "swept range" if stage == "sweep" else "range"
            low, high = suggested
            yield (
                f"{optimizer}: {winners} {verb} at or near the {end} bound of {key}'s {range_name}, {searched}. "
                f"Try {key}: {{{searched.scale}: [{low:g}, {high:g}]}}. "
                "The same folder takes the new range, and trains only what is new."
            )
        else:
            rates = [each.untried_beyond for each in ends if each and each.side == end and each.untried_beyond]
            beyond, rate = ("above", max(rates)) if end == "upper" else ("below", min(rates))
            yield (
                f"{optimizer}: nothing {beyond} lr {hyperparameter(rate)} was tried in the search for "
                f"{_winners_phrase(len(rates), len(ends))}, although the range is {searched}. "
                "Raise search.budget. The same folder takes it, and trains only what is new."
            )


def open_brackets(evidence: Evidence, dataset: str) -> Iterator[str]:
    """Yields a warning for each optimizer whose rate `auto` was still moving when its budget ran out."""
    directions = {}
    for winner, peers in _winners(evidence, dataset):
        search = evidence.records.search(winner.cell)
        if _may_leave_range(evidence, winner) and search and not search.flat:
            rates = [float(trial.params["lr"] or 0) for trial in peers]
            rate = float(winner.params["lr"] or 0)
            if rate in (min(rates), max(rates)):
                directions[winner.optimizer] = "above" if rate == max(rates) else "below", rate
    for optimizer, (beyond, rate) in directions.items():
        yield (
            f"{optimizer}: the budget ran out before anything {beyond} its best lr, {hyperparameter(rate)}, was tried. "
            "Raise search.budget. The same folder takes it, and trains only what is new."
        )


def _may_leave_range(evidence: Evidence, trial: TrialRecord) -> bool:
    """Returns whether the trial's search may go past the range of its learning rate."""
    prior = evidence.start.priors.get(trial.cell.dataset, {}).get(trial.optimizer)
    return trial.cell.strategy == AUTO and trial.stage == "search" and prior is not None and not prior.bounded


def _are_many(count: int, winners: int, key: str) -> bool:
    return 2 * count >= winners if key == "lr" else 2 * count > winners


def _winners_phrase(count: int, winners: int) -> str:
    return "the winner" if winners == 1 else f"{count} of {winners} distinct winners"


def _winners_ends(evidence: Evidence, dataset: str, known: dict[str, KnownTrials]) -> dict[_Tuned, list[_End | None]]:
    """Returns for each numeric range the end at which each distinct winner lies, or None if it is at neither."""
    ends: dict[_Tuned, dict[str, _End | None]] = defaultdict(dict)  # the inner key is the winner's training
    for winner, peers in _winners(evidence, dataset):
        for key in evidence.space(winner.optimizer, winner.cell.mode):
            if key == "lr" and _may_leave_range(evidence, winner):
                continue
            tuned = _Tuned(winner.optimizer, winner.stage if key == "lr" else "search", key)
            searched = _range_of(evidence, tuned)
            # Several searches may share a winner. It is at an end if it is so in any of them.
            if searched.scale != "choice" and key in winner.params and not ends[tuned].get(winner.training):
                end = _end_of(searched, key, winner, peers)
                is_open = end and not _is_worse_beyond(known[winner.optimizer], winner, searched, key, end.side)
                ends[tuned][winner.training] = end if is_open else None
    return {tuned: list(by_training.values()) for tuned, by_training in ends.items()}


def _winners(evidence: Evidence, dataset: str) -> Iterator[tuple[TrialRecord, list[TrialRecord]]]:
    """Yields each search's winner, with all of that search's trials that have the winner's optimizer and stage."""
    for arm in evidence.arms_of(dataset):
        for search in evidence.searches(dataset, arm).values():
            winner = None if search.winner is None else evidence.records.trial(search.cell, search.winner)
            if winner:
                trials = evidence.records.trials_of(search.cell)
                peers = [each for each in trials if each.optimizer == winner.optimizer and each.stage == winner.stage]
                yield winner, peers


def _range_of(evidence: Evidence, tuned: _Tuned) -> Range:
    """Returns the range that was searched. A choice of learning rates becomes the log range that they span."""
    if tuned.stage == "sweep":
        searched = Range.model_validate(evidence.start.sweeps[tuned.optimizer])
    else:
        searched = Range.model_validate(evidence.start.spaces[tuned.optimizer][tuned.key])
    choices = [value for value in searched.values if isinstance(value, float) and value > 0]
    if tuned.key == "lr" and len(choices) == searched.size > 1:
        return log(min(choices), max(choices))
    return searched


def _end_of(searched: Range, key: str, winner: TrialRecord, peers: list[TrialRecord]) -> _End | None:
    """Returns the end of the range at which the winner's value lies, or None."""
    position = _position(searched, winner, key)
    end = "upper" if position > 0.5 else "lower"
    distance = min(position, 1 - position)
    if key != "lr":
        return _End(end) if distance <= OTHER_EDGE else None

    tried = [_position(searched, trial, key) for trial in peers]
    is_outermost = position == (max(tried) if end == "upper" else min(tried))
    if winner.stage == "sweep":  # a sweep tries both ends, so a winner short of one has beaten it
        return _End(end) if is_outermost else None
    if distance <= LEARNING_RATE_EDGE:
        return _End(end)
    if distance <= UNTRIED_EDGE and is_outermost and len(peers) > 1:
        return _End(end, float(winner.params[key] or 0))
    return None


def _is_worse_beyond(known: KnownTrials, winner: TrialRecord, searched: Range, key: str, end: str) -> bool:
    """Looks only as far as a wider range would reach. A bad trial further off leaves room for a better one."""
    extended = _extended_bounds(searched, key, end)
    side = 1 if end == "upper" else 0
    return extended is not None and known.is_worse_beyond(winner, key, searched.bounds[side], extended[side])


def _short_of_divergence(
    searched: Range, suggested: tuple[float, float], end: str, diverges_from: float | None
) -> tuple[float, float] | None:
    """Ends a suggested range at the learning rate that diverges. Returns None if that leaves nothing new to try."""
    low, high = suggested
    if diverges_from is None or diverges_from >= high:
        return suggested
    high = float(Context(prec=2, rounding=ROUND_DOWN).create_decimal(repr(diverges_from)))
    must_exceed = searched.bounds[1] if end == "upper" else low
    return (low, high) if high > must_exceed else None


def _position(searched: Range, trial: TrialRecord, key: str) -> float:
    """Returns where the trial's value lies in the range, from 0 to 1, on the range's own scale."""
    low, high = searched.bounds
    value = float(trial.params[key] or 0)
    if searched.scale == "log":
        return (math.log(value) - math.log(low)) / (math.log(high) - math.log(low))
    return (value - low) / (high - low)


def _extended_bounds(searched: Range, key: str, end: str) -> tuple[float, float] | None:
    """Returns bounds that reach past that end of the range, or None if no value beyond it makes sense."""
    low, high = searched.bounds
    width = high - low
    if searched.scale == "log":
        bounds = (low, high * 10) if end == "upper" else (low / 10, high)
    elif end == "upper":
        bounds = (low, high + width)
    elif searched.scale == "int":
        bounds = (max(min(low, 1), low - width), high)
    elif low < 0:
        bounds = (low - width, high)
    else:
        bounds = (max(low - width, low / 10), high)

    if key != "lr" and high < 1 <= bounds[1]:  # a momentum, a beta or a dropout must stay below 1
        if high >= 0.999:
            return None
        bounds = (bounds[0], 1 - (1 - high) / 10)
    return None if bounds == (low, high) else bounds
