"""`raybench.run`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from raybench.api.results import Results, load_results
from raybench.cli import display
from raybench.engine import run as engine
from raybench.engine.progress import Progress
from raybench.engine.retries import check_has_winner
from raybench.spec.loading import SpecSource


def run(
    spec: SpecSource,
    out: str | Path | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    progress: bool = True,
    callbacks: Sequence[Any] = (),
) -> Results:
    """Runs a spec: an `Experiment`, a dict, a YAML file or a preset's name.

    `out` is the results folder, `results/<name>` by default. What it already holds is not trained again.
    `overrides` maps dotted keys to values, as `--set` does. With `progress`, that is shown on standard error.
    `callbacks` are instances of `ray.tune.Callback`, such as its loggers. With any, the run uses the Ray executor.
    If no search has a winner, it raises `RaybenchError`, and `load_results` still opens the folder.
    """
    with display.progress_bar() as show:

        def on_progress(now: Progress) -> None:
            if progress:
                show(now.share, display.describe(now))

        results = engine.run(spec, out, overrides=overrides, callbacks=callbacks, on_progress=on_progress)
    check_has_winner(results)
    return load_results(results.folder.root)
