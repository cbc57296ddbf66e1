"""Messages and progress, on standard error."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from raybench.redaction import redact
from raybench.report.text import duration, listed, number

if TYPE_CHECKING:
    from raybench.engine.progress import Progress as RunProgress

REDRAW_EVERY_SECONDS = 0.25
LINE_EVERY_SECONDS = 20  # where there is no terminal to draw a bar on

console = Console(stderr=True, markup=False, highlight=False, emoji=False, force_jupyter=False, soft_wrap=True)


class _Handler(logging.Handler):
    """A record with a `share` is progress. Its bar lasts until it is full, or until the next message."""

    def __init__(self) -> None:
        super().__init__()
        self._bar = ExitStack()
        self._show: Callable[[float, str], None] | None = None

    def emit(self, record: logging.LogRecord) -> None:
        share = getattr(record, "share", None)
        if share is None or share >= 1:
            self.flush()
        if share is None:
            console.print(("Warning: " if record.levelno >= logging.WARNING else "") + redact(record.getMessage()))
        elif share < 1:
            self._show = self._show or self._bar.enter_context(progress_bar())
            self._show(share, record.getMessage())

    def flush(self) -> None:
        self._bar.close()
        self._show = None


@contextmanager
def messages() -> Iterator[None]:
    logger, handler = logging.getLogger("raybench"), _Handler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        handler.flush()
        logger.removeHandler(handler)
        logger.propagate = True


@contextmanager
def progress_bar(*, live: bool = True) -> Iterator[Callable[[float, str], None]]:
    """Yields a function that takes the share done and a line of text. Unless it is `live`, it prints plain lines.

    The bar is drawn only by that function, and by no thread, which would erase a debugger's prompt.
    """
    live &= console.is_terminal and console.file.isatty()  # a notebook asks for colour, but has no cursor to move
    columns = BarColumn(20), TaskProgressColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, transient=True, auto_refresh=False, redirect_stdout=False)
    task = bar.add_task("", total=1)
    printed_at = time.monotonic()

    def show(share: float, text: str) -> None:
        nonlocal printed_at
        if live and (time.monotonic() - printed_at > REDRAW_EVERY_SECONDS or not bar.live.is_started):
            bar.start()
            console.show_cursor()
            bar.update(task, completed=share, description=text, refresh=True)
            printed_at = time.monotonic()
        elif not live and time.monotonic() - printed_at > LINE_EVERY_SECONDS:
            console.print(f"{share:4.0%} {text}")
            printed_at = time.monotonic()

    try:
        yield show
    finally:
        if live:
            bar.stop()


def describe(progress: "RunProgress") -> str:
    parts = [f"{progress.searches_done}/{progress.searches} searches"]
    if progress.racing:
        parts = [
            f"seed {seeds} of at most {progress.max_seeds}, in the race: {listed(arms, 3)}"
            for seeds, arms in progress.racing.values()
        ]
    elif progress.best:
        values = " / ".join(number(value, progress.objective) for value in progress.best.values())
        parts.append(f"best {progress.objective} {values}")
    if progress.seconds_left is not None:
        parts.append(f"about {duration(progress.seconds_left)} left{' in this round' if progress.racing else ''}")
    return ", ".join(parts)


def size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
