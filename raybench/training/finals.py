"""Runs a final: a whole training's curve with every metric, scored on test at its best validation checkpoint."""

from collections.abc import Callable
from typing import Any

import torch

from raybench.corpora.dataset import Split
from raybench.metrics.registry import curve_metrics, maximizes
from raybench.metrics.texts import Score
from raybench.results.rows import Evaluation, Final, Prediction
from raybench.spec.metric import Metric
from raybench.spec.recipe import Recipe
from raybench.training.model_and_data import DecodedText, ModelAndData
from raybench.training.pair_scores import pair_scores
from raybench.training.trainer import Trainer


def run_final(
    loaded: ModelAndData,
    recipe: Recipe,
    *,
    until: int | None = None,
    on_step: Callable[[int], None] = lambda step: None,
    on_evaluation: Callable[[Evaluation], None] = lambda evaluation: None,
) -> tuple[Final, list[Prediction]]:
    """Trains up to step `until`, or to the recipe's end, and returns the result and the test predictions."""
    return FinalTrainer(loaded, recipe).run(recipe.length if until is None else until, on_step, on_evaluation)


class FinalTrainer:
    """A `Trainer` that also keeps its curve and its best weights. A recipe of length 0 scores the untrained model."""

    def __init__(self, loaded: ModelAndData, recipe: Recipe) -> None:
        self.loaded = loaded
        self.recipe = recipe
        self.trainer = Trainer(loaded, recipe)
        maximize = any(maximizes(metric) for metric in recipe.metrics if metric.name == recipe.objective)
        self._sign = -1 if maximize else 1
        self._validates = bool(loaded.dataset.splits["validation"])  # if not, the last step counts as the best
        self._curve: list[Evaluation] = []
        self._best_weights: list[torch.Tensor] = []

    def state_dict(self) -> dict[str, Any]:
        curve = [evaluation.model_dump_json() for evaluation in self._curve]
        return self.trainer.state_dict() | {"curve": curve, "best_weights": self._best_weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.trainer.load_state_dict(state)
        self._curve = list(map(Evaluation.model_validate_json, state["curve"]))
        self._best_weights = state["best_weights"]

    @property
    def _best(self) -> Evaluation:
        if not self._validates:
            return self._curve[-1]
        scored = [evaluation for evaluation in self._curve if not evaluation.diverged]
        return min(scored, key=lambda evaluation: self._sign * evaluation.scores[self.recipe.objective])

    def run(
        self, until: int, on_step: Callable[[int], None], on_evaluation: Callable[[Evaluation], None]
    ) -> tuple[Final, list[Prediction]]:
        """Returns the result and the test predictions, and leaves the tested weights in the model."""
        trainer = self.trainer
        recipe = self.recipe
        for step in recipe.evaluations(until)[len(self._curve) :]:
            trainer.train(step, on_step)
            evaluation = self._evaluate()
            on_evaluation(evaluation)
            if evaluation.diverged:
                return Final(key=recipe.final, curve=self._curve, hyperparameters=trainer.read_hyperparameters()), []
        return self._test()

    def test_best_before_divergence(self) -> Final | None:
        """Tests the best weights of a training that has diverged. Returns None if none were validated before that."""
        return self._test()[0] if self._validates and self._best_weights else None

    def run_from_weights(
        self, evaluated_state_at: Callable[[int], dict[str, Any] | None]
    ) -> tuple[Final, list[Prediction]] | None:
        """Gives what `run` would, from the weights that the trial kept. Returns None if any of them is gone."""
        for step in self.recipe.grid:
            state = evaluated_state_at(step)
            if state is None:
                return None
            self.trainer.load_evaluated_state(state)
            if self._evaluate().diverged:
                return None
        return self._test()

    def _evaluate(self) -> Evaluation:
        evaluation = self.trainer.evaluate(curve_metrics(self.recipe) if self._validates else [])
        self._curve.append(evaluation)
        if not evaluation.diverged and evaluation is self._best:
            self._best_weights = self.trainer.evaluated_weights()
        return evaluation

    def _test(self) -> tuple[Final, list[Prediction]]:
        """Loads the best weights, and scores both splits with every metric."""
        trainer = self.trainer
        recipe = self.recipe
        best = self._best
        for parameter, weight in zip(trainer.parameters, self._best_weights, strict=True):
            parameter.detach().copy_(weight)
        deferred_metrics = [metric for metric in recipe.metrics if metric not in curve_metrics(recipe)]
        deferred_names = {metric.name for metric in deferred_metrics}
        is_trained = recipe.length > 0  # no verdict is on the untrained model, so it needs no scores by pair
        validation, _ = self._score("validation", recipe.metrics if is_trained else deferred_metrics)
        test, texts = self._score("test", recipe.metrics)
        outputs = outputs_of(self.loaded, test, texts)
        by_split: dict[Split, dict[str, Score]] = {"validation": validation, "test": test} if is_trained else {}
        seconds = sum(evaluation.train_seconds for evaluation in self._curve)
        final = Final(
            key=recipe.final,
            curve=self._curve,
            best_step=best.step,
            validation=best.scores
            | {name: score.value for name, score in validation.items() if name in deferred_names},
            test={name: score.value for name, score in test.items()},
            signatures={name: score.signature for name, score in test.items()},
            empty_share=sum(not output.output for output in outputs) / len(outputs) if outputs else None,
            capped_share=sum(output.capped for output in outputs) / len(outputs) if outputs else None,
            hyperparameters=trainer.read_hyperparameters() if trainer.step else {},
            target_tokens_per_second=trainer.tokens / seconds if seconds else 0.0,
            validation_tokens=self.loaded.target_tokens("validation"),
            by_pair={split: pair_scores(self.loaded, split, scores) for split, scores in by_split.items()},
            parameters=sum(parameter.numel() for parameter in self.loaded.model.parameters()),
            trained_parameters=sum(parameter.numel() for parameter in trainer.parameters),
        )
        return final, outputs

    def _score(self, split: Split, metrics: list[Metric]) -> tuple[dict[str, Score], list[DecodedText]]:
        """A split that has no pairs has no scores."""
        return self.loaded.score(split, metrics if self.loaded.dataset.splits[split] else [], self.recipe.generate)


def outputs_of(loaded: ModelAndData, scores: dict[str, Score], texts: list[DecodedText]) -> list[Prediction]:
    """Returns each test pair with its output, and its own score under every metric that has one."""
    per_example = {name: score.examples() for name, score in scores.items() if score.examples}
    return [
        Prediction(
            source=pair.source,
            references=list(pair.references),
            output=text.text,
            capped=text.capped,
            scores={name: values[index] for name, values in per_example.items()},
        )
        for index, (text, pair) in enumerate(zip(texts, loaded.dataset.splits["test"], strict=False))
    ]
