"""An experiment's records, arranged for comparing: by dataset, arm and seed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any, NamedTuple, TypeVar, get_args

from raybench.metrics.registry import LOSS
from raybench.report.data import subset_of
from raybench.report.table import Entry, Table
from raybench.results.index import JournalIndex
from raybench.results.rows import UNTRAINED, Cell, Final, SearchRecord, TrialRecord
from raybench.spec.base import Mode
from raybench.spec.report import ReportConfig
from raybench.spec.space import OPTIMIZER, Range, Space

# The default margins: about 1% of perplexity, and half a point out of 100.
LOSS_MARGIN = 0.01
SCORE_MARGIN = 0.005

T = TypeVar("T")


class Arm(NamedTuple):
    """One way to train: a search's name, less its dataset and seed."""

    optimizer: str
    mode: str
    strategy: str

    @classmethod
    def of(cls, cell: Cell) -> "Arm":
        return cls(cell.optimizer, cell.mode, cell.strategy)

    def __str__(self) -> str:
        return UNTRAINED if self == BASELINE else " ".join(self[:2] if self.mode == "default" else self)


BASELINE = Arm(UNTRAINED, "default", "none")


def distinct(items: Iterable[T]) -> list[T]:
    return list(dict.fromkeys(items))


class Evidence:
    def __init__(self, records: JournalIndex, settings: ReportConfig | None = None) -> None:
        self.records, self.start = records, records.start
        self._cells: dict[tuple[str, Arm], list[Cell]] = defaultdict(list)
        for cell in self.start.cells:
            self._cells[cell.dataset, Arm.of(cell)].append(cell)

        self.datasets = distinct(dataset for dataset, _ in self._cells)
        self.seeds = distinct(cell.seed for cell in self.start.cells)
        arms = distinct(arm for _, arm in self._cells if arm != BASELINE)
        self.optimizers = distinct(arm.optimizer for arm in arms)
        self.modes = [mode for mode in get_args(Mode) if any(arm.mode == mode for arm in arms)]
        self.strategies = distinct(arm.strategy for arm in arms if arm.mode != "default")
        self.arms = sorted(arms, key=lambda arm: (self.optimizers.index(arm.optimizer), self.modes.index(arm.mode)))

        self.settings = settings = settings or ReportConfig.model_validate(self.start.spec.get("report"))
        settings.check(self.start.metrics, self.modes, self.strategies or self.start.spec["strategies"])
        # These are fixed before any score is seen. Choosing them by the scores would bias the comparisons.
        self.metric = settings.metric or self.start.objective
        self.mode: str = settings.mode or self.modes[-1]
        self.strategy = settings.strategy or next(iter(self.strategies), "none")
        self.margin = settings.margin or (
            LOSS_MARGIN if self.metric == LOSS else SCORE_MARGIN * self.scale(self.metric)
        )

    def arm(self, optimizer: str, mode: str | None = None, strategy: str | None = None) -> Arm:
        """What isn't given is the mode, or the strategy, at which optimizers are compared."""
        mode = mode or self.mode
        return Arm(optimizer, mode, "none" if mode == "default" else strategy or self.strategy)

    def rivals(self, mode: str | None = None) -> list[str]:
        """The optimizers that have this mode. A joint search is one, such as `sgd+adam`, except in `default`."""
        return distinct(arm.optimizer for arm in self.arms if arm.mode == (mode or self.mode))

    def arms_of(self, dataset: str) -> list[Arm]:
        return [arm for arm in self.arms if self.cells(dataset, arm)]

    def cells(self, dataset: str, arm: Arm) -> list[Cell]:
        return self._cells.get((dataset, arm), [])

    def searches(self, dataset: str, arm: Arm) -> dict[int, SearchRecord]:
        """Those that have finished, by seed. One whose final lacks the primary metric counts as unfinished."""
        found = (search for cell in self.cells(dataset, arm) if (search := self.records.search(cell)))
        return {search.cell.seed: search for search in found if not self.lacks(search, self.metric)}

    def lacks(self, search: SearchRecord, metric: str) -> bool:
        """Experiments that are merged need not have the same metrics."""
        final = self.records.final_of(search)
        return bool(final and final.test and metric not in final.test)

    def finals(self, dataset: str, arm: Arm) -> dict[int, Final]:
        """Those that were tested, by seed."""
        finals = {seed: self.records.final_of(search) for seed, search in self.searches(dataset, arm).items()}
        return {seed: final for seed, final in finals.items() if final and final.test}

    def lost(self, dataset: str, arm: Arm) -> set[int]:
        """The seeds whose search finished without a model."""
        return self.searches(dataset, arm).keys() - self.finals(dataset, arm).keys()

    def scores(self, dataset: str, arm: Arm, metric: str | None = None, *, split: str = "test") -> dict[int, float]:
        """By seed. The primary metric's, unless another is named."""
        metric = metric or self.metric
        scores = {seed: getattr(final, split) for seed, final in self.finals(dataset, arm).items()}
        return {seed: found[metric] for seed, found in scores.items() if metric in found}

    def gains(self, dataset: str, arm: Arm) -> list[float]:
        """Over the untrained model of each seed, on test. Above 0 is better, whatever the metric."""
        before, after = self.scores(dataset, BASELINE), self.scores(dataset, arm)
        return [self.sign * (score - before[seed]) for seed, score in after.items() if seed in before]

    def trials(self, dataset: str, arms: Iterable[Arm]) -> list[TrialRecord]:
        return [trial for arm in arms for cell in self.cells(dataset, arm) for trial in self.records.trials_of(cell)]

    def space(self, optimizer: str, mode: str) -> Space:
        """What the mode tunes. A joint search has the keys of all its optimizers, and the widest of their ranges."""
        spaces = self.start.spaces
        entries = [optimizer] if optimizer in spaces else [name for name in optimizer.split("+") if name in spaces]
        space: Space = {} if len(entries) == 1 else {OPTIMIZER: Range.model_validate({"choice": entries})}
        for key in distinct(key for entry in entries for key in spaces[entry]):
            if mode == "full" or (mode, key) == ("basic", "lr"):
                space[key] = _widest([Range.model_validate(spaces[e][key]) for e in entries if key in spaces[e]])
        return {} if mode == "default" else space

    @property
    def tuned_mode(self) -> str:
        """Where strategies are compared, even if the optimizers are compared untuned."""
        return self.modes[-1] if self.mode == "default" else self.mode

    @property
    def sign(self) -> int:
        """Makes the primary metric one in which higher is better."""
        return 1 if self.start.measures[self.metric].maximize else -1

    def scale(self, metric: str) -> int:
        """That of a user's own metric is judged from its scores."""
        scores = (abs(final.test.get(metric, 0)) for final in self.records.finals.values())
        return self.start.measures[metric].scale or (100 if max(scores, default=0) > 1 else 1)

    def form(self, metric: str, finer: int = 0) -> str:
        """The format of its numbers: a tenth of a point for scores out of 100, and a thousandth for the rest."""
        return f".{(1 if self.scale(metric) == 100 else 3) + finer}f"

    def signatures(self, metrics: Iterable[str], dataset: str | None = None) -> list[str]:
        searches = [search for search in self.records.searches if dataset in (None, search.cell.dataset)]
        known = [final.signatures for search in searches if (final := self.records.final_of(search))]
        return distinct(f"{metric}: {each[metric]}" for metric in metrics for each in known if metric in each)

    def table(
        self,
        kind: str,
        dataset: str | None,
        title: str,
        header: list[str],
        rows: list[list[Entry]],
        about: str,
        signatures: Iterable[str] = (),
    ) -> Table:
        """Makes a table that names the subset of each corpus that it is on. With no dataset, it is on them all."""
        if dataset:
            subset = subset_of(self.start, dataset)
        else:
            subsets = {name: subset_of(self.start, name) for name in self.datasets}
            subset = "; ".join(f"{name}: {words}" for name, words in subsets.items() if words)
        return Table(kind, dataset, title, header, rows, about, list(signatures), subset)

    def leader(self, options: Mapping[T, list[tuple[str, Arm]]]) -> T | None:
        """The option whose arms have the best mean on validation. A tie goes to the earlier.

        Seeds differ in difficulty, so options meet only where the most of them have finished. One that more often
        ended without a model comes after all the rest.
        """
        found = {name: self._validation(arms) for name, arms in options.items()}
        found = {name: scores for name, scores in found.items() if any(s is not None for s in scores.values())}
        entrants: dict[Any, list[T]] = defaultdict(list)
        for name, scores in found.items():
            for place in scores:
                entrants[place].append(name)
        widest = max(entrants.values(), key=len, default=[])
        places = [place for place, names in entrants.items() if names == widest]

        def standing(name: T) -> tuple[int, float]:
            scores = [score for place in places if (score := found[name][place]) is not None]
            return -len(scores), -self.sign * fmean(scores or [0])

        return min(widest, key=standing, default=None)

    def _validation(self, arms: list[tuple[str, Arm]]) -> dict[tuple[int, int], float | None]:
        """By position in the list, and seed. None where there is no model."""
        found: dict[tuple[int, int], float | None] = {}
        for index, (dataset, arm) in enumerate(arms):
            scores = self.scores(dataset, arm, split="validation")
            found |= {(index, seed): scores.get(seed) for seed in self.searches(dataset, arm)}
        return found


def _widest(ranges: list[Range]) -> Range:
    if len(ranges) == 1:
        return ranges[0]
    values = distinct(value for each in ranges for value in each.values)
    if any(each.scale == "choice" for each in ranges):
        return Range.model_validate({"choice": values})
    scales = {each.scale for each in ranges}
    bounds = [min(each.bounds[0] for each in ranges), max(each.bounds[1] for each in ranges)]
    return Range.model_validate({scales.pop() if len(scales) == 1 else "linear": bounds})
