"""Turns a batch into the micro-batches that a device takes: padded to their longest example, or in fixed shapes."""

import gc
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from raybench.corpora.dataset import Split
from raybench.fast_paths import FastPath, undisturbed
from raybench.models.contract import Example, MicroBatch, PaddedBatch, Seq2Seq
from raybench.training.accelerators import Accelerator
from raybench.training.batches import count_target_tokens
from raybench.training.memory import MicroBatchLimit
from raybench.training.packing import PACKING, Row, lengths_of, packed_batch
from raybench.training.shapes import BatchShape, FilledShape, MicroBatchShapes, filled_sources, filled_targets
from raybench.training.tokens import Examples

_SAMPLE = 4096  # examples of a split, from whose lengths the shapes are chosen


class BatchKind(NamedTuple):
    """Describes the batches that share a set of fixed shapes."""

    splits: tuple[Split, ...]  # that a batch may be from
    size: int  # the examples of a full batch
    is_training: bool = False


class MicroBatcher:
    """Makes the micro-batches of one model and dataset. It packs them once packing has passed its self-check."""

    def __init__(
        self,
        model: Seq2Seq,
        accelerator: Accelerator,
        examples: Mapping[Split, Examples],
        with_loss_padding: Callable[[Iterable[Example]], list[Example]],
    ) -> None:
        self._model = model
        self._accelerator = accelerator
        self._examples = examples
        self._with_loss_padding = with_loss_padding
        self._shapes: dict[tuple[object, ...], MicroBatchShapes] = {}
        self.packing = FastPath(PACKING)
        self._has_checked_gradients = False

    def micro_batches(self, batch: Sequence[Example], kind: BatchKind, limit: MicroBatchLimit) -> Iterator[MicroBatch]:
        """Yields this worker's shard of a batch, on the device."""
        accelerator = self._accelerator
        accelerator.begin_batch(self._model)
        shard = accelerator.shard(batch)
        if not self._has_fixed_shapes(kind):
            for examples in accelerator.split_batch(self._model, shard, limit.tokens):
                limit.record_shape(*zip(*examples, strict=True))
                yield PaddedBatch(*accelerator.pad(examples))
                accelerator.on_progress()
            return
        shapes = self.shapes_for(kind, limit.tokens, packed=self.packing.is_on)
        for shape, rows in shapes.split_batch(shard):
            limit.record_fixed_shape(shape, sum(map(len, rows)))
            yield self._on_device(rows, shape, packed=shapes.is_packed)
            accelerator.on_progress()

    def _has_fixed_shapes(self, kind: BatchKind) -> bool:
        accelerator = self._accelerator
        return accelerator.fixed_shapes and (kind.is_training or not accelerator.pads_evaluation_to_longest)

    def shapes_for(self, kind: BatchKind, max_tokens: int, *, packed: bool) -> MicroBatchShapes:
        """Returns the shapes for such batches, which are chosen once."""
        [shortest] = self._with_loss_padding([Example([0], [0])])  # shows whether the loss counts padding
        key = kind, len(shortest.target), max_tokens, packed
        if key not in self._shapes:
            splits = [self._examples[split] for split in kind.splits]
            sample = self._with_loss_padding(example for split in splits for example in split.sample(_SAMPLE))
            longest = self._with_loss_padding(split.longest for split in splits)
            sizes = [min(kind.size, left) for split in splits for left in range(len(split), 0, -kind.size)]
            self._shapes[key] = MicroBatchShapes(
                lengths_of(sample),
                lengths_of(longest).max(0).tolist(),
                [math.ceil(size / self._accelerator.workers) for size in sizes],
                None if packed else self._model.most_tokens,
                max_tokens,
                self._accelerator.chips,
            )
        return self._shapes[key]

    def _on_device(self, rows: Sequence[Row], shape: BatchShape, *, packed: bool) -> MicroBatch:
        on_host: MicroBatch
        if packed:
            on_host = packed_batch(self._model, rows, shape)
        else:
            sources, targets = zip(*(example for [example] in rows), strict=True)
            on_host = PaddedBatch(filled_sources(sources, shape), filled_targets(targets, shape))
        micro_batch: MicroBatch = tree_map(self._accelerator.to_device, on_host)
        return micro_batch

    def check_packing(
        self, batch: Sequence[Example], kind: BatchKind, limit: MicroBatchLimit, smoothing: float | None = None
    ) -> None:
        """On the first batch, compares packed rows with padded ones. Given training's `smoothing`, gradients too."""
        training = smoothing is not None
        if training and self.packing.is_on and not self._has_checked_gradients:
            self.packing.works = None  # an evaluation came first, and compared only the loss
        if not (self._has_fixed_shapes(kind) and self.packing.needs_check and batch):
            return
        reason = self._model.why_not_packed(sum(self._model.most_tokens))
        if reason:
            self.packing.rule_out(reason)
            return
        for packed, max_tokens in self._samples_to_check(batch, kind, limit.tokens):
            try:
                self._has_checked_gradients = self._compare(packed, max_tokens, smoothing) and training
                return
            except torch.OutOfMemoryError:
                pass  # the traceback holds the attempt's tensors until this block ends
            gc.collect()
            self._accelerator.empty_cache()
        self.packing.rule_out("the device has too little memory for its self-check")

    def _samples_to_check(
        self, batch: Sequence[Example], kind: BatchKind, max_tokens: int
    ) -> Iterator[tuple[FilledShape, int]]:
        """Yields a packed micro-batch with the limit for its padded twin, and then the smallest that shows anything.

        Every rank gets the same. The longest example joins in, since only a longer text shows a sliding window.
        """
        splits = [self._examples[split] for split in kind.splits if self._examples[split]]
        longest = max(self._with_loss_padding(split.longest_pair() for split in splits), key=_tokens)
        examples = [longest, *batch[:: self._accelerator.workers][1:]]
        first = self.shapes_for(kind, max_tokens, packed=True).split_batch(examples)[0]
        if any(len(row) > 1 for row in first.rows):
            yield first, max_tokens
        pair = [batch[0], longest]
        yield FilledShape(BatchShape(self._accelerator.chips, *lengths_of(pair).sum(0).tolist()), [pair]), 1

    def _compare(self, packed: FilledShape, max_tokens: int, smoothing: float | None) -> bool:
        examples = [example for row in packed.rows for example in row]
        longest = lengths_of(examples).max(0)
        limits = self._model.most_tokens, max_tokens, self._accelerator.chips
        one_shape = MicroBatchShapes(longest[None], longest.tolist(), [len(examples)], *limits)
        run = partial(self._loss_and_gradients, tokens=count_target_tokens(examples), smoothing=smoothing)
        fast = partial(run, [packed], packed=True)
        plain = partial(run, one_shape.split_batch(examples), packed=False)
        with undisturbed(self._model):
            return self.packing.check(fast, plain, self._accelerator.tolerance)

    def _loss_and_gradients(
        self, parts: Sequence[FilledShape], *, packed: bool, tokens: int, smoothing: float | None
    ) -> list[Tensor | None]:
        accelerator = self._accelerator
        model = self._model
        if smoothing is not None:
            accelerator.zero_gradients(model)
        accelerator.begin_batch(model)
        total = accelerator.loss_accumulator()
        for shape, rows in parts:
            micro_batch = self._on_device(rows, shape, packed=packed)
            if smoothing is None:
                total += micro_batch.loss(model)
            else:
                scalars = accelerator.scalars(tokens, smoothing)
                total = total + accelerator.eager_forward_backward(model, micro_batch, *scalars)
            accelerator.end_micro_batch(total)
            accelerator.on_progress()
        return [total, *(weight.grad for weight in model.trainable())]


def _tokens(example: Example) -> int:
    return len(example.source) + len(example.target)
