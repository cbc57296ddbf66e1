"""A final: a whole training with every metric, scored on test at its best validation checkpoint."""

from collections.abc import Callable
from typing import Any

import torch

from raybench.metrics.registry import curve_metrics, maximizes
from raybench.metrics.texts import Score
from raybench.results.rows import Evaluation, Final, Prediction
from raybench.spec.recipe import Recipe
from raybench.training.model_and_data import DecodedText, ModelAndData
from raybench.training.trainer import Trainer

OnStep = Callable[[int], None]
OnEvaluation = Callable[[Evaluation], None]


def run_final(
    model_and_data: ModelAndData,
    recipe: Recipe,
    *,
    until: int | None = None,
    on_step: OnStep = lambda step: None,
    on_evaluation: OnEvaluation = lambda evaluation: None,
) -> tuple[Final, list[Prediction]]:
    return FinalTrainer(model_and_data, recipe).run(recipe.length if until is None else until, on_step, on_evaluation)


class FinalTrainer:
    """A training, with its curve and its best weights so far. A recipe of length 0 scores the untrained model."""

    def __init__(self, model_and_data: ModelAndData, recipe: Recipe) -> None:
        self.model_and_data, self.recipe, self.trainer = model_and_data, recipe, Trainer(model_and_data, recipe)
        self._sign = -1 if any(maximizes(m) for m in recipe.metrics if m.name == recipe.objective) else 1
        self._curve: list[Evaluation] = []
        self._best_weights: list[torch.Tensor] = []

    def state_dict(self) -> dict[str, Any]:
        curve = [evaluation.model_dump_json() for evaluation in self._curve]
        return self.trainer.state_dict() | {"curve": curve, "best_weights": self._best_weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.trainer.load_state_dict(state)
        self._curve, self._best_weights = (
            list(map(Evaluation.model_validate_json, state["curve"])),
            state["best_weights"],
        )

    @property
    def _best(self) -> Evaluation:
        return min(self._curve, key=lambda evaluation: self._sign * evaluation.scores[self.recipe.objective])

    def run(self, until: int, on_step: OnStep, on_evaluation: OnEvaluation) -> tuple[Final, list[Prediction]]:
        """Returns the result and the test outputs, and leaves the tested weights in the bench's model."""
        training, recipe, curve = self.trainer, self.recipe, self._curve
        for step in recipe.evaluations(until)[len(curve) :]:
            training.train(step, on_step)
            curve.append(evaluation := training.evaluate(curve_metrics(recipe)))
            on_evaluation(evaluation)
            if evaluation.diverged:
                return Final(key=recipe.final, curve=curve, hyperparameters=training.held()), []
            if evaluation is self._best:
                self._best_weights = training.evaluated_weights()
        return self._test()

    def _test(self) -> tuple[Final, list[Prediction]]:
        training, recipe, best = self.trainer, self.recipe, self._best
        for parameter, weight in zip(training.parameters, self._best_weights, strict=True):
            parameter.detach().copy_(weight)
        left_out = [metric for metric in recipe.metrics if metric not in curve_metrics(recipe)]
        deferred, _ = self.model_and_data.score("validation", left_out, recipe.generate)
        test, texts = self.model_and_data.score("test", recipe.metrics, recipe.generate)
        outputs = outputs_of(self.model_and_data, test, texts)
        seconds = sum(evaluation.train_seconds for evaluation in self._curve)
        final = Final(
            key=recipe.final,
            curve=self._curve,
            best_step=best.step,
            validation=best.scores | {name: score.value for name, score in deferred.items()},
            test={name: score.value for name, score in test.items()},
            signatures={name: score.signature for name, score in test.items()},
            empty_share=sum(not output.output for output in outputs) / len(outputs) if outputs else None,
            capped_share=sum(output.capped for output in outputs) / len(outputs) if outputs else None,
            hyperparameters=training.held() if training.step else {},
            target_tokens_per_second=training.tokens / seconds if seconds else 0.0,
            validation_tokens=self.model_and_data.target_tokens("validation"),
        )
        return final, outputs


def outputs_of(model_and_data: ModelAndData, scores: dict[str, Score], texts: list[DecodedText]) -> list[Prediction]:
    """Each test pair with its output, and its own score under every metric that has one."""
    each = {name: score.examples() for name, score in scores.items() if score.examples}
    return [
        Prediction(
            source=pair.source,
            references=list(pair.references),
            output=text.text,
            capped=text.capped,
            scores={name: values[index] for name, values in each.items()},
        )
        for index, (text, pair) in enumerate(zip(texts, model_and_data.dataset.splits["test"], strict=False))
    ]
