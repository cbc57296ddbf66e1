"""What a Ray worker warns of reaches the user, once."""

from helpers import run_in_process

from raybench.executors.ray.worker_warnings import WorkerWarnings
from raybench.fast_paths import FastPath
from raybench.training.jobs import JobUpdate


def test_a_workers_warning_goes_into_its_next_update_only():
    warnings, updates = WorkerWarnings(), [JobUpdate(), JobUpdate()]
    with warnings.collecting():
        FastPath("a test").fail(ValueError("100% wrong"))
    FastPath("a later test").fail(ValueError())
    for update in updates:
        warnings.move_to(update)
    [warning] = updates[0].warnings
    assert "a test failed its self-check (100% wrong)" in warning and not updates[1].warnings


def test_the_driver_gives_it_once(tmp_path, caplog):
    heard = []

    def warn(job, update):
        heard.append(update)
        update.warnings.append("It is 100% slow.")

    run_in_process(tmp_path, {"modes": "default", "train.evals": 1, "metrics": []}, hear=warn)
    assert len(heard) > 1 and caplog.text.count("It is 100% slow.") == 1
