"""The one training loop, for every model family, device and number of workers."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any

import torch

from raybench.digests import digest
from raybench.metrics.registry import LOSS
from raybench.models.contract import Example
from raybench.optimizers.build import evaluating, held_by
from raybench.optimizers.registry import optimizer_info
from raybench.results.rows import Evaluation
from raybench.spec.base import Params
from raybench.spec.experiment import Metric
from raybench.spec.recipe import Recipe
from raybench.training.batches import batch_at
from raybench.training.memory import MicroBatchLimit, too_large
from raybench.training.model_and_data import ModelAndData
from raybench.training.schedules import PLATEAU, Plateau, learning_rate_factor

# A loss this many times that of guessing uniformly, ln(vocabulary size), counts as diverged.
DIVERGED_AT = 10


class Trainer:
    """One recipe on its way from step 0.

    The batch, the dropout masks and the rate are functions of the seed and the step. So a checkpoint needs
    no random state or data position for a resumed training to be bit for bit an unbroken one.
    """

    def __init__(self, model_and_data: ModelAndData, recipe: Recipe) -> None:
        self.model_and_data, self.recipe, self.model, self.accelerator = (
            model_and_data,
            recipe,
            model_and_data.model,
            model_and_data.accelerator,
        )
        self.model.reset(recipe.seed)
        model_and_data.loss_on_padding = recipe.train.loss_on_padding
        self.parameters = self.model.trainable()
        method = optimizer_info(recipe.optimizer)
        self.optimizer = self.accelerator.optimizer(method, recipe.hyperparameters, self.model)
        self._micro_batch_limit = MicroBatchLimit(self.accelerator, "training")
        self._batch_size = len(model_and_data.examples["train"]) if method.full_batch else recipe.train.batch_size
        self._largest = model_and_data.largest(min(self._batch_size, len(model_and_data.examples["train"])), "train")
        self._plateau = Plateau()
        self._validation_losses: dict[int, float] = {}
        self._grid = set(recipe.grid)
        self.step = 0
        self.tokens = 0  # target tokens trained on since step 0
        self._start_interval()

    def _start_interval(self) -> None:
        """The training loss and time are counted from one of the grid's evaluations to the next."""
        self._loss = self.accelerator.total()
        self._interval_tokens = 0
        self._seconds = 0.0

    def train(self, until: int, on_step: Callable[[int], None] = lambda step: None) -> None:
        self.model.train()
        while self.step < until:
            if self.step in self._grid:
                self._catch_up()
                self._start_interval()
                if self.recipe.train.schedule == PLATEAU:
                    self._watch_for_plateau()
            started = time.perf_counter()
            self._update()
            self._seconds += time.perf_counter() - started
            self.step += 1
            on_step(self.step)

    def _catch_up(self) -> None:
        """An accelerator lags behind the host. The time that it needs to finish the steps so far is training time."""
        started = time.perf_counter()
        self.accelerator.wait()
        self._seconds += time.perf_counter() - started

    def _watch_for_plateau(self) -> None:
        if self.step not in self._validation_losses:
            with evaluating(self.optimizer, self.parameters):
                self._validation_losses[self.step] = self.model_and_data.loss("validation")
            self.model.train()
        self._plateau.observe(self._validation_losses[self.step], self.recipe.train.raise_after)

    def _update(self) -> None:
        recipe, train = self.recipe, self.recipe.train
        batch = batch_at(self.model_and_data.examples["train"], self._batch_size, recipe.seed, self.step)
        self.tokens += sum(len(example.target) for example in batch)
        batch = self.model_and_data.counted(batch)
        tokens = sum(len(example.target) for example in batch)
        count = len(batch) if self.model.loss_per_sentence else tokens
        self._loss = self._micro_batch_limit.fit(lambda: self._backward(batch, count))
        self.accelerator.add_up_gradients(self.parameters)
        self.accelerator.clip(self.parameters, train.clip)

        self._interval_tokens += tokens
        self._step_at(learning_rate_factor(train, self.step, recipe.length) + train.raise_by * self._plateau.raises)

    def _backward(self, batch: Sequence[Example], count: int) -> torch.Tensor:
        """Leaves the gradients of this worker's share, and returns the interval's loss with the share's added.

        Every piece is divided by the whole batch's count, so the gradients of all pieces and workers add up to its.
        """
        self.accelerator.zero_gradients(self.model)
        self.accelerator.seed(int(digest(self.recipe.seed, self.step, self.accelerator.rank), 16))
        total = self._loss
        for source, target in self.model_and_data.pieces(batch, self._micro_batch_limit, self._largest):
            divisor, smoothing = self.accelerator.numbers(count, self.recipe.train.label_smoothing)
            with self.accelerator.training_precision(self.model):
                loss = self.model.loss(source, target, smoothing)
            (loss / divisor).backward()
            total = total + loss.detach()
            self.accelerator.end_piece(total)
        return total

    def _step_at(self, share: float) -> None:
        try:
            self.accelerator.update(self.optimizer, share)
        except torch.OutOfMemoryError:  # no micro-batch is held now, so a smaller one wouldn't help
            raise too_large(self.accelerator, f"a step of {self.recipe.optimizer}") from None
        except (ArithmeticError, RuntimeError):
            # Some optimizers choke on the numbers of a diverged training. That is no fault of theirs.
            gradients = [p.grad for p in self.parameters if p.grad is not None]
            if not self._too_high(self._loss.item() / self._interval_tokens) and _finite(gradients):
                raise
            self._loss = self.accelerator.total(math.nan)

    def evaluate(self, metrics: Sequence[Metric]) -> Evaluation:
        """Scores the validation split, unless the training has diverged. It changes nothing that training uses."""
        self._catch_up()
        started = time.perf_counter()
        train_loss = None
        if self._interval_tokens:
            train_loss = sum(self.accelerator.gather(self._loss.item())) / self._interval_tokens
        scores: dict[str, float] = {}
        diverged = self._too_high(train_loss) or not _finite(self.parameters)
        if not diverged:
            with evaluating(self.optimizer, self.parameters):
                scored, _ = self.model_and_data.score("validation", metrics, self.recipe.generate)
            scores = {name: score.value for name, score in scored.items()}
            if LOSS in scores:
                self._validation_losses[self.step] = scores[LOSS]
            diverged = self.recipe.objective == LOSS and self._too_high(scores[LOSS])
        seconds = time.perf_counter() - started
        return Evaluation(
            training=self.recipe.training,
            decoding=self.recipe.decoding,
            step=self.step,
            on_grid=self.step in self._grid,
            diverged=diverged,
            train_loss=train_loss if math.isfinite(train_loss or 0) else None,
            scores={} if diverged else {name: value for name, value in scores.items() if math.isfinite(value)},
            test=self._test() if self.step in self.recipe.tested and not diverged else {},
            train_seconds=self._seconds,
            eval_seconds=seconds,
        )

    def _test(self) -> dict[str, float]:
        objective = [metric for metric in self.recipe.metrics if metric.name == self.recipe.objective]
        with evaluating(self.optimizer, self.parameters):
            scored, _ = self.model_and_data.score("test", objective, self.recipe.generate)
        return {name: score.value for name, score in scored.items() if math.isfinite(score.value)}

    def _too_high(self, loss: float | None) -> bool:
        limit = DIVERGED_AT * math.log(self.model.vocabulary_size)
        return self.step > 0 and loss is not None and not loss <= limit  # NaN fails every comparison

    def evaluated_weights(self) -> list[torch.Tensor]:
        """A copy of the weights that `evaluate` scores."""
        with evaluating(self.optimizer, self.parameters):
            return [parameter.detach().to("cpu", copy=True) for parameter in self.parameters]

    def held(self) -> Params:
        return held_by(self.optimizer, self.recipe.hyperparameters)

    def state_dict(self) -> dict[str, Any]:
        """Returns the live tensors, so save them at once. Every rank must call it."""
        self._catch_up()
        state = {
            "step": self.step,
            "tokens": self.tokens,
            "weights": dict(self.model.named_parameters()),  # tied weights appear once
            "optimizer": self.optimizer.state_dict(),
            "plateau": astuple(self._plateau),
            "interval": [self.accelerator.gather(self._loss.item()), self._interval_tokens, self._seconds],
        }
        return self.accelerator.to_save(state)

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The state may come from another kind of device, or another number of workers."""
        self.step, self.tokens = state["step"], state["tokens"]
        for name, parameter in self.model.named_parameters():
            parameter.copy_(state["weights"][name])
        self.optimizer.load_state_dict(state["optimizer"])
        self._plateau = Plateau(*state["plateau"])
        self._validation_losses.clear()
        losses, self._interval_tokens, self._seconds = state["interval"]
        self._loss = self.accelerator.total(sum(self.accelerator.share(losses)))


def _finite(tensors: Sequence[torch.Tensor]) -> bool:
    return not tensors or bool(torch.stack([tensor.detach().square().sum() for tensor in tensors]).isfinite().all())
