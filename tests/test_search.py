"""One contract for every strategy, and then what each one promises."""

import itertools
import math
import random
import re
import statistics
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from raybench.search import grid, halving
from raybench.search.problem import Problem
from raybench.search.registry import STRATEGIES, StrategyInfo
from raybench.search.samplers import random_start
from raybench.search.search import EarlyEnd, Search
from raybench.search.study import AwaitedTrials, Study
from raybench.spec.experiment import Sweep
from raybench.spec.space import Range, linear, log

SPACE = {"lr": log(1e-5, 1), "beta": linear(0.5, 1)}
MIXED = SPACE | {
    "units": Range.model_validate({"int": [1, 4]}),
    "kind": Range.model_validate({"choice": ["a", None]}),
}


def problem(budget, *, space=SPACE, seed=1, evals=9, **keys):
    return Problem(space, seed, [10 * (index + 1) for index in range(evals)], int(budget * 10 * evals), **keys)


def bowl(params, step):
    return (math.log10(params["lr"]) + 3) ** 2 + (params.get("beta", 0.9) - 0.9) ** 2 + 1 / step


def noise(params, step):
    return random.Random(f"{params} {step}").random()


def wanted(search):
    return [trial for trial in search.study.trials if trial.stops]


def report(search, trial, result):
    """Lets the search know one result, and no other."""
    known = {trial: result}
    search.advance(lambda asked: known.pop(asked, None), [trial])


def play(name, problem, objective=bowl, *, order=0, diverges=lambda params: False):
    """Runs a search whose results arrive in an order drawn from `order`."""
    search, dice = Search(STRATEGIES[name].strategy if isinstance(name, str) else name, problem), random.Random(order)
    while not search.done:
        trial = dice.choice(wanted(search))
        if diverges(trial.params):
            report(
                search,
                trial,
                EarlyEnd("diverged", min(trial.stops[0], next(s for s in problem.grid if s > trial.step))),
            )
        else:
            report(search, trial, objective(trial.params, trial.stops[0]))
        assert search.study.charged <= problem.budget
    return search


def story(search):
    return [(trial.params, trial.step, trial.status) for trial in search.study.trials]


problems = st.builds(
    problem,
    st.floats(1, 7),
    space=st.sampled_from([SPACE, MIXED]),
    seed=st.integers(0, 2**32 - 1),
    evals=st.integers(1, 12),
    eta=st.integers(2, 5),
    parallel=st.integers(1, 4),
    first_rung=st.sampled_from([1, 1, 3, 99]),
)


@pytest.mark.parametrize("name", STRATEGIES)
@settings(max_examples=25)
@given(problems, st.sampled_from([2, 1e-2, 0]))
def test_contract(name, problem, diverges_above):
    def diverges(params):
        return params["lr"] > diverges_above

    search = play(name, problem, noise, diverges=diverges)
    trials = search.study.trials
    assert story(search) == story(play(name, problem, noise, order=1, diverges=diverges))
    assert sum(trial.step for trial in trials) == search.study.charged <= problem.budget
    for trial in trials:
        assert trial.status == (
            "diverged" if diverges(trial.params) else "completed" if trial.step == problem.full else "pruned"
        )
        for key, values in problem.space.items():
            value = trial.params[key]
            assert value in values.values if values.scale == "choice" else values.bounds[0] <= value <= values.bounds[1]

    completed = [trial for trial in trials if trial.status == "completed"]
    assert search.winner is min(completed, key=lambda trial: trial.losses[problem.full], default=None)
    assert completed or any(trial.status == "diverged" for trial in trials)


@pytest.mark.parametrize("name", STRATEGIES)
def test_a_tie_goes_to_the_earlier_trial(name):
    search = play(name, problem(4), lambda params, step: 1.0)
    assert search.winner is next(trial for trial in search.study.trials if trial.status == "completed")


@pytest.mark.parametrize("name", STRATEGIES)
def test_each_strategy_is_of_the_kinds_that_the_report_takes_it_for(name):
    low, high = (
        play(
            name, problem(9), lambda params, step, sign=sign: sign * (params["beta"] + math.log(params["lr"]))
        ).study.trials
        for sign in (1, -1)
    )
    learns = any(one.params != other.params for one, other in zip(low, high, strict=False))
    paid_for = []  # the number of each trial that is trained, in order
    search = Search(STRATEGIES[name].strategy, problem(9))
    search.advance(lambda trial: paid_for.append(trial.number) or noise(trial.params, trial.stops[0]))
    info = STRATEGIES[name]
    assert {"prunes": info.prunes, "learns": info.learns, "revisits": info.revisits} == {
        "prunes": any(trial.status == "pruned" for trial in low),
        "learns": learns and not info.draws_at_random,
        "revisits": paid_for != sorted(paid_for),
    }


@pytest.mark.parametrize("name", [name for name in STRATEGIES if name not in ("grid", "auto")])
def test_searches_with_one_seed_draw_from_one_stream(name):
    count = 9 if STRATEGIES[name].draws_at_random else 3
    drawn = [params for params, *_ in story(play(name, problem(9)))][:count]
    assert drawn == [problem(9).draw(number) for number in range(len(drawn))]


def test_the_strategy_of_the_developers_page_keeps_the_contract(monkeypatch):
    page = (Path(__file__).parents[1] / "docs/development.md").read_text("utf-8")
    names = {"Study": Study, "AwaitedTrials": AwaitedTrials}
    exec(re.findall(r"```python\n(.*?)```", page, re.S)[0], names)
    monkeypatch.setitem(STRATEGIES, "until_worse", StrategyInfo("", names["until_worse"]))
    test_contract("until_worse")
    test_a_tie_goes_to_the_earlier_trial("until_worse")
    test_each_strategy_is_of_the_kinds_that_the_report_takes_it_for("until_worse")
    test_searches_with_one_seed_draw_from_one_stream("until_worse")


def test_a_draw_depends_on_its_seed_and_key_alone():
    stream = [problem(9).draw(number) for number in range(9)]
    assert [problem(1, space={"lr": SPACE["lr"]}).draw(n)["lr"] for n in range(9)] == [p["lr"] for p in stream]
    assert problem(1, seed=2).draw(0) not in stream


def test_draws_are_uniform_and_independent():
    draws = [problem(1).draw(number) for number in range(2000)]
    rates, betas = np.log10([draw["lr"] for draw in draws]), [draw["beta"] for draw in draws]
    assert stats.kstest(rates, stats.uniform(-5, 5).cdf).pvalue > 0.01
    assert abs(stats.pearsonr(rates, betas).statistic) < 0.06


@pytest.mark.parametrize(
    ("evals", "eta", "rungs"),
    [(9, 3, [1, 3, 9]), (15, 3, [2, 5, 15]), (8, 2, [1, 2, 4, 8]), (2, 3, [1, 2]), (1, 3, [1])],
)
def test_rungs(evals, eta, rungs):
    assert problem(1, evals=evals, eta=eta).rungs == [10 * rung for rung in rungs]


@pytest.mark.parametrize("learner", ["tpe", "hyperopt"])
def test_tpe_beats_random_search_on_a_smooth_objective(learner):
    def regrets(name):
        return [play(name, problem(16, seed=seed, evals=1)).winner.loss - 0.1 for seed in range(80)]

    tpe, chance = regrets(learner), regrets("random")
    assert statistics.median(tpe) < statistics.median(chance) / 1.5
    assert stats.wilcoxon(tpe, chance, alternative="less").pvalue < 0.01


def test_tpe_is_no_random_search_in_disguise():
    assert [random_start(problem(budget)) for budget in (1, 2, 3, 10, 30, 100)] == [1, 1, 2, 3, 10, 10]
    for name in ("tpe", "hyperopt", "tpe_asha"):
        assert story(play(name, problem(4)))[2][0] != problem(4).draw(2)


@pytest.mark.parametrize("learner", ["tpe", "hyperopt", "tpe_asha"])
def test_tpe_learns_to_avoid_divergence(learner):
    def share_diverged(name):
        searches = [play(name, problem(12, seed=s, evals=1), diverges=lambda p: p["lr"] > 2e-3) for s in range(10)]
        return statistics.fmean(trial.broken for search in searches for trial in search.study.trials[4:])

    assert share_diverged(learner) < 0.75 * share_diverged("random")


@given(st.floats(1, 12), st.integers(0, 99))
def test_successive_halving_keeps_each_rungs_true_best(budget, order):
    asked = problem(budget)
    trials = play("successive_halving", asked, noise, order=order).study.trials
    assert halving.cost(len(trials) + 1, asked.rungs, 3) > asked.budget
    for rung in asked.rungs[:-1]:
        reached = sorted((t for t in trials if t.step >= rung), key=lambda t, rung=rung: noise(t.params, rung))
        assert {t for t in trials if t.step > rung} == set(reached[: max(1, len(reached) // 3)])


@pytest.mark.parametrize("parallel", [1, 3])
def test_asha_stops_a_trial_that_trails_the_best_third_of_those_before(parallel):
    trials = play("asha", problem(15, parallel=parallel), noise).study.trials
    assert sum(trial.status == "pruned" for trial in trials) > 10
    for trial in trials[:-12]:  # near the end, the budget may make a trial wait for more results
        for rung in {10, 30} & trial.losses.keys():
            seen = [t.losses[rung] for t in trials if t.number <= trial.number - parallel and rung in t.losses]
            assert (trial.step > rung) == (not seen or trial.losses[rung] <= np.percentile(seen, 100 / 3))


@pytest.mark.parametrize("eta", [2, 3, 4])
def test_asha_decides_as_ray_tunes_own_scheduler_does(eta):
    from ray.tune.schedulers import ASHAScheduler

    asked = problem(20, evals=eta**2, eta=eta)
    scheduler = ASHAScheduler("time", "loss", "min", max_t=eta**3, reduction_factor=eta)
    trials = play("asha", asked, lambda params, step: round(noise(params, step), 1)).study.trials  # with ties
    for trial in trials:
        theirs = SimpleNamespace(trial_id=trial.number)
        scheduler.on_trial_add(None, theirs)
        for index, rung in enumerate(rung for rung in asked.rungs[:-1] if rung in trial.losses):
            decision = scheduler.on_trial_result(None, theirs, {"time": eta**index, "loss": trial.losses[rung]})
            assert (decision == scheduler.CONTINUE) == (trial.step > rung)
    assert {trial.status for trial in trials} == {"completed", "pruned"}


def test_what_a_diverged_trial_leaves_is_spent_on_others():
    search = play("random", problem(3), diverges=lambda params: params["lr"] > 1e-4)
    assert {trial.step for trial in search.study.trials if trial.broken} == {10}
    assert len(search.study.trials) > 3 and search.study.remaining < 90


def test_a_trial_that_starts_well_and_then_diverges_sets_no_bar_in_asha():
    search = Search(STRATEGIES["asha"].strategy, problem(3))
    first = iter([0.0, 0.0, EarlyEnd("diverged", 80)])
    search.advance(lambda trial: 5.0 if trial.number else next(first))
    assert search.winner.number == 1


def bracket_sizes(asked):
    """The trials at each rung of each bracket. A bracket's trials all have the same first stop."""
    trials = play("hyperband", asked, noise).study.trials
    return [
        [sum(rung in trial.losses for trial in bracket) for rung in asked.rungs if rung >= first]
        for first, group in itertools.groupby(trials, key=lambda trial: min(trial.losses))
        for bracket in [list(group)]
    ]


def test_hyperbands_brackets_are_the_papers():
    # Algorithm 1 of Li et al. 2018. One pass costs 19.5, 13.2 and 7.7 full trainings.
    assert bracket_sizes(problem(19.6, evals=81)) == [[81, 27, 9, 3, 1], [34, 11, 3, 1], [15, 5, 1], [8, 2], [5]]
    assert bracket_sizes(problem(13.3, evals=27)) == [[27, 9, 3, 1], [12, 4, 1], [6, 2], [4]]
    assert bracket_sizes(problem(15.4)) == [[9, 3, 1], [5, 1], [3]] * 2


def test_a_small_budget_shrinks_hyperband_and_says_so():
    assert bracket_sizes(problem(4)) == [[9, 3, 1], [3, 1]]
    assert "costs 7.7 full trainings" in STRATEGIES["hyperband"].caveat(problem(4))
    assert STRATEGIES["hyperband"].caveat(problem(7.7)) is None


def test_restart_halving_is_the_studys():
    trials = play("restart_halving", Problem(SPACE, 1, [8000, 16000, 24000], 6 * 24000), noise).study.trials
    assert [(trial.length, trial.step) for trial in trials] == [(6000,) * 2] * 8 + [(12000,) * 2] * 4 + [
        (24000,) * 2
    ] * 2
    for earlier, later in ((trials[:8], trials[8:12]), (trials[8:12], trials[12:])):
        assert [t.params for t in later] == [t.params for t in sorted(earlier, key=lambda t: t.loss)[: len(later)]]


@pytest.mark.parametrize(
    ("name", "asked"), [("asha", problem(10, parallel=10)), ("restart_halving", problem(3)), ("tpe", problem(1))]
)
def test_a_strategy_that_has_become_random_search_says_so(name, asked):
    assert story(play(name, asked)) == story(play("random", asked))
    assert "random search" in STRATEGIES[name].caveat(asked) and STRATEGIES[name].caveat(problem(10)) is None


def test_a_later_first_rung_drops_the_earlier_ones():
    assert [problem(1, first_rung=first).rungs for first in (2, 3, 4, 99)] == [[30, 90], [30, 90], [90], [90]]


def test_the_grid_is_even_and_lists_every_choice():
    rates = [params["lr"] for params, *_ in story(play("grid", problem(5, space={"lr": SPACE["lr"]})))]
    assert np.log10(rates) == pytest.approx([-4.5, -3.5, -2.5, -1.5, -0.5])
    assert grid.shape(problem(12, space=MIXED)) == {"lr": 3, "beta": 2, "units": 1, "kind": 2}
    discrete = {key: MIXED[key] for key in ("units", "kind")}
    assert [tuple(params.values()) for params, *_ in story(play("grid", problem(99, space=discrete), noise))] == list(
        itertools.product([1, 2, 3, 4], ["a", None])
    )
    assert "cover units" in STRATEGIES["grid"].caveat(problem(12, space=MIXED))


@pytest.mark.parametrize("name", ["tpe", "hyperopt", "asha", "tpe_asha"])
def test_parallel_puts_that_many_trials_out_at_once(name):
    assert [len(wanted(Search(STRATEGIES[name].strategy, problem(9, parallel=n)))) for n in (1, 4)] == [1, 4]


def test_a_sweep_is_charged_apart_and_changes_only_the_rate():
    sweep = Sweep(lr={"log": [1e-4, 1e-2]}, points=3)
    plain, swept = (
        play("asha", problem(3)),
        play(grid.then_sweep(STRATEGIES["asha"].strategy, sweep), problem(3)),
    )
    assert story(swept)[:-3] == story(plain)
    assert [params for params, *_ in story(swept)[-3:]] == [
        plain.winner.params | {"lr": pytest.approx(rate)} for rate in (1e-4, 1e-3, 1e-2)
    ]
    assert (swept.study.charged, swept.study.swept) == (plain.study.charged, 270)
    assert swept.winner is swept.study.trials[-2]
