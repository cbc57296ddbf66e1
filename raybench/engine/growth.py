"""Tells what a spec changes in the study that its results folder holds, and how much is left to train.

A search that runs again pays for every trial, and trains only those that the journal lacks. A finished study has no
checkpoints, so a trial that now goes further is first trained again up to where it had stopped. With a larger budget:

- `random` and `asha` repeat every trial. So does `auto`, but for the last few that the former budget made wait.
- The halving strategies draw the same configurations, and may take them further. The rounds of `restart_halving` may
  get other lengths, which share a training only under a constant schedule.
- A sampler with a random start repeats every trial if that start is as long as before, and otherwise only the start.
- `grid` keeps a range's points if it gets an odd multiple of them, since they are the centres of equal cells.

Another range moves every random draw of its key. A sweep or a race is reused wherever the winner is the same.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from raybench.engine.plan import Plan, SearchPlan
from raybench.engine.race import Race
from raybench.engine.search_runner import SearchRunner
from raybench.errors import BadInput
from raybench.params import AUTO
from raybench.report.evidence import Arm, Evidence, distinct
from raybench.report.standing import chosen_model
from raybench.report.text import listed
from raybench.results import definitions
from raybench.results.index import JournalIndex
from raybench.results.rows import UNTRAINED, Cell, Start
from raybench.spec.base import entry_names
from raybench.spec.experiment import TUNING_SEED
from raybench.spec.space import Range

_MOST_NAMED = 5  # arms in one message

log = logging.getLogger(__name__)


class Change(NamedTuple):
    """One difference between two plans."""

    words: str
    narrows: bool = False  # the study no longer covers something that it did


@dataclass(frozen=True)
class Growth:
    """What a start changes in the plan of the start before it."""

    changes: list[Change]
    new: list[Cell]
    again: list[Cell]  # the searches that are run again, with the journal answering for what it holds

    @property
    def what_changed(self) -> str:
        return "; ".join(change.words for change in self.changes)

    @property
    def which_searches(self) -> str:
        phrases = []
        if self.new:
            phrases.append(_counted(self.new, "is new", "are new"))
        if self.again:
            phrases.append(_counted(self.again, "runs again", "run again"))
        return ", and ".join(phrases) or "no search is new or runs again"

    def warn_if_narrower(self) -> None:
        """Warns of the changes that a forgotten `--set` would make too."""
        narrowing = [change.words for change in self.changes if change.narrows]
        if narrowing:
            log.warning(
                "The answer will no longer rest on all that this folder covered: %s. Its trials stay in trials.csv. "
                "If you forgot a --set, repeat the command with it, and they count again.",
                "; ".join(narrowing),
            )


def growth_of(results: JournalIndex, start: Start) -> Growth | None:
    """Compares a start that the journal doesn't have yet with its last one. Returns None if the plan is the same."""
    if not (results.starts and results.has_findings):
        return None
    changes = distinct(_changes_for_all_models(results.start, start))
    planned = {cell: asked for cell, asked in definitions.of_searches(start).items() if cell.optimizer != UNTRAINED}
    new = [cell for cell in planned if cell not in results.definitions]
    again = [cell for cell, asked in planned.items() if results.definitions.get(cell, asked) != asked]
    return Growth(changes, new, again) if changes else None


def _counted(cells: list[Cell], singular: str, plural: str) -> str:
    arms = distinct(str(Arm.of(cell)) for cell in cells)
    count = f"1 search {singular}" if len(cells) == 1 else f"{len(cells):,} searches {plural}"
    return f"{count} ({listed(arms, _MOST_NAMED)})"


def _changes_for_all_models(old: Start, new: Start) -> Iterator[Change]:
    added = [name for name in new.models if name not in old.models]
    if added:
        yield Change(f"model now has {listed(added)} too" if old.models else f"model is now a list of {listed(added)}")
    for name in old.models or [""]:
        yield from _changes(old.for_model(name), new.for_model(name))


def _changes(old: Start, new: Start) -> Iterator[Change]:
    for key in ("data", "optimizers", "modes", "strategies", "metrics"):
        added = [name for name in entry_names(new.spec[key]) if name not in entry_names(old.spec[key])]
        if added:
            yield Change(f"{key} now has {listed(added)} too")
    yield from _seed_changes(old, new)

    if old.spec["modes"] == ["default"]:
        return
    was, now = old.spec["search"]["budget"], new.spec["search"]["budget"]
    if was != now:
        yield Change(f"search.budget was {was:g}, and is now {now:g}")
    if AUTO in entry_names(old.spec["strategies"]):
        yield from _prior_changes(old, new)
    shared = [name for name in new.spaces if name in old.spaces]
    if new.spec["search"]["joint"] and shared != list(old.spaces):
        yield Change("the joint search has its optimizers in another order")

    optimizers_with: dict[Change, list[str]] = defaultdict(list)
    for name in shared:
        for change in _range_changes(old, new, name):
            optimizers_with[change].append(name)
    for change, names in optimizers_with.items():
        yield change._replace(words=f"for {listed(names)}, {change.words}")


def _prior_changes(old: Start, new: Start) -> Iterator[Change]:
    if old.margin != new.margin:
        yield Change(f"the margin at which {AUTO} stops was {old.margin:g}, and is now {new.margin:g}")
    for dataset in [name for name in new.priors if name in old.priors]:
        for name, prior in new.priors[dataset].items():
            before = old.priors[dataset].get(name, prior)
            if (before.lr, before.width) != (prior.lr, prior.width):
                yield Change(f"for {name}, {AUTO} started from lr {before.lr:g}, and now starts from {prior.lr:g}")


def _seed_changes(old: Start, new: Start) -> Iterator[Change]:
    def shown(seeds: list[int] | str) -> str:
        return seeds if isinstance(seeds, str) else listed([str(seed) for seed in seeds])

    was, now = old.spec["seeds"], new.spec["seeds"]
    if was == now == "auto":
        for key, before in old.seed_limits.items():
            after = new.seed_limits[key]
            if before != after:
                yield Change(f"search.{key} was {before}, and is now {after}", narrows=after < before)
    elif "auto" in (was, now):
        # A race keeps the searches of its tuning seed, and those of no other.
        narrows = was != [TUNING_SEED]
        yield Change(f"seeds was {shown(was)}, and is now {shown(now)}", narrows)
    elif set(now) - set(was):
        yield Change(f"seeds now has {shown([seed for seed in now if seed not in was])} too")


def _range_changes(old: Start, new: Start, optimizer: str) -> Iterator[Change]:
    """Compares the ranges in effect, so it also sees a range that has fallen back to the optimizer's own."""
    mode = "full" if "full" in old.spec["modes"] else "basic"
    before, after = (definitions.tuned_ranges(start, optimizer, mode) for start in (old, new))
    for key in before | after:
        if key not in before:
            yield Change(f"{key} is now tuned too")
        elif key not in after:
            yield Change(f"{key} is no longer tuned", narrows=True)
        elif before[key] != after[key]:
            was, now = Range.model_validate(before[key]), Range.model_validate(after[key])
            scale = "" if was.scale == now.scale else f" ({now.scale})"
            yield Change(f"{key} was {was}, and is now {now}{scale}", narrows=not _covers(now, was))
    if before == after and list(before) != list(after):
        yield Change("the space has its keys in another order")

    swept, sweep = (definitions.sweep_of(start, optimizer) for start in (old, new))
    if swept != sweep:
        yield Change(f"the sweep was {_shown(swept)}, and is now {_shown(sweep)}", not _sweeps_as_much(sweep, swept))


def _covers(wider: Range, other: Range) -> bool:
    if wider.scale == "choice":
        return other.scale == "choice" and set(other.values) <= set(wider.values)
    low, high = wider.bounds
    return all(isinstance(value, int | float) and low <= value <= high for value in other.values)


def _sweeps_as_much(sweep: dict[str, Any] | None, other: dict[str, Any] | None) -> bool:
    if sweep is None or other is None:
        return other is None
    ranges = (Range.model_validate(each["lr"]) for each in (sweep, other))
    return bool(sweep["points"] >= other["points"]) and _covers(*ranges)


def _shown(sweep: dict[str, Any] | None) -> str:
    return f"{sweep['points']} points from {Range.model_validate(sweep['lr'])}" if sweep else "not set"


def steps_left(plan: Plan, results: JournalIndex) -> int:
    """Returns the most steps that a run has yet to train. `results` must have the plan's start, and gains rows.

    Steps that are repeated because `resources.disk` is too small are not counted.
    """
    left = {search.cell: _steps_of(search, results) for search in plan.searches}
    busy = {cell.dataset for cell, steps in left.items() if steps}

    race = Race(plan, results)
    entrants = race.next_rounds(busy)
    while entrants:
        busy |= {search.cell.dataset for search in entrants if _steps_of(search, results)}
        entrants = race.next_rounds(busy)
    total = sum(left.values())
    for template in plan.race_templates.values():
        if template.strategy and template.cell.dataset in busy:
            tuning = template.cell._replace(seed=TUNING_SEED)
            tuned = None if left[tuning] else results.search(tuning)
            is_known = tuned and (tuned.winner is None or template.recipe_of(tuned.params).final in results.finals)
            total += 0 if is_known else template.problem.full

    # The model that the answer comes to name may be one whose weights were not kept.
    evidence = Evidence(results)
    for dataset in evidence.datasets:
        chosen = chosen_model(evidence, dataset)
        if dataset in busy or (chosen and chosen[1].key != results.saved_model(dataset)):
            total += max(search.problem.full for search in plan.searches if search.cell.dataset == dataset)
    return total


def _steps_of(search: SearchPlan, results: JournalIndex) -> int:
    """Runs a search as far as the journal allows. A trial that may go on counts whole, as it may lack a checkpoint."""
    final = 0 if search.is_one_training else search.problem.full
    whole = search.problem.budget + search.sweep_steps + final
    runner = SearchRunner(search, results)
    try:
        runner.advance()
    except BadInput:  # a corpus or a model that isn't downloaded yet gives other keys
        return whole
    if runner.finished or runner.search is None:
        return 0
    if runner.search.done:
        return search.problem.full
    return whole - sum(trial.step for trial in runner.search.study.trials if trial.status)
