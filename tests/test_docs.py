"""The manual against the code."""

import re
from pathlib import Path

import pytest

from raybench.metrics.table import METRICS
from raybench.optimizers.table import OPTIMIZERS
from raybench.search.table import STRATEGIES
from raybench.spec import experiment, loading, model, yaml
from raybench.spec.data import Data
from raybench.training.schedules import SCHEDULES

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path.read_text("utf-8") for path in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]}


def test_the_spec_reference_has_every_key_and_no_other():
    sections = {
        "data": [Data],
        "model": [model.T5, model.Lstm],
        "optimizers": [experiment.Optimizer],
        "train": [experiment.Train],
        "search": [experiment.Search],
        "generate": [model.Generate],
        "resources": [experiment.Resources],
        "tracking": [experiment.Tracking],
        "report": [experiment.Report],
    }
    keys = {f"{name}.{key}" for name, kinds in sections.items() for kind in kinds for key in kind.valid_keys()}
    table = "".join(re.findall(r"^## Keys\n(.*?)(?=^## |\Z)", "\n## ".join(PAGES.values()), re.M | re.S))
    listed = {key for row in re.findall(r"^\| (`.*?) \|", table, re.M) for key in re.findall(r"`(.*?)`", row)}
    assert listed - sections.keys() == keys | set(experiment.Experiment.valid_keys()) - sections.keys()


def test_every_name_is_in_the_manual():
    assert all(f"`{name}`" in PAGES["search.md"] for name in [*STRATEGIES, *SCHEDULES])
    assert all(f"`{name}`" in PAGES["metrics.md"] for name in METRICS)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_rates_in_the_manual_are_the_tables(name):
    row = re.search(rf"^\|[^|]*`{name}`[^|]*\| (\S+) \| (\S+) to (\S+) \|", PAGES["search.md"], re.M)
    assert list(map(float, row.groups())) == [OPTIMIZERS[name].defaults["lr"], *OPTIMIZERS[name].space["lr"].bounds]


@pytest.mark.parametrize("text", re.findall(r"```yaml\n(.*?)```", "".join(PAGES.values()), re.S))
def test_each_example_is_a_valid_spec(text, tmp_path):
    (tmp_path / "example.yaml").write_text(text)
    written = yaml.read(tmp_path / "example.yaml")[0]
    assert loading.load(tmp_path / "example.yaml").model_fields_set >= written.keys()
