"""The one training loop, for every model family, device and number of workers."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple
from pathlib import Path

import torch

from raybench.metrics.table import LOSS
from raybench.optimizers.build import build, evaluating, held_by
from raybench.optimizers.table import method_of
from raybench.records.rows import Evaluation
from raybench.spec.base import Params
from raybench.spec.experiment import Metric
from raybench.spec.recipe import Recipe, digest
from raybench.training import checkpoints
from raybench.training.batches import batch_at
from raybench.training.bench import Bench
from raybench.training.schedules import PLATEAU, Plateau, share_of_rate

# A loss this many times that of guessing uniformly, ln(vocabulary size), counts as diverged.
DIVERGED_AT = 10


class Training:
    """One recipe on its way from step 0.

    The batch, the dropout masks and the rate are functions of the seed and the step. So a checkpoint needs
    no random state or data position for a resumed training to be bit for bit an unbroken one.
    """

    def __init__(self, bench: Bench, recipe: Recipe) -> None:
        self.bench, self.recipe, self.model = bench, recipe, bench.model
        self.model.reset(recipe.seed)
        self.parameters = self.model.trainable()
        method = method_of(recipe.optimizer)
        self.optimizer = build(method, recipe.hyperparameters, self.parameters, self.model.hidden_matrices())
        self._batch_size = len(bench.examples["train"]) if method.full_batch else recipe.train.batch_size
        self._plateau = Plateau()
        self._validation_losses: dict[int, float] = {}
        self._grid = set(recipe.grid)
        self.step = 0
        self.tokens = 0  # target tokens trained on by this object
        self._start_interval()

    def _start_interval(self) -> None:
        """The training loss and time are counted from one of the grid's evaluations to the next."""
        self._loss = torch.zeros((), dtype=torch.float64, device=self.model.device)
        self._interval_tokens = 0
        self._seconds = 0.0

    def advance(self, until: int, on_step: Callable[[int], None] = lambda step: None) -> None:
        self.model.train()
        while self.step < until:
            if self.step in self._grid:
                self._start_interval()
                if self.recipe.train.schedule == PLATEAU:
                    self._watch_for_plateau()
            started = time.perf_counter()
            self._update()
            self._seconds += time.perf_counter() - started
            self.step += 1
            on_step(self.step)

    def _watch_for_plateau(self) -> None:
        if self.step not in self._validation_losses:
            with evaluating(self.optimizer, self.parameters):
                self._validation_losses[self.step] = self.bench.loss("validation")
            self.model.train()
        self._plateau.observe(self._validation_losses[self.step], self.recipe.train.patience)

    def _update(self) -> None:
        bench, recipe, train = self.bench, self.recipe, self.recipe.train
        batch = batch_at(bench.examples["train"], self._batch_size, recipe.seed, self.step)
        tokens = sum(len(example.target) for example in batch)
        torch.manual_seed(int(digest(recipe.seed, self.step, bench.place.rank), 16))

        # Every piece is divided by the whole batch's count, so their gradients add up to the batch's.
        count = len(batch) if self.model.loss_per_sentence else tokens
        self.model.zero_grad()
        for source, target in bench.pieces(batch):
            loss = self.model.loss(source, target, train.label_smoothing)
            (loss / count).backward()
            self._loss += loss.detach()
        bench.place.add_up_gradients(self.parameters)
        if train.clip:
            torch.nn.utils.clip_grad_norm_(self.parameters, train.clip)

        self.tokens += tokens
        self._interval_tokens += tokens
        self._step_at(share_of_rate(train, self.step, recipe.length) + train.raise_by * self._plateau.raises)

    def _step_at(self, share: float) -> None:
        """Between steps the optimizer holds the recipe's own rate."""
        rates = [(group, group["lr"]) for group in self.optimizer.param_groups if "lr" in group and share != 1]
        for group, rate in rates:
            group["lr"] = rate * share
        try:
            self.optimizer.step()
        except (ArithmeticError, RuntimeError):
            # Some optimizers choke on the numbers of a diverged training. That is no fault of theirs.
            gradients = [p.grad for p in self.parameters if p.grad is not None]
            if not self._too_high(self._loss.item() / self._interval_tokens) and _finite(gradients):
                raise
            self._loss.fill_(math.nan)
        for group, rate in rates:
            group["lr"] = rate

    def evaluate(self, metrics: Sequence[Metric]) -> Evaluation:
        """Scores the validation split, unless the training has diverged. It changes nothing that training uses."""
        started = time.perf_counter()
        train_loss = None
        if self._interval_tokens:
            train_loss = sum(self.bench.place.gather(self._loss.item())) / self._interval_tokens
        scores: dict[str, float] = {}
        diverged = self._too_high(train_loss) or not _finite(self.parameters)
        if not diverged:
            with evaluating(self.optimizer, self.parameters):
                scored, _ = self.bench.score("validation", metrics, self.recipe.generate)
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
            scored, _ = self.bench.score("test", objective, self.recipe.generate)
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

    def save(self, path: Path) -> None:
        interval_loss = sum(self.bench.place.gather(self._loss.item()))
        if self.bench.place.rank == 0:
            state = {
                "step": self.step,
                "weights": dict(self.model.named_parameters()),  # tied weights appear once
                "optimizer": self.optimizer.state_dict(),
                "plateau": astuple(self._plateau),
                "interval": [interval_loss, self._interval_tokens, self._seconds],
            }
            checkpoints.save(state, path)

    @torch.no_grad()
    def resume(self, path: Path) -> None:
        """Stays at step 0 if the checkpoint can't be read."""
        state = checkpoints.load(path)
        if not all(self.bench.place.gather(state is not None)):
            return
        assert state is not None
        self.step = state["step"]
        for name, parameter in self.model.named_parameters():
            parameter.copy_(state["weights"][name])
        self.optimizer.load_state_dict(state["optimizer"])
        self._plateau = Plateau(*state["plateau"])
        interval_loss, self._interval_tokens, self._seconds = state["interval"]
        self._loss.fill_(interval_loss if self.bench.place.rank == 0 else 0)


def _finite(tensors: Sequence[torch.Tensor]) -> bool:
    return all(tensor.detach().square().sum().isfinite() for tensor in tensors)
