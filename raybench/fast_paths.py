"""Has each fast path prove itself against the plain computation, and records which paths are on.

A path that rests on private code of torch or transformers is checked on tiny inputs, by `self_check`. One that depends
on the user's model and device is a `FastPath`, and is checked on its first batch.
"""

import functools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from raybench.errors import first_line

_TOLERANCE = 1e-3  # as a share of the largest value in the plain result
_DIFFER = "its results differ from the plain computation's"

log = logging.getLogger(__name__)

Computation = Callable[[], Sequence[Tensor | None]]  # returns a loss and then its gradients, of which None is zeros


class Tolerance(NamedTuple):
    """How far rounding may move a result, as a share of its norm. All the gradients count as one vector."""

    loss: float
    gradients: float


FP32 = Tolerance(1e-4, 5e-3)
BF16 = Tolerance(1e-2, 0.2)  # also for a TPU's matmuls, which round their inputs to bf16


class Status(NamedTuple):
    """Says whether a fast path is in use, and why."""

    name: str
    on: bool
    reason: str


_statuses: dict[str, Status] = {}  # by name, the latest
_turned_off: list[tuple[str, ...]] = []  # the arguments of each `turned_off` that is open
_watchers: list[set[str]] = []  # what each open `watching` has yielded


def record() -> list[Status]:
    """Returns the status of each fast path that this process has checked or ruled out."""
    return [Status(name, False, "it is turned off") if is_turned_off(name) else s for name, s in _statuses.items()]


@contextmanager
def turned_off(*names: str) -> Iterator[None]:
    """Turns off the fast paths of these names, or all if none is given, so that their gain can be timed."""
    _turned_off.append(names)
    try:
        yield
    finally:
        _turned_off.pop()


@contextmanager
def watching() -> Iterator[set[str]]:
    """Yields a set that gathers the names of the fast paths that the block's work asks for."""
    _watchers.append(set())
    try:
        yield _watchers[-1]
    finally:
        _watchers.pop()


def is_turned_off(name: str) -> bool:
    for names in _watchers:
        names.add(name)
    return any(not names or name in names for names in _turned_off)


class FastPath:
    """A faster way to compute something, which is used only once it has given the plain way's results."""

    def __init__(self, name: str) -> None:
        """`name` completes the words "The fast path for"."""
        self.name = name
        self.works: bool | None = None  # None until it is checked or ruled out

    @property
    def needs_check(self) -> bool:
        return self.works is None and not is_turned_off(self.name)

    @property
    def is_on(self) -> bool:
        return not is_turned_off(self.name) and bool(self.works)

    def check(self, fast: Computation, plain: Computation, tolerance: Tolerance) -> bool:
        """Runs both, and returns whether they agree. It makes no collective call, so each rank decides for itself.

        Running out of memory raises, and decides nothing. Nor does a plain result that isn't finite.
        """
        expected = [None if tensor is None else _on_host(tensor) for tensor in plain()]
        if not all(tensor.isfinite().all() for tensor in expected if tensor is not None):
            return False
        try:
            found = fast()
            _require_near(found[:1], expected[:1], tolerance.loss)
            _require_near(found[1:], expected[1:], tolerance.gradients)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self.fail(error)
            return False
        self.succeed()
        return True

    def succeed(self) -> None:
        self._decide(True, "it passed its self-check")

    def fail(self, error: BaseException) -> None:
        """Turns the path off for good, and says so once."""
        if self.works is not False:
            log.warning(
                "The fast path for %s failed its self-check (%s), so the slower plain one is used. "
                "The versions in raybench's constraints.txt are known to work.",
                self.name,
                first_line(error),
            )
            self._decide(False, f"it failed its self-check ({first_line(error)})")

    def rule_out(self, reason: str) -> None:
        """Records, without a warning, why the path doesn't suit this model or device."""
        self._decide(False, reason)

    def _decide(self, works: bool, reason: str) -> None:
        self.works = works
        _statuses[self.name] = Status(self.name, works, reason)


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True).to_dense()


def _require_near(fast: Sequence[Tensor | None], plain: Sequence[Tensor | None], tolerance: float) -> None:
    """Raises ValueError unless the two lists, each as one vector, are within `tolerance` of the plain one's norm."""
    distances, norms = [], []
    for one, other in zip(fast, plain, strict=True):
        found = torch.zeros(()) if one is None else _on_host(one)  # one at a time, to spare the host's memory
        expected = torch.zeros(()) if other is None else other
        is_same_kind = one is None or other is None or found.shape == expected.shape
        if not is_same_kind or not (expected.is_floating_point() or torch.equal(found, expected)):
            raise ValueError(_DIFFER)
        distances.append((found.float() - expected.float()).norm().item())
        norms.append(expected.float().norm().item())
    if not math.hypot(*distances) <= tolerance * math.hypot(*norms):  # NaN fails every comparison
        raise ValueError(_DIFFER)


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Turns dropout off and sets the gradients aside, for a check. Then it restores both, and torch's random state."""
    modes = {module: module.training for module in model.modules()}
    rates = {module: module.dropout for module in modes if isinstance(module, nn.RNNBase)}
    gradients = {weight: weight.grad for weight in model.parameters()}
    model.zero_grad()
    model.eval()
    for recurrent in rates:  # cuDNN has no backward pass in evaluation mode
        recurrent.train().dropout = 0.0
    try:
        with torch.random.fork_rng(devices={weight.device for weight in gradients if weight.is_cuda}):
            yield
    finally:
        for module, training in modes.items():
            module.training = training
        for recurrent, rate in rates.items():
            recurrent.dropout = rate
        for weight, gradient in gradients.items():
            weight.grad = gradient


class SelfCheck(FastPath):
    """A fast path with a check of its own, which raises on a mismatch. A call says whether the path may be used.

    The check runs once in a process, on the CPU, and leaves torch's random state as it was.
    """

    def __init__(self, name: str, check: Callable[[], None]) -> None:
        super().__init__(name)
        self._check = check
        self.__name__ = check.__name__

    def __call__(self) -> bool:
        return not is_turned_off(self.name) and self.passes()

    def passes(self) -> bool:
        """Returns the check's result, even while the path is turned off."""
        if self.works is None:
            try:
                # A new thread is free of the caller's no_grad, autocast and other thread-local modes.
                with torch.random.fork_rng(devices=[]), ThreadPoolExecutor(1) as thread:
                    torch.default_generator.manual_seed(0)
                    thread.submit(self._check).result()
                self.succeed()
            except Exception as error:
                self.fail(error)
        return bool(self.works)

    def cache_clear(self) -> None:
        """Forgets the result, so that the next call checks again."""
        self.works = None


def self_check(name: str) -> Callable[[Callable[[], None]], SelfCheck]:
    """Turns a check that raises on a mismatch into a function that says whether the fast path `name` may be used."""
    return functools.partial(SelfCheck, name)


def require_close(fast: Iterable[Tensor], plain: Iterable[Tensor]) -> None:
    """Raises ValueError unless each fast result equals the plain one, apart from rounding."""
    for found, expected in zip(fast, plain, strict=True):
        if found.shape != expected.shape or not (found - expected).abs().max() <= _TOLERANCE * expected.abs().max():
            raise ValueError(_DIFFER)


def with_gradients(output: Tensor, inputs: Iterable[Tensor]) -> list[Tensor]:
    """Returns the output, followed by the gradient of its sum of squares for each input."""
    gradients = torch.autograd.grad(output.square().sum(), list(inputs))
    return [output.detach(), *(gradient.to_dense() for gradient in gradients)]
