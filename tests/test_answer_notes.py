"""What is said around the answer: the time to a target, worse text, a range's edge, and a race's warnings."""

import csv
import io
import math
import random
import re

import pytest
from helpers import run_in_process
from simulated import UNTRAINED_LOSS, simulated_rows

from raybench.report import canvas, figures, formats, tables, time_to_target
from raybench.report.answer import answer_for, opening
from raybench.report.bounds import winners_at_bounds
from raybench.report.evidence import Arm, Evidence
from raybench.report.page import page
from raybench.report.questions import after_race
from raybench.report.summary import summary
from raybench.report.verdicts import verdicts
from raybench.report.warnings import warnings
from raybench.results.index import JournalIndex
from raybench.results.journal import JournalReader
from raybench.results.rows import Evaluation, Final, SearchRecord, Setup, TrialRecord
from raybench.spec.report import ReportConfig

DATA = "synthetic-en-de"
UNTUNED = {
    "optimizers": ["sgd", "adam", "adamw"],
    "modes": ["default"],
    "seeds": [1, 2, 3, 4],
    "train": {"steps": 100, "evals": 10},
    "metrics": ["loss", "bleu", "ter"],
}
FALLS = {"sgd": 1, "adam": 3, "adamw": 4, "nadam": 4}  # by how much each one's loss falls over a training


def straight(cell, params, share):
    return UNTRAINED_LOSS - FALLS[cell.optimizer] * share


def with_finals(made, change):
    """Replaces each final with `change(cell, final)`."""
    cells = {row.final: row.cell for row in made if isinstance(row, SearchRecord)}
    return [change(cells[row.key], row) if isinstance(row, Final) else row for row in made]


def timed(made, seconds):
    """Gives the finals' evaluations the training time `seconds(cell, step)`, and a far longer time to evaluate."""

    def change(cell, final):
        clocks = [{"train_seconds": seconds(cell, each.step), "eval_seconds": 99} for each in final.curve]
        curve = [each.model_copy(update=clock) for each, clock in zip(final.curve, clocks, strict=True)]
        return final.model_copy(update={"curve": curve})

    return Evidence(JournalIndex(with_finals(made, change)))


def said(evidence):
    return "\n".join(opening(evidence, verdicts(evidence)))


def table_rows(evidence, name):
    [table] = tables.build(evidence, verdicts(evidence), [name])
    return list(csv.DictReader(io.StringIO(formats.csv(table))))


@pytest.fixture(scope="module")
def untuned():
    return list(simulated_rows(UNTUNED, straight))


def slow_adamw(cell, step):
    return 2 if cell.optimizer == "adamw" else 1


def test_the_time_to_the_target_is_that_of_straight_lines(untuned):
    evidence = timed(untuned, slow_adamw)
    sgd, adam, adamw = table_rows(evidence, "time_to_target")
    # Two of the three reach a loss of 2, and the margin makes that 2.01.
    assert float(adam["steps"]) == pytest.approx(299 / 3) and float(adam["seconds"]) == pytest.approx(29.9 / 3)
    assert float(adamw["steps"]) == pytest.approx(299 / 4) and float(adamw["seconds"]) == pytest.approx(2 * 29.9 / 4)
    assert (sgd["reached"], sgd["seconds"], sgd["steps"]) == ("0", "not reached", "not reached")
    assert (adamw["reached"], float(adamw["ms per step"])) == ("4", pytest.approx(200))
    assert said(evidence).startswith("Use adamw")
    sentence = "By time, adam leads: it reaches validation loss 2.010 in 9.97 s of training, against 1[45].* for adamw"
    assert re.search(sentence, said(evidence))


def test_a_target_in_a_metric_to_maximize(untuned):
    evidence = Evidence(JournalIndex(untuned), ReportConfig(metric="bleu"))
    assert time_to_target.target_for(evidence, DATA) == ("bleu", pytest.approx(100 * math.exp(-2) - 0.5))
    assert [row["reached"] for row in table_rows(evidence, "time_to_target")] == ["0", "4", "4"]


def test_a_seed_that_diverges_never_arrives_and_does_not_ease_the_target():
    def law(cell, params, share):
        return math.inf if (cell.optimizer, cell.seed) == ("adam", 2) else straight(cell, params, share)

    evidence = timed(list(simulated_rows(UNTUNED, law)), slow_adamw)
    _, adam, _ = table_rows(evidence, "time_to_target")
    assert (adam["seeds"], adam["reached"], float(adam["steps"])) == ("4", "3", pytest.approx(299 / 3))
    assert "By time" not in said(evidence)


def test_there_is_no_target_if_nothing_was_learned():
    evidence = Evidence(JournalIndex(simulated_rows(UNTUNED, lambda *_: UNTRAINED_LOSS)))
    assert tables.build(evidence, [], ["time_to_target"]) == []


@pytest.mark.parametrize("first_step", [10, 40])  # a slot's first job may go on from another's checkpoint
def test_a_slots_start_up_is_not_counted(untuned, first_step):
    evidence = timed(untuned, lambda cell, step: 30 if (cell.optimizer, step) == ("adamw", first_step) else 1)
    assert float(table_rows(evidence, "time_to_target")[2]["seconds"]) == pytest.approx(29.9 / 4)
    assert "By time" not in said(evidence)


def test_a_cost_that_comes_back_now_and_then_is_counted(untuned):
    assert "By time" in said(
        timed(untuned, lambda cell, step: 9 if cell.optimizer == "adamw" and step % 30 == 0 else 1)
    )


def test_no_lead_by_time_is_named_on_weak_grounds(untuned):
    assert "By time" not in said(timed(untuned, lambda cell, step: 1.5 if cell.optimizer == "adamw" else 1))
    assert "By time" not in said(timed(untuned, lambda cell, step: slow_adamw(cell, step) if cell.seed > 1 else 1))
    assert "By time" not in said(timed(list(simulated_rows(UNTUNED | {"seeds": [1, 2]}, straight)), slow_adamw))
    setups = [Setup(device=device, versions={}) for device in ("one card", "another")]
    assert "By time" not in said(timed([*untuned, *setups], slow_adamw))


def test_timing_noise_seldom_names_a_leader():
    made = list(simulated_rows(UNTUNED | {"optimizers": ["adamw", "nadam"], "metrics": ["loss"]}, straight))

    def names_a_leader(study):
        evidence = timed(made, lambda cell, step: random.Random(f"{study} {cell}").lognormvariate(0, 0.3))
        return time_to_target.faster_rival(evidence, DATA, Arm("adamw", "default", "none")) is not None

    assert sum(map(names_a_leader, range(200))) <= 10


SLEEPY = """
import time

import torch


class Sleepy(torch.optim.Adam):
    def step(self):
        time.sleep(0.1)
        super().step()
"""


def test_an_optimizer_pays_for_the_seconds_of_its_own_step(tmp_path):
    (tmp_path / "sleepy.py").write_text(SLEEPY)
    sleepy = {"name": "sleepy", "class": f"{tmp_path / 'sleepy.py'}:Sleepy", "fixed": {"lr": 0.018}}
    changes = {
        "optimizers": [sleepy, {"name": "adam", "fixed": {"lr": 0.014}}],
        "modes": "default",
        "seeds": [1],
    }
    changes |= {"train.steps": 6, "train.evals": 6, "metrics": ["loss"]}
    evidence = Evidence(run_in_process(tmp_path / "out", changes))
    slow, fast = table_rows(evidence, "time_to_target")
    assert float(slow["steps"]) < float(fast["steps"])
    assert float(slow["ms per step"]) >= 100


def scored(made, **changes):
    """Gives the trained models the untrained one's test scores plus these changes."""
    untrained = next(row for row in made if isinstance(row, Final)).test

    def change(cell, final):
        test = final.test | {metric: untrained[metric] + by for metric, by in changes.items()}
        return final if cell.optimizer == "untrained" else final.model_copy(update={"test": test})

    return Evidence(JournalIndex(with_finals(made, change)))


def test_the_answer_says_when_the_text_got_worse(untuned):
    assert "text scores worse" not in said(scored(untuned))
    assert "text scores worse" not in said(scored(untuned, bleu=-0.4, ter=0.4))  # within the margin
    assert "text scores worse" not in said(scored(untuned, bleu=-0.6, loss=0.1))  # the loss did not improve either
    assert "untrained model's: test bleu from 0.6 to 0.0. Read" in said(scored(untuned, bleu=-0.6, ter=-9))
    assert "untrained model's: test ter from 99.4 to 108.4. Read" in said(scored(untuned, ter=9))


def test_with_several_datasets_the_sentence_names_its_own():
    made = list(simulated_rows(UNTUNED | {"data": [{"name": "one"}, {"name": "two"}]}, straight))
    assert "On two: The chosen model's loss improved" in said(scored(made, ter=9))


def searched(rates, law, **changes):
    """Simulates a grid search for adam's learning rate among these."""
    spec = UNTUNED | {"optimizers": ["adam"], "modes": ["basic"], "strategies": ["grid"], "seeds": [1]}
    return list(simulated_rows(spec | {"search": {"space": {"lr": {"choice": rates}}}} | changes, law))


def bowl(best, diverges_from=math.inf):
    def law(cell, params, share):
        loss = 3 + abs(math.log10(params["lr"] / best)) - share + cell.seed
        return math.inf if params["lr"] >= diverges_from else loss / 2

    return law


def grown(monkeypatch, made, earlier, **changes):
    """Returns the evidence of `made`, in a folder whose earlier plan had the trials of `earlier`."""
    trials = [row.model_copy(update=changes) for row in earlier if isinstance(row, TrialRecord)]
    monkeypatch.setattr(JournalIndex, "earlier_trials", trials)
    return Evidence(JournalIndex([*made, *(row for row in earlier if isinstance(row, Evaluation))]))


RATES = [0.001, 0.01, 0.05]
PRUNED = {"status": "pruned", "steps": 10}


@pytest.mark.parametrize(
    ("law", "earlier_rates", "changes", "advice"),
    [
        (bowl(0.05), [0.002], {}, "[0.001, 0.5]"),
        (bowl(0.05, diverges_from=0.1), [0.1], {}, None),
        (bowl(0.05), [0.2], {}, None),
        (bowl(0.05), [0.2], PRUNED, None),
        (bowl(0.05), [0.058], {}, "[0.001, 0.5]"),  # too close to tell
        (bowl(0.05), [30.0], {}, "[0.001, 0.5]"),  # too far off to tell
        (bowl(0.1, diverges_from=0.3), [0.1, 0.3499], {}, "[0.001, 0.34]"),
        (bowl(0.001), [0.0003], {}, None),
        (bowl(0.001), [0.0003], PRUNED, "[0.0001, 0.05]"),  # a low rate may only be slow to start
        (bowl(0.001, diverges_from=0.004), [0.004], {}, "[0.0001, 0.004]"),
    ],
)
def test_the_edge_of_a_range_is_judged_by_earlier_trials_too(monkeypatch, law, earlier_rates, changes, advice):
    evidence = grown(monkeypatch, searched(RATES, law), searched(earlier_rates, law), **changes)
    found = list(winners_at_bounds(evidence, DATA))
    assert len(found) == bool(advice)
    assert all(f"Try lr: {{log: {advice}}}. The same folder takes the new range" in each for each in found)


def test_a_winner_far_from_the_bound_calls_for_more_trials_and_not_a_wider_range():
    made = searched([1e-6, 1e-5, 0.04], bowl(0.04))
    evidence = Evidence(JournalIndex(made))
    evidence.start.spaces["adam"]["lr"] = {"log": [1e-7, 1.0]}
    [warning] = winners_at_bounds(evidence, DATA)
    assert "nothing above lr 0.04 was tried" in warning and "search.budget" in warning and "Try" not in warning


def test_the_saved_model_is_said_to_be_best_over_the_whole_text_where_the_orders_differ(untuned):
    def with_tokens(tokens_of_seed_2):
        def change(cell, final):
            validation = final.validation | {"loss": final.validation["loss"] + cell.seed / 100}
            tokens = tokens_of_seed_2 if cell.seed == 2 else 100
            return final.model_copy(update={"validation": validation, "validation_tokens": tokens})

        return said(Evidence(JournalIndex(with_finals(untuned, change))))

    assert "seed 1's, the best on validation." in with_tokens(110)
    assert "seed 2's, the best on validation by its loss over the whole text" in with_tokens(90)


def test_a_harder_seed_is_not_mistaken_for_a_worse_rate(monkeypatch):
    law = bowl(0.1)  # 0.2 is as good as 0.05
    assert list(winners_at_bounds(grown(monkeypatch, searched(RATES, law), searched([0.05, 0.2], law, seeds=2)), DATA))
    assert not list(
        winners_at_bounds(grown(monkeypatch, searched(RATES, law), searched([0.05, 0.4], law, seeds=2)), DATA)
    )


def test_another_mode_shows_what_lies_beyond_the_range():
    rates = [1e-5, 1e-4, 4e-4]  # adam's default is 1e-3
    assert list(winners_at_bounds(Evidence(JournalIndex(searched(rates, bowl(4e-4)))), DATA))
    with_default = searched(rates, bowl(4e-4), modes=["default", "basic"])
    assert not list(winners_at_bounds(Evidence(JournalIndex(with_default)), DATA))


def test_the_learning_rate_figure_has_the_earlier_trials(monkeypatch):
    law = bowl(0.05, diverges_from=1)
    monkeypatch.setattr(canvas, "render", lambda figure, *_: figure)
    [figure] = figures.learning_rate(grown(monkeypatch, searched(RATES, law), searched([0.2, 2.0], law)), DATA)
    [axes] = figure.axes
    assert sorted(axes.lines[0].get_xdata()) == [*RATES, 0.2]
    assert [x for x, _ in axes.collections[0].get_offsets()] == [2.0]


@pytest.fixture(scope="module")
def raced(tmp_path_factory):
    """A real race, in which sgd learns nothing and is retired."""
    out = tmp_path_factory.mktemp("raced") / "out"
    optimizers = ["sgd", {"name": "adam", "fixed": {"lr": 0.03}}]
    run_in_process(out, {"optimizers": optimizers, "modes": "default", "seeds": "auto", "train.evals": 3})
    return list(JournalReader(out / "journal.jsonl").read())


def with_bad_outputs(made, optimizer, **report):
    def change(cell, final):
        share = 0.5 if cell.optimizer == optimizer else 0
        bleu = {"bleu": 30.0 * (cell.optimizer == "adam")}
        scores = {"validation": final.validation | bleu, "test": final.test | bleu, "by_pair": {}}
        return final.model_copy(update={"empty_share": share, "capped_share": share, **scores})

    return Evidence(JournalIndex(with_finals(made, change)), ReportConfig(**report))


def test_a_race_warns_only_of_those_that_are_left(raced):
    assert warnings(with_bad_outputs(raced, "sgd")) == []
    empty, capped = warnings(with_bad_outputs(raced, "adam"))
    assert "empty: 50% for adam default." in empty and "limit: 50% for adam default." in capped
    assert "No gain" in " ".join(warnings(with_bad_outputs(raced, "sgd").tuning))  # as it would with a list of seeds


def test_capped_outputs_matter_for_a_rival_that_its_text_retired(raced):
    [capped] = warnings(with_bad_outputs(raced, "sgd", metric="bleu"))
    assert "limit: 50% for sgd default." in capped


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        ("diverged", "diverged on fresh seeds: sgd default (seed 102)"),
        ("failed", "sgd: 1 race training failed: OSError: no space. Repeat"),
    ],
)
def test_a_race_tells_divergence_from_failure(raced, status, expected):
    changes = {
        TrialRecord: {"status": status, "objective": None, "reason": "OSError: no space"},
        SearchRecord: {"winner": None, "final": None},
    }
    spoilt = [
        row.model_copy(update=changes[type(row)]) if type(row) in changes and row.cell[1::3] == ("sgd", 102) else row
        for row in raced
    ]
    [warning] = [each for each in warnings(Evidence(JournalIndex(spoilt))) if "sgd" in each and "No gain" not in each]
    assert expected in warning


@pytest.mark.parametrize(("swing", "is_open"), [(0, False), (1, True)])
def test_the_line_on_tuning_says_that_it_leaves_out_undecided_optimizers(swing, is_open):
    def law(cell, params, share):
        gain = 1 + 0.01 * cell.seed + swing * (cell.optimizer == "adam") * (-1) ** cell.seed
        return 5 - share - gain * (cell.mode == "basic")

    spec = UNTUNED | {"optimizers": ["sgd", "adam"], "modes": ["default", "basic"], "strategies": ["random"]}
    evidence = Evidence(JournalIndex(list(simulated_rows(spec | {"search": {"budget": 1}}, law))))
    [dataset] = evidence.datasets
    text = " ".join(after_race(evidence, dataset, evidence.arm("sgd"), verdicts(evidence)))
    assert f"basic is better than default for {'sgd.' if is_open else 'sgd and adam.'}" in text
    assert ("The other comparisons of modes are undecided" in text) == is_open


def test_a_races_page_speaks_of_the_race(raced):
    evidence = Evidence(JournalIndex(raced))
    html = page(evidence, verdicts(evidence), [], tables.build(evidence, verdicts(evidence), ["verdicts"]), [])
    assert "Tuned on seed 1, and raced on seeds 101 to 10" in html and "decided on validation loss" in html
    assert ">Verdict<" in html and "more seeds" not in html.lower()
    adam, sgd = table_rows(evidence, "race")
    assert (adam["optimizer"], adam["standing"], sgd["standing"]) == ("adam", "the choice", "retired")
    assert float(sgd["gap"]) == pytest.approx(float(sgd["validation loss mean"]) - float(adam["validation loss mean"]))


@pytest.mark.parametrize("is_finished", [True, False])
def test_the_three_lines_stand_apart(untuned, is_finished):
    evidence = Evidence(JournalIndex(untuned if is_finished else untuned[:-1]))
    answer = answer_for(evidence, DATA)
    assert summary(evidence.records).split("\n\n").index(str(answer)) == (0 if is_finished else 1)
    [block] = re.findall(r'<div class="answer">(.*?)</div>', page(evidence, verdicts(evidence), [], [], []), re.S)
    assert block.count("<p>") == 3 and answer.lines[2] in block
