"""Notices worker processes that Ray can't start. Ray itself only logs that, and tries again for ever."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray._private.ray_logging import global_worker_stdstream_dispatcher

from raybench.executors.ray.broker import FALSE_STARTS

# A raylet says these a minute after it has launched the process.
_UNREGISTERED = "have not registered within the timeout"
_CRASHED = "The process is dead"

QUOTED_LINES = 12


class StartupMonitor:
    """Reads the raylets' output, which includes all that a worker prints before it has a log of its own."""

    def __init__(self) -> None:
        self._lines: deque[str] = deque(maxlen=QUOTED_LINES)
        self._failures = 0  # since a slot last became ready
        self._has_crashed = False
        self._ready = 0
        self._was_ever_ready = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        dispatcher: Any = global_worker_stdstream_dispatcher
        name = f"raybench-{id(self)}"
        dispatcher.add_handler(name, self.read)
        try:
            yield
        finally:
            dispatcher.remove_handler(name)

    def read(self, output: dict[str, Any]) -> None:
        if output.get("pid") != "raylet":
            return
        for line in output["lines"]:
            if _UNREGISTERED in line:
                self._failures += 1
                self._has_crashed |= _CRASHED in line
            elif line.strip() and line not in self._lines:
                self._lines.append(line)

    def note_ready(self, ready: int, wanted: int) -> None:
        """Takes the number of slots that are ready, and the number that are asked for."""
        if ready > self._ready or ready >= wanted:
            self._failures = 0
        self._ready = ready
        self._was_ever_ready |= ready > 0

    def problem(self) -> str | None:
        """Why the run must stop, if it must. Once a slot has been ready, a single crash may be an accident."""
        if self._failures < FALSE_STARTS and (self._was_ever_ready or not self._has_crashed):
            return None
        fate = "die" if self._has_crashed else "hang"
        printed = "".join(f"\n  {line}" for line in list(self._lines))
        evidence = f"They printed:{printed}" if printed else "They printed nothing."
        return f"Ray's worker processes {fate} as they start. Mend that, and the same command resumes it. {evidence}"
