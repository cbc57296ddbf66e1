"""Notices an optimizer whose own step is slow on XLA, and says so once."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from torch_xla.debug import metrics

_WARM_UP_STEPS = 3  # the first steps create the optimizer's state, and so differ from the rest
_MANY_COMPILES = 3

log = logging.getLogger(__name__)


def compiles() -> int:
    """Counts this process's compilations. The counter `UncachedCompile` would miss those that gather shards."""
    return _metric_count("CompileTime")


def read_backs() -> int:
    """Counts the copies from the device, each of which makes the host wait. An operation that XLA lacks causes one."""
    return _metric_count("TransferFromDeviceTime")


def _metric_count(metric: str) -> int:
    data = metrics.metric_data(metric)
    return int(data[0]) if data else 0


class SlowStepMonitor:
    """Warns once about an optimizer whose steps read from the device, or keep compiling."""

    def __init__(self) -> None:
        self._warned: set[tuple[str, str]] = set()
        self.start("")

    def start(self, optimizer: str) -> None:
        """Resets the counts for a new training with the named optimizer."""
        self._optimizer = optimizer
        self._steps = 0
        self._late_compiles = 0

    @contextmanager
    def step(self) -> Iterator[None]:
        """Surrounds one optimizer step."""
        compiles_before = compiles()
        read_backs_before = read_backs()
        yield
        self._steps += 1
        if self._steps > _WARM_UP_STEPS:
            if compiles() > compiles_before:
                self._late_compiles += 1
            if read_backs() > read_backs_before:
                self._warn_once("reads numbers back from the device")
            if self._late_compiles >= _MANY_COMPILES:
                self._warn_once("keeps making XLA compile")

    def _warn_once(self, problem: str) -> None:
        if (self._optimizer, problem) not in self._warned:
            self._warned.add((self._optimizer, problem))
            log.warning("The step of %s %s. Its results are right, but it is slow on a TPU.", self._optimizer, problem)
