"""What each command does. Each imports what it needs when it runs."""

import json
import os
import shlex
import sys
import time
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raybench.cli import display, stopping
from raybench.errors import BadInput, RaybenchError
from raybench.records.results import Results, load_results
from raybench.records.rows import Evaluation, Scores
from raybench.report import text
from raybench.spec import loading, overrides
from raybench.spec.data import SYNTHETIC

if TYPE_CHECKING:
    from raybench.execution.progress import Progress

OWN_FILES = "raybench run t5-small --set data.path=corpus/ --set data.source=en --set data.target=de"


def run(arguments: Namespace) -> None:
    changes: dict[str, Any] = {**arguments.overrides, **overrides.parse(arguments.set)}
    from raybench.cli.pricing import cost_of, price

    if arguments.dry_run:
        price(arguments.spec, changes, arguments.out)
        return
    from raybench.execution.run import run as run_experiment
    from raybench.report.summary import summary

    with display.progress_bar() as show:
        results = run_experiment(
            arguments.spec,
            arguments.out,
            overrides=changes,
            on_plan=lambda plan: display.console.print(f"{cost_of(plan)}\n") if arguments.shows_cost else None,
            on_progress=lambda p: show(p.share, _describe(p)),
        )
    print(f"{summary(results)}\n\n{_what_next(results)}")
    if results.failures:
        raise RaybenchError(
            f"{len(results.failures)} jobs failed, and the same command tries them again. The first:\n"
            + next(iter(results.failures.values())).traceback
        )


def _describe(progress: "Progress") -> str:
    parts = [f"{progress.searches_done}/{progress.searches} searches"]
    if progress.best:
        values = " / ".join(text.number(value, progress.objective) for value in progress.best.values())
        parts.append(f"best {progress.objective} {values}")
    if progress.seconds_left is not None:
        parts.append(f"about {display.duration(progress.seconds_left)} left")
    return ", ".join(parts)


def _what_next(results: Results) -> str:
    def shown(path: Path) -> str:
        return shlex.quote(str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path))

    command = shlex.join(stopping.program()) if Path(sys.argv[0]).name == "raybench" else "raybench"

    folder = results.folder
    lines = {"Report": shown(folder.report / "index.html"), "Results": shown(folder.root)}
    lines["MLflow"] = f"{command} ui {shown(folder.root)}"
    for model in sorted(folder.models.glob("*")):
        lines["Best model" if "Best model" not in lines else f"…for {model.name}"] = shown(model)
    if any(cell.dataset == SYNTHETIC for cell in results.start.cells):
        lines["T5 on your files"] = OWN_FILES.replace("raybench", command)
    return "\n".join(f"{label + ':':<18}{value}" for label, value in lines.items())


def train(arguments: Namespace) -> None:
    from raybench.execution.single import train_spec, train_trial

    changes = overrides.parse(arguments.set)
    if (Path(arguments.spec) / "journal.jsonl").exists() and not arguments.trial:
        raise BadInput(f"{arguments.spec} is a results folder. Add --trial, with an id from its trials.csv.")

    with display.progress_bar() as show:
        first: list[float] = []

        def on_step(step: int, last: int) -> None:
            if not first:
                first.append(time.monotonic())
            left = (time.monotonic() - first[0]) * (last - step) / max(1, step - 1)
            show(step / last, f"step {step}/{last}, about {display.duration(left)} left")

        def on_evaluation(evaluation: Evaluation) -> None:
            trained = "" if evaluation.train_loss is None else f"train loss {evaluation.train_loss:.3f}, "
            scores = "diverged" if evaluation.diverged else f"validation {_scores(evaluation.scores)}"
            display.console.print(f"step {evaluation.step}: {trained}{scores}")

        if arguments.trial:
            final = train_trial(Path(arguments.spec), arguments.trial, changes, on_step, on_evaluation)
        else:
            final = train_spec(arguments.spec, changes, on_step, on_evaluation)

    last = final.curve[-1]
    if last.diverged:
        raise RaybenchError(f"the training diverged by step {last.step}. Try a lower lr.")
    if arguments.json:
        shown = {"test", "best_step", "target_tokens_per_second", "empty_share", "capped_share", "signatures"}
        result = {"steps": last.step, "validation": last.scores, "best_validation": final.validation}
        print(json.dumps(result | final.model_dump(include=shown | {"optimizer"}), indent=2))
    else:
        print(f"validation at step {last.step}: {_scores(last.scores)}")
        print(f"test at step {final.best_step}, the best on validation: {_scores(final.test)}")
        if last.step:
            print(f"{final.target_tokens_per_second:,.0f} target tokens a second")


def _scores(scores: Scores) -> str:
    return ", ".join(f"{name} {text.number(value, name)}" for name, value in scores.items())


def ui(arguments: Namespace) -> None:
    from raybench.tracking.ui import server_for

    server = server_for(load_results(arguments.folder).folder, arguments.port)
    print(f"In a few seconds, MLflow will be at {server.url}\nCtrl-C stops it.", flush=True)
    os.execve(server.command[0], server.command, server.environment)


def list_names(arguments: Namespace) -> None:
    from raybench.corpora.named import CORPORA
    from raybench.metrics.table import METRICS
    from raybench.optimizers.table import OPTIMIZERS
    from raybench.search.table import STRATEGIES
    from raybench.training.schedules import SCHEDULES

    sections = {
        "optimizers": {name: f"{row.about}. Tunes {', '.join(row.space)}" for name, row in OPTIMIZERS.items()},
        "strategies": {name: row.about for name, row in STRATEGIES.items()},
        "schedules": {name: row.about for name, row in SCHEDULES.items()},
        "metrics": {name: row.about for name, row in METRICS.items()},
        "corpora": {name: row.about for name, row in CORPORA.items()},
        "presets": {
            name: path.read_text("utf-8").splitlines()[0].lstrip("# ") for name, path in loading.PRESETS.items()
        },
    }
    for title, entries in sections.items():
        print(f"{title}:", *(f"  {name:<21}{about}".rstrip() for name, about in entries.items()), sep="\n")
