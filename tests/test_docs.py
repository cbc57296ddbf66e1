"""The manual against the code."""

import inspect
import io
import re
import shlex
from pathlib import Path

import pytest
from helpers import command, run_in_process

import raybench
from raybench.cli.arguments import parser
from raybench.engine import spaces
from raybench.metrics.registry import METRICS
from raybench.models import families, own
from raybench.optimizers.registry import OPTIMIZERS
from raybench.search.registry import STRATEGIES
from raybench.spec import experiment, loading, model, yaml
from raybench.spec.data import Data
from raybench.training.schedules import SCHEDULES

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path.read_text("utf-8") for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}
SHELL = "".join(re.findall(r"```sh\n(.*?)```", "".join(PAGES.values()), re.S))
COMMANDS = re.findall(r"^raybench (\w.*)", SHELL, re.M) + re.findall(r"^\| `raybench (.*?)`", PAGES["README.md"], re.M)


def test_the_spec_reference_has_every_key_and_no_other():
    sections = {
        "data": [Data],
        "model": [families.config_class(name) for name in families.names() if f"`{name}`" in PAGES["models.md"]]
        + [own.OwnConfig],
        "optimizers": [experiment.Optimizer],
        "strategies": [experiment.StrategyEntry],
        "train": [experiment.TrainConfig],
        "search": [experiment.SearchConfig],
        "generate": [model.Generate],
        "resources": [experiment.Resources],
        "tracking": [experiment.TrackingConfig],
        "report": [experiment.ReportConfig],
    }
    keys = {f"{name}.{key}" for name, kinds in sections.items() for kind in kinds for key in kind.valid_keys()}
    table = "".join(re.findall(r"^## Keys\n(.*?)(?=^## |\Z)", "\n## ".join(PAGES.values()), re.M | re.S))
    listed = {key for row in re.findall(r"^\| (`.*?) \|", table, re.M) for key in re.findall(r"`(.*?)`", row)}
    assert listed - sections.keys() == keys | set(experiment.ExperimentSpec.valid_keys()) - sections.keys()


def test_the_manual_lists_the_public_api_and_no_more():
    rows = re.findall(r"^\| (`.*?) \|", PAGES["spec.md"].partition("## Python")[2], re.M)
    listed = {name for row in rows for name in re.findall(r"`(\w+)[(`]", row)}
    members = set(re.findall(r"`\.(\w+)", PAGES["spec.md"].partition("## Python")[2]))
    assert members == {name for name in dir(raybench.Results) if not name.startswith("_")}
    assert listed == set(raybench.__all__) and all(getattr(raybench, name) for name in listed)
    for function in (raybench.run, raybench.main, raybench.train, raybench.generate, raybench.evaluate, raybench.score):
        [row] = [row for row in rows if row.startswith(f"`{function.__name__}(")]
        assert re.findall(r"[( ](\w+)(?=[,=)])", row) == list(inspect.signature(function).parameters)


def test_every_name_is_in_the_manual():
    assert all(f"`{name}`" in PAGES["search.md"] for name in [*STRATEGIES, *SCHEDULES])
    assert all(f"`{name}`" in PAGES["metrics.md"] for name in METRICS)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_rates_in_the_manual_are_the_tables(name):
    row = re.search(rf"^\|[^|]*`{name}`[^|]*\| (\S+) \| (\S+) to (\S+) \|", PAGES["search.md"], re.M)
    assert list(map(float, row.groups())) == [OPTIMIZERS[name].defaults["lr"], *OPTIMIZERS[name].space["lr"].bounds]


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
    words = shlex.split(line.rstrip("\\").partition(" < ")[0], comments=True)
    assert parser().parse_args(words).command == words[0]


def test_every_link_leads_somewhere():
    for name, text in PAGES.items():
        for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\(([^)]+)\)", text)):
            page = (ROOT if name == "README.md" else ROOT / "docs") / (target or name)
            assert page.exists(), (name, target)
            titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles], (
                name,
                anchor,
            )
