"""`raybench run`: runs or resumes an experiment, and prints its summary."""

import shlex
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from raybench.cli import display, stopping
from raybench.errors import RaybenchError, TimeUp
from raybench.results.index import FolderIndex
from raybench.spec import overrides
from raybench.spec.data import SYNTHETIC

OWN_FILES = "raybench run t5-small --set data.path=corpus/ --set data.source=en --set data.target=de"


def command(arguments: Namespace) -> None:
    changes: dict[str, Any] = {**arguments.overrides, **overrides.parse(arguments.set)}
    from raybench.cli.pricing import cost_of, price

    if arguments.dry_run:
        price(arguments.spec, changes, arguments.out)
        return
    from raybench.engine.retries import check_has_winner
    from raybench.engine.run import run as run_experiment
    from raybench.report.summary import answer_and_warnings, summary

    try:
        with display.progress_bar() as show:
            results = run_experiment(
                arguments.spec,
                arguments.out,
                overrides=changes,
                on_plan=lambda plan: display.console.print(f"{cost_of(plan)}\n") if arguments.shows_cost else None,
                on_progress=lambda progress: show(progress.share, display.describe(progress)),
            )
    except TimeUp as time_up:
        if time_up.folder:
            print(f"{answer_and_warnings(FolderIndex.read(time_up.folder))}\n", flush=True)
        raise
    print(f"{summary(results)}\n\n{_what_next(results)}")
    check_has_winner(results)
    if results.failures:
        count = len(results.failures)
        if count == 1:
            failed = "1 job failed, and the same command tries it again"
        else:
            failed = f"{count} jobs failed, and the same command tries them again. The first"
        raise RaybenchError(f"{failed}:\n{results.failures[0].traceback.rstrip()}")


def _what_next(results: FolderIndex) -> str:
    """Returns the closing lines, which say where the report, the results and the best models are."""

    def shown(path: Path) -> str:
        return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))

    program = shlex.join(stopping.program()) if Path(sys.argv[0]).name == "raybench" else "raybench"

    folder = results.folder
    lines = {"Report": shown(folder.report / "index.html"), "Results": shown(folder.root)}
    lines["MLflow"] = f"{program} ui {shown(folder.root)}"
    for model in sorted(folder.models.glob("*")):
        label = "Best model" if len(results.start.grids) == 1 else f"Best for {model.name}"
        lines[label] = shown(model)
    if folder.best_spec.exists() and len(results.start.grids) == 1:
        lines["Train it again"] = f"{program} train {shown(folder.best_spec)}"
    if any(cell.dataset == SYNTHETIC for cell in results.start.cells):
        lines["T5 on your files"] = OWN_FILES.replace("raybench", program)
    return "\n".join(f"{label + ':':<17} {value}" for label, value in lines.items())
