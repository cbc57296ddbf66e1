"""Guards the fast paths that rest on private code of torch or transformers, which any release may change."""

import functools
import logging
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from raybench.errors import first_line

_TOLERANCE = 1e-3  # as a share of the largest value in the plain result

log = logging.getLogger(__name__)


def self_check(name: str) -> Callable[[Callable[[], None]], "functools._lru_cache_wrapper[bool]"]:
    """Turns a check that raises on a mismatch into a function that says whether the fast path `name` may be used.

    The check runs once in a process, on the CPU, and leaves torch's random state as it was. A failure is logged once.
    """

    def decorate(check: Callable[[], None]) -> "functools._lru_cache_wrapper[bool]":
        @functools.cache
        @functools.wraps(check)
        def passes() -> bool:
            try:
                # A new thread is free of the caller's no_grad, autocast and other thread-local modes.
                with torch.random.fork_rng(devices=[]), ThreadPoolExecutor(1) as thread:
                    torch.default_generator.manual_seed(0)
                    thread.submit(check).result()
            except Exception as error:
                log.warning(
                    "The fast path for %s failed its self-check (%s), so the slower plain one is used. "
                    "The versions in raybench's constraints.txt are known to work.",
                    name,
                    first_line(error),
                )
                return False
            return True

        return passes

    return decorate


def require_close(fast: Iterable[Tensor], plain: Iterable[Tensor]) -> None:
    """Raises ValueError unless each fast result equals the plain one, apart from rounding."""
    for found, expected in zip(fast, plain, strict=True):
        if found.shape != expected.shape or not (found - expected).abs().max() <= _TOLERANCE * expected.abs().max():
            raise ValueError("its results differ from the plain computation's")


def with_gradients(output: Tensor, inputs: Iterable[Tensor]) -> list[Tensor]:
    """Returns the output, followed by the gradient of its sum of squares for each input."""
    gradients = torch.autograd.grad(output.square().sum(), list(inputs))
    return [output.detach(), *(gradient.to_dense() for gradient in gradients)]
