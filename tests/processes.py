"""For tests that start real processes."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil

from raybench.results.index import FolderIndex
from raybench.tracking.database import embedded_uri

RAYBENCH = [sys.executable, "-m", "raybench"]


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def rows(out, kind):
    journal = out / "journal.jsonl"
    return journal.read_text().count(f'"kind":"{kind}"') if journal.exists() else 0


def mlflow_runs(out):
    from mlflow import MlflowClient

    results = FolderIndex.read(out)
    client = MlflowClient(embedded_uri(results.folder))
    return client.search_runs([client.get_experiment_by_name(results.start.name).experiment_id], max_results=50_000)


def descendants(process):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(process.pid).children(recursive=True)
    return []


def named(process, title):
    found = []
    for child in descendants(process):
        with suppress(psutil.Error):
            found += [child] if title in " ".join(child.cmdline()) else []
    return found


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_tree(process):
    """As if its machine had vanished."""
    family = descendants(process)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()


@contextmanager
def running(*arguments, **options):
    def heed_signals():  # a shell's background jobs ignore Ctrl-C, and so would their children
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command_line = list(map(str, arguments))
    process = subprocess.Popen(command_line, text=True, start_new_session=True, preexec_fn=heed_signals, **options)
    try:
        yield process
    finally:
        kill_tree(process)


def can_mount():
    """Whether a process can have mounts of its own."""
    with suppress(OSError):
        return not subprocess.run(
            ["unshare", "-rm", "mount", "-t", "tmpfs", "none", "/tmp"], capture_output=True
        ).returncode
    return False
