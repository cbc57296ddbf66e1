"""Runs the tutorial's own commands and the notebook's own cells, on the synthetic corpus and with less training."""

import io
import json
import re
import shlex
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
from helpers import command

import raybench
from raybench.report import writing
from raybench.spec import loading

ROOT = Path(__file__).parent.parent
PAGE = (ROOT / "docs/tutorial.md").read_text("utf-8")
[SPEC] = re.findall(r"```yaml\n(.*?)```", PAGE, re.S)
NOTEBOOK = json.loads((ROOT / "examples/tutorial.ipynb").read_text("utf-8"))
CELLS = [cell for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code"]

# The tutorial's numbers, and those that the tests have in their place.
SMALLER = {"200": "12", "64": "24", "180": "5", "32": "8", "3": "1", "1200": "50"}
# At its usual rates SGD is erratic in so few steps, and the race would be long. This is both YAML and Python.
SEARCH = '"budget": 2, "space": {"lr": {"log": [0.03, 0.08]}}'


def shrunk(text):
    text = re.sub(r'"?budget"?: 4', SEARCH, text)
    return re.sub(r"\b\d+\b", lambda number: SMALLER.get(number[0], number[0]), text)


@pytest.fixture(autouse=True)
def in_one_process(tmp_path, monkeypatch):
    """Ray, MLflow and the figures are slow, and have tests of their own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("joblib.cpu_count", lambda: 1)
    monkeypatch.setattr("raybench.tracking.writer.following", lambda *_: nullcontext())
    without_figures = partial(writing.write_report, figures=False)
    monkeypatch.setattr(writing, "write_report", lambda evidence, folder, figures: without_figures(evidence, folder))


def run_line(line, monkeypatch):
    """Runs a line of the form `[echo TEXT |] raybench ... [> FILE]`, and returns what it prints."""
    words = shlex.split(line, comments=True)
    if words[0] == "echo":
        monkeypatch.setattr("sys.stdin", io.StringIO(words[1]))
        words = words[3:]
    file = words[-1] if words[-2] == ">" else None
    assert words[0] == "raybench"
    outcome = command(*(words[1:-2] if file else words[1:]))
    assert outcome.status == 0, outcome.err
    if file:
        Path(file).write_text(outcome.out, "utf-8")
    return outcome.out


def check_study(folder):
    results = raybench.load_results(folder)
    assert results.answer.decided and results.answer.mode == "basic"
    assert {search.cell.optimizer for search in results.searches} == {"untrained", "sgd", "adam", "sgdm"}
    assert (results.path / "report/index.html").exists()


def test_the_pages_commands_decide_extend_and_translate(monkeypatch):
    Path("study.yaml").write_text(shrunk(SPEC))
    lines = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.S)).splitlines()
    printed = [run_line(shrunk(line), monkeypatch) for line in lines if "multi30k" not in line]  # that one downloads
    assert sum("\nDecided on" in text for text in printed) == 2
    check_study("results/study")
    assert printed[-1].strip()


def test_the_notebooks_cells_decide_extend_and_translate():
    names = {}
    *sources, last = (shrunk("".join(cell["source"])) for cell in CELLS)
    for source in sources:
        exec(source, names)
    check_study("results/notebook")
    assert names["model"].test["loss"] < names["results"].answer.score
    [translation] = eval(last, names)
    assert translation


def test_the_notebook_has_the_pages_study_and_no_outputs():
    assert not any(cell["outputs"] or cell["execution_count"] for cell in CELLS)
    names = {}
    for cell in CELLS[:2]:
        exec("".join(cell["source"]), names)
    Path("study.yaml").write_text(SPEC)
    apart = {"name": True, "data": {0: {"name", "path"}}}
    assert names["spec"].model_dump(exclude=apart) == loading.load("study.yaml").model_dump(exclude=apart)
