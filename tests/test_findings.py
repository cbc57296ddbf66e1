"""findings/make.py, on the studies' optimizers and modes with a tiny model."""

import runpy
from pathlib import Path

import pytest
from helpers import command, read_csv, run_in_process

import raybench
from raybench.spec import yaml

FINDINGS = Path(__file__).parent.parent / "findings"
MAKE = runpy.run_path(FINDINGS / "make.py")


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    out = tmp_path_factory.mktemp("findings")
    study = yaml.read(FINDINGS / "t5-samsum/spec.yaml")[0]
    changes = {key: study[key] for key in ("modes", "seeds", "report")}
    changes |= {"optimizers": ["sgd", "adam"], "strategies": "random", "train.steps": 4, "train.evals": 2}
    run_in_process(out, changes | {"search.budget": 2, "search.max_seeds": 3})
    assert command("report", out).status == 0
    return raybench.load_results(out)


def raced_losses(results, optimizer, mode):
    rows = [row for row in read_csv(results.path / "results.csv") if row["stage"] == "race"]
    return [float(row["test_loss"]) for row in rows if (row["optimizer"], row["mode"]) == (optimizer, mode)]


def test_the_figure_of_modes_marks_each_fresh_seed_beside_its_optimizer(results):
    [axes] = MAKE["modes"](results).axes
    optimizers = [label.get_text() for label in axes.get_yticklabels()]
    assert optimizers == ["sgd", "adam"]
    for mode, line in zip(("default", "basic", "full"), axes.lines, strict=True):
        for height, optimizer in enumerate(optimizers):
            marked = [loss for loss, y in line.get_xydata() if round(y) == height]
            assert len(marked) == 3 and marked == pytest.approx(raced_losses(results, optimizer, mode))


def test_the_figure_of_steps_and_seconds_has_the_same_losses_on_both_clocks(results):
    by_steps, by_seconds = MAKE["steps_and_seconds"](results).axes
    assert [line.get_label() for line in by_steps.lines] == ["sgd", "adam"]
    for steps, seconds in zip(by_steps.lines, by_seconds.lines, strict=True):
        assert steps.get_xdata()[-1] == 4 and list(steps.get_ydata()) == list(seconds.get_ydata())
        assert seconds.get_xdata()[-1] > seconds.get_xdata()[-2]


def test_the_kept_files_are_those_that_are_published(results, tmp_path):
    MAKE["keep_tables"](results, tmp_path)
    published = {file.name for file in (FINDINGS / "t5-samsum").iterdir()} - {"spec.yaml"}
    assert {file.name for file in tmp_path.iterdir()} == published
    assert (tmp_path / "answer.txt").read_text() == f"{results.answer}\n"
