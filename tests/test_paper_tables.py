"""The tables as a paper needs them: set by a real pdflatex, and with the right rows in bold."""

import csv
import io
import re
import shutil
import subprocess
from dataclasses import replace
from statistics import fmean

import pytest
from scipy import stats
from simulated import simulated_rows, usual_law

from raybench.report import formats, latex, score_tables, summary, tables
from raybench.report.answer import answer_for
from raybench.report.evidence import Evidence
from raybench.report.formats import Column, Number, Spread, Table
from raybench.report.verdicts import verdicts
from raybench.report.writing import files_of
from raybench.results.index import JournalIndex

SPEC = {
    "data": {"name": "samsum"},
    "model": {"family": "t5"},
    "optimizers": ["sgd", "adam"],
    "modes": ["default"],
    "strategies": ["random"],
    "seeds": [1, 2, 3, 4],
    "train": {"steps": 9},
    "search": {"budget": 4},
    "metrics": ["loss", "rouge1"],
}
needs_latex = pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex")


def evidence_of(changes, law=usual_law):
    return Evidence(JournalIndex(simulated_rows(SPEC | changes, law)))


def compiled(folder, all_tables, options=""):
    """Sets the tables in a plain article, with a reference to each. Returns LaTeX's complaints, and the text."""
    body = []
    for name, content in files_of(all_tables, []).items():
        if name.endswith(".tex"):
            stem = name.removeprefix("tables/").removesuffix(".tex")
            (folder / f"{stem}.tex").write_text(content)
            body.append(rf"\input{{{stem}}}\clearpage")
    start = rf"\documentclass[{options}]{{article}}\usepackage{{booktabs}}\begin{{document}}"
    (folder / "paper.tex").write_text("\n".join([start, *body, r"\end{document}"]))
    run = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(run, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    assert done.returncode == 0, done.stdout[-2000:]
    complaints = re.findall(r"Overfull.*|.*Float too large.*|.*multiply.defined.*", done.stdout)
    return complaints, subprocess.check_output(["pdftotext", "-layout", folder / "paper.pdf", "-"], text=True)


@pytest.fixture(scope="module")
def every_table():
    search = {"budget": 4, "test_trials": True, "sweep": {"lr": {"log": [0.001, 0.01]}, "points": 2}}
    spec = {
        "data": [{"name": "samsum"}, {"name": "xsum"}],
        "optimizers": ["sgd", "adamw"],
        "modes": ["default", "basic", "full"],
        "strategies": ["successive_halving", "restart_halving"],
        "seeds": [1, 2],
        "search": search,
        "metrics": ["loss", "rouge1", "rouge2", "rougeL", "rougeLsum", "bleu", "chrf", "ter"],
    }
    evidence = evidence_of(spec)
    built = tables.build(evidence, verdicts(evidence), tables.NAMES)
    return [table for table in built if table.dataset != "xsum" and not table.name.endswith("_verdicts")]


@needs_latex
@pytest.mark.parametrize("options", ["10pt", "12pt", "twocolumn"])
def test_every_table_fits_a_portrait_page_and_has_a_label(every_table, options, tmp_path):
    assert len({table.name for table in every_table}) >= 14
    complaints, text = compiled(tmp_path, every_table, options)
    assert complaints == [] and "(continued)" in text
    numbers = dict(re.findall(r"\\newlabel{tab:(.*?)}{{(\d+)}", (tmp_path / "paper.aux").read_text()))
    assert numbers == {stem: str(number) for number, stem in enumerate(formats.file_stems(every_table), start=1)}


@needs_latex
@pytest.mark.parametrize("options", ["11pt", "12pt"])  # these leave the least room
def test_many_columns_and_long_names_fit_and_no_number_is_lost(options, tmp_path):
    names = ["W" * 90, "my_own/optimizer-" * 5, "Ökonomische Übersetzungen für Behörden " * 2, "%&#_{}$" * 9, "m"]
    datasets = [Column(f"d{index}", f"{names[index % 5]}{index}") for index in range(12)]
    rows = [
        [name, name, name, *(Spread(1000 + 100 * row + index, 0.5, ".1f", bold="all.") for index in range(12))]
        for row, name in enumerate(names)
    ]
    wide = Table("wide", None, "Wide", ["optimizer", "mode", "strategy", *datasets], rows, "Note.", names * 6)
    wide = replace(wide, subset="; ".join(f"{each.label}: 8 of the 819 test pairs" for each in datasets))
    header = [Column("g", "Group", "group"), "a", "b", "lr", Column("r", "Remark", "remark")]
    rows = [[names[row // 9], "a", names[row % 5], Number(-1.234e-5, ".3g"), names[row % 4]] for row in range(45)]
    complaints, text = compiled(tmp_path, [wide, Table("long", names[0], names[1], header, rows, "Note.")], options)
    assert complaints == []
    assert sorted(map(int, re.findall(r"(\d{4})\.0", text))) == [
        1000 + 100 * r + i for r in range(5) for i in range(12)
    ]
    assert text.count("1.23") == 45


@needs_latex
def test_the_check_would_see_an_overfull_table(every_table, tmp_path, monkeypatch):
    monkeypatch.setattr("raybench.report.latex_layout.LINE_WIDTHS", {"footnotesize": 99})
    assert "Overfull" in compiled(tmp_path, [table for table in every_table if table.name == "scores"])[0][0]


def test_the_usual_scores_stay_in_one_piece():
    evidence = evidence_of({"modes": ["default", "basic"], "metrics": ["loss", "rouge1", "rouge2", "rougeL"]})
    assert latex.latex(score_tables.scores(evidence, "samsum"), "x").count("toprule") == 1


def cells(table):
    lines = [line for line in formats.markdown(table).splitlines() if line.startswith("|")]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if "--" not in line]


def test_people_read_rouge_out_of_100_and_programs_get_it_as_it_is():
    evidence = evidence_of({"report": {"metric": "rouge1"}})
    table = score_tables.scores(evidence, "samsum")
    header, baseline, _, adam = cells(table)
    rouge = fmean(evidence.scores("samsum", evidence.arm("adam")).values())
    assert header == ["Optimizer", "Mode", "Seeds", "Loss ↓", "ROUGE-1 ↑"] and baseline[0] == "zero-shot"
    assert adam[4].startswith(f"**{100 * rouge:.1f} ± ") and rf"\mathbf{{{100 * rouge:.1f}}}" in latex.latex(table, "x")
    for_programs = list(csv.DictReader(io.StringIO(formats.csv(table))))
    assert [row["optimizer"] for row in for_programs] == ["untrained", "sgd", "adam"]
    assert float(for_programs[2]["rouge1 mean"]) == pytest.approx(rouge)

    [comparison] = verdicts(evidence)
    verdict_table = formats.markdown(tables.verdicts(evidence, "samsum", [comparison]))
    assert f"{100 * comparison.interval.mean:+.2f}" in verdict_table and "within ±0.5." in verdict_table

    answer = answer_for(evidence, "samsum")
    printed = summary.summary(evidence.records)
    assert answer.score < 1 and f"test ROUGE-1 {100 * answer.score:.1f} and loss" in answer.lines[0]
    assert f"test ROUGE-1 is {100 * rouge:.1f} ± " in printed and "rouge1" not in printed
    in_points = evidence_of({"report": {"metric": "rouge1", "margin": 0.5}})
    assert "50 points of ROUGE-1. If you meant points, set it to 0.005." in summary.summary(in_points.records)
    assert cells(score_tables.scores(evidence_of({"model": {"family": "lstm"}}), "samsum"))[1][0] == "untrained"


LOSSES = {
    "sgd": [2.0, 2.11, 2.2, 2.31],  # far behind
    "sgdm": [1.02, 1.16, 1.23, 1.35],  # close behind on every seed, which a verdict would leave undecided
    "adam": [1.0, 1.1, 1.2, 1.3],
    "adamw": [1.3, 1.0, 1.5, 1.2],  # further behind, but not on every seed
}


@pytest.mark.parametrize("column", [3, 4])  # lower is better in one, and higher in the other
def test_the_best_is_bold_with_those_not_shown_to_be_worse(column):
    def bold(seeds):
        changes = {"optimizers": list(LOSSES), "seeds": seeds}
        evidence = evidence_of(changes, lambda cell, *_: LOSSES[cell.optimizer][cell.seed - 1])
        return [row[0].split()[0] for row in cells(score_tables.scores(evidence, "samsum")) if "**" in row[column]]

    is_worse = {name: stats.ttest_rel(own, LOSSES["adam"]).pvalue < 0.05 for name, own in LOSSES.items()}
    assert bold([1, 2, 3, 4]) == [name for name in LOSSES if not is_worse[name]] == ["adam", "adamw"]
    assert bold([2]) == ["adamw"]


def test_one_very_bad_seed_does_not_put_a_row_in_bold():
    losses = {"adam": [1.0] * 6, "sgd": [1.5, 1.6, 4.9, 1.5, 1.4, 1.5]}
    assert stats.ttest_rel(*losses.values()).pvalue > 0.05
    changes = {"optimizers": list(losses), "seeds": [1, 2, 3, 4, 5, 6]}
    evidence = evidence_of(changes, lambda cell, *_: losses[cell.optimizer][cell.seed - 1])
    assert [row[0].split()[0] for row in cells(score_tables.scores(evidence, "samsum")) if "**" in row[3]] == ["adam"]


@pytest.mark.parametrize("datasets", [["a"], ["a", "b"]])
def test_the_recommended_row_is_in_the_first_table_printed(datasets, monkeypatch):
    def law(cell, params, share):
        return 1 if (cell.optimizer, cell.mode, cell.strategy) == ("adam", "basic", "successive_halving") else 2

    monkeypatch.setattr(summary, "MAX_ROWS", 2)
    changes = {"modes": ["basic", "full"], "strategies": ["random", "successive_halving"], "seeds": [1]}
    changes["data"] = [{"name": name} for name in datasets]
    made = [  # the searches share their trials, which this law scores apart
        row.model_copy(
            update={key: f"{getattr(row, key)}{index // 2}" for key in ("key", "final") if hasattr(row, key)}
        )
        for index, row in enumerate(r for r in simulated_rows(SPEC | changes, law) if r.kind in ("final", "search"))
    ]
    [start] = [row for row in simulated_rows(SPEC | changes, law) if row.kind == "start"]
    evidence = Evidence(JournalIndex([start, *made]))
    assert answer_for(evidence, "a").strategy == "successive_halving" != evidence.strategy
    first_table = re.search(r"(^\|.*\n)+", summary.for_terminal(evidence, [], []), re.M)[0]
    assert re.search(r"\| adam † +\| basic \(successive_halving\) \|.* \*1\.100", first_table)
