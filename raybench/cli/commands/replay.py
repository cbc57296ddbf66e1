"""`raybench replay`: compares search strategies on recorded learning curves."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from raybench.cli import display
from raybench.errors import BadInput, unknown
from raybench.replay.reading import read_tasks
from raybench.replay.study import replay
from raybench.replay.writing import FILES, describe, write_files
from raybench.results.folder import ResultsFolder
from raybench.results.index import FolderIndex
from raybench.results.report_files import check_free
from raybench.search.curves import CurveSet
from raybench.search.registry import STRATEGIES
from raybench.spec import loading, overrides

SETTABLE_KEYS = ("strategies", "search.budget", "search.eta", "search.first_rung", "search.parallel", "train.evals")


def command(arguments: Namespace) -> None:
    changes = overrides.parse(arguments.set)
    for key in changes:
        if key not in SETTABLE_KEYS:
            raise BadInput(f"--set {key}: for a replay, this is an {unknown('key', key, SETTABLE_KEYS)}")
    if arguments.repeats < 2:
        raise BadInput(f"--repeats {arguments.repeats}: give 2 or more.")

    tasks = read_tasks(arguments.curves)
    if arguments.task:
        tasks = _matching_tasks(tasks, arguments.task)

    settings: dict[str, Any] = {"strategies": list(STRATEGIES)}
    out = arguments.out
    folder = ResultsFolder(arguments.curves)
    if folder.journal.exists():  # a results folder's own settings are the defaults
        recorded_spec = loading.load(FolderIndex.read(folder.root).start.spec)
        settings |= recorded_spec.model_dump(include={"search", "train"})
        if not out:
            folder.check_contained()
            out = folder.report / "replay"
    if out:
        _make_output_folder(out)

    with loading.opened(settings, changes) as spec, display.progress_bar() as show:
        results = replay(tasks, spec, arguments.repeats, lambda share: show(share, "replaying"))
    print(describe(results, spec.search))
    if out:
        write_files(results, spec.search, out)
        display.console.print(f"The tables and the figure are in {out}.")
    else:
        display.console.print("With --out DIR, the tables and a figure are written there too.")


def _matching_tasks(tasks: list[CurveSet], text: str) -> list[CurveSet]:
    """Returns the task with exactly this name if there is one, and otherwise those whose name contains it."""
    exact = [task for task in tasks if task.name == text]
    partial = [task for task in tasks if text in task.name]
    if not partial:
        raise BadInput(f"--task: {unknown('task', text, [task.name for task in tasks])}")
    return exact or partial


def _make_output_folder(out: Path) -> None:
    """Creates the folder before the replay runs, so that a bad --out is refused at once."""
    try:
        check_free(FILES, out)
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"can't write to {out}: {error.strerror}. Give another --out.") from None
