"""How long does a warm slot stand idle for each LSTM trial?

    python benchmarks/slot_idle.py

It runs real experiments, with MLflow's writer going. A slot is busy while it trains or evaluates, by the
clocks in the journal. All the rest of the time from its first job's end to its last job's end is idle: Tune,
the broker, the journal, checkpoints, and resetting the model. Run it on an otherwise quiet machine.
"""

import itertools
import statistics
import tempfile

import raybench
from raybench.records.results import Results

CASES = {
    "1 slot, one TPE search (each trial waits for the last)": {"strategies": "tpe", "resources.slots": 1},
    "1 slot, one ASHA search (up to three segments a trial)": {"strategies": "asha", "resources.slots": 1},
    "2 slots, ASHA for three seeds": {"strategies": "asha", "resources.slots": 2, "seeds": [1, 2, 3]},
}
SPEC = {"optimizers": "adam", "modes": "basic", "seeds": 1, "train.steps": 90, "search.budget": 15}


def idle_per_trial(results: Results) -> tuple[float, float, int]:
    """Mean idle seconds for each trial, the median gap between two jobs, and the number of trials."""
    trainings = {trial.training for trial in results.trials}
    gaps, in_segments = [], 0.0
    for slot in range(results.start.slots):
        jobs = [work for work in results.work if work.slot == slot]
        gaps += [later.started - earlier.ended for earlier, later in itertools.pairwise(jobs)]
        in_segments += sum(work.ended - work.started for work in jobs if work.trained)
    busy = sum(e.train_seconds + e.eval_seconds for key in trainings for e in results.evaluations(key))
    return (sum(gaps) + in_segments - busy) / len(trainings), statistics.median(gaps), len(trainings)


if __name__ == "__main__":
    for label, overrides in CASES.items():
        with tempfile.TemporaryDirectory() as out:
            idle, gap, trials = idle_per_trial(raybench.run("quickstart", out, overrides=SPEC | overrides))
        print(f"{label}: {idle:.3f} s idle per trial over {trials} trials; median gap between jobs {gap:.3f} s")
