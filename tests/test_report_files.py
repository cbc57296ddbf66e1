"""The report's files, read by the programs that they are for, and the commands that write them."""

import ast
import json
import math
import re
import runpy
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from browser import chromium
from helpers import chosen, command, read_csv, run_in_process
from markdown_it import MarkdownIt
from simulated import simulate

import raybench
from raybench.report import figures, tables
from raybench.report.canvas import Plot
from raybench.report.evidence import Evidence
from raybench.report.writing import write_report
from raybench.results.index import FolderIndex

ROOT = Path(__file__).parent.parent
SPEC = {
    "optimizers": ["sgd", "adam"],
    "modes": ["default", "full"],
    "strategies": ["random", "restart_halving"],
    "seeds": [1, 2, 3],
    "train": {"steps": 9},
    "search": {"budget": 5},
    "metrics": ["loss"],
}
HOSTILE = "=cmd|<script>alert(1)</script> & 5% _a_ $x$ \\b"


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    """A spec would refuse these names, but anyone can edit a journal."""
    spec = SPEC | {
        "name": "NAME",
        "data": {"name": "DATA"},
        "metrics": ["loss", "METRIC"],
        "report": {"metric": "METRIC"},
    }
    spec["search"] = {"budget": 5, "space": {"train.schedule": {"choice": ["CHOICE"]}}}
    folder = simulate(tmp_path_factory.mktemp("hostile"), spec)
    for path in [folder / "journal.jsonl", *(folder / "outputs").iterdir()]:
        text = path.read_text()
        for word in ("NAME", "DATA", "METRIC", "CHOICE", "adam", "An output.", "Its reference."):
            other_scripts = " Ελ ế" if word == "DATA" else ""
            text = text.replace(word, json.dumps(f"{HOSTILE} {word}{other_scripts}")[1:-1])
        path.write_text(text)
    assert command("report", folder).status == 0
    return folder / "report"


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def one(folder, pattern):
    [path] = folder.glob(pattern)
    return path


def test_every_table_and_figure_is_written(hostile):
    kinds = {(path.parent.name, path.stem.split("-")[0].split("_cmd")[0], path.suffix) for path in hostile.glob("*/*")}
    table_names = "scores hyperparameters strategies rounds searches cost verdicts optimizer_ranks strategy_ranks"
    table_names += " time_to_target"
    figure_names = "training_loss validation_loss validation_ best_so_far learning_rate expected_best importance"
    figure_names += " differences"
    assert kinds == {
        ("tables", "all", ".tex"),
        *(("tables", kind, suffix) for kind in table_names.split() for suffix in (".md", ".csv", ".tex")),
        *(("figures", kind, suffix) for kind in figure_names.split() for suffix in (".pdf", ".svg")),
    }
    header = ["question", "dataset", "metric", "a", "b", "difference", "low", "high", "verdict"]
    assert list(read_csv(hostile / "verdicts.csv")[0])[:9] == header


def test_names_stay_text_in_markdown(hostile):
    for path in hostile.rglob("*.md"):
        page = Parsed(MarkdownIt("commonmark").enable("table").render(path.read_text()))
        assert not page.tags & {"script", "em", "a"}
        assert any(HOSTILE in text for text in page.texts)
        if path.stem.startswith(("scores", "summary")):
            assert f"{HOSTILE} adam" in page.texts  # as one whole cell


def test_names_stay_text_in_csv(hostile):
    for path in hostile.parent.rglob("*.csv"):
        cells = [cell for row in read_csv(path) for pair in row.items() for cell in pair]
        assert not any(cell.startswith(("=", "@", "+")) for cell in cells)
    assert read_csv(one(hostile, "tables/scores*.csv"))[-1]["optimizer"] == f"'{HOSTILE} adam"


def test_names_stay_text_in_figures_and_an_optimizer_keeps_its_colour(hostile):
    for path in hostile.glob("figures/*.svg"):
        elements = list(ElementTree.parse(path).iter())
        assert not any(element.tag.endswith("script") for element in elements)
        texts = [element.text for element in elements if element.tag.endswith("text")]  # a label may be wrapped
        assert f"{HOSTILE} adam".replace(" ", "") in "".join(texts).replace(" ", "")
        if not path.stem.startswith("best_so_far"):  # there, the lines are strategies
            assert "#e69f00" in path.read_text()  # sgd's colour


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
def test_the_latex_tables_compile_and_names_stay_text(hostile, tmp_path):
    compiled = subprocess.run(
        ["pdflatex", "-halt-on-error", "-no-shell-escape", f"-output-directory={tmp_path}", "all.tex"],
        cwd=hostile / "tables",
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
    )
    assert compiled.returncode == 0, compiled.stdout[-2000:]
    text = subprocess.check_output(["pdftotext", "-raw", tmp_path / "all.pdf", "-"], text=True)
    assert "=cmd|<script>alert(1)</script>&5%" in "".join(text.split()) and "(continued)" in text


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_loads_with_no_error_and_no_request(hostile, tmp_path):
    with chromium(tmp_path / "profile") as browser:
        browser.open(hostile / "index.html")
        page = Parsed(browser.evaluate("document.documentElement.outerHTML"))
        asked = [event["request"]["url"] for event in browser.seen("Network.requestWillBeSent")]
        assert (browser.seen("Log.entryAdded"), asked) == ([], [(hostile / "index.html").as_uri()])
        assert "svg" in page.tags and "script" not in page.tags
        assert {f"{HOSTILE} {word}" for word in ("NAME", "adam", "An output.", "Its reference.")} <= set(page.texts)

        # The page forbids every request, so one that was tried would be a message on the console.
        html = (hostile / "index.html").read_text()
        (tmp_path / "index.html").write_text(html.replace("<main>", '<img src="x.png">'))
        browser.open(tmp_path / "index.html")
        assert "x.png" in str(browser.seen("Log.entryAdded"))


def without_figures(folder):
    return write_report(Evidence(FolderIndex.read(folder)), folder / "report", figures=False)


def test_a_run_cut_short_anywhere_says_so(tmp_path):
    spec = SPEC | {"data": [{"name": "a"}, {"name": "b"}], "seeds": [1, 2], "search": {"budget": 4}}
    lines = (simulate(tmp_path, spec) / "journal.jsonl").read_text().splitlines(keepends=True)
    for kept in [2, 4, *range(20, len(lines) - 1, len(lines) // 5)]:
        (tmp_path / "journal.jsonl").write_text("".join(lines[:kept]))
        summary = without_figures(tmp_path)
        assert summary.startswith("This experiment is not finished") and "Missing searches" in summary


def test_half_finished_and_wholly_diverged_experiments_get_a_page(tmp_path):
    outcomes = {
        "not finished": simulate(tmp_path / "half", SPEC | {"modes": ["basic"], "seeds": [1]}, rows_kept=0.4),
        "Nothing can be recommended: all": simulate(tmp_path / "diverged", SPEC, lambda *_: math.inf),
    }
    for words, folder in outcomes.items():
        outcome = command("report", folder)
        assert outcome.status == 0 and words in outcome.out.splitlines()[0]
        assert words in (folder / "report/index.html").read_text()
        assert read_csv(folder / "report/verdicts.csv") == []


def test_a_joint_search_is_one_rival_whose_trials_name_their_optimizers(tmp_path, monkeypatch):
    monkeypatch.setattr("raybench.report.canvas.render", lambda _, *texts: Plot(*texts, "<svg/>", b""))  # for speed
    sweep = {"lr": {"log": [0.01, 0.1]}, "points": 2}
    search = {
        "joint": True,
        "budget": 6,
        "test_trials": True,
        "space": {"model.attention": {"choice": "luong,bahdanau"}},
    }
    spec = {"optimizers": "sgd,adam", "modes": "default,full", "strategies": "restart_halving,hyperband"}
    results = run_in_process(
        tmp_path, spec | {"search": search | {"sweep": sweep}, "train.steps": 4, "metrics": "loss"}
    )
    optimizer = chosen(results)[0].params["optimizer"]
    assert command("report", tmp_path).out.startswith(f"Use {optimizer}, with everything tuned")
    table = read_csv(one(tmp_path, "report/tables/rounds*.csv"))
    trials = [t for t in results.trials if (t.cell.strategy, t.stage) == ("restart_halving", "search")]
    assert [(row["optimizer"], float(row["test loss"])) for row in table] == [
        (trial.params["optimizer"], results.curve(trial)[-1].test["loss"]) for trial in trials
    ]
    assert {"optimizer", "lr", "model.attention"} <= {
        row["key"] for row in read_csv(one(tmp_path, "report/tables/hyper*.csv"))
    }


def test_a_report_removes_its_own_stale_files_and_no_others(tmp_path, monkeypatch):
    monkeypatch.setattr("raybench.report.writing._plots", lambda *_: [])  # they are slow
    without_figures(simulate(tmp_path, SPEC))
    (tmp_path / "report/tables/mine.csv").write_text("kept")
    without_figures(simulate(tmp_path, SPEC | {"strategies": ["random"]}))
    assert not list(tmp_path.glob("report/tables/rounds*")) and (tmp_path / "report/tables/mine.csv").exists()
    (tmp_path / "index.html").write_text("someone's")
    assert "is not from a raybench report" in command("report", tmp_path, "--out", tmp_path).err


def analysis(script, *arguments):
    run = [sys.executable, "-X", "importtime", ROOT / "analysis" / script, *arguments]
    done = subprocess.run(run, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    assert not {line.split("|")[-1].strip() for line in done.stderr.splitlines()} & {"torch", "ray"}
    return done.stdout


def test_experiments_from_several_machines_merge(tmp_path):
    whole = simulate(tmp_path / "whole", SPEC)
    without_figures(whole)
    parts = [{"seeds": [1, 2]}, {"seeds": [2, 3], "optimizers": ["sgd"]}, {"seeds": [3], "optimizers": ["adam"]}]
    folders = [simulate(tmp_path / str(n), SPEC | part | {"name": f"part{n}"}) for n, part in enumerate(parts)]
    assert "Test scores by optimizer and mode" in analysis("optimizers.py", *folders, "--out", tmp_path / "merged")
    for kind in ("scores", "hyperparameters", "optimizer_ranks"):
        merged = one(tmp_path, f"merged/tables/{kind}*.csv")
        assert merged.read_text() == (whole / "report/tables" / merged.name).read_text()


def run_script(path, monkeypatch, *arguments):
    """Runs a script in this process, and returns its exit status."""
    monkeypatch.setattr("sys.argv", [str(path), *map(str, arguments)])
    with pytest.raises(SystemExit) as exited:
        runpy.run_path(path, run_name="__main__")
    return exited.value.code


@pytest.mark.parametrize(
    ("script", "expected_tables", "expected_figures"),
    [
        ("optimizers.py", "scores hyperparameters optimizer_verdicts optimizer_ranks", "optimizer_differences"),
        ("modes.py", "scores mode_verdicts", "expected_best importance mode_differences"),
        (
            "strategies.py",
            "strategies searches cost rounds strategy_verdicts strategy_ranks",
            "best_so_far strategy_differences",
        ),
        ("curves.py", "", "training_loss validation_loss learning_rate"),
    ],
)
def test_each_script_writes_its_own_tables_and_figures(
    script, expected_tables, expected_figures, tmp_path, monkeypatch
):
    monkeypatch.setattr("raybench.report.canvas.render", lambda _, *texts: Plot(*texts, "<svg/>", b""))  # for speed
    assert run_script(ROOT / "analysis" / script, monkeypatch, simulate(tmp_path, SPEC)) == 0
    folder = tmp_path / "report/analysis"
    assert {path.stem.split("-")[0] for path in folder.glob("tables/*")} == set(expected_tables.split())
    assert {path.stem.split("-")[0] for path in folder.glob("figures/*")} == set(expected_figures.split())
    for path in folder.glob("tables/*_verdicts*.csv"):
        assert {row["question"] for row in read_csv(path)} == {path.name.split("_")[0]}


@pytest.mark.parametrize("script", sorted(ROOT.glob("analysis/*.py")), ids=lambda path: path.name)
def test_the_scripts_use_only_the_public_api(script):
    nodes = list(ast.walk(ast.parse(script.read_text())))
    imports = [ast.unparse(node) for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert [line for line in imports if "raybench" in line] == ["import raybench"]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    used = {node.attr for node in attributes if ast.unparse(node.value) == "raybench"}
    assert used and used <= set(raybench.__all__)


@pytest.mark.parametrize(("heading", "names"), [("Table", tables.NAMES), ("Figure", figures.NAMES)])
def test_the_manual_lists_the_names_that_analyse_takes(heading, names):
    manual = (ROOT / "docs/formats.md").read_text("utf-8")
    [listing] = re.findall(rf"^\| {heading} \| Shows \|\n(.*?)\n\n", manual, re.M | re.S)
    first_cells = " ".join(row.split("|")[1] for row in listing.splitlines())
    assert sorted(re.findall(r"`(\w+)`", first_cells)) == sorted(names)


def test_the_manuals_own_script_writes_what_the_report_does(tmp_path, monkeypatch, capsys):
    [*_, code] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/results.md").read_text("utf-8"), re.S)
    (tmp_path / "mine.py").write_text(code)
    assert run_script(tmp_path / "mine.py", monkeypatch, "--help") == 0
    assert "Is tuning worth its cost?" in capsys.readouterr().out

    results = simulate(tmp_path / "results", SPEC)
    without_figures(results)
    assert run_script(tmp_path / "mine.py", monkeypatch, results) == 0
    assert "Cost in steps and seconds" in capsys.readouterr().out
    cost = one(results, "report/analysis/tables/cost*.csv")
    assert cost.read_text() == (results / "report/tables" / cost.name).read_text()
    assert one(results, "report/analysis/figures/expected_best*.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('tables=["score"]', "unknown table 'score'. Did you mean 'scores'?"),
        ('figures=["cost"]', "unknown figure 'cost'."),
        ('tables="cost"', "a list of names, as in tables=['cost']"),
    ],
)
def test_analyse_refuses_a_bad_name_in_one_line(arguments, expected, tmp_path, monkeypatch, capsys):
    (tmp_path / "mine.py").write_text(f"import raybench\nraybench.analyse({arguments})")
    assert run_script(tmp_path / "mine.py", monkeypatch, tmp_path) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert expected in line


def test_the_summary_of_one_seed_imports_neither_scipy_nor_matplotlib(tmp_path):
    """Every run ends with a report, and these imports take longer than all the tables of a small one."""
    folder = simulate(tmp_path, SPEC | {"seeds": [1], "strategies": ["random", "asha"]})
    script = f"import sys, raybench; str(raybench.load_results({str(folder)!r})); import raybench.report.writing; "
    script += "print(sorted({'scipy', 'matplotlib'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"train": {"steps": 18}}, "train.steps is 9 in the first, and 18 in the second"),
        ({"model": {"units": 64}}, "model.units is 256 in the first, and 64 in the second"),
        ({"data": {"limit": {"train": 5}}}, "data.synthetic-en-de.limit.train is not set in the first, and 5 in"),
    ],
)
def test_experiments_that_differ_are_not_pooled(change, expected, tmp_path):
    outcome = command("report", simulate(tmp_path / "a", SPEC), simulate(tmp_path / "b", SPEC | change))
    assert outcome.status == 2 and "are not pooled" in outcome.err and expected in outcome.err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            ["--set", "report.metric=los"],
            "report.metric: unknown metric of this experiment, 'los'. Did you mean 'loss'?",
        ),
        (["--set", "report.mode=basic"], "Choose from: default, full."),
        (["--set", "report.margin=-1"], "report.margin: must be greater than 0"),
        (["--set", "train.steps=3"], "a report can change only report.metric"),
        (["--experiment", "tiny"], "A results folder needs none"),
    ],
)
def test_bad_arguments_get_one_line(arguments, expected, tmp_path):
    outcome = command("report", simulate(tmp_path, SPEC | {"seeds": [1]}), *arguments)
    assert outcome.status == 2 and expected in outcome.err and outcome.err.count("\n") == 1
