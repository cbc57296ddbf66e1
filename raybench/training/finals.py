"""A final: a whole training with every metric, scored on test at its best validation checkpoint."""

from collections.abc import Callable

import torch

from raybench.metrics.table import maximizes
from raybench.metrics.texts import Score
from raybench.records.rows import Evaluation, Final, Output
from raybench.spec.recipe import Recipe
from raybench.training.bench import Bench, Text
from raybench.training.loop import Training


def run_final(
    bench: Bench,
    recipe: Recipe,
    *,
    until: int | None = None,
    on_step: Callable[[int], None] = lambda step: None,
    on_evaluation: Callable[[Evaluation], None] = lambda evaluation: None,
) -> tuple[Final, list[Output]]:
    """Returns the result and the test outputs, and leaves the tested weights in the bench's model.

    A recipe of length 0 scores the untrained model.
    """
    training = Training(bench, recipe)
    sign = -1 if any(maximizes(metric) for metric in recipe.metrics if metric.name == recipe.objective) else 1
    curve: list[Evaluation] = []
    best: Evaluation | None = None
    best_weights: list[torch.Tensor] = []
    for step in recipe.evaluations(recipe.length if until is None else until):
        training.advance(step, on_step)
        curve.append(evaluation := training.evaluate(recipe.metrics))
        on_evaluation(evaluation)
        if evaluation.diverged:
            return Final(key=recipe.final, curve=curve, optimizer=training.held()), []
        if best is None or sign * evaluation.scores[recipe.objective] < sign * best.scores[recipe.objective]:
            best, best_weights = evaluation, training.evaluated_weights()

    assert best is not None
    for parameter, weight in zip(training.parameters, best_weights, strict=True):
        parameter.detach().copy_(weight)
    test, texts = bench.score("test", recipe.metrics, recipe.generate)
    outputs = outputs_of(bench, test, texts)
    seconds = sum(evaluation.train_seconds for evaluation in curve)
    final = Final(
        key=recipe.final,
        curve=curve,
        best_step=best.step,
        validation=best.scores,
        test={name: score.value for name, score in test.items()},
        signatures={name: score.signature for name, score in test.items()},
        empty_share=sum(not output.output for output in outputs) / len(outputs) if outputs else None,
        capped_share=sum(output.capped for output in outputs) / len(outputs) if outputs else None,
        optimizer=training.held() if training.step else {},
        target_tokens_per_second=training.tokens / seconds if seconds else 0.0,
    )
    return final, outputs


def outputs_of(bench: Bench, scores: dict[str, Score], texts: list[Text]) -> list[Output]:
    """Each test pair with its output, and its own score under every metric that has one."""
    each = {name: score.examples() for name, score in scores.items() if score.examples}
    return [
        Output(
            source=pair.source,
            references=list(pair.references),
            output=text.text,
            capped=text.capped,
            scores={name: values[index] for name, values in each.items()},
        )
        for index, (text, pair) in enumerate(zip(texts, bench.dataset.splits["test"], strict=False))
    ]
