"""The one training loop, for every model family, device and number of workers."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple
from typing import Any

import torch

from raybench.corpora.dataset import Split
from raybench.digests import digest
from raybench.metrics.registry import LOSS
from raybench.models.contract import Example
from raybench.optimizers.build import evaluating, held_by
from raybench.optimizers.registry import optimizer_info
from raybench.params import Params
from raybench.results.rows import Evaluation
from raybench.spec.metric import Metric
from raybench.spec.recipe import Recipe
from raybench.training.batches import batch_at, count_target_tokens
from raybench.training.memory import TrainingLimit, out_of_memory_error
from raybench.training.micro_batches import BatchKind
from raybench.training.model_and_data import ModelAndData
from raybench.training.schedules import PLATEAU, Plateau, learning_rate_factor

# A loss this many times that of guessing uniformly, ln(vocabulary size), counts as diverged.
DIVERGED_AT = 10


class Trainer:
    """Trains one recipe, from step 0 or from a checkpoint.

    The batch, the dropout masks and the learning rate are functions of the seed and the step. So a checkpoint needs
    no random state or data position for a resumed training to equal an uninterrupted one bit for bit.
    """

    def __init__(self, loaded: ModelAndData, recipe: Recipe) -> None:
        self.loaded = loaded
        self.recipe = recipe
        self.accelerator = loaded.accelerator
        self.model = loaded.model
        self.model.reset(recipe.seed)
        loaded.loss_on_padding = recipe.train.loss_on_padding
        self.parameters = self.model.trainable()
        info = optimizer_info(recipe.optimizer)
        self.optimizer = self.accelerator.build_optimizer(info, recipe.hyperparameters, self.model)

        train_size = len(loaded.examples["train"])
        self._batch_size = train_size if info.full_batch else recipe.train.batch_size
        self._batch_kind = BatchKind(("train",), self._batch_size, is_training=True)
        self._micro_batch_limit = TrainingLimit(self.accelerator, self.model, self.optimizer)
        self._evaluation_steps = set(recipe.grid)
        self._plateau = Plateau()
        self._validation_losses: dict[int, float] = {}  # by step

        self.step = 0
        self.tokens = 0  # target tokens trained on since step 0
        self._start_interval()

    def train(self, until: int, on_step: Callable[[int], None] = lambda step: None) -> None:
        """Trains until `until` steps are complete, and calls `on_step` with the count after each."""
        self.model.train()
        while self.step < until:
            if self.step in self._evaluation_steps:
                self._synchronize()
                self._start_interval()
                if self.recipe.train.schedule == PLATEAU:
                    self._update_plateau()
            started = time.perf_counter()
            self._update()
            self._interval_seconds += time.perf_counter() - started
            self.step += 1
            on_step(self.step)

    def _update(self) -> None:
        """Takes one training step."""
        config = self.recipe.train

        # Every worker draws the same global batch.
        batch = batch_at(self.loaded.examples["train"], self._batch_size, self.recipe.seed, self.step)
        self.tokens += count_target_tokens(batch)
        batch = self.loaded.with_loss_padding(batch)
        loss_tokens = count_target_tokens(batch)
        denominator = len(batch) if self.model.loss_per_sentence else loss_tokens

        # Each runs its own shard forward and backward, and starts over in smaller micro-batches if memory runs out.
        self._interval_loss = self._micro_batch_limit.run(lambda: self._forward_backward(batch, denominator))
        self._interval_tokens += loss_tokens

        # All then apply the same gradient.
        self.accelerator.all_reduce_gradients(self.parameters)
        self.accelerator.clip_gradients(self.parameters, config.clip)
        lr_factor = learning_rate_factor(config, self.step, self.recipe.length)
        lr_factor += config.raise_by * self._plateau.raises
        self._optimizer_step(lr_factor)

    def _forward_backward(self, batch: Sequence[Example], denominator: int) -> torch.Tensor:
        """Accumulates the gradients of this worker's shard, and returns the interval's loss with the shard's added.

        Every micro-batch's loss is divided by the global batch's `denominator`, so the gradients of all micro-batches
        and workers sum to those of the global batch.
        """
        accelerator = self.accelerator
        batcher = self.loaded.batcher
        smoothing = self.recipe.train.label_smoothing
        batcher.check_packing(batch, self._batch_kind, self._micro_batch_limit, smoothing)
        accelerator.zero_gradients(self.model)
        accelerator.manual_seed(int(digest(self.recipe.seed, self.step, accelerator.rank), 16))
        loss_sum = self._interval_loss
        for micro_batch in batcher.micro_batches(batch, self._batch_kind, self._micro_batch_limit):
            with self._micro_batch_limit.guarding(micro_batch):
                loss = accelerator.forward_backward(self.model, micro_batch, denominator, smoothing)
            loss_sum = loss_sum + loss  # not in place, since this attempt may run out of memory
            accelerator.end_micro_batch(loss_sum)
        return loss_sum

    def _optimizer_step(self, lr_factor: float) -> None:
        try:
            self.accelerator.optimizer_step(self.optimizer, lr_factor)
        except torch.OutOfMemoryError:  # no micro-batch is in memory now, so a smaller one wouldn't help
            raise out_of_memory_error(self.accelerator, f"a step of {self.recipe.optimizer}") from None
        except (ArithmeticError, RuntimeError):
            # Some optimizers raise on the numbers of a diverged training. That counts as divergence, not as a failure.
            gradients = [p.grad for p in self.parameters if p.grad is not None]
            mean_loss = self._interval_loss.item() / self._interval_tokens
            if not self._is_diverged(mean_loss) and _all_finite(gradients):
                raise
            self._interval_loss = self.accelerator.loss_accumulator(math.nan)

    def _start_interval(self) -> None:
        """Resets the training loss, tokens and seconds, which are summed from one scheduled evaluation to the next."""
        self._interval_loss = self.accelerator.loss_accumulator()
        self._interval_tokens = 0
        self._interval_seconds = 0.0

    def _synchronize(self) -> None:
        """Waits for the device to finish the queued steps, and counts the wait as training time."""
        started = time.perf_counter()
        self.accelerator.synchronize()
        self._interval_seconds += time.perf_counter() - started

    def _update_plateau(self) -> None:
        """Gives this step's validation loss to the plateau schedule, and computes it if `evaluate` has not."""
        if self.step not in self._validation_losses:
            with evaluating(self.optimizer, self.parameters):
                self._validation_losses[self.step] = self.loaded.loss("validation")
            self.model.train()
        self._plateau.observe(self._validation_losses[self.step], self.recipe.train.raise_after)

    def evaluate(self, metrics: Sequence[Metric]) -> Evaluation:
        """Scores the validation split, unless the training has diverged. It changes nothing that training uses."""
        self._synchronize()
        started = time.perf_counter()
        train_loss = None
        if self._interval_tokens:
            train_loss = sum(self.accelerator.all_gather(self._interval_loss.item())) / self._interval_tokens
        scores: dict[str, float] = {}
        diverged = self._is_diverged(train_loss) or not _all_finite(self.parameters)
        if not diverged:
            scores = self._score("validation", metrics)
            if LOSS in scores:
                self._validation_losses[self.step] = scores[LOSS]
            diverged = self.recipe.objective == LOSS and self._is_diverged(scores.get(LOSS))
        eval_seconds = time.perf_counter() - started

        test_scores: dict[str, float] = {}
        if self.step in self.recipe.tested and not diverged:
            objective = [metric for metric in self.recipe.metrics if metric.name == self.recipe.objective]
            test_scores = self._score("test", objective)
        return Evaluation(
            training=self.recipe.training,
            decoding=self.recipe.decoding,
            step=self.step,
            on_grid=self.step in self._evaluation_steps,
            diverged=diverged,
            train_loss=train_loss if math.isfinite(train_loss or 0) else None,
            scores={} if diverged else _finite_only(scores),
            test=_finite_only(test_scores),
            train_seconds=self._interval_seconds,
            eval_seconds=eval_seconds,
        )

    def _score(self, split: Split, metrics: Sequence[Metric]) -> dict[str, float]:
        with evaluating(self.optimizer, self.parameters):
            scores, _ = self.loaded.score(split, metrics, self.recipe.generate)
        return {name: score.value for name, score in scores.items()}

    def _is_diverged(self, loss: float | None) -> bool:
        """Returns whether a loss per token is NaN or above the limit. An untrained model has never diverged."""
        limit = DIVERGED_AT * math.log(self.model.vocabulary_size)
        return self.step > 0 and loss is not None and not loss <= limit  # NaN fails every comparison

    def evaluated_weights(self) -> list[torch.Tensor]:
        """Returns a copy, on the CPU, of the weights that `evaluate` scores."""
        with evaluating(self.optimizer, self.parameters):
            return [parameter.detach().to("cpu", copy=True) for parameter in self.parameters]

    def read_hyperparameters(self) -> Params:
        """Returns the recipe's hyperparameters, as read back from the optimizer object."""
        return held_by(self.optimizer, self.recipe.hyperparameters)

    def state_dict(self) -> dict[str, Any]:
        """Returns the live tensors, so save them at once. Every rank must call it."""
        state = self._position() | {
            "weights": self._trained_weights(),
            "optimizer": self.optimizer.state_dict(),
            "plateau": astuple(self._plateau),
        }
        return self.accelerator.prepare_to_save(state)

    @torch.no_grad()
    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores a state, which may come from another kind of device or another number of workers."""
        self._set_position(state)
        for name, parameter in self._trained_weights().items():
            parameter.copy_(state["weights"][name])
        self.optimizer.load_state_dict(state["optimizer"])
        self._plateau = Plateau(*state["plateau"])
        self._validation_losses.clear()

    def _trained_weights(self) -> dict[str, torch.Tensor]:
        """Returns the weights that training changes, by name. Tied ones appear once, and `reset` sets the rest."""
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def evaluated_state(self) -> dict[str, Any]:
        """Returns all that `evaluate` needs, which is too little to train on from. Every rank must call it."""
        return self._position() | {"weights": self.evaluated_weights()}

    @torch.no_grad()
    def load_evaluated_state(self, state: dict[str, Any]) -> None:
        self._set_position(state)
        for parameter, weight in zip(self.parameters, state["weights"], strict=True):
            parameter.copy_(weight)

    def _position(self) -> dict[str, Any]:
        self._synchronize()
        loss_by_rank = self.accelerator.all_gather(self._interval_loss.item())
        interval = [loss_by_rank, self._interval_tokens, self._interval_seconds]
        return {"step": self.step, "tokens": self.tokens, "interval": interval}

    def _set_position(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.tokens = state["tokens"]
        loss_by_rank, self._interval_tokens, self._interval_seconds = state["interval"]
        self._interval_loss = self.accelerator.loss_accumulator(sum(self.accelerator.shard(loss_by_rank)))


def _all_finite(tensors: Sequence[torch.Tensor]) -> bool:
    return not tensors or bool(torch.stack([tensor.detach().square().sum() for tensor in tensors]).isfinite().all())


def _finite_only(scores: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in scores.items() if math.isfinite(value)}
