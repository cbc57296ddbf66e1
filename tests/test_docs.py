"""The manual against the code."""

import inspect
import io
import re
import shlex
from dataclasses import fields
from pathlib import Path

import pytest
from helpers import command, run_in_process

import raybench
from raybench.cli.arguments import parser
from raybench.engine import spaces
from raybench.metrics.registry import METRICS
from raybench.optimizers.registry import OPTIMIZERS
from raybench.search.registry import STRATEGIES
from raybench.spec import loading, yaml
from raybench.training.schedules import SCHEDULES

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path.read_text("utf-8") for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}
SHELL = "".join(re.findall(r"```sh\n(.*?)```", "".join(PAGES.values()), re.S))
COMMANDS = re.findall(r"^raybench (\w.*)", SHELL, re.M) + re.findall(r"^\| `raybench (.*?)`", PAGES["README.md"], re.M)


def test_the_manual_lists_the_public_api_and_no_more():
    rows = re.findall(r"^\| (`.*?) \|", PAGES["python.md"].partition("## Results")[0], re.M)
    listed = {name for row in rows for name in re.findall(r"`(\w+)[(`]", row)}
    members = set(re.findall(r"`\.(\w+)", PAGES["python.md"]))
    assert members == {name for name in dir(raybench.Results) if not name.startswith("_")}
    assert listed == set(raybench.__all__) and all(getattr(raybench, name) for name in listed)
    for function in (raybench.run, raybench.main, raybench.train, raybench.generate, raybench.evaluate, raybench.score):
        [row] = [row for row in rows if row.startswith(f"`{function.__name__}(")]
        assert re.findall(r"[( ](\w+)(?=[,=)])", row) == list(inspect.signature(function).parameters)


def test_the_manual_lists_the_attributes_of_an_answer():
    cells = re.findall(r"^\| (`.*?) \|", PAGES["python.md"].partition("## The answer")[2], re.M)
    assert set(re.findall(r"\w+", " ".join(cells))) == {field.name for field in fields(raybench.Answer)}


def check_names(spec):
    assert {
        entry.name for entry in spec.strategies if not entry.sampler
    } <= STRATEGIES.keys() and spec.train.schedule in SCHEDULES
    assert all(entry.constructor or entry.name in OPTIMIZERS for entry in spec.optimizers)
    assert all(metric.options or metric.name in [*METRICS, "loss"] for metric in spec.metrics or [])


@pytest.mark.parametrize("text", re.findall(r"```yaml\n(.*?)```", "".join(PAGES.values()), re.S))
def test_each_example_is_a_valid_spec(text, tmp_path):
    (tmp_path / "example.yaml").write_text(text)
    check_names(loading.load(tmp_path / "example.yaml"))


@pytest.mark.parametrize("path", sorted(ROOT.glob("findings/*/*.yaml")), ids=lambda path: path.name)
def test_each_study_is_a_valid_spec(path):
    check_names(spec := loading.load(path))
    spaces.optimizer_entries(spec)  # refuses a class or a hyperparameter that there isn't


def test_the_optimizer_in_the_manual_trains(tmp_path):
    code, text = (re.findall(rf"```{kind}\n(.*?)```", PAGES["extending.md"], re.S)[0] for kind in ("python", "yaml"))
    (tmp_path / "signum.py").write_text(code)
    (tmp_path / "spec.yaml").write_text(text.replace("signum.py", str(tmp_path / "signum.py")))
    untrained, _, signum = run_in_process(tmp_path / "out", yaml.read(tmp_path / "spec.yaml")[0]).searches
    assert signum.objective < untrained.objective


def test_the_manuals_use_of_plain_transformers_gives_what_generate_does(tmp_path, monkeypatch, tiny_t5, capsys):
    monkeypatch.chdir(tmp_path)
    changes = {"model": {"pretrained": str(tiny_t5)}, "modes": "default", "optimizers.adam.fixed.lr": 0.03}
    run_in_process(tmp_path / "results/tickets", changes | {"train.steps": 40, "train.evals": 1})
    model = raybench.load_results("results/tickets").best_model()
    monkeypatch.setattr("sys.stdin", io.StringIO("The dog sees a cat."))
    expected = command("generate", model).out
    code = re.findall(r"```python\n(.*?)```", PAGES["results.md"], re.S)[0]
    capsys.readouterr()
    exec(code.replace("corpus-en-de", model.name), {})
    assert capsys.readouterr().out == expected and expected.strip()


@pytest.mark.parametrize("line", COMMANDS)
def test_each_command_in_the_manual_is_understood(line):
    words = shlex.split(re.split(" [<>|] ", line.rstrip("\\"))[0], comments=True)
    assert parser().parse_args(words).command == words[0]


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md"])
def test_every_link_outside_the_site_leads_somewhere(name):
    """`mkdocs build --strict` checks the pages of docs/."""
    for link in re.findall(r"\]\(([^)]+)\)", (ROOT / name).read_text("utf-8")):
        target, _, anchor = link.partition("#")
        page = ROOT / (target or name)
        assert page.exists(), link
        titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], link


def test_every_page_that_the_code_names_exists():
    files = [*ROOT.glob("raybench/**/*.py"), *ROOT.glob("[a-z]*/*.py"), *ROOT.glob("cluster/*.yaml")]
    named = {name for path in files for name in re.findall(r"docs/([\w-]+\.md)", path.read_text("utf-8"))}
    assert named and named <= PAGES.keys()
