"""What a search had spent by the time each of its trials had finished."""

from itertools import accumulate

from raybench.report.evidence import Evidence
from raybench.results.rows import Cell, TrialRecord
from raybench.search.curves import scale_of
from raybench.search.problem import Problem
from raybench.search.registry import described
from raybench.search.search import EarlyEnd, Search
from raybench.search.study import Trial
from raybench.spec.steps import evaluation_steps


def finishers(evidence: Evidence, cell: Cell) -> list[tuple[int, TrialRecord]]:
    """Returns a finished search's full-length trials, each with the steps spent until then, as if on one slot."""
    trials = [trial for trial in evidence.records.trials_of(cell) if trial.stage == "search"]
    if described(cell.strategy).revisits:
        spent = _spent_when_run_again(evidence, cell, trials)
    else:
        spent = list(accumulate(trial.charged for trial in trials))
    done = [(steps, trial) for steps, trial in zip(spent, trials, strict=True) if trial.status == "completed"]
    return sorted(done, key=lambda pair: pair[0])


def _spent_when_run_again(evidence: Evidence, cell: Cell, trials: list[TrialRecord]) -> list[int]:
    """Runs the strategy again on its recorded results, since the journal's own order depends on timing."""
    records = evidence.records
    scales = [scale_of(trial, evidence.start) for trial in trials]
    spent = [0] * len(trials)
    total = 0

    def recorded_result(asked: Trial) -> float | EarlyEnd:
        nonlocal total
        trial = trials[asked.number]
        stop = asked.stops[0]
        total += min(stop, trial.charged) - asked.step
        spent[asked.number] = total
        if trial.objective is None and trial.charged <= stop:
            return EarlyEnd("diverged", trial.charged)
        evaluation = records.evaluation(trial.training, trial.decoding, scales[asked.number].own_step(stop))
        return records.loss_to_minimize(evaluation.scores[evidence.start.objective])

    finished = records.search(cell)
    assert finished is not None
    settings = evidence.start.spec["search"]
    grid = evaluation_steps(scales[0].nominal, scales[0].evals)
    problem = Problem(
        {}, cell.seed, grid, finished.budget, settings["eta"], settings["parallel"], settings["first_rung"]
    )
    Search(described(cell.strategy).strategy, problem).advance(recorded_result)
    return spent
