"""What the report says of simulated experiments, whose truth is known."""

import csv
import io
import math
from statistics import fmean, stdev

import numpy as np
import pytest
from scipy import stats
from simulated import UNTRAINED_LOSS, simulated_rows, usual_law

from raybench.report import canvas, formats, poulos_2024, ranks, rounds, score_tables, tables, tuning
from raybench.report.answer import answer_for, opening
from raybench.report.evidence import Evidence
from raybench.report.merging import merge
from raybench.report.spending import finishers
from raybench.report.verdicts import verdicts
from raybench.report.warnings import warnings
from raybench.results.index import JournalIndex
from raybench.results.rows import Cell, Final, PairScores, SearchRecord
from raybench.spec.report import ReportConfig

DATA = "synthetic-en-de"
SPEC = {
    "optimizers": ["sgd", "adam", "adamw"],
    "modes": ["default", "basic", "full"],
    "strategies": ["random", "successive_halving"],
    "seeds": [1, 2, 3, 4],
    "train": {"steps": 9},
    "search": {"budget": 6, "tune_weight_decay": False},
    "metrics": ["loss", "bleu", "ter"],
}
ONE = SPEC | {"optimizers": ["adam"], "modes": ["basic"], "strategies": ["random"]}


def evidence_of(spec, law=usual_law):
    return Evidence(JournalIndex(simulated_rows(spec, law)))


def rows(table):
    return list(csv.DictReader(io.StringIO(formats.csv(table))))


def found(evidence, a, b, dataset=DATA):
    [comparison] = [c for c in verdicts(evidence) if (c.scope, *c.sides) == (dataset, a, b)]
    return comparison


def scores_of(evidence, *arm, metric="loss", dataset=DATA):
    records = evidence.records
    return np.array([records.final_of(records.search(Cell(dataset, *arm, s))).test[metric] for s in evidence.seeds])


def said(evidence):
    return " ".join(opening(evidence, verdicts(evidence)))


@pytest.fixture(scope="module")
def usual():
    return evidence_of(SPEC)


def test_each_question_is_a_family_of_paired_tests(usual):
    usual = Evidence(usual.records, ReportConfig(intervals="once"))

    def expected(a, b, family):
        return pytest.approx((fmean(a - b), *stats.ttest_rel(a, b).confidence_interval(1 - 0.05 / family)))

    sgd, adam = (scores_of(usual, name, "full", "random") for name in ("sgd", "adam"))
    assert found(usual, "sgd", "adam").interval == expected(sgd, adam, 3)
    basic, default = scores_of(usual, "sgd", "basic", "random"), scores_of(usual, "sgd", "default", "none")
    assert found(usual, "sgd basic", "sgd default").interval == expected(basic, default, 6)
    means = [np.mean([scores_of(usual, o, "full", s) for o in usual.optimizers], axis=0) for s in usual.strategies]
    assert found(usual, "random", "successive_halving").interval == expected(*means, 1)


@pytest.mark.parametrize(("metric", "sign"), [("loss", -1), ("bleu", 1), ("ter", -1)])
def test_better_follows_the_metrics_direction(metric, sign):
    evidence = evidence_of(SPEC | {"optimizers": ["sgd"], "report": {"metric": metric}})
    comparison = found(evidence, "sgd basic", "sgd default")
    assert comparison.verdict == "better" and sign * comparison.interval.mean > 0
    assert evidence.margin == (0.01 if metric == "loss" else 0.5)


def test_the_verdict_over_datasets_pairs_each_seeds_mean():
    spec = ONE | {"data": [{"name": "a"}, {"name": "b"}], "optimizers": ["sgd", "adam"]}
    evidence = evidence_of(spec | {"report": {"intervals": "once"}})
    sgd, adam = (
        np.mean([scores_of(evidence, o, "basic", "random", dataset=d) for d in "ab"], 0) for o in ("sgd", "adam")
    )
    assert found(evidence, "sgd", "adam", "all").interval[1:] == pytest.approx(
        stats.ttest_rel(sgd, adam).confidence_interval()
    )
    assert said(evidence).startswith("Over 2 datasets, use adam")
    assert [(r["optimizer"], r["average mean"]) for r in rows(ranks.optimizers(evidence))] == [
        ("sgd", "2.0"),
        ("adam", "1.0"),
    ]


def test_searches_that_chose_alike_are_said_to(usual):
    comparison = found(usual, "sgd full", "sgd basic")  # the learning rate is all that sgd has
    assert (comparison.verdict, comparison.note) == ("equivalent", "same configuration in 4 of 4")
    assert "for sgd (the same configuration was chosen)" in said(usual)


def test_validation_names_the_leader_whatever_test_says():
    evidence = evidence_of(ONE | {"optimizers": ["sgd", "adam"]})
    for final in evidence.finals(DATA, evidence.arm("sgd")).values():
        final.test["loss"] -= 1
    best = min(evidence.searches(DATA, evidence.arm("adam")).values(), key=lambda search: search.objective)
    loss = evidence.records.final_of(best).test["loss"]
    assert said(evidence).startswith("Use adam") and "On test it is worse than sgd" in said(evidence)
    assert f"lr {best.params['lr']:.3g}. Its model has test loss {loss:.3f} and" in said(evidence)
    assert f"against {UNTRAINED_LOSS + 0.1:.3f} and" in said(evidence)
    assert "Undecided on 4 seeds: sgd may be better." in said(evidence)


def test_one_seed_gives_a_leader_and_no_verdict():
    evidence = evidence_of(SPEC | {"seeds": [1]})
    assert {comparison.verdict for comparison in verdicts(evidence)} == {None}
    assert said(evidence).startswith("Use ad") and "One seed gives no verdict" in said(evidence)


def test_an_optimizer_cannot_win_on_the_seeds_that_it_survived():
    def law(cell, params, share):
        return math.inf if (cell.optimizer, cell.seed) == ("adam", 1) else usual_law(cell, params, share)

    evidence = evidence_of(ONE | {"optimizers": ["adam", "sgd"], "modes": ["default"]}, law)
    comparison = found(evidence, "adam", "sgd")
    assert comparison.interval.high < 0 and (comparison.seeds, comparison.verdict) == (3, "undecided")
    assert said(evidence).startswith("Use sgd") and "adam gave no model in 1" in said(evidence)
    assert rows(score_tables.scores(evidence, DATA))[1]["seeds"] == "3 of 4: no winner in 1"


def test_searches_that_agreed_by_luck_are_not_found_equivalent():
    spec = ONE | {"strategies": ["random", "successive_halving"]}
    evidence = evidence_of(spec, lambda *_: 1.0)  # a tie goes to trial 0
    comparison = found(evidence, "random", "successive_halving")
    assert (comparison.verdict, comparison.note) == ("undecided", "same configuration in 4 of 4")
    assert not answer_for(evidence, DATA).decided


def test_the_most_that_a_wrong_pick_loses_is_the_far_end_of_the_interval():
    def law(cell, params, share):
        return 2.0 if cell.optimizer == "sgd" else {1: 1.5, 2: 2.2, 3: 1.9, 4: 1.7}[cell.seed]

    spec = ONE | {"optimizers": ["sgd", "adam"], "modes": ["default"], "report": {"intervals": "once"}}
    answer = answer_for(evidence_of(spec, law), DATA)
    assert (answer.choice, answer.decided, answer.rivals_left) == ("adam", False, ("sgd",))
    assert answer.most_lost == pytest.approx(stats.ttest_rel([2] * 4, [1.5, 2.2, 1.9, 1.7]).confidence_interval().high)


@pytest.mark.parametrize(
    ("gains", "fingerprint", "is_better"),
    [
        ([0.9, 1.1] * 6, "shared", True),
        ([12.0] + [0.0] * 11, "shared", False),  # all of the gap is one pair's
        ([0.9, 1.1] * 2, "shared", False),  # four pairs all fall to one side in an eighth of studies
        ([12.0] + [0.0] * 11, None, True),  # each seed drew its own pairs, so the seeds cover their luck
    ],
)
def test_a_gap_on_a_few_shared_test_pairs_is_not_called_better(gains, fingerprint, is_better):
    def law(cell, params, share):
        return 1 + (cell.optimizer == "sgd") * (1 + 1e-3 * cell.seed)

    evidence = evidence_of(ONE | {"optimizers": ["adam", "sgd"], "modes": ["default"]}, law)
    for optimizer, losses in {"adam": [0] * len(gains), "sgd": gains}.items():
        for seed, final in evidence.finals(DATA, evidence.arm(optimizer)).items():
            blocks = {"loss": losses}
            final.by_pair["test"] = PairScores(fingerprint=fingerprint or str(seed), pairs=len(gains), blocks=blocks)
    assert found(evidence, "adam", "sgd").verdict == ("better" if is_better else "undecided")
    assert answer_for(evidence, DATA).decided == is_better
    assert ("The test pairs are too few to tell it from sgd." in said(evidence)) != is_better


def test_the_margin_of_ones_own_metric_does_not_depend_on_test():
    evidence = evidence_of(ONE | {"metrics": ["loss", "own"], "report": {"metric": "own"}})
    for final in evidence.records.finals.values():
        final.test["own"] += 50
    assert Evidence(evidence.records).margin == evidence.margin == 0.005


def test_more_seeds_are_not_promised_where_a_lost_seed_bars_the_verdict():
    def law(cell, params, share):
        return {1: math.inf, 2: 1.0, 3: 1.9, 4: 1.5}[cell.seed] if cell.optimizer == "adam" else 2.0

    comparison = found(evidence_of(ONE | {"optimizers": ["adam", "sgd"], "modes": ["default"]}, law), "adam", "sgd")
    assert comparison.interval.high > 0 and (comparison.verdict, comparison.more_seeds) == ("undecided", None)


def test_the_mean_over_datasets_says_what_it_hides():
    def law(cell, params, share):
        return 1 + ((cell.optimizer, cell.dataset) in [("sgd", "a"), ("adam", "b")]) + 1e-4 * (cell.optimizer == "sgd")

    spec = ONE | {"data": [{"name": "a"}, {"name": "b"}], "optimizers": ["sgd", "adam"], "modes": ["default"]}
    evidence = evidence_of(spec, law)
    comparison = found(evidence, "sgd", "adam", "all")
    assert (comparison.verdict, comparison.note) == ("equivalent", "better on b; worse on a")
    assert "adam leads on validation. On test it is equivalent to sgd (better on a; worse on b)" in said(evidence)

    parts = {"one": spec | {"data": {"name": "a"}}, "other": spec | {"optimizers": ["adam"]}}
    merged = Evidence(merge({name: JournalIndex(simulated_rows(part, law)) for name, part in parts.items()}))
    assert found(merged, "sgd", "adam", "all").note == "not counting b"


def test_a_winner_that_peaked_early_is_shown_at_both_steps():
    evidence = evidence_of(ONE | {"seeds": [1]}, lambda cell, params, share: 1 + share)
    search = evidence.records.search(Cell(DATA, "adam", "basic", "random", 1))
    final = evidence.records.final_of(search)
    evidence.records.finals[final.key] = final.model_copy(update={"best_step": 3, "validation": {"loss": 0.5}})
    [row] = rows(tables.strategies(evidence, DATA))
    assert (row["objective mean"], row["validation loss mean"]) == ("2.0", "0.5")
    assert "The model was stopped at step 3 of 9." in said(evidence)


def test_a_search_merged_without_the_primary_metric_is_not_ranked_last():
    spec = ONE | {"optimizers": ["sgd", "adam"], "modes": ["default"], "report": {"metric": "bleu"}}
    bare = spec | {"optimizers": ["adam"], "seeds": [3, 4], "metrics": ["loss"], "report": {}}
    parts = [spec | {"seeds": [1, 2]}, spec | {"optimizers": ["sgd"], "seeds": [3, 4]}, bare]
    evidence = Evidence(merge({str(n): JournalIndex(simulated_rows(part)) for n, part in enumerate(parts)}))
    assert said(evidence).startswith("Use adam") and "Not scored by bleu" in warnings(evidence)[0]
    assert [row["average mean"] for row in rows(ranks.optimizers(evidence))] == ["2.0", "1.0"]
    assert rows(score_tables.scores(evidence, DATA))[-1]["seeds"] == "2 of 4"


def test_a_dataset_without_any_model_is_not_counted_or_waited_for():
    def law(cell, params, share):
        return math.inf if cell.dataset == "b" and share == 1 else params["lr"]

    spec = ONE | {"data": [{"name": "a"}, {"name": "b"}], "strategies": ["successive_halving"], "seeds": [1]}
    words = said(evidence_of(spec, law))
    assert words.startswith("Over 1 of the 2 datasets") and "b: Nothing can be recommended: no search gave" in words


def test_tables_hold_the_mean_and_the_sample_deviation(usual):
    [row] = [r for r in rows(score_tables.scores(usual, DATA)) if (r["optimizer"], r["mode"]) == ("adam", "basic")]
    bleu = scores_of(usual, "adam", "basic", "random", metric="bleu")
    assert (float(row["bleu mean"]), float(row["bleu sd"])) == pytest.approx((fmean(bleu), stdev(bleu)))
    assert row["seeds"] == "4" and "bleu: simulated|metric:bleu" in row["signatures"]

    tuned = {(r["optimizer"], r["mode"], r["key"]): r for r in rows(tables.hyperparameters(usual, DATA))}
    betas = [usual.records.search(Cell(DATA, "adam", "full", "random", s)).params["beta1"] for s in usual.seeds]
    assert float(tuned["adam", "full", "beta1"]["value mean"]) == pytest.approx(fmean(betas))
    assert ("adam", "basic", "beta1") not in tuned


@pytest.mark.parametrize(
    ("strategy", "spent"),
    [
        ("random", [9, 18, 27, 36, 45, 54, 63]),
        ("hyperband", [21, 42, 51, 60, 69]),  # brackets 9-3-1 at steps 1, 3 and 9; 5-1 at 3 and 9; and 3 at 9
    ],
)
def test_a_finisher_has_paid_for_its_whole_bracket(strategy, spent):
    evidence = evidence_of(ONE | {"strategies": [strategy], "search": {"budget": 7.7}}, lambda cell, p, share: p["lr"])
    assert [steps for steps, _ in finishers(evidence, Cell(DATA, "adam", "basic", strategy, 1))] == spent


def test_the_rounds_and_the_sweep_of_the_nmt_study():
    search = {
        "budget": 6,
        "objective": "bleu",
        "test_trials": True,
        "sweep": {"lr": {"linear": [1e-3, 5e-3]}, "points": 5},
    }
    spec = ONE | {"strategies": ["restart_halving"], "seeds": [1], "train": {"steps": 36}, "search": search}
    evidence = evidence_of(spec)
    table = rows(rounds.rounds(evidence, DATA))
    assert [row["steps"] for row in table] == ["9"] * 8 + ["18"] * 4 + ["36"] * 2
    first = sorted(table[:8], key=lambda row: -float(row["validation bleu"] or 0))
    assert [row["outcome"] == "goes on" for row in first] == [True] * 4 + [False] * 4
    assert max(table[12:], key=lambda row: float(row["validation bleu"]))["outcome"] == "winner"
    assert float(first[0]["test bleu"]) == pytest.approx(float(first[0]["validation bleu"]) * math.exp(-0.1))
    assert [float(row["lr"]) for row in rows(rounds.sweep(evidence, DATA))] == pytest.approx(np.linspace(1e-3, 5e-3, 5))


def test_a_line_of_one_point_shows_its_spread():
    _, [axes] = canvas.panels([""], "", "", {})
    canvas.band(axes, [5], [[1], [2], [3]], {"color": "black"})
    assert axes.collections[-1].get_segments()[0].tolist() == [[5, 1], [5, 3]]


def test_one_very_bad_seed_gives_a_log_axis_and_no_negative_loss():
    _, [axes] = canvas.panels([""], "", "", {})
    canvas.band(axes, [1, 2], [[2, 2], [2, 2]], {"color": "black"})
    canvas.band(axes, [1, 2], [[2, 2], [2, 2], [2, 2], [21, 21]], {"color": "black"})
    canvas.use_log_y_if_wide([axes])
    assert axes.get_yscale() == "log" and 1 < axes.get_ylim()[0] <= 2


def test_expected_best_reads_random_search_alone(usual):
    objectives = [
        trial.objective or UNTRAINED_LOSS for trial in usual.records.trials_of(Cell(DATA, "adam", "basic", "random", 1))
    ]
    curve = tuning.expected_best(usual, DATA, "adam", "basic")[0]
    assert (len(curve), curve[0], curve[-1]) == pytest.approx((6, fmean(objectives), min(objectives)))
    assert tuning.expected_best(evidence_of(ONE | {"strategies": ["hyperband"]}), DATA, "adam", "basic") == []


@pytest.mark.parametrize("strategy", ["random", "successive_halving"])
def test_importance_finds_the_key_that_matters(strategy):
    spec = ONE | {"modes": ["full"], "strategies": [strategy], "search": {"budget": 15}}
    shares, _ = tuning.importance(evidence_of(spec, lambda cell, params, share: params["beta1"]), DATA, "adam")
    assert max(shares, key=shares.get) == "beta1" and sum(shares.values()) == pytest.approx(1)


def late_bloomers(cell, params, share):
    return 3 + math.log10(params["lr"]) * (0.1 if share < 0.3 else -0.1) * math.sin(5 * math.log(params["lr"]))


@pytest.mark.parametrize(
    ("changes", "law", "expected"),
    [
        (
            {"optimizers": [{"name": "adam", "space": {"lr": {"log": [1e-6, 1e-4]}}}]},
            usual_law,
            "nothing above lr 5.98e-05 was tried in the search for 3 of 4 distinct winners",
        ),
        (
            {"optimizers": [{"name": "adam", "space": {"lr": {"log": [0.01, 1]}}}]},
            usual_law,
            "near the lower bound of lr's range, 0.01 to 1. Try lr: {log: [0.001, 0.14]}",
        ),
        (
            {"modes": ["full"], "search": {"budget": 60}},
            lambda cell, params, share: 2 - params["beta1"],
            "upper bound of beta1's range, 0.8 to 0.95. Try beta1: {linear: [0.8, 0.995]}",
        ),
        (
            {
                "search": {
                    "budget": 2,
                    "sweep": {"lr": {"linear": [1e-4, 1e-3]}, "points": 3},
                    "space": {"lr": {"log": [1e-6, 1e-5]}},
                }
            },
            usual_law,
            "upper bound of lr's swept range",
        ),
        (
            {"search": {"space": {"lr": {"choice": [1e-5, 1e-4, 3e-5]}}}},
            usual_law,
            "upper bound of lr's range, 1e-05 to",
        ),
        ({"search": {"budget": 6, "space": {"lr": {"log": [1e-3, 10]}}}}, usual_law, "trials diverged, from lr 0."),
        ({}, lambda cell, params, share: UNTRAINED_LOSS, "No gain over the untrained model"),
        ({"strategies": ["tpe"], "search": {"budget": 4}}, lambda *_: 1.0, "tpe chose at most 2 trials a search"),
        ({"strategies": ["random", "hyperband"]}, late_bloomers, "Early stopping looks unsafe for adam basic"),
    ],
)
def test_warnings(changes, law, expected):
    assert expected in "\n".join(warnings(evidence_of(ONE | changes, law)))


def test_a_healthy_experiment_has_no_warnings_until_its_outputs_are_bad():
    made = list(simulated_rows(ONE | {"strategies": ["random", "hyperband"], "search": {"budget": 12}}))
    assert warnings(Evidence(JournalIndex(made))) == []
    spoilt = [
        r.model_copy(update={"empty_share": 0.4, "capped_share": 0.1}) if isinstance(r, Final) else r for r in made
    ]
    empty, capped = warnings(Evidence(JournalIndex(spoilt)))
    assert "are empty: 40% for adam basic random" in empty and "capped at the length limit: 10%" in capped


STUDY = ONE | {
    "data": {"name": "samsum"},
    "model": {"family": "t5"},
    "optimizers": ["sgd", "sgdm", "adam", "adamw", "nadam"],
    "modes": ["basic", "full"],
    "search": {"budget": 1},
    "metrics": ["loss", "rouge1"],
}


@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ({"sgd": (3, 3), "sgdm": (3, 2)}, ["supported"] * 4),
        ({"sgd": (3, 3), "sgdm": (2, 2)}, ["supported", "supported", "supported", "contradicted"]),
        ({"sgd": (1, 1), "sgdm": (1, 0.5), "adam": (2, 1.5)}, ["contradicted"] * 3 + ["supported"]),
    ],
)
def test_the_optimizer_studys_claims(losses, expected):
    def law(cell, params, share):
        return losses.get(cell.optimizer, (1, 1))[cell.mode == "full"] + 1e-4 * cell.seed * len(cell.optimizer)

    def apart(made):  # the modes share their one trial, which this law scores by mode
        return (
            r.model_copy(update={k: getattr(r, k) + str(i // 2) for k in ("key", "final") if hasattr(r, k)})
            for i, r in made
        )

    made = [row for row in simulated_rows(STUDY, law) if row.kind in ("start", "final", "search")]
    evidence = Evidence(JournalIndex([made[0], *apart(enumerate(made[1:]))]))
    assert [row["verdict"] for row in rows(poulos_2024.claims(evidence))] == expected


@pytest.mark.parametrize(
    ("gap", "expected"), [(0.003, "supported in part"), (0.009, "undecided"), (0.02, "contradicted")]
)
def test_a_tie_is_ruled_out_only_beyond_the_margin_and_borne_out_only_for_those_tried(gap, expected):
    def law(cell, params, share):
        return 1 + (gap + 0.0008 * (-1) ** cell.seed) * (cell.optimizer == "adam")

    evidence = evidence_of(STUDY | {"optimizers": ["adam", "adamw"], "modes": ["basic"]}, law)
    assert found(evidence, "adam", "adamw", "samsum").verdict == ("equivalent" if gap < 0.005 else "worse")
    assert rows(poulos_2024.claims(evidence))[1]["verdict"] == expected


def test_published_figures_stand_beside_ours_only_in_that_study(usual):
    evidence = evidence_of(STUDY | {"modes": ["basic"]})
    table = {(r["metric"], r["optimizer"]): r for r in rows(poulos_2024.published(evidence, "samsum"))}
    assert (table["rouge1", "adam"]["published mean"], table["rouge1", "adam"]["its table"]) == ("0.3082", "5.23")
    assert "repeats the XSum" in table["rouge1", "adam"]["caveat"] and "padding" in table["loss", "sgd"]["caveat"]
    ours = scores_of(evidence, "adam", "basic", "random", metric="rouge1", dataset="samsum")
    assert float(table["rouge1", "adam"]["ours mean"]) == pytest.approx(fmean(ours))
    assert [row["verdict"] for row in rows(poulos_2024.claims(evidence))][::3] == ["not tested"] * 2
    assert poulos_2024.claims(usual).rows == poulos_2024.published(usual, DATA).rows == []


def test_a_winner_whose_final_failed_is_not_called_missing():
    made = [
        row.model_copy(update={"final": None}) if isinstance(row, SearchRecord) and row.winner is not None else row
        for row in simulated_rows(ONE)
    ]
    found = "\n".join(warnings(Evidence(JournalIndex(made))))
    assert "The winner's final failed or diverged for adam" in found and "no winner" not in found
