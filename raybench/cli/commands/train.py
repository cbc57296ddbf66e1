"""`raybench train`: trains one configuration in this process, from a spec or from a recorded trial."""

import json
import time
from argparse import Namespace
from pathlib import Path

from raybench.cli import display
from raybench.engine.single_training import train_spec, train_trial
from raybench.errors import BadInput, RaybenchError
from raybench.report import text
from raybench.results.folder import JOURNAL
from raybench.results.rows import Evaluation, Final, Scores
from raybench.spec import overrides

# The fields of `Final` that --json prints under their own names.
_JSON_FIELDS = {
    "test",
    "best_step",
    "target_tokens_per_second",
    "empty_share",
    "capped_share",
    "signatures",
    "hyperparameters",
}


def command(arguments: Namespace) -> None:
    changes = overrides.parse(arguments.set)
    if (Path(arguments.spec) / JOURNAL).exists() and not arguments.trial:
        raise BadInput(f"{arguments.spec} is a results folder. Add --trial, with an id from its trials.csv.")

    with display.progress_bar(live=False) as show:
        first_step_time: float | None = None

        def on_step(step: int, last_step: int) -> None:
            nonlocal first_step_time
            if first_step_time is None:
                first_step_time = time.monotonic()
            seconds_per_step = (time.monotonic() - first_step_time) / max(1, step - 1)
            time_left = text.duration(seconds_per_step * (last_step - step))
            show(step / last_step, f"step {step}/{last_step}, about {time_left} left")

        if arguments.trial:
            final = train_trial(Path(arguments.spec), arguments.trial, changes, on_step, _print_evaluation)
        else:
            final = train_spec(arguments.spec, changes, on_step, _print_evaluation)

    last = final.curve[-1]
    if last.diverged:
        raise RaybenchError(f"the training diverged by step {last.step}. Try a lower lr.")
    if arguments.json:
        print(_as_json(final))
    else:
        print(f"validation at step {last.step}: {_describe_scores(last.scores)}")
        print(f"test at step {final.best_step}, the best on validation: {_describe_scores(final.test)}")
        if last.step:
            print(f"{final.target_tokens_per_second:,.0f} target tokens a second")


def _print_evaluation(evaluation: Evaluation) -> None:
    train_loss = "" if evaluation.train_loss is None else f"train loss {evaluation.train_loss:.3f}, "
    scores = "diverged" if evaluation.diverged else f"validation {_describe_scores(evaluation.scores)}"
    display.console.print(f"step {evaluation.step}: {train_loss}{scores}")


def _as_json(final: Final) -> str:
    last = final.curve[-1]
    result = {"steps": last.step, "validation": last.scores, "best_validation": final.validation}
    return json.dumps(result | final.model_dump(include=_JSON_FIELDS), indent=2)


def _describe_scores(scores: Scores) -> str:
    return ", ".join(f"{name} {text.number(value, name)}" for name, value in scores.items())
