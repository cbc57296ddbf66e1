"""A final: a whole training with every metric, scored on test at its best validation checkpoint."""

from collections.abc import Callable

import torch

from raybench.metrics.table import METRICS
from raybench.records.rows import Evaluation, Final
from raybench.spec.recipe import Recipe
from raybench.training.bench import Bench
from raybench.training.loop import Training


def run_final(
    bench: Bench,
    recipe: Recipe,
    *,
    until: int | None = None,
    on_step: Callable[[int], None] = lambda step: None,
    on_evaluation: Callable[[Evaluation], None] = lambda evaluation: None,
) -> tuple[Final, list[str]]:
    """Returns the result and the test outputs, and leaves the tested weights in the bench's model.

    A recipe of length 0 scores the untrained model.
    """
    training = Training(bench, recipe)
    sign = -1 if METRICS[recipe.objective].maximize else 1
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
    test, outputs = bench.score("test", recipe.metrics, recipe.generate)
    seconds = sum(evaluation.train_seconds for evaluation in curve)
    final = Final(
        key=recipe.final,
        curve=curve,
        best_step=best.step,
        validation=best.scores,
        test={name: score.value for name, score in test.items()},
        signatures={name: score.signature for name, score in test.items()},
        empty_share=sum(not output.text for output in outputs) / len(outputs) if outputs else None,
        capped_share=sum(output.capped for output in outputs) / len(outputs) if outputs else None,
        optimizer=training.held() if training.step else {},
        target_tokens_per_second=training.tokens / seconds if seconds else 0.0,
    )
    return final, [output.text for output in outputs]
