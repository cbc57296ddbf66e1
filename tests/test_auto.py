"""The strategy `auto`: on curves from a formula whose best rate is known, and then in real runs."""

import json
import math
import random
import statistics
from dataclasses import replace
from importlib.resources import files

import pytest
from helpers import TINY, command, read_csv, run_in_process
from hypothesis import given
from hypothesis import strategies as st
from own_optimizer import write_signum
from test_search import play, problem, story, wanted

import raybench
from raybench.engine.plan import make_plan, prepare
from raybench.errors import BadSpec
from raybench.optimizers.registry import OPTIMIZERS
from raybench.report.evidence import Evidence
from raybench.report.warnings import warnings
from raybench.results.rows import Prior
from raybench.search import priors
from raybench.search.halving import possible_ends
from raybench.search.hopeless import HopelessPruner
from raybench.search.problem import ONLY_OPTIMIZER
from raybench.search.registry import STRATEGIES
from raybench.search.search import Search
from raybench.search.study import Trial
from raybench.spec import loading
from raybench.spec.space import Range, linear, log

MARGIN = 0.01
RATES = {"lr": log(1e-5, 0.3)}
AUTO = {"strategies": "auto", "search.budget": 4, "metrics": "loss"}
DATA = "synthetic-en-de"


def from_prior(rate, budget, *, bounded=False, space=RATES, **keys):
    prior = Prior(lr=rate, width=2.5, source="measured", bounded=bounded)
    return problem(budget, space=space, priors={ONLY_OPTIMIZER: prior}, **keys)


def valley(best):
    """A loss of 2 at the best rate, which levels off below it and soars above it, as real ones do."""

    def loss(params, step):
        decades = math.log10(params["lr"] / best)
        excess = 1 - math.exp(-(decades**2) / 2) if decades < 0 else decades**2 + 4 * decades**4
        return 2 + excess + 10 / step - 1 / 9

    return loss


def regret(asked, best):
    search = play("auto", asked, valley(best), diverges=lambda params: params["lr"] > 20 * best)
    return search.winner.loss - 2


@given(st.floats(-0.4, 0.4))
def test_four_trainings_find_a_rate_that_is_near_the_prior(decades):
    assert regret(from_prior(1e-3, 4), 1e-3 * 10**decades) < 2 * MARGIN


@pytest.mark.parametrize("factor", [100, 0.01])
@given(decades=st.floats(-0.3, 0.3))
def test_a_prior_that_is_wrong_by_a_hundred_costs_a_few_trials(factor, decades):
    assert regret(from_prior(1e-3 * factor, 8), 1e-3 * 10**decades) < 2 * MARGIN


def test_at_a_third_of_the_budget_it_beats_random_search():
    optima = [1e-3 * 10 ** random.Random(seed).uniform(-0.4, 0.4) for seed in range(40)]
    chance = [
        play("random", problem(12, space=RATES, seed=s), valley(best)).winner.loss - 2 for s, best in enumerate(optima)
    ]
    assert statistics.fmean(regret(from_prior(1e-3, 4), best) for best in optima) < statistics.fmean(chance)


@pytest.mark.parametrize("best", [1e-7, 10])
def test_it_goes_past_the_usual_range_but_not_past_the_users(best):
    assert regret(from_prior(1e-3, 14), best) < 2 * MARGIN
    search = play("auto", from_prior(1e-3, 14, bounded=True), lambda params, _: abs(math.log(params["lr"] / best)))
    assert all(1e-5 <= trial.params["lr"] <= 0.3 for trial in search.study.trials)
    assert search.winner.params["lr"] == pytest.approx(min(max(best, 1e-5), 0.3), rel=0.2)


def test_it_tries_only_the_rates_of_a_choice_and_each_once():
    choices = [1e-4, 3e-4, 1e-3, 3e-3, 1e-2]
    asked = from_prior(1e-4, 10, bounded=True, space={"lr": Range.model_validate({"choice": choices})})
    search = play("auto", asked, valley(3e-3))
    tried = [trial.params["lr"] for trial in search.study.trials]
    assert search.winner.params["lr"] == 3e-3
    assert len(tried) == len(set(tried)) and set(tried) <= set(choices)


def test_it_leaves_the_budget_unspent_once_the_loss_is_flat():
    study = play("auto", from_prior(1e-3, 30), valley(1e-3)).study
    assert study.is_flat and len(study.trials) <= 7
    assert not play("auto", from_prior(1e-5, 3), valley(1e-3)).study.is_flat


@given(st.floats(-3, 2), st.integers(1, 8))
def test_a_larger_budget_only_adds_trials(decades, budget):
    small, large = (story(play("auto", from_prior(1e-3, b), valley(1e-3 * 10**decades))) for b in (budget, budget + 3))
    assert large[: len(small)] == small


@pytest.mark.parametrize(("parallel", "at_once"), [(1, 2), (4, 4)])
def test_it_fills_several_slots(parallel, at_once):
    search = Search(STRATEGIES["auto"].strategy, from_prior(1e-3, 8, parallel=parallel))
    search.advance(lambda trial: None)
    assert len({trial.params["lr"] for trial in wanted(search)}) == at_once


def test_a_trial_that_stays_far_behind_is_stopped():
    trials = play("auto", from_prior(1e-3, 8), valley(1e-3)).study.trials
    pruned = [trial for trial in trials if trial.status == "pruned"]
    assert pruned and all(valley(1e-3)(trial.params, 90) > 2 + MARGIN for trial in pruned)


def overtaking(params, step):
    """As in fine-tuning: a high rate gains at once and then overfits, and the best one is behind until late."""
    progress = params["lr"] / 1e-4 * step / 90
    return 2 + math.exp(-3 * progress) + 0.12 * math.log1p(progress)


def annealed(params, step):
    """As under a decaying schedule: a high rate is noisy, and behind, until the last third."""
    height = math.log10(params["lr"] / 1e-3)
    noise = 0.3 * max(height, 0) * (step <= 60)
    return 2 + 0.1 * (height - 1) ** 2 + noise + 0.8 * (1 - step / 90)


@pytest.mark.parametrize(("law", "decays"), [(overtaking, False), (annealed, True)])
@pytest.mark.parametrize("start", [3e-4, 1e-3, 3e-3])
def test_a_slow_starter_survives_and_wins(law, decays, start):
    search = play("auto", from_prior(start, 10, decays=decays), law)
    best = min(law({"lr": 10 ** (position / 50)}, 90) for position in range(-300, 0))
    assert search.winner.loss < best + 2 * MARGIN
    assert all(law(trial.params, 90) >= search.winner.loss for trial in search.study.trials)
    assert min(search.study.trials, key=lambda trial: trial.losses[10]) is not search.winner


def test_full_mode_tunes_the_rate_at_the_defaults_and_then_the_rest():
    def loss(params, step):
        return valley(1e-3)(params, step) + 3 * (params["beta"] - 0.7) ** 2

    space = RATES | {"beta": linear(0.5, 1)}
    gains = []
    for seed in range(5):
        search = play(
            "auto", from_prior(1e-3, 16, space=space, defaults={ONLY_OPTIMIZER: {"beta": 0.9}}, seed=seed), loss
        )
        basic = play("auto", from_prior(1e-3, 4), valley(1e-3)).study.trials
        assert [trial.params for trial in search.study.trials[:4]] == [t.params | {"beta": 0.9} for t in basic[:4]]
        gains.append(loss({"lr": 1e-3, "beta": 0.9}, 90) - search.winner.loss)
    assert min(gains) >= 0 and statistics.median(gains) > 0.08  # of the 0.12 that there is to gain


@pytest.mark.parametrize("kind", ["scratch", "finetune"])
def test_each_prior_is_the_mean_of_its_measured_optima_and_within_its_range(kind):
    measured = json.loads(files("raybench.search").joinpath("priors.json").read_bytes())[kind]["optimizers"]
    unmeasured = {"gd"} | ({"radam", "prodigy", "muon", "soap"} if kind == "finetune" else set())
    assert OPTIMIZERS.keys() - measured.keys() == unmeasured
    assert len({tuple(entry["optima"]) for entry in measured.values()}) == 1  # all had the same corpora
    for name, entry in measured.items():
        assert entry["lr"] == pytest.approx(statistics.geometric_mean(entry["optima"].values()), rel=0.06)
        assert OPTIMIZERS[name].space["lr"].holds(entry["lr"])


def test_loras_priors_are_measured_or_carried_over_and_within_their_ranges():
    stored = json.loads(files("raybench.search").joinpath("priors.json").read_bytes())
    lora, whole = (stored[kind]["optimizers"] for kind in ("lora", "finetune"))
    assert lora.keys() == whole.keys() | {"muon"}
    for name, entry in lora.items():
        like = entry["moves_like"]
        if "optima" in entry:
            expected = statistics.geometric_mean(entry["optima"].values())
        else:
            expected = whole[name]["lr"] * lora[like]["lr"] / whole[like]["lr"]
        assert entry["lr"] == pytest.approx(expected, rel=0.06)
        usual = priors.measured_prior(name, "lora", {"steps": 1000, "batch_size": 16})
        assert all(map(OPTIMIZERS[name].space["lr"].holds, [entry["lr"], usual.lr, *entry.get("optima", {}).values()]))


def test_an_adapter_starts_from_loras_prior_which_falls_as_alpha_rises(tiny_t5):
    def start(lora):
        return plan_of({"model": {"pretrained": str(tiny_t5), "lora": lora}}).priors[DATA]["adam"].lr

    assert start(None) < start({"alpha": 128}) < start(True) / 2


def plan_of(overrides):
    return make_plan(prepare(loading.load(TINY, AUTO | overrides)))


def test_auto_is_the_default_and_starts_lower_for_a_pretrained_model():
    assert raybench.Experiment().strategy_names == ["auto"]
    tuning, scratch = (priors.measured_prior("adam", kind, {}) for kind in ("finetune", "scratch"))
    assert tuning.lr < scratch.lr / 3


def test_ones_own_optimizer_starts_from_its_default_rate_or_the_given_one():
    optimizers = [
        {"name": "mine", "class": "torch.optim:Adagrad"},
        {"name": "told", "class": "torch.optim:Adagrad", "start_lr": 0.5},
    ]
    starts = plan_of({"optimizers": optimizers}).priors[DATA]
    assert (starts["mine"].lr, starts["told"].lr) == (0.01, 0.5)


def test_ones_own_optimizer_without_a_default_starts_inside_its_range(tmp_path):
    [_, search] = plan_of({"optimizers": [write_signum(tmp_path)]}).searches
    [rates] = search.problem.rate_spaces()
    assert rates.bounded and rates.start == pytest.approx(0.01)


def test_full_mode_tunes_weight_decay_except_in_the_published_studies():
    assert "weight_decay" in plan_of({"optimizers": "adamw", "modes": "full"}).searches[1].problem.space
    assert "weight_decay" not in plan_of({"optimizers": "adamw", "modes": "basic"}).searches[1].problem.space
    for preset in ("optimizer-study", "sgd-20-epochs", "nmt-iwslt15", "nmt-multi30k", "nmt-wmt"):
        assert not loading.load(preset).search.tune_weight_decay


STUDY = AUTO | {"modes": ["basic", "full"], "search.budget": 7}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    return run_in_process(tmp_path_factory.mktemp("study"), STUDY)


def test_slots_and_a_kill_change_nothing(study, tmp_path):
    run_in_process(tmp_path, STUDY, lanes=3, order=1, stop_after=9)
    run_in_process(tmp_path, STUDY, lanes=2, order=2)
    assert read_csv(tmp_path / "trials.csv", ["seconds"]) == read_csv(study.folder.trials, ["seconds"])
    assert read_csv(tmp_path / "results.csv") == read_csv(study.folder.results)


def test_a_resumed_study_keeps_its_priors_when_the_measured_ones_change(study, tmp_path, monkeypatch):
    run_in_process(tmp_path, STUDY, stop_after=5)
    monkeypatch.setattr(
        "raybench.engine.priors.measured_prior", lambda *_, **__: Prior(lr=1e-5, width=2, source="measured")
    )
    run_in_process(tmp_path, STUDY)
    assert read_csv(tmp_path / "trials.csv", ["seconds"]) == read_csv(study.folder.trials, ["seconds"])


def test_a_warm_start_begins_at_the_earlier_winner(study, tmp_path):
    [basic] = [search for search in study.searches if search.cell.mode == "basic"]
    results = run_in_process(tmp_path, AUTO | {"search.warm_start": str(study.folder.root), "search.budget": 2})
    assert results.trial(basic.cell, 0).params["lr"] == basic.params["lr"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"search.warm_start": "/no/such/study"}, "search.warm_start: .*/no/such/study"),
        ({"optimizers": "sgd"}, "has no tuned learning rate for sgd"),
        ({"strategies": "random"}, "only the strategy auto starts from priors"),
        (
            {"optimizers": [{"name": "adam", "start_lr": 1, "space": {"lr": {"log": [1e-4, 1e-2]}}}]},
            "outside the range",
        ),
    ],
)
def test_a_start_that_cannot_be_used_is_refused(study, overrides, message):
    with pytest.raises(BadSpec, match=message):
        plan_of({"search.warm_start": str(study.folder.root)} | overrides)


def test_the_answer_says_what_stayed_unspent(tmp_path):
    results = run_in_process(tmp_path, AUTO | {"search.budget": 30})
    search = results.searches[-1]
    assert search.flat and search.charged < search.budget / 2
    unspent = (search.budget - search.charged) / 9
    assert f"Another {unspent:.0f} stayed unspent" in raybench.load_results(tmp_path).answer.lines[2]


def test_a_budget_that_ends_before_the_best_rate_is_bracketed_is_warned_of(tmp_path):
    results = run_in_process(tmp_path, AUTO | {"optimizers": [{"name": "adam", "start_lr": 1e-5}], "search.budget": 3})
    assert any("budget ran out before anything above its best lr" in each for each in warnings(Evidence(results)))


def test_it_is_replayed_on_a_studys_curves(tmp_path):
    run_in_process(tmp_path, AUTO | {"strategies": "random", "search.budget": 8})
    outcome = command("replay", tmp_path, "--set", "strategies=auto", "--set", "search.budget=6", "--repeats", 3)
    rows = {row["strategy"]: row for row in read_csv(tmp_path / "report/replay/strategies.csv")}
    assert outcome.status == 0 and float(rows["auto"]["miss_share"]) == 0


def test_choices_that_diverge_lead_to_the_next_lower_one():
    space = {"lr": Range.model_validate({"choice": [1e-5, 1e-3, 1e-1]})}
    search = play(
        "auto", from_prior(1e-1, 6, bounded=True, space=space), valley(1e-5), diverges=lambda p: p["lr"] > 1e-4
    )
    assert search.winner.params["lr"] == 1e-5


def test_a_range_from_zero_reaches_a_rate_far_below_its_top():
    assert regret(from_prior(1e-5, 8, bounded=True, space={"lr": linear(0, 1)}), 1e-5) < 2 * MARGIN


@pytest.mark.parametrize("evaluations", [9, 27, 81])
def test_no_trial_is_stopped_before_a_third(evaluations):
    asked = replace(from_prior(1e-3, 8), grid=[10 * (n + 1) for n in range(evaluations)], budget=80 * evaluations)
    pruned = [trial.step for trial in play("auto", asked, valley(1e-3)).study.trials if trial.status == "pruned"]
    assert pruned and min(pruned) >= asked.full / 3 and set(pruned) <= possible_ends(asked)


def test_a_joint_search_tries_an_optimizer_whose_rate_is_fixed(tmp_path):
    optimizers = ["sgd", {"name": "adam", "fixed": {"lr": 0.01}}]
    results = run_in_process(tmp_path, AUTO | {"optimizers": optimizers, "search.joint": True, "modes": "full"})
    assert [trial.params["optimizer"] for trial in results.trials].count("adam") == 1


def test_with_a_fixed_rate_it_begins_at_the_defaults_whatever_the_budget():
    keys = {"space": {"beta": linear(0.5, 1)}, "defaults": {ONLY_OPTIMIZER: {"beta": 0.9}}}
    small, large = (play("auto", problem(b, **keys), lambda params, _: params["beta"]) for b in (6, 30))
    assert small.study.trials[0].params == {"beta": 0.9}
    assert story(large)[:5] == story(small)[:5]


def test_a_trial_that_is_still_falling_survives_a_leader_that_has_levelled_off():
    pruner = HopelessPruner(from_prior(1e-4, 4))
    pruner.tell(Trial(0, {}, 90, step=90, losses={10: 2.8, 30: 2.23, 60: 2.23, 90: 2.23}, status="completed"))
    may_win = pruner.current_rule()
    assert may_win(Trial(1, {}, 90, step=30, losses={10: 3.5, 30: 3.1}))
    assert not may_win(Trial(2, {}, 90, step=30, losses={10: 3.2, 30: 3.1}))
