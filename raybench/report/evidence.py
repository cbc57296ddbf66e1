"""`Evidence`: an experiment's journal, arranged for comparisons by dataset, arm and seed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from statistics import fmean
from typing import NamedTuple, TypeVar, get_args

from raybench.report.formats import Entry, Header, Table
from raybench.report.subsets import subset_of
from raybench.results.index import JournalIndex
from raybench.results.model_view import ModelView
from raybench.results.rows import UNTRAINED, Cell, Final, Round, SearchRecord, TrialRecord
from raybench.spec.base import Mode, entry_names
from raybench.spec.report import ReportConfig, default_margin
from raybench.spec.space import OPTIMIZER, Range, Space

T = TypeVar("T")


class Arm(NamedTuple):
    """One way to train, as an arm of an experiment. It has one search for each dataset and seed."""

    optimizer: str
    mode: str
    strategy: str
    model: str = ""  # its name, where the spec's `model` is a list

    @classmethod
    def of(cls, cell: Cell) -> "Arm":
        return cls(cell.optimizer, cell.mode, cell.strategy, cell.model)

    def cell(self, dataset: str, seed: int) -> Cell:
        return Cell(dataset, self.optimizer, self.mode, self.strategy, seed, self.model)

    @property
    def baseline(self) -> "Arm":
        """The arm of the untrained model that this one starts from."""
        return BASELINE._replace(model=self.model)

    @property
    def method(self) -> tuple[str, str, str]:
        """The optimizer, the mode and the strategy."""
        return self.optimizer, self.mode, self.strategy

    def __str__(self) -> str:
        if self.model:
            return f"{self.model} {self._replace(model='')}"
        if self == BASELINE:
            return UNTRAINED
        return f"{self.optimizer} default" if self.mode == "default" else " ".join(self.method)


BASELINE = Arm(UNTRAINED, "default", "none")


def distinct(items: Iterable[T]) -> list[T]:
    """Returns the items without repeats, in their first order."""
    return list(dict.fromkeys(items))


class Evidence:
    """Looks up an experiment's searches and scores, and holds the settings under which they are compared.

    `metric` is the primary metric, on which the verdicts and the recommendation rest. Optimizers are compared in
    `mode`, as searched by `strategy`. `settings` replaces the `report` section of the experiment's spec.

    Once a dataset's race has finished a round, its searches and scores are those of the finished rounds alone, which
    are free of the winner's curse. `tuning` has the searches that came before. With `rounds`, only so many
    of each dataset's first rounds count.

    Where the spec lists `models`, the arms of all of them are rivals. Optimizers, modes and strategies are compared
    within one model, on the evidence that `for_model` gives.
    """

    def __init__(
        self, records: JournalIndex, settings: ReportConfig | None = None, *, rounds: int | None = None
    ) -> None:
        self.records = records
        self.start = records.start
        entrants = {entrant.cell for each in records.rounds for entrant in each.entrants}
        whole_searches = [cell for cell in self.start.cells if cell not in entrants]
        self._most_rounds = rounds
        self._rounds = _finished_rounds(records, rounds)
        raced = distinct(entrant.cell for each in self._rounds for entrant in each.entrants)
        self._raced_datasets = {cell.dataset for cell in raced}
        cells = [cell for cell in whole_searches if cell.dataset not in self._raced_datasets] + raced
        self._cells: dict[tuple[str, Arm], list[Cell]] = defaultdict(list)
        for cell in cells:
            self._cells[cell.dataset, Arm.of(cell)].append(cell)
        self._cells_of_all_stages: dict[tuple[str, Arm], list[Cell]] = defaultdict(list)
        for cell in self.start.cells:
            self._cells_of_all_stages[cell.dataset, Arm.of(cell)].append(cell)

        self.datasets = distinct(cell.dataset for cell in whole_searches)
        self.seeds = distinct(cell.seed for cell in cells)
        arms = distinct(Arm.of(cell) for cell in whole_searches if cell.optimizer != UNTRAINED)
        self.models = list(self.start.models)
        self.model = records.model if isinstance(records, ModelView) else ""  # the one that this is a view of
        self.optimizers = distinct(arm.optimizer for arm in arms)
        self.modes = [mode for mode in get_args(Mode) if any(arm.mode == mode for arm in arms)]
        self.strategies = distinct(arm.strategy for arm in arms if arm.mode != "default")
        self.arms = sorted(arms, key=self._position)

        self.settings = settings or ReportConfig.model_validate(self.start.spec.get("report"))
        self.settings.check(
            self.start.metrics, self.modes, self.strategies or entry_names(self.start.spec["strategies"])
        )
        # These are fixed before any score is seen. Choosing them by the scores would bias the comparisons.
        self.metric = self.settings.primary_metric(self.start.objective, self.start.metrics, len(self.models))
        self.mode: str = self.settings.mode or self.modes[-1]
        self.strategy = self.settings.strategy or next(iter(self.strategies), "none")
        self.margin = self.settings.margin or default_margin(self.metric, self.scale(self.metric))
        self.reading = "anytime" if records.rounds else self.settings.intervals

    def _position(self, arm: Arm) -> tuple[int, int, int]:
        model = self.models.index(arm.model) if arm.model else 0
        return model, self.optimizers.index(arm.optimizer), self.modes.index(arm.mode)

    @cached_property
    def for_model(self) -> dict[str, "Evidence"]:
        """The evidence on each listed model alone, by its name. With no list, it is this, under an empty name."""
        settings = self.settings.model_copy(update={"metric": self.metric})
        views = {
            name: Evidence(ModelView(self.records, name), settings, rounds=self._most_rounds) for name in self.models
        }
        return views or {"": self}

    @cached_property
    def tuning(self) -> "Evidence":
        """The evidence of the whole searches, without any race."""
        return Evidence(self.records, self.settings, rounds=0) if self._raced_datasets else self

    def finished_rounds(self, dataset: str) -> int:
        return sum(each.dataset == dataset for each in self._rounds)

    def is_raced(self, dataset: str | None = None) -> bool:
        """Returns whether the scores on this dataset, or on any, are those of a race."""
        return dataset in self._raced_datasets if dataset else bool(self._raced_datasets)

    # What the experiment planned

    def arm(self, optimizer: str, mode: str | None = None) -> Arm:
        """Returns the optimizer's arm with the report's strategy, in the given mode or else in the report's."""
        mode = mode or self.mode
        return Arm(optimizer, mode, "none" if mode == "default" else self.strategy)

    def name(self, arm: Arm) -> str:
        """Returns the arm's name, without the parts that all arms share."""
        parts = [arm.model] if arm.model else []
        if len(self.optimizers) > 1 or not arm.model:
            parts.append(arm.optimizer)
        if len(self.modes) > 1:
            parts.append(arm.mode)
        if len(self.strategies) > 1 and arm.mode != "default":
            parts.append(arm.strategy)
        return " ".join(parts)

    def arms_of(self, dataset: str) -> list[Arm]:
        return [arm for arm in self.arms if self.cells(dataset, arm)]

    def compared_arms(self, dataset: str) -> list[Arm]:
        """Returns one arm for each optimizer and mode: the one with the report's strategy."""
        return [arm for arm in self.arms_of(dataset) if arm == self.arm(arm.optimizer, arm.mode)]

    def strategy_arms(self, strategy: str) -> list[Arm]:
        """Returns the arms that stand for a strategy when strategies are compared: one for each optimizer.

        Strategies are compared on all optimizers at once. A comparison for each would need far more seeds.
        """
        return [Arm(optimizer, self.tuned_mode, strategy) for optimizer in self.optimizers_in(self.tuned_mode)]

    def optimizers_in(self, mode: str) -> list[str]:
        """Returns the optimizers that ran in this mode. A joint search counts as one, such as `sgd+adam`."""
        return distinct(arm.optimizer for arm in self.arms if arm.mode == mode)

    @property
    def optimizer_names(self) -> list[str]:
        """The name of each optimizer, of each joint search, and of the optimizers that it chooses from."""
        return distinct([*self.start.spaces, *self.optimizers])

    @property
    def tuned_mode(self) -> str:
        """The mode in which strategies are compared: the report's, or the most tuned one if that is `default`."""
        return self.modes[-1] if self.mode == "default" else self.mode

    def cells(self, dataset: str, arm: Arm) -> list[Cell]:
        """Returns the names of the arm's planned searches, one for each seed."""
        return self._cells.get((dataset, arm), [])

    def space(self, optimizer: str, mode: str) -> Space:
        """Returns the ranges that the mode tunes. A joint search has the union of its optimizers' ranges."""
        if mode == "default":
            return {}
        spaces = self.start.spaces
        members = [optimizer] if optimizer in spaces else [name for name in optimizer.split("+") if name in spaces]
        space: Space = {}
        if len(members) != 1:
            space[OPTIMIZER] = Range.model_validate({"choice": members})
        for key in distinct(key for name in members for key in spaces[name]):
            if mode == "full" or key == "lr":
                ranges = [Range.model_validate(spaces[name][key]) for name in members if key in spaces[name]]
                space[key] = _union(ranges)
        return space

    # What it has found so far

    def searches(self, dataset: str, arm: Arm) -> dict[int, SearchRecord]:
        """Returns the finished searches by seed. One whose final lacks the primary metric counts as unfinished."""
        searches = map(self.records.search, self.cells(dataset, arm))
        return {search.cell.seed: search for search in searches if search and not self.lacks(search, self.metric)}

    def lacks(self, search: SearchRecord, metric: str) -> bool:
        """Returns whether the search's final was tested without this metric, as can happen in merged experiments."""
        final = self.records.final_of(search)
        return bool(final and final.test and metric not in final.test)

    def finals(self, dataset: str, arm: Arm) -> dict[int, Final]:
        """Returns the finals that have test scores, by seed."""
        finals = {seed: self.records.final_of(search) for seed, search in self.searches(dataset, arm).items()}
        return {seed: final for seed, final in finals.items() if final and final.test}

    def tested_finals(self, dataset: str, arm: Arm) -> list[tuple[SearchRecord, Final]]:
        """Returns all the arm's tested finals: of its searches, and of every round of a race, finished or not."""
        searches = filter(None, map(self.records.search, self._cells_of_all_stages.get((dataset, arm), [])))
        finals = [(search, self.records.final_of(search)) for search in searches]
        return [(search, final) for search, final in finals if final and self.metric in final.test]

    def seeds_without_model(self, dataset: str, arm: Arm) -> set[int]:
        """Returns the seeds whose search finished without a tested model."""
        return self.searches(dataset, arm).keys() - self.finals(dataset, arm).keys()

    def scores(self, dataset: str, arm: Arm, metric: str | None = None, *, split: str = "test") -> dict[int, float]:
        """Returns the finals' scores by seed, in the primary metric unless another is named."""
        metric = metric or self.metric
        by_seed = {seed: getattr(final, split) for seed, final in self.finals(dataset, arm).items()}
        return {seed: scores[metric] for seed, scores in by_seed.items() if metric in scores}

    def gains(self, dataset: str, arm: Arm, *, split: str = "test") -> list[float]:
        """Returns each seed's gain in score over its untrained model. Above 0 is better, in any metric."""
        untrained = self.scores(dataset, arm.baseline, split=split)
        trained = self.scores(dataset, arm, split=split)
        return [self.sign * (score - untrained[seed]) for seed, score in trained.items() if seed in untrained]

    def differences_by_pair(
        self, dataset: str, pairs_of_arms: Sequence[tuple[Arm, Arm]], seeds: Sequence[int], split: str
    ) -> list[float]:
        """Returns a − b for each block of text pairs, as the mean over these seeds and pairs of arms.

        It is empty unless all seeds were scored on the same pairs, and every final has its scores by pair.
        """
        rows = []
        fingerprints = set()
        for a, b in pairs_of_arms:
            finals = self.finals(dataset, a), self.finals(dataset, b)
            for seed in seeds:
                first, second = (by_seed[seed].by_pair.get(split) for by_seed in finals)
                if not (first and second and self.metric in first.blocks and self.metric in second.blocks):
                    return []
                fingerprints.add(first.fingerprint)
                rows.append([x - y for x, y in zip(first.blocks[self.metric], second.blocks[self.metric], strict=True)])
        return [fmean(column) for column in zip(*rows, strict=True)] if len(fingerprints) == 1 else []

    def agree_by_luck(self, pairs: Sequence[tuple[SearchRecord, SearchRecord]]) -> bool:
        """Returns whether every pair of searches has one winner, although they did not all run the same trials.

        Their differences are then all 0, and might not be on other seeds.
        """
        has_one_winner = all(a.final == b.final for a, b in pairs)
        return has_one_winner and any(self._tried(a) != self._tried(b) for a, b in pairs)

    def _tried(self, search: SearchRecord) -> set[tuple[str, str, int]]:
        """Returns the configurations that a search trained, each with its number of steps."""
        return {(trial.training, trial.decoding, trial.steps) for trial in self.records.trials_of(search.cell)}

    def pairs_in(self, dataset: str, split: str) -> int | None:
        """Returns the number of text pairs in a split. A journal of format 1 doesn't have it."""
        summary = self.start.data.get(dataset)
        return summary.splits[split].used if summary else None

    def size(self, dataset: str, arm: Arm, final: Final) -> tuple[int, int]:
        """Returns a listed model's parameters, in all and trained. For a final of format 1, they are the plan's."""
        if final.parameters is None or final.trained_parameters is None:
            return self.start.models[arm.model].sizes.get(dataset, (0, 0))
        return final.parameters, final.trained_parameters

    def expense(self, dataset: str, arm: Arm) -> tuple[float, ...]:
        """Returns a key that sorts the cheaper arm first.

        It goes by the arithmetic of a model's step, and then by less tuning, a smaller state, and a shorter search.
        Seconds would make the choice depend on the machine.
        """
        finals = self.tuning.finals(dataset, arm).values() if arm.model else []
        sizes = [self.size(dataset, arm, final) for final in finals]
        # Every weight takes part in the forward and the backward pass, and a trained one needs its own gradient too.
        arithmetic = max((2 * total + trained for total, trained in sizes), default=0)
        state = max(self.start.optimizer_states.get(name, 0) for name in [arm.optimizer, *arm.optimizer.split("+")])
        charged = [search.charged + search.swept for search in self.tuning.searches(dataset, arm).values()]
        return arithmetic, self.modes.index(arm.mode), round(state, 1), fmean(charged or [0])

    def trials(self, dataset: str, arms: Iterable[Arm]) -> list[TrialRecord]:
        """Returns the finished trials of these arms, over all seeds."""
        return [trial for arm in arms for cell in self.cells(dataset, arm) for trial in self.records.trials_of(cell)]

    @property
    def has_sweeps(self) -> bool:
        """Whether a learning-rate sweep followed any search."""
        return any(search.swept for search in self.records.searches)

    def leader(self, options: Mapping[T, list[tuple[str, Arm]]]) -> T | None:
        """Returns the option with the best mean on validation. A tie goes to the earlier option.

        Each option lists its (dataset, arm) pairs, in the same order as the others. Seeds differ in difficulty, so the
        options are compared only on the (position in that list, seed) blocks that the most of them have finished.
        An option that ended without a model in more of those blocks ranks below the others.
        """
        scores = {name: self._validation_by_block(arms) for name, arms in options.items()}
        finished_by: dict[tuple[int, int], list[T]] = defaultdict(list)
        for name, by_block in scores.items():
            if any(score is not None for score in by_block.values()):
                for block in by_block:
                    finished_by[block].append(name)
        candidates = max(finished_by.values(), key=len, default=[])
        shared_blocks = [block for block, names in finished_by.items() if names == candidates]

        def sort_key(name: T) -> tuple[int, float]:
            shared = [scores[name][block] for block in shared_blocks]
            with_model = [score for score in shared if score is not None]
            return -len(with_model), -self.sign * fmean(with_model or [0])

        return min(candidates, key=sort_key, default=None)

    def _validation_by_block(self, arms: list[tuple[str, Arm]]) -> dict[tuple[int, int], float | None]:
        """Maps (position in `arms`, seed) of each finished search to its score, or to None if it has no model."""
        by_block: dict[tuple[int, int], float | None] = {}
        for position, (dataset, arm) in enumerate(arms):
            scores = self.scores(dataset, arm, split="validation")
            for seed in self.searches(dataset, arm):
                by_block[position, seed] = scores.get(seed)
        return by_block

    # How to read and show its numbers

    @property
    def sign(self) -> int:
        """1 if higher is better in the primary metric, and -1 if lower is."""
        return 1 if self.start.measures[self.metric].maximize else -1

    def scale(self, metric: str) -> int:
        """Returns 100 for a score out of 100, and 1 otherwise. A user's own metric is judged on validation."""
        declared = self.start.measures[metric].scale
        if declared:
            return declared
        exceeds_one = any(abs(final.validation.get(metric, 0)) > 1 for final in self.records.finals.values())
        return 100 if exceeds_one else 1

    def signatures(self, metrics: Iterable[str], dataset: str | None = None) -> list[str]:
        """Returns the distinct signatures of these metrics, on one dataset or on all."""
        searches = [search for search in self.records.searches if dataset in (None, search.cell.dataset)]
        finals = [final for final in map(self.records.final_of, searches) if final]
        return distinct(
            f"{metric}: {final.signatures[metric]}"
            for metric in metrics
            for final in finals
            if metric in final.signatures
        )

    def titled(self, title: str) -> str:
        """Says in a title which of the listed models it is about."""
        return f"{title}, for {self.model}" if self.model else title

    def table(
        self,
        name: str,
        dataset: str | None,
        title: str,
        header: Header,
        rows: list[list[Entry]],
        note: str,
        metrics: Iterable[str] = (),
    ) -> Table:
        """Makes a table with the signatures of `metrics`, and with the subset of the dataset, or of every dataset."""
        if dataset:
            subset = self.subset(dataset)
        else:
            subset = "; ".join(f"{each}: {self.subset(each)}" for each in self.datasets if self.subset(each))
        return Table(
            name, dataset, self.titled(title), header, rows, note, self.signatures(metrics, dataset), subset, self.model
        )

    def subset(self, dataset: str) -> str:
        return subset_of(self.start, dataset)

    def data_findings(self) -> list[str]:
        """Returns what the checks of each corpus found before training, as sentences."""
        return [f"{name}: {finding}" for name, summary in self.start.data.items() for finding in summary.findings]


def _finished_rounds(records: JournalIndex, most: int | None) -> list[Round]:
    """Returns each dataset's rounds up to the first that lacks a result, and no more than `most` of them."""
    by_dataset: dict[str, list[Round]] = defaultdict(list)
    unfinished = set()
    for each in records.rounds:
        if not all(records.search(entrant.cell) for entrant in each.entrants):
            unfinished.add(each.dataset)
        if each.dataset not in unfinished:
            by_dataset[each.dataset].append(each)
    return [each for rounds in by_dataset.values() for each in rounds[:most]]


def _union(ranges: list[Range]) -> Range:
    """Returns the smallest range that covers all of these."""
    if len(ranges) == 1:
        return ranges[0]
    scales = {each.scale for each in ranges}
    if "choice" in scales:
        return Range.model_validate({"choice": distinct(value for each in ranges for value in each.values)})
    scale = scales.pop() if len(scales) == 1 else "linear"
    low = min(each.bounds[0] for each in ranges)
    high = max(each.bounds[1] for each in ranges)
    return Range.model_validate({scale: [low, high]})
