"""Puts a time limit on calls to the user's code in the driver, where nothing else would notice a hang."""

import ctypes
import logging
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from raybench.errors import place_in_own_code
from raybench.spec.resources import as_time

T = TypeVar("T")

WARN_AFTER_SECONDS = 20
UNWINDING_SECONDS = 1

log = logging.getLogger(__name__)


class Hung(Exception):
    """The call has not returned within `resources.hang_after`."""


def call_with_timeout(function: Callable[[], T], what: str, hang_after: float) -> T:
    """Returns what the function returns, or raises what it raises, or `Hung` after `hang_after` seconds.

    `what` names the call in a warning. With an infinite limit it runs in this thread, where a debugger expects it.
    """
    if math.isinf(hang_after):
        return function()
    outcome: Future[T] = Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    # An executor's thread would be joined when Python exits, and this one may never end.
    thread = threading.Thread(target=call, name="raybench-optimizer-check", daemon=True)
    thread.start()
    assert thread.ident is not None
    try:
        wait([outcome], min(hang_after, WARN_AFTER_SECONDS))
        if not outcome.done() and hang_after > WARN_AFTER_SECONDS:
            log.warning(
                "%s has taken %d s so far%s. The run gives up after %s, which is resources.hang_after.",
                what,
                WARN_AFTER_SECONDS,
                place_in_own_code(thread.ident),
                as_time(hang_after),
            )
            wait([outcome], hang_after - WARN_AFTER_SECONDS)
        if not outcome.done():
            location = place_in_own_code(thread.ident)
            raise Hung(f"it made no progress for {as_time(hang_after)}, which is resources.hang_after{location}")
    finally:
        if not outcome.done():
            # This ends an endless loop, which would go on using a core in the caller's process.
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident), ctypes.py_object(SystemExit))
            thread.join(UNWINDING_SECONDS)
    return outcome.result()
