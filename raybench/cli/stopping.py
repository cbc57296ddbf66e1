"""Ctrl-C and its kin."""

import os
import shlex
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raybench.redaction import without_secrets


@contextmanager
def on_any_signal() -> Iterator[None]:
    """A scheduler's SIGTERM, or a lost terminal, stops a command as Ctrl-C does. `nohup` is respected."""
    in_main = threading.current_thread() is threading.main_thread()
    numbers = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL]
    before = {number: signal.signal(number, signal.default_int_handler) for number in numbers if in_main}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def program() -> list[str]:
    """The words that started this process, before its arguments."""
    script = Path(sys.argv[0])
    if script.name == "raybench":  # `make demo` runs it from an environment that isn't activated
        return ["raybench" if str(script.absolute().parent) in os.get_exec_path() else sys.argv[0]]
    return sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1]


def how_to_resume() -> str:
    words = [*program(), *sys.argv[1:]]
    shown = [_without_secrets(word) for word in words]
    reminder = "" if shown == words else ", with its password or token put back"
    return f" To resume, run this in {Path.cwd()}{reminder}:\n  {shlex.join(shown)}"


def _without_secrets(word: str) -> str:
    key, slashes, rest = word.partition("://")
    key, equals, scheme = key.rpartition("=")
    return key + equals + without_secrets(scheme + slashes + rest) if slashes else word
