"""findings/make.py, on trainings of a few steps."""

import runpy
from pathlib import Path

from helpers import command, read_csv, run_in_process

from raybench.spec import yaml

FINDINGS = Path(__file__).parent.parent / "findings"


def test_the_t5_table_has_each_runs_scores_and_the_baseline_once(tmp_path):
    steps = {"masked": 9, "padded": 18, "padded-longer": 30}

    def run(name):
        study = yaml.read(FINDINGS / f"t5-samsum/{name}.yaml")[0]
        changes = {"optimizers": study["optimizers"][-2:], "modes": "default", "metrics": study["metrics"]}
        run_in_process(tmp_path / name, changes | {"train.evals": 1, "train.steps": steps[name]})
        return tmp_path / name

    runpy.run_path(FINDINGS / "make.py")["t5_samsum"](run, tmp_path)
    rows = [line[2:].split(" | ") for line in (tmp_path / "scores.md").read_text().splitlines()[2:]]
    recorded = [row for name in steps for row in read_csv(tmp_path / name / "results.csv")[name != "masked" :]]
    assert [(row[0], int(row[3])) for row in rows] == [("", 0), *(run for run in steps.items() for _ in range(2))]
    assert [f"{row[1]} {row[2]}".strip() for row in rows] == [row["optimizer"] for row in recorded]
    assert [float(row[4]) for row in rows] == [round(float(row["test_rouge1"]), 3) for row in recorded]
    assert any(float(row[4]) for row in rows) and (tmp_path / "rouge.png").stat().st_size


def test_the_optimizer_study_keeps_the_files_that_are_published(tmp_path):
    def run(name):
        study = yaml.read(FINDINGS / f"optimizers/{name}.yaml")[0]
        changes = {"optimizers": ["sgd", "adam"], "modes": "basic", "seeds": [1, 2], "report": study["report"]}
        run_in_process(tmp_path / name, changes | {"strategies": "random", "search.budget": 2})
        command("report", tmp_path / name)
        return tmp_path / name

    kept = tmp_path / "kept"
    kept.mkdir()
    runpy.run_path(FINDINGS / "make.py")["optimizers"](run, kept)
    published = {file.name for file in (FINDINGS / "optimizers").iterdir()} - {"spec.yaml"}
    assert {file.name for file in kept.iterdir()} == published
