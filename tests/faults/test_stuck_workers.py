"""Workers that can't start, and optimizers that hang in one, under a real Ray."""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from helpers import TINY
from processes import running
from test_failures import own_optimizer

import raybench
from raybench.spec import yaml

AWKWARD = "Jo's (2) $a & é"


def run(python, folder, keys, **variables):
    (folder / "spec.yaml").write_text(yaml.dump(TINY | {"modes": ["default"]} | keys))
    command = [python, "-m", "raybench", "run", "spec.yaml", "--out", "out", "--set", "resources.executor=ray"]
    with running(*command, cwd=folder, env=os.environ | variables, stderr=subprocess.PIPE) as process:
        messages = process.communicate(timeout=600)[1]
    return process.returncode, messages


def linked_install(folder):
    """Another environment with this one's packages, which it finds under its own path."""
    venv.create(folder, symlinks=True)
    (folder / "lib").rename(folder / "unused")
    (folder / "lib").symlink_to(Path(sys.prefix) / "lib")
    return folder / "bin/python"


def test_a_run_works_under_paths_that_a_shell_would_split(tmp_path):
    (project := tmp_path / AWKWARD).mkdir()
    python = linked_install(project / ".venv")
    with tempfile.TemporaryDirectory(
        prefix=AWKWARD.removesuffix("é"), dir="/tmp"
    ) as short:  # so that Ray's sockets go there too
        status, messages = run(python, project, {}, TMPDIR=short)
        assert status == 0, messages
        assert (Path(short) / "ray").is_dir()
    assert raybench.load_results(project / "out").best_model().is_dir()


def test_workers_that_cannot_start_end_the_run_with_what_they_printed(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if sys.orig_argv[1].endswith('default_worker.py'):\n"
        "    os.write(2, b'libfoo.so is missing\\n')\n"
        "    os._exit(1)\n"
    )
    variables = {"PYTHONPATH": str(tmp_path), "RAY_worker_register_timeout_seconds": "5"}
    status, messages = run(sys.executable, tmp_path, {}, **variables)
    assert status == 1 and "die as they start" in messages and "libfoo.so is missing" in messages, messages
    assert "Traceback" not in messages


def test_an_optimizer_that_hangs_later_is_named_and_tried_three_times_in_all(tmp_path):
    optimizer = own_optimizer(tmp_path, on_step="if is_real and count == 6: time.sleep(3600)")
    keys = {"optimizers": [optimizer], "train": {"steps": 9, "evals": 3}, "resources": {"hang_after": "5s"}}
    (long := tmp_path / ("trop étendu pour une socket " * 3)).mkdir()
    status, messages = run(sys.executable, tmp_path, keys, TMPDIR=str(long))
    [trial] = raybench.load_results(tmp_path / "out").trials
    assert status == 1 and (trial.status, trial.steps) == ("failed", 5), messages
    assert "no progress for 5s" in trial.reason and "at mine.py, line 11" in trial.reason
    assert messages.count(f"Trial {trial.id} was interrupted after 5 steps") == 2
    assert messages.count(f"Trial {trial.id} failed after 5 steps") == 1
