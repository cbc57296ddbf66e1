"""Decodes in fixed shapes on a GPU or a TPU, once that has given the plain search's outputs on this model."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from raybench.fast_paths import FastPath, is_turned_off
from raybench.models import decoding, fixed_decoding
from raybench.models.contract import Ids, Output, Padded, Seq2Seq, Stepper
from raybench.patching import replaced
from raybench.placement import Placement
from raybench.spec.model import Generate
from raybench.training.shapes import BatchShape, filled_sources

DECODING = "choosing tokens on the device"

_CHECKED_SOURCES = 4
_ROUNDING = 1e-4  # as a share of the largest logit, or of 10 if that is more. Rounding in fp32 is far smaller


class _CheckedPath(FastPath):
    """One model's fast path. Each method and each remedy for loops has code of its own, and so its own check."""

    def __init__(self) -> None:
        super().__init__(DECODING)
        self.proven: set[frozenset[object]] = set()


class DeviceDecoder:
    """Chooses between the search in fixed shapes and the plain one, which reads back at every token."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._paths: WeakKeyDictionary[Seq2Seq, _CheckedPath] = WeakKeyDictionary()

    def decode(
        self, model: Seq2Seq, sources: Sequence[Ids], settings: Generate, shape: BatchShape | None = None
    ) -> list[Output]:
        """Generates an output for each source. Filler rows and padding complete the batch to `shape`, if given."""
        count = len(sources)
        source = filled_sources(sources, shape or BatchShape(count, max(map(len, sources)), 0))
        path = self._paths.setdefault(model, _CheckedPath())
        if path.works is False or is_turned_off(DECODING):
            return self._plain(model, source, count, settings)
        try:
            with replaced(model, "fixed_shapes", True):
                outputs = fixed_decoding.decode(model, source, settings, self._placement)[:count]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            error.__traceback__ = None  # it holds the caches
            outputs = self._plain(model, source, count, settings)  # if this raises too, the model is at fault
            path.fail(error)
            return outputs
        if _kind_of(settings) not in path.proven:
            self._check(path, model, source, outputs[:_CHECKED_SOURCES], settings)
        return outputs if _kind_of(settings) in path.proven else self._plain(model, source, count, settings)

    def _check(
        self, path: _CheckedPath, model: Seq2Seq, source: Padded, found: list[Output], settings: Generate
    ) -> None:
        """Compares the first outputs with the plain search's.

        A difference is put down to a near tie if the plain output changes too when the logits are nudged, one way or
        the other. If ties hide most of the outputs, nothing is decided, and the next batch is checked.
        """
        expected = self._plain(model, source, len(found), settings)
        differing = [index for index, output in enumerate(found) if output != expected[index]]
        unexplained = differing
        for nudge in (_ROUNDING, -_ROUNDING):
            if unexplained:
                nudged = self._plain(model, source, len(found), settings, nudge)
                unexplained = [index for index in unexplained if nudged[index] == expected[index]]
        if unexplained:
            path.fail(ValueError("its outputs differ from the plain search's"))
        elif len(differing) <= len(found) // 2:
            path.proven.add(_kind_of(settings))
            path.succeed()

    def _plain(self, model: Seq2Seq, source: Padded, count: int, settings: Generate, nudge: float = 0) -> list[Output]:
        """Decodes the first `count` sources as a CPU does."""
        stepper, used = self.plain_stepper(model, source, count, settings)
        if nudge:
            stepper = _Nudged(stepper, nudge)
        return decoding.decode(stepper, used, model.limits(used, settings), model.preceding_tokens(used), settings)

    def plain_stepper(self, model: Seq2Seq, source: Padded, count: int, settings: Generate) -> tuple[Stepper, Padded]:
        """Returns a stepper for the first `count` sources, and those sources on the device of its logits."""
        used = Padded(*(self._placement.shard_rows(tensor[:count]) for tensor in source))
        with replaced(model, "fixed_shapes", False):
            return model.stepper(used, settings), used


def _kind_of(settings: Generate) -> frozenset[object]:
    """Returns what decides which code runs."""
    optional = {"min_new_tokens", "no_repeat_ngram_size", "repetition_penalty", "coverage_penalty"}
    used = settings.model_dump(include=optional, exclude_defaults=True)
    return frozenset([settings.method, settings.width > 1, *used])


class _Nudged:
    """Adds a little noise to another stepper's logits. The opposite `share` gives the opposite noise."""

    def __init__(self, stepper: Stepper, share: float) -> None:
        self.start = stepper.start
        self.end = stepper.end
        self.keep = stepper.keep
        self._stepper = stepper
        self._share = share
        self._generator = torch.Generator().manual_seed(0)

    def step(self, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        logits, attention = self._stepper.step(tokens)
        # Without a slope, the noise would cancel out in the cumulative sum from which a token is sampled.
        noise = torch.randn(logits.shape, generator=self._generator) + torch.linspace(-1, 1, logits.shape[1])
        logits = logits.masked_fill(logits.isnan(), 0)  # a diverged model ties everywhere
        largest = logits.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True).clamp(min=10)
        return logits + self._share * largest * noise.to(logits.device), attention
