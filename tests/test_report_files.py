"""The report's files, read by the programs that they are for, and the commands that write them."""

import http.server
import json
import math
import os
import runpy
import shutil
import subprocess
import sys
import threading
from functools import partial
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import command, read_csv, run_in_process
from markdown_it import MarkdownIt
from simulated import simulate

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
            text = text.replace(word, json.dumps(f"{HOSTILE} {word}{' Ελ ế' * (word == 'DATA')}")[1:-1])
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
    tables = "scores hyperparameters strategies rounds searches cost verdicts optimizer_ranks strategy_ranks"
    figures = "training_loss validation_loss validation_ best_so_far learning_rate expected_best importance differences"
    assert kinds == {
        ("tables", "all", ".tex"),
        *(("tables", kind, suffix) for kind in tables.split() for suffix in (".md", ".csv", ".tex")),
        *(("figures", kind, suffix) for kind in figures.split() for suffix in (".pdf", ".svg")),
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
        assert any(f"{HOSTILE} adam" in (element.text or "") for element in elements)
        assert "#e69f00" in path.read_text() or path.stem.startswith(
            "best_so_far"
        )  # sgd's. There, lines are strategies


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


def browse(folder, profile):
    """The page's document once loaded, the console's messages, and the paths that were asked for."""
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags += " disable-sync dump-dom enable-logging=stderr" + " no-sandbox" * (os.geteuid() == 0)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        arguments = [*(f"--{flag}" for flag in flags.split()), f"--user-data-dir={profile}"]
        arguments.append("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
        url = f"http://127.0.0.1:{server.server_port}/index.html"
        done = subprocess.run(["chromium", *arguments, url], capture_output=True, text=True, timeout=90, check=True)
        server.shutdown()
    return done.stdout, [line for line in done.stderr.splitlines() if "CONSOLE" in line], asked


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_page_loads_with_no_error_and_no_request(hostile, tmp_path):
    document, messages, asked = browse(hostile, tmp_path / "profile")
    page = Parsed(document)
    assert (messages, asked) == ([], ["/index.html"])
    assert "svg" in page.tags and "script" not in page.tags
    assert {f"{HOSTILE} {word}" for word in ("NAME", "adam", "An output.", "Its reference.")} <= set(page.texts)

    # The page forbids every request, so one that was tried would be a message on the console.
    (tmp_path / "index.html").write_text((hostile / "index.html").read_text().replace("<main>", '<img src="x.png">'))
    assert "x.png" in "".join(browse(tmp_path, tmp_path / "profile")[1])


def without_figures(folder):
    return write_report(Evidence(FolderIndex.read(folder)), folder / "report", figures=False)


def test_a_run_cut_short_anywhere_says_so(tmp_path):
    spec = SPEC | {"data": [{"name": "a"}, {"name": "b"}], "seeds": [1, 2], "search": {"budget": 4}}
    lines = (simulate(tmp_path, spec) / "journal.jsonl").read_text().splitlines(keepends=True)
    for kept in [2, 4, *range(20, len(lines) - 1, len(lines) // 5)]:
        (tmp_path / "journal.jsonl").write_text("".join(lines[:kept]))
        summary = without_figures(tmp_path)
        assert summary.startswith("This experiment is not finished") and "Missing cells" in summary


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
    monkeypatch.setattr("raybench.report.canvas.finish", lambda _, *about: Plot(*about, "<svg/>", b""))  # for speed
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
    chosen = results.best("synthetic-en-de")[0].params["optimizer"]
    assert command("report", tmp_path).out.startswith(f"Use {chosen}, with everything tuned")
    table = read_csv(one(tmp_path, "report/tables/rounds*.csv"))
    trials = [t for t in results.trials if (t.cell.strategy, t.stage) == ("restart_halving", "search")]
    assert [(row["optimizer"], float(row["test loss"])) for row in table] == [
        (trial.params["optimizer"], results.curve(trial)[-1].test["loss"]) for trial in trials
    ]
    assert {"optimizer", "lr", "model.attention"} <= {
        row["key"] for row in read_csv(one(tmp_path, "report/tables/hyper*.csv"))
    }


def test_a_report_removes_its_own_stale_files_and_no_others(tmp_path):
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


@pytest.mark.parametrize(
    ("script", "written"),
    [
        ("modes.py", "tables/mode_verdicts*.tex"),
        ("strategies.py", "tables/cost*.csv"),
        ("curves.py", "figures/train*.pdf"),
    ],
)
def test_the_other_scripts_write_their_parts(script, written, tmp_path, monkeypatch):
    spec = SPEC | {"optimizers": ["sgd"], "modes": ["default", "basic"], "strategies": ["hyperband"], "seeds": [1]}
    monkeypatch.setattr("sys.argv", [script, str(simulate(tmp_path, spec))])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(ROOT / "analysis" / script, run_name="__main__")
    assert one(tmp_path / "report/analysis", written).stat().st_size > 0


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
