"""`raybench.run`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raybench.cli import display
from raybench.execution.mishaps import check_has_winner
from raybench.execution.progress import Progress
from raybench.execution.run import run as run_experiment
from raybench.results import Results, load_results
from raybench.spec.loading import Source


def run(
    spec: Source, out: str | Path | None = None, *, overrides: Mapping[str, Any] | None = None, progress: bool = True
) -> Results:
    """Runs a spec: an `Experiment`, a dict, a YAML file or a preset's name.

    `out` is the results folder, `results/<name>` by default. What it already holds is not trained again.
    `overrides` maps dotted keys to values, as `--set` does. With `progress`, that is shown on standard error.
    If no search has a winner, it raises `RaybenchError`, and `load_results` still opens the folder.
    """
    with display.progress_bar() as show:

        def on_progress(now: Progress) -> None:
            if progress:
                show(now.share, display.describe(now))

        results = run_experiment(spec, out, overrides=overrides, on_progress=on_progress)
    check_has_winner(results)
    return load_results(results.folder.root)
