"""What a search had spent by the time each of its trials had finished."""

from itertools import accumulate

from raybench.report.evidence import Evidence
from raybench.results.rows import Cell, TrialRecord
from raybench.search.curves import scale_of
from raybench.search.kinds import BY_RUNGS
from raybench.search.problem import Problem
from raybench.search.search import Search
from raybench.spec.steps import evaluation_steps


def finishers(evidence: Evidence, cell: Cell) -> list[tuple[int, TrialRecord]]:
    """A finished search's full-length trials, each with the steps spent until then, as if on one slot."""
    trials = [trial for trial in evidence.records.trials_of(cell) if trial.stage == "search"]
    spent = _by_rungs(evidence, cell, trials) if cell.strategy in BY_RUNGS else accumulate(t.charged for t in trials)
    done = [(steps, trial) for steps, trial in zip(spent, trials, strict=True) if trial.status == "completed"]
    return sorted(done, key=lambda pair: pair[0])


def _by_rungs(evidence: Evidence, cell: Cell, trials: list[TrialRecord]) -> list[int]:
    """Runs the strategy again, with the records answering. The journal's own order depends on timing."""
    records, settings, finished = evidence.records, evidence.start.spec["search"], evidence.records.search(cell)
    assert finished is not None
    scales = [scale_of(trial, evidence.start) for trial in trials]
    grid = evaluation_steps(scales[0].nominal, scales[0].evals)
    problem = Problem({}, cell.seed, grid, finished.budget, settings["eta"], first_rung=settings["first_rung"])
    search, total, spent = Search(BY_RUNGS[cell.strategy], problem), 0, [0] * len(trials)
    while wanted := search.wanted():
        for asked in wanted:
            trial, stop = trials[asked.number], asked.stops[0]
            spent[asked.number] = total = total + min(stop, trial.charged) - asked.step
            if trial.objective is None and trial.charged <= stop:
                search.report_end(asked, "diverged", trial.charged)
            else:
                evaluation = records.evaluation(trial.training, trial.decoding, scales[asked.number].own_step(stop))
                search.report(asked, records.loss_to_minimize(evaluation.scores[evidence.start.objective]))
    return spent
