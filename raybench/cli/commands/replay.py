"""`raybench replay`."""

from argparse import Namespace
from typing import Any

from raybench.cli import display
from raybench.errors import BadInput, unknown
from raybench.replay.reading import read_tasks
from raybench.replay.study import replay
from raybench.replay.writing import FILES, describe, write_files
from raybench.results.folder import ResultsFolder
from raybench.results.index import FolderIndex
from raybench.results.report_files import check_free
from raybench.search.registry import STRATEGIES
from raybench.spec import loading, overrides

KEYS = ("strategies", "search.budget", "search.eta", "search.first_rung", "search.parallel", "train.evals")


def command(arguments: Namespace) -> None:
    changes = overrides.parse(arguments.set)
    for key in changes:
        if key not in KEYS:
            raise BadInput(f"--set {key}: for a replay, this is an {unknown('key', key, KEYS)}")
    if arguments.repeats < 2:
        raise BadInput(f"--repeats {arguments.repeats}: give 2 or more.")

    tasks = read_tasks(arguments.curves)
    if arguments.task:
        chosen = [task for task in tasks if arguments.task in task.name]
        if not chosen:
            raise BadInput(f"--task: {unknown('task', arguments.task, [task.name for task in tasks])}")
        tasks = [task for task in chosen if task.name == arguments.task] or chosen

    settings: dict[str, Any] = {"strategies": list(STRATEGIES)}
    out, folder = arguments.out, ResultsFolder(arguments.curves)
    if folder.journal.exists():  # the experiment's own settings are the ones to try first
        own = loading.load(FolderIndex.read(folder.root).start.spec)
        settings |= own.model_dump(include={"search", "train"})
        if not out:
            folder.check_contained()
            out = folder.report / "replay"
    try:
        if out:
            check_free(FILES, out)
            out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(f"can't write to {out}: {error.strerror}. Give another --out.") from None

    with loading.opened(settings, changes) as spec, display.progress_bar() as show:
        findings = replay(tasks, spec, arguments.repeats, lambda share: show(share, "replaying"))
    print(describe(findings, spec.search))
    if out:
        write_files(findings, spec.search, out)
        display.console.print(f"The tables and the figure are in {out}.")
    else:
        display.console.print("With --out DIR, the tables and a figure are written there too.")
