"""Notices an optimizer whose own step is slow on XLA, and says so once."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from torch_xla.debug import metrics

_SETTLING_STEPS = 3  # the first make the optimizer's state, and so differ from the rest
_MANY_COMPILES = 3

log = logging.getLogger(__name__)


def compiles() -> int:
    """By this process so far. The counter `UncachedCompile` would miss those that gather a tensor from its shards."""
    return _times("CompileTime")


def read_backs() -> int:
    """Copies from the device, each of which makes the host wait. An operation that XLA lacks causes one too."""
    return _times("TransferFromDeviceTime")


def _times(metric: str) -> int:
    data = metrics.metric_data(metric)
    return int(data[0]) if data else 0


class Watch:
    def __init__(self) -> None:
        self._said: set[tuple[str, str]] = set()
        self.start("")

    def start(self, optimizer: str) -> None:
        self._optimizer, self._steps, self._late_compiles = optimizer, 0, 0

    @contextmanager
    def step(self) -> Iterator[None]:
        compiled, read = compiles(), read_backs()
        yield
        self._steps += 1
        if self._steps > _SETTLING_STEPS:
            self._late_compiles += compiles() > compiled
            if read_backs() > read:
                self._say("reads numbers back from the device")
            if self._late_compiles >= _MANY_COMPILES:
                self._say("keeps making XLA compile")

    def _say(self, fault: str) -> None:
        if (self._optimizer, fault) not in self._said:
            self._said.add((self._optimizer, fault))
            log.warning("The step of %s %s. Its results are right, but it is slow on a TPU.", self._optimizer, fault)
