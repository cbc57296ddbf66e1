"""Stops a command cleanly on a signal, and tells the user how to resume it."""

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
def signals_as_ctrl_c() -> Iterator[None]:
    """Makes a job scheduler's SIGTERM, or a lost terminal's SIGHUP, raise `KeyboardInterrupt` within the block.

    A signal that is already handled or ignored, as under `nohup`, is left as it is.
    """
    replaced = []
    if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
        for number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, signal.default_int_handler)
                replaced.append(number)
    try:
        yield
    finally:
        for number in replaced:
            signal.signal(number, signal.SIG_DFL)


def program() -> list[str]:
    """Returns the command that started this process without its arguments, such as `python -m raybench`, as words."""
    script = Path(sys.argv[0])
    if script.name == "raybench":
        is_on_path = str(script.absolute().parent) in os.get_exec_path()  # it isn't under `make demo`
        return ["raybench" if is_on_path else sys.argv[0]]
    argument_count = len(sys.argv) - 1
    return sys.orig_argv[: len(sys.orig_argv) - argument_count]


def how_to_resume() -> str:
    """Returns a sentence with this process's command line, less any password or token in its URIs."""
    words = [*program(), *sys.argv[1:]]
    redacted = [_redact_uri(word) for word in words]
    reminder = "" if redacted == words else ", with its password or token put back"
    return f" To resume, run this in {Path.cwd()}{reminder}:\n  {shlex.join(redacted)}"


def _redact_uri(word: str) -> str:
    """Removes the secrets from an argument that is a URI, or that ends in one, as in `KEY=URI`."""
    if "://" not in word:
        return word
    uri_start = word.rfind("=", 0, word.index("://")) + 1
    return word[:uri_start] + without_secrets(word[uri_start:])
