"""`raybench train`."""

import json
import time
from argparse import Namespace
from pathlib import Path

from raybench.cli import display
from raybench.engine.single_training import train_spec, train_trial
from raybench.errors import BadInput, RaybenchError
from raybench.report import text
from raybench.results.folder import JOURNAL
from raybench.results.rows import Evaluation, Scores
from raybench.spec import overrides


def command(arguments: Namespace) -> None:
    changes = overrides.parse(arguments.set)
    if (Path(arguments.spec) / JOURNAL).exists() and not arguments.trial:
        raise BadInput(f"{arguments.spec} is a results folder. Add --trial, with an id from its trials.csv.")

    with display.progress_bar(live=False) as show:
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
        print(json.dumps(result | final.model_dump(include=shown | {"hyperparameters"}), indent=2))
    else:
        print(f"validation at step {last.step}: {_scores(last.scores)}")
        print(f"test at step {final.best_step}, the best on validation: {_scores(final.test)}")
        if last.step:
            print(f"{final.target_tokens_per_second:,.0f} target tokens a second")


def _scores(scores: Scores) -> str:
    return ", ".join(f"{name} {text.number(value, name)}" for name, value in scores.items())
