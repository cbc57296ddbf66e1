"""Measures what the MLflow writer costs for 10, 1,000 and 10,000 trials, with the results folder's own database.

python benchmarks/mlflow_writer.py [TRIALS]...
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from simulated import simulate

from raybench.results.folder import ResultsFolder
from raybench.tracking import database, writer


def write(folder: ResultsFolder) -> tuple[float, float]:
    """Syncs MLflow with the journal. Returns the process's CPU seconds, and its peak memory in MB."""
    folder.logs.mkdir(exist_ok=True)
    environment = os.environ | writer.NO_TELEMETRY | writer.WRITER_SETTINGS
    environment |= {"MLFLOW_TRACKING_URI": database.embedded_uri(folder)}
    command = [*writer.COMMAND, str(folder.root)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env=environment, bufsize=0
    ) as child:
        assert child.stdin
        child.stdin.write(writer.FINISH)
        _, status, usage = os.wait4(child.pid, 0)
    assert status == writer.EXIT_SYNCED
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    for trials in [int(count) for count in sys.argv[1:]] or (10, 1_000, 10_000):
        spec: dict[str, object] = {
            "strategies": "random",
            "train": {"steps": 9, "evals": 9},
            "metrics": ["loss", "bleu"],
        }
        spec |= {"seeds": list(range(10)), "search": {"budget": trials // 10}}
        with tempfile.TemporaryDirectory() as scratch:
            folder = ResultsFolder(simulate(Path(scratch), spec))
            seconds, memory = write(folder)
            again, _ = write(folder)
        print(f"{trials:>6,} trials: {seconds:.1f} CPU s and {memory:.0f} MB; {again:.1f} CPU s to resume", flush=True)


if __name__ == "__main__":
    main()
