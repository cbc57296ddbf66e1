"""Whole runs on XLA: through Ray with our back end, on the local executor, and by `raybench train`."""

import json
import os
import subprocess

import pytest
from helpers import TINY, command, read_csv, run_in_process
from processes import RAYBENCH, running

from raybench.results.index import FolderIndex
from raybench.spec import loading
from raybench.training.tpu_chips import environment_for

SEARCH = {
    "optimizers": [{"name": "adam", "space": {"lr": {"log": [1e-3, 3e-2]}}}],
    "modes": "full",
    "train": {"steps": 3, "batch_size": 22, "evals": 3},
    "search.budget": 4,
    "generate.max_new_tokens": 3,
}


def run_and_compare(folder, overrides, resources, **environment):
    spec = loading.load(TINY, overrides | {"resources": {"device": "tpu", "threads": 1} | resources})
    (folder / "spec.yaml").write_text(loading.to_yaml(spec))
    arguments = *RAYBENCH, "run", folder / "spec.yaml", "--out", folder / "xla"
    environment["CPU_NUM_DEVICES"] = "4"  # opening XLA in this process lowers it to the chips that it takes
    with running(*arguments, env=os.environ | environment, stderr=subprocess.PIPE) as process:
        _, errors = process.communicate(timeout=1200)
    assert process.returncode == 0, errors

    run_in_process(folder / "cpu", overrides)
    for table, loss in (("trials.csv", "objective"), ("results.csv", "test_loss")):
        ours, theirs = (read_csv(folder / name / table) for name in ("xla", "cpu"))
        assert [row["params"] for row in ours] == [row["params"] for row in theirs]
        assert [float(row[loss]) for row in ours] == pytest.approx([float(row[loss]) for row in theirs], rel=1e-4)
    return FolderIndex.read(folder / "xla")


def devices(results):
    return {setup.device.split(",")[0] for setup in results.setups}


def test_trials_on_a_chip_each_give_the_cpus_results(one_chip, small_lstm, tmp_path):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    results = run_and_compare(tmp_path, SEARCH | small_lstm | {"strategies": "successive_halving"}, {"slots": 2})
    assert devices(results) == {"XLA on CPU x 1"}


def test_trials_across_four_chips_give_the_cpus_results_and_only_the_first_compiles(chips, small_t5, tmp_path):
    if chips != 4:
        pytest.skip("needs --chips 4")
    flags = f"{os.environ['XLA_FLAGS']} --xla_dump_to={tmp_path / 'programs'}"
    results = run_and_compare(tmp_path, SEARCH | small_t5 | {"strategies": "random"}, {"workers": 4}, XLA_FLAGS=flags)
    assert devices(results) == {"XLA on CPU x 4"}

    times = [file.stat().st_mtime for file in (tmp_path / "programs").glob("*before_optimizations.txt")]
    first, *later = [sum(job.started < at < job.ended for at in times) for job in results.work if job.trained]
    assert first > 0 and later == [0, 0, 0]


def test_raybench_train_gives_the_cpus_results(xla, chips, small_lstm, tmp_path):
    (spec := tmp_path / "spec.yaml").write_text(loading.to_yaml(loading.load(TINY, SEARCH | small_lstm)))
    theirs = command("train", spec, "--json")
    ours = command("train", spec, "--json", "--set", "resources.device=tpu", "--set", f"resources.workers={chips}")
    assert ours.status == 0, ours.err
    assert json.loads(ours.out)["test"] == pytest.approx(json.loads(theirs.out)["test"], rel=1e-5)


def test_slots_on_one_host_share_no_chip_and_no_port():
    one, other = environment_for([0, 1]), environment_for([2, 3])
    for name in ("TPU_VISIBLE_CHIPS", "TPU_PROCESS_PORT", "TPU_RUNTIME_METRICS_PORTS"):
        assert not set(one[name].split(",")) & set(other[name].split(","))
