"""Winners at an end of their range, and the range to try instead."""

import math
from collections import defaultdict
from collections.abc import Iterator

from raybench.report.evidence import Evidence
from raybench.results.rows import TrialRecord
from raybench.spec.space import Range, log

# The share of a range that counts as its end. Keys that hardly matter land there by chance, so theirs is narrower.
RATE_EDGE, OTHER_EDGE = 0.1, 0.05
# A small search may try no rate near an end. Its winner is at the end if it is this close, with nothing tried beyond.
UNTRIED_EDGE = 1 / 3


def at_bounds(evidence: Evidence, dataset: str) -> Iterator[str]:
    """For each optimizer and key: whether half or more of its distinct winners lie at one end."""
    ends: dict[tuple[str, str, str], dict[str, int]] = defaultdict(dict)  # by entry, stage and key, then by training
    for arm in evidence.arms_of(dataset):
        for search in evidence.searches(dataset, arm).values():
            trials = evidence.records.trials_of(search.cell)
            for winner in [trial for trial in trials if trial.number == search.winner]:
                entry = winner.optimizer
                peers = [trial for trial in trials if (trial.optimizer, trial.stage) == (entry, winner.stage)]
                for key in evidence.space(entry, arm.mode):
                    stage: str = winner.stage if key == "lr" else "search"
                    searched = _range(evidence, entry, stage, key)
                    if searched.scale != "choice" and key in winner.params:
                        found = ends[entry, stage, key]
                        found[winner.training] = found.get(winner.training) or _end(searched, key, winner, peers)

    for (entry, stage, key), found in ends.items():
        searched, sides = _range(evidence, entry, stage, key), list(found.values())
        end = max((1, -1), key=sides.count)
        count = sides.count(end)
        if 2 * count >= len(sides) + (key != "lr") and (wider := _wider(searched, key, end)):
            who = "the winner" if len(sides) == 1 else f"{count} of {len(sides)} distinct winners"
            yield (
                f"{entry}: {who} {'lie' if count > 1 else 'lies'} at or near the {'upper' if end > 0 else 'lower'} "
                f"bound of {key}'s {'swept ' * (stage == 'sweep')}range, {searched}. "
                f"Try {key}: {{{searched.scale}: [{wider[0]:g}, {wider[1]:g}]}}."
            )


def _range(evidence: Evidence, entry: str, stage: str, key: str) -> Range:
    """A choice of rates has bounds too."""
    written = evidence.start.sweeps[entry] if stage == "sweep" else evidence.start.spaces[entry][key]
    found = Range.model_validate(written)
    rates = [value for value in found.values if isinstance(value, float) and value > 0]
    if key == "lr" and len(rates) == found.size > 1:
        return log(min(rates), max(rates))
    return found


def _end(searched: Range, key: str, winner: TrialRecord, peers: list[TrialRecord]) -> int:
    """1 for the upper end, -1 for the lower, and 0 for neither."""
    place = _place(searched, winner, key)
    end = 1 if place > 0.5 else -1
    left = min(place, 1 - place)
    if key != "lr":
        return end * (left <= OTHER_EDGE)
    beyond = [trial for trial in peers if end * _place(searched, trial, key) > end * place]
    if winner.stage == "sweep":  # it tries both ends, so a winner short of one has beaten it
        return end * (not beyond)
    return end * (left <= RATE_EDGE or (left <= UNTRIED_EDGE and not beyond and len(peers) > 1))


def _place(searched: Range, trial: TrialRecord, key: str) -> float:
    """From 0 to 1, on the range's own scale."""
    scaled = math.log if searched.scale == "log" else float
    low, high, value = map(scaled, (*searched.bounds, float(trial.params[key] or 0)))
    return (value - low) / (high - low)


def _wider(searched: Range, key: str, end: int) -> tuple[float, float] | None:
    """A range that reaches past that end. None if no value beyond it makes sense."""
    low, high = searched.bounds
    if searched.scale == "log":
        middle = float(f"{math.sqrt(low * high):.1g}")
        wider = (middle, high * 10) if end > 0 else (low / 10, middle)
    elif end > 0:
        wider = low, high + (high - low)
    elif searched.scale == "int":
        wider = max(min(low, 1), low - (high - low)), high
    else:
        wider = (low - (high - low) if low < 0 else max(low - (high - low), low / 10)), high
    if key != "lr" and high < 1 <= wider[1]:  # a momentum, a beta or a dropout
        wider = (wider[0], 1 - (1 - high) / 10) if high < 0.999 else (low, high)
    return None if wider == (low, high) else wider
