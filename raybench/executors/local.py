"""The local executor: one worker, in this process and this thread, where a debugger can stop it."""

import logging
import math
import signal
import sys
import threading
import time
import traceback
from bdb import BdbQuit
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import torch

from raybench.errors import RaybenchError, first_line, place_in_own_code
from raybench.executors.base import LOADING_PATIENCE, JobSource, RunContext
from raybench.spec.resources import as_time
from raybench.storage.inputs import Inputs
from raybench.training.accelerators import open_accelerator
from raybench.training.jobs import Job, JobUpdate, Reply
from raybench.training.worker import Worker

_CHECK_EVERY_SECONDS = 0.25
_STUCK_AFTER_SECONDS = 10  # that a hung job may take to heed the signal

log = logging.getLogger(__name__)


class _SourceError(BaseException):
    """Carries the job source's exception through the worker, which would take it for the job's own failure."""


class _JobHung(BaseException):
    """Is raised inside a job that makes no progress. No `except Exception` of the user's catches it."""


def run_jobs(source: JobSource, context: RunContext) -> None:
    """Runs the source's jobs one after another, until there are none or the deadline has passed."""
    resources = context.resources
    with _torch_settings(context.layout.threads), _HangWatchdog(resources.hang_after).watching() as watchdog:
        accelerator = open_accelerator(context.layout.device, resources)
        worker = Worker(accelerator, Inputs(context.datasets), context.checkpoints, resources.checkpoint_every)
        while time.monotonic() < context.deadline:
            job = source.next_job()
            if job is None:
                return
            _run_job(job, worker, source, watchdog, context.deadline)


def _run_job(job: Job, worker: Worker, source: JobSource, watchdog: "_HangWatchdog", deadline: float) -> None:
    def send(update: JobUpdate) -> Reply:
        watchdog.disarm()
        try:
            has_room = source.receive(job, update)
        except Exception as error:
            raise _SourceError(error) from None
        if not update.last:
            watchdog.arm(LOADING_PATIENCE if update.loading else 1)
        return Reply(save=has_room, pause=time.monotonic() > deadline)

    try:
        watchdog.arm()
        worker.run(job, send)
    except _SourceError as carrier:
        raise carrier.args[0] from None
    except _JobHung as hang:
        source.receive(job, worker.unsent_update() or JobUpdate())
        source.receive(job, JobUpdate(last=True, lost=str(hang)))
    except BdbQuit:
        raise
    except Exception as error:  # the worker reports a job's own failure, and raises only for a faulted device
        raise RaybenchError(
            f"the run stopped, since this process may be unable to use its device after an error: {first_line(error)}. "
            "The same command resumes it. With --set resources.executor=ray, only the trial would fail."
        ) from error
    finally:
        watchdog.disarm()


@contextmanager
def _torch_settings(threads: int) -> Iterator[None]:
    """Gives torch a worker's threads. Afterwards the caller's own threads and random state are back."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(before)


class _HangWatchdog:
    """Interrupts a job that sends no update for `resources.hang_after`, unless a debugger is the reason.

    It needs a signal, which ends a sleep or a wait for a lock too. So it works only in the main thread.
    """

    def __init__(self, hang_after: float) -> None:
        self._hang_after = hang_after
        self._deadline = math.inf

    def arm(self, patience: float = 1) -> None:
        self._deadline = time.monotonic() + patience * self._hang_after

    def disarm(self) -> None:
        self._deadline = math.inf

    @contextmanager
    def watching(self) -> Iterator["_HangWatchdog"]:
        if threading.current_thread() is not threading.main_thread():
            yield self
            return
        stopping = threading.Event()
        thread = threading.Thread(target=self._watch, args=(stopping,), name="raybench-watchdog", daemon=True)
        handler_before = signal.signal(signal.SIGUSR2, self._interrupt)
        thread.start()
        try:
            yield self
        finally:
            stopping.set()
            thread.join()
            signal.signal(signal.SIGUSR2, handler_before or signal.SIG_DFL)

    def _watch(self, stopping: threading.Event) -> None:
        main_thread = threading.main_thread().ident
        assert main_thread is not None
        warned = False
        while not stopping.wait(_CHECK_EVERY_SECONDS):
            overdue = time.monotonic() - self._deadline
            if _is_debugged(main_thread):
                self.disarm()  # until the job's next update
            elif overdue > 0:
                signal.pthread_kill(main_thread, signal.SIGUSR2)
                if overdue > _STUCK_AFTER_SECONDS and not warned:
                    warned = True
                    log.warning(
                        "%s, and can't be interrupted. Kill this run, and resume with --set resources.executor=ray.",
                        self._describe(main_thread),
                    )

    def _interrupt(self, signal_number: int, frame: FrameType | None) -> None:
        if time.monotonic() > self._deadline:
            self.disarm()
            raise _JobHung(self._describe(threading.get_ident()))

    def _describe(self, thread: int) -> str:
        limit = as_time(self._hang_after)
        return f"A worker made no progress for {limit}, which is resources.hang_after{place_in_own_code(thread)}"


def _is_debugged(thread: int) -> bool:
    """Returns whether the thread is stopped in pdb or its relatives, or an IDE's debugger is attached."""
    frames = traceback.walk_stack(sys._current_frames()[thread])
    modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
    return any(name in ("bdb", "pdb", "pydevd") for name in modules)
