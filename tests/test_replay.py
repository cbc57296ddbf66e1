import json
import math
import random

import numpy as np
import pytest
from helpers import TINY, command, read_csv, run_in_process

from raybench.engine.plan import make_plan, prepare
from raybench.errors import BadInput
from raybench.replay.matching import Matcher
from raybench.replay.reading import curve_of, read_tasks
from raybench.replay.simulation import play, simulate, speedup
from raybench.replay.study import replay
from raybench.search import safety
from raybench.search.curves import Curve, CurveSet
from raybench.search.problem import Problem
from raybench.search.registry import STRATEGIES
from raybench.search.study import Trial
from raybench.spec import loading
from raybench.spec.experiment import ExperimentSpec, SearchConfig

STEPS = list(range(1, 10))


def task_of(loss_at, count=100):
    """Model 0 ends best."""
    return CurveSet(
        "t", "loss", False, [Curve({"lr": 2.0**n}, STEPS, [loss_at(n, s) for s in STEPS]) for n in range(count)]
    )


ORDERLY = task_of(lambda n, step: n + 1 / step)
LATE_BLOOMERS = task_of(lambda n, step: n if step > 1 else 200 - n)


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def test_a_replay_of_a_live_searchs_curves_makes_its_decisions(tmp_path):
    spec = {
        "optimizers": [{"name": "sgdm", "space": {"lr": {"log": [1e-1, 1e3]}}}],
        "modes": "full",
        "strategies": list(STRATEGIES),
        "search": {"budget": 4.5, "parallel": 2, "tune_weight_decay": False},
        "train.steps": 18,
    }
    results = run_in_process(tmp_path, spec, lanes=3)
    assert {trial.status for trial in results.trials} == {"completed", "pruned", "diverged"}
    for planned in make_plan(prepare(loading.load(TINY, spec))).searches[1:]:
        live = results.trials_of(planned.cell)
        curves = {(t.params["lr"], t.params["momentum"], t.length): curve_of(t, results) for t in live}
        search, _, spent = play(planned.strategy, planned.problem, lambda t, c=curves: c[*t.params.values(), t.length])
        assert [(t.params["lr"], t.step, t.status) for t in search.study.trials] == [
            (t.params["lr"], t.steps, t.status) for t in live
        ]
        recorded = results.search(planned.cell)
        assert (search.winner and search.winner.number, spent) == (recorded.winner, recorded.charged)


def test_random_search_follows_its_formulas():
    outcome = simulate(ORDERLY, STRATEGIES["random"].strategy, SearchConfig(), 9, 2000)
    assert outcome.cost_to_top == pytest.approx(1 / 0.05, rel=0.1)
    assert 1 - outcome.hits.mean() == pytest.approx(0.95**10, abs=0.03)
    # The median of the best of k uniform draws is at 1 - 0.5^(1/k).
    assert outcome.band(0.5)[0, [9, 99]] == pytest.approx([50, 100 * (1 - 0.5**0.1)], rel=0.15)
    assert np.isinf(outcome.best_so_far[:, :9]).all()


def test_halving_wins_where_early_losses_tell_and_never_where_they_mislead():
    def versus_random(task):
        return speedup(
            *(
                simulate(task, STRATEGIES[name].strategy, SearchConfig(), 9, 100)
                for name in ("successive_halving", "random")
            )
        )

    assert 1.5 < versus_random(ORDERLY).low < versus_random(ORDERLY).value < versus_random(ORDERLY).high
    assert versus_random(LATE_BLOOMERS) == (0, 0, 0)


def test_compute_is_what_the_recorded_trainings_took():
    curves = [Curve({}, list(range(1, length + 1)), [1.0] * length) for length in (2, 9, 30)]
    task = CurveSet("t", "loss", False, curves)
    assert (task.grid(9), task.training_cost) == (STEPS, 41 / 3)
    assert play(STRATEGIES["random"].strategy, Problem({}, 0, STEPS, 27), lambda t: curves[t.number]).spent == 41


def test_the_safety_check_advises_a_first_rung_or_none():
    def examined(task):
        return safety.examine(task, STEPS, [1, 3, 9], 3)

    assert examined(ORDERLY) == [(1, 1, pytest.approx(1), 0, 0), (3, 3, pytest.approx(1), 0, 0)]
    assert examined(LATE_BLOOMERS)[0] == (1, 1, pytest.approx(-1), 1, 1)
    assert safety.first_safe(examined(LATE_BLOOMERS)).evaluation == 3
    assert (
        safety.first_safe(examined(task_of(lambda n, step: n if step == 9 else random.Random(n).random(), 400))) is None
    )
    assert safety.first_safe(examined(task_of(lambda n, step: n if step == 9 else 1.0, 400))) is None


def test_a_proposal_gets_the_nearest_record_by_rank():
    rows = [(1e-5, "a"), (1e-3, "a"), (1.0, "a"), (1.0, "b")]
    curves = [Curve({"lr": lr, "kind": kind, "same": 1}, [1], [0.0]) for lr, kind in rows]
    matcher = Matcher(curves)
    assert [values.model_dump() for values in matcher.space.values()] == [{"int": [0, 2]}, {"choice": [0, 1]}]
    assert matcher.match(Trial(0, {"lr": 1, "x1": 0}, 1), seed=0) is curves[1]
    assert matcher.match(Trial(0, {"lr": 1, "x1": 1}, 1), seed=0) is curves[3]


def test_the_json_lines_format(tmp_path):
    line = {"task": "a", "metric": "bleu", "maximize": True, "params": {"lr": 1}, "steps": [10, 20, 30]}
    curves = [[1, 2, 3], [2, 3, 4], [0, 0, 1], [5, None, 7]]
    [task] = read_tasks(write_lines(tmp_path / "c.jsonl", [line | {"curve": curve} for curve in curves]))
    assert task.curves[3] == Curve({"lr": 1}, [10, 20], [-5, math.inf])
    assert (task.shown(task.target), task.training_cost) == (4, 30)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ({"params": {}}, "line 1: curve: Field required"),
        ({"curve": [1, 2], "steps": [2, 1]}, "steps must rise"),
        ({"curve": ["high"]}, "curve.0"),
        ({"curve": [1], "metric": "BLEU"}, "is a higher BLEU better?"),
        ({"curve": [1], "metric": "meteor"}, "is a higher meteor better?"),
        ({"curve": [1], "maximise": True}, "Did you mean 'maximize'?"),
        (7, "this is not a curve"),
        ({"curve": [1]}, "no task with 3 or more full curves"),
    ],
)
def test_bad_curves_are_refused(line, expected, tmp_path):
    with pytest.raises(BadInput, match=expected.replace("?", r"\?")):
        read_tasks(write_lines(tmp_path / "c.jsonl", [line]))


def test_the_command_replays_a_results_folder_with_every_strategy(tmp_path):
    results = run_in_process(tmp_path, {"strategies": ["random", "asha"], "search.budget": 6})
    [task] = read_tasks(tmp_path)
    assert [curve.final for curve in task.curves] == [t.objective for t in results.trials[:6]]
    outcome = command("replay", tmp_path, "--repeats", 5)
    assert outcome.status == 0 and "simulation" in outcome.out and "nearest recorded" in outcome.out
    assert {row["strategy"] for row in read_csv(tmp_path / "report/replay/strategies.csv")} == set(STRATEGIES)
    assert (tmp_path / "report/replay/best_so_far.svg").stat().st_size > 0
    assert "Did you mean 'search.budget'?" in command("replay", tmp_path, "--set", "budget=3").err


def test_the_published_nmt_curves(corpora):
    tasks = read_tasks(corpora / "nmtlc")
    assert (len(tasks), sum(len(task.curves) for task in tasks)) == (8, 2483)
    findings = replay(tasks, ExperimentSpec(strategies=["asha"]), 60, lambda share: None)
    flagged = {f.task.name for f in findings if safety.first_safe(f.rungs) is not f.rungs[0]}
    assert flagged == {"finetune/zh-en", "finetune/fr-en"}
    gains = [speedup(f.outcomes["asha"], f.outcomes["random"]).value for f in findings if f.task.name not in flagged]
    assert np.median(gains) >= 2


def test_a_rung_never_sees_a_loss_from_the_future():
    task = CurveSet("t", "loss", False, [Curve({}, [8], [n]) for n in range(100)])
    restarting, baseline = (
        simulate(task, STRATEGIES[name].strategy, SearchConfig(), 9, 100) for name in ("restart_halving", "random")
    )
    assert speedup(restarting, baseline).value < 1 and restarting.spent.min() > 20
    assert task.curves[0].at(7) == math.inf


def test_noise_is_seldom_called_safe():
    def called_safe(seed):
        dice = random.Random(seed)
        return safety.first_safe(safety.examine(task_of(lambda n, step: dice.random(), 20), STEPS, [1, 3, 9], 3))

    assert sum(called_safe(seed) is not None for seed in range(100)) <= 5


def test_survivors_of_early_stopping_give_no_verdict_on_it(tmp_path):
    run_in_process(tmp_path, {"strategies": "asha", "search.budget": 8})
    out = command("replay", tmp_path, "--repeats", 3, "--set", "strategies=asha").out
    assert "can't be told from its survivors" in out and "is safe here" not in out
