"""Shows one training's steps and evaluations on standard error."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from raybench.cli import display
from raybench.engine.single_training import EvaluationCallback, StepCallback
from raybench.report import text
from raybench.results.rows import Evaluation, Scores


@contextmanager
def training_progress(*, shown: bool = True) -> Iterator[tuple[StepCallback, EvaluationCallback]]:
    """Yields the two callbacks that `single_training.train` takes."""
    if not shown:
        yield (lambda step, last_step: None), (lambda evaluation: None)
        return
    with display.progress_bar(live=False) as show:
        first: tuple[int, float] | None = None  # the first step that this process took, and its time

        def on_step(step: int, last_step: int) -> None:
            nonlocal first
            first = first or (step, time.monotonic())
            first_step, first_time = first
            if step == first_step:  # nothing shows yet how long a step takes
                return
            seconds_per_step = (time.monotonic() - first_time) / (step - first_step)
            time_left = text.duration(seconds_per_step * (last_step - step))
            show(step / last_step, f"step {step}/{last_step}, about {time_left} left")

        yield on_step, _print_evaluation


def _print_evaluation(evaluation: Evaluation) -> None:
    parts = [] if evaluation.train_loss is None else [f"train loss {evaluation.train_loss:.3f}"]
    if evaluation.diverged:
        parts.append("diverged")
    elif evaluation.scores:
        parts.append(f"validation {describe_scores(evaluation.scores)}")
    display.console.print(f"step {evaluation.step}: {', '.join(parts)}")


def describe_scores(scores: Scores) -> str:
    return ", ".join(f"{name} {text.number(value, name)}" for name, value in scores.items())
