"""`resources.slots_per_gpu: auto` on a real card, which is all that these need. Every test skips without one."""

import subprocess
import sys

import joblib
import pytest
import torch
from helpers import TINY, read_csv

import raybench
from raybench.engine import sharing
from raybench.engine.plan import make_plan, prepare
from raybench.spec import loading
from raybench.spec.resources import Resources
from raybench.training.accelerators import open_accelerator
from raybench.training.accelerators.card import CONTEXT_BYTES, Card

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

SPEC = {"resources.device": "cuda", "strategies": "random", "search.budget": 4, "search.parallel": 4}


def test_auto_has_the_micro_batches_of_a_whole_card():
    auto, whole = (open_accelerator("cuda", Resources(slots_per_gpu=trials)) for trials in ("auto", 1))
    assert auto.micro_batch_tokens == whole.micro_batch_tokens


def test_the_profiler_and_cudas_events_agree_on_how_long_the_card_works():
    matrix = torch.randn(4096, 4096, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def work():
        start.record()
        for _ in range(50):
            matrix @ matrix
        end.record()
        torch.cuda.synchronize()

    work()
    assert Card().busy_seconds(work) == pytest.approx(start.elapsed_time(end) / 1000, rel=0.25)


def test_an_allocation_beyond_a_trials_part_fails_and_is_remembered():
    torch.cuda.reset_accumulated_memory_stats()
    assert not Card().has_run_out_of_memory()
    Card().keep_to_part(4)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(torch.cuda.mem_get_info()[1] // 4, dtype=torch.uint8, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert Card().has_run_out_of_memory()


def test_a_card_is_exclusive_if_a_second_process_cannot_open_it():
    torch.zeros(1, device="cuda")
    second = subprocess.run([sys.executable, "-c", "import torch; torch.zeros(1, device='cuda')"], check=False)
    assert Card().is_exclusive() == bool(second.returncode)


def test_a_tiny_trial_is_measured():
    load = sharing._measure(make_plan(prepare(loading.load(TINY, SPEC))), on_cluster=False, seconds=600)
    assert 0 < load.busy <= 1 and CONTEXT_BYTES < load.card_bytes < 2 * CONTEXT_BYTES < load.available_bytes


def test_trials_that_share_a_card_give_the_results_of_one_to_a_card(tmp_path):
    slots = 2 * torch.cuda.device_count()
    if joblib.cpu_count() < slots:
        pytest.skip("needs two cores for each card")
    spec = SPEC | {"model.dropout": 0.3}
    shared = raybench.run(TINY, tmp_path / "shared", overrides=spec | {"resources.slots": slots})
    alone = raybench.run(TINY, tmp_path / "alone", overrides=spec | {"resources.slots": 1})
    objectives = [[float(row["objective"]) for row in read_csv(one.path / "trials.csv")] for one in (shared, alone)]
    assert objectives[0] == pytest.approx(objectives[1], rel=1e-4)
