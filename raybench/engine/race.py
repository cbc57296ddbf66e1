"""`seeds: auto`: once a dataset's searches have ended, races their winners' settings on fresh seeds, round by round."""

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial

from raybench.engine.plan import Plan, SearchPlan
from raybench.params import Params
from raybench.report.evidence import Arm, Evidence, distinct
from raybench.report.standing import standing
from raybench.results.index import JournalIndex
from raybench.results.rows import Entrant, Round
from raybench.search.grid import given


class Race:
    """Each round is decided from the whole of the rounds before it, so neither slots nor kills can change one."""

    def __init__(self, plan: Plan, journal: JournalIndex) -> None:
        self.searches: list[SearchPlan] = []  # of all rounds so far
        self.running: dict[str, tuple[int, list[str]]] = {}  # by dataset: its round's number of seeds, and who is in it
        self._plan = plan
        self._journal = journal
        self._open = [str(data.name) for data in plan.spec.data if plan.spec.races]

    def next_rounds(self, busy: Container[str]) -> list[SearchPlan]:
        """Records the next round of each dataset that is not `busy` with earlier searches, and returns its searches."""
        searches = []
        for dataset in [name for name in self._open if name not in busy]:
            evidence = Evidence(self._journal)
            seeds, arms = self._next_round(evidence, dataset)
            if arms:
                self.running[dataset] = seeds, [evidence.name(arm) for arm in arms]
                searches += self._start_round(dataset, self._plan.spec.race_seeds[:seeds], arms)
            else:
                self.running.pop(dataset, None)
                self._open.remove(dataset)
        self.searches += searches
        return searches

    def _next_round(self, evidence: Evidence, dataset: str) -> tuple[int, list[Arm]]:
        """Returns how many seeds the next round reaches, and who is in it. Nobody is, once the race is over."""
        if dataset not in self.running:
            tuned = [arm for arm in evidence.arms_of(dataset) if self._settings(dataset, arm) is not None]
            return self._plan.spec.search.min_seeds, tuned if len(tuned) > 1 else []
        seeds, _ = self.running[dataset]
        now = standing(evidence, dataset)
        if now is None or seeds == self._plan.spec.search.max_seeds:
            return seeds, []
        return seeds + 1, list(now.in_next_round)

    def _settings(self, dataset: str, arm: Arm) -> Params | None:
        """Returns the values with which the arm's search won, or None if it has no winner."""
        search = self._journal.search(arm.cell(dataset, self._plan.spec.search_seeds[0]))
        return search.params if search and search.winner is not None else None

    def _start_round(self, dataset: str, seeds: Sequence[int], arms: list[Arm]) -> list[SearchPlan]:
        """Plans a training for each arm on each of these seeds that it hasn't had, and the seeds' untrained models."""
        earlier = {search.cell for search in self.searches}
        with_baselines = distinct(each for arm in arms for each in (arm.baseline, arm))
        in_order = sorted(with_baselines, key=lambda arm: arm.model)  # so that a worker seldom loads another model
        cells = [arm.cell(dataset, seed) for seed in seeds for arm in in_order]
        entrants = [
            Entrant(cell=cell, params=self._settings(dataset, Arm.of(cell)) or {})
            for cell in cells
            if cell not in earlier
        ]
        self._journal.add(Round(dataset=dataset, entrants=entrants))
        return [self._search_for(entrant) for entrant in entrants]

    def _search_for(self, entrant: Entrant) -> SearchPlan:
        whole_search = self._plan.race_templates[entrant.cell]
        if whole_search.strategy is None:
            return whole_search
        problem = replace(whole_search.problem, space={}, budget=whole_search.problem.full)
        strategy = partial(given, params=entrant.params)
        return replace(whole_search, problem=problem, strategy=strategy, sweep_steps=0, in_race=True)
