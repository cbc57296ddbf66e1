import io
import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from helpers import TINY, chosen, command, run_in_process

from raybench.results.folder import ResultsFolder
from raybench.spec import yaml

ROOT = Path(__file__).parent.parent


@pytest.fixture
def spec(tmp_path):
    (tmp_path / "tiny.yaml").write_text(yaml.dump(TINY))
    return tmp_path / "tiny.yaml"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return run_in_process(tmp_path_factory.mktemp("results"), {})


def imported_by(*arguments):
    run = subprocess.run([sys.executable, "-X", "importtime", *map(str, arguments)], capture_output=True, text=True)
    return run.returncode, {line.split("|")[-1].strip() for line in run.stderr.splitlines()}


def test_help_imports_nothing_heavy():
    status, modules = imported_by("-m", "raybench", "--help")
    assert status == 0 and "raybench.cli" in modules
    assert not modules & {"torch", "ray", "mlflow", "pydantic", "numpy"}


def test_the_version_is_the_packages():
    shown = subprocess.run([sys.executable, "-m", "raybench", "--version"], capture_output=True, text=True).stdout
    assert shown == f"raybench {version('raybench')}\n"


def test_train_needs_no_ray(spec):
    status, modules = imported_by("-m", "raybench", "train", spec)
    assert status == 0 and "torch" in modules and not modules & {"ray", "mlflow"}


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("optimizers=adamm", "Did you mean 'adam'?"),
        ("data.path=nowhere", "there is no file or folder"),
        ("resources.slots=4096", "need 4096 CPUs, and this machine has"),
        ("tracking.uri=mlruns", "can't write to mlruns"),
        ("model={units: 65536, layers: 64}", "GB of memory to train"),
        ("report.strategy=tpe", "unknown strategy of this experiment, 'tpe'"),
        ("train.steps", "write KEY=VALUE"),
    ],
)
def test_bad_input_gives_one_line_and_status_2_before_anything_starts(setting, expected, spec, tmp_path, monkeypatch):
    monkeypatch.setattr("ray.init", lambda *args, **kwargs: pytest.fail("Ray was started"))
    outcome = command("run", spec, "--out", tmp_path / "out", "--set", setting)
    assert (outcome.status, outcome.out) == (2, "")
    assert expected in outcome.err and outcome.err.count("\n") == 1
    assert not (tmp_path / "out").exists()


def test_a_folder_with_other_files_or_another_run_is_refused(spec, tmp_path):
    assert "holds files that raybench didn't write" in command("run", spec, "--out", tmp_path).err
    with ResultsFolder(tmp_path / "busy").claimed():
        assert "another run is using" in command("run", spec, "--out", tmp_path / "busy").err


def test_a_dry_run_prices_the_searches_and_writes_nothing(spec, tmp_path):
    sets = ["--set=seeds=1,2", "--set=strategies=random,successive_halving", "--set=modes=default,full"]
    outcome = command("run", spec, "--dry-run", "--out", tmp_path / "out", *sets)
    rows = [[cell.strip() for cell in line.split("|")[3:-1]] for line in outcome.out.splitlines() if "adam" in line]
    assert rows == [
        ["default", "none", "", "1", "9"],
        ["full", "random", "lr 1e-05 to 0.3, beta1, beta2, eps, weight_decay", "3", "27"],
        ["full", "successive_halving", "lr 1e-05 to 0.3, beta1, beta2, eps, weight_decay", "13", "27"],
    ]
    assert "at most 126 for searches. What" in outcome.out and "MB for checkpoints" in outcome.out
    assert not (tmp_path / "out").exists()


def test_train_prints_json_alone(spec):
    result = json.loads(command("train", spec, "--json").out)
    assert result["validation"].keys() == result["test"].keys() == {"loss", "bleu"}
    assert result["target_tokens_per_second"] > 0


def test_train_says_when_it_diverges(spec):
    outcome = command("train", spec, "--set", "optimizers=[{name: sgd, fixed: {lr: 1e9}}]")
    assert outcome.status == 1 and "diverged" in outcome.err


def test_quitting_the_debugger_gives_no_traceback(spec):
    script = "import raybench.training.trainer as loop; loop.Trainer._update = lambda self: breakpoint()\n"
    script += "import raybench.cli; raybench.cli.console()"
    ended = subprocess.run([sys.executable, "-c", script, "train", spec], input="q\n", capture_output=True, text=True)
    assert "(Pdb)" in ended.stdout and "Traceback" not in ended.stderr and ended.returncode == 130


def test_progress_in_a_notebook_is_plain_lines():
    script = "from raybench.cli import display; display.LINE_EVERY_SECONDS = -1\n"
    script += "with display.progress_bar() as show: show(0.5, 'half')"
    notebook = os.environ | {"FORCE_COLOR": "1", "TERM": "xterm-color"}  # as IPython's kernel sets them
    ended = subprocess.run([sys.executable, "-c", script], env=notebook, capture_output=True, text=True)
    assert ended.stderr == " 50% half\n"


def test_an_unknown_trial_gets_the_nearest(results):
    outcome = command("train", results.folder.root, "--trial", "synthetic-en-de/adam/basic/asha/0")
    assert outcome.status == 2 and "Did you mean 'synthetic-en-de/adam/basic/asha/1/0'" in outcome.err


def test_generate_gives_the_finals_outputs_line_for_line(results, monkeypatch):
    _, final = chosen(results)
    rows = [json.loads(line) for line in (results.folder.outputs / f"{final.key}.jsonl").read_text().splitlines()]
    monkeypatch.setattr("sys.stdin", io.StringIO("\n" + "\n".join(row["source"] for row in rows)))
    outcome = command("generate", results.folder.models / "synthetic-en-de")
    assert outcome.out.split("\n")[:-1] == ["", *(row["output"] for row in rows)]


def test_report_writes_what_it_prints(results):
    outcome = command("report", results.folder.root)
    answer = outcome.out.splitlines()[0]
    assert answer.startswith("Use adam") and answer in (results.folder.report / "summary.md").read_text()
    assert "| untrained" in outcome.out
    sample = results.samples(chosen(results)[1].key)[0]
    assert sample.references[0] in (results.folder.report / "index.html").read_text()


def test_list_reads_the_tables():
    assert {"nadam", "successive_halving", "rougeLsum", "quickstart"} <= set(command("list").out.split())


def test_an_experiment_script_stands_alone(tmp_path):
    (tmp_path / "study.py").write_text((ROOT / "experiments/modes_synthetic.py").read_text())
    run = [sys.executable, "study.py", "--dry-run", "--set", "seeds=7,8"]
    assert "on seeds 7, 8" in subprocess.check_output(run, cwd=tmp_path, text=True)
