"""The actor between Tune's trials, which bring jobs, and Train's workers, which take them."""

import asyncio
import itertools
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError

from raybench.spec.resources import as_time
from raybench.training.jobs import Job, JobUpdate, Reply

POLL_SECONDS = 20  # well under the time that a slot's other ranks will wait for its first
FALSE_STARTS = 5  # of one slot, in a row, before the run stops
PATIENCE_WHILE_PREPARING = 10  # times `hang_after`
INQUIRY_SECONDS = 5  # for a hung worker to say where it is


class Dismissed(Exception):
    """This worker is to serve no more jobs, or none is. The message says why."""


@dataclass
class Shift:
    """One life of a slot's workers."""

    slot: int
    leader: Any  # the first worker's actor
    ticket: int | None = None  # of the job that it holds
    deadline: float = 0  # for its next report


def _inquire() -> tuple[JobUpdate | None, str]:
    from raybench.executors.ray.train_worker import (
        whereabouts,  # this runs in the worker, and the broker needs none of that
    )

    return whereabouts()


class Broker:
    def __init__(self, briefing: Any, hang_after: float) -> None:
        self._briefing, self._hang_after = briefing, hang_after
        self._queue: list[tuple[int, Job]] = []  # each job with the ticket of the trial that brought it
        self._shifts: dict[int, Shift] = {}  # by number. A worker that was given up for lost finds its own gone
        self._arrivals: dict[int, Shift] = {}  # by slot: workers that are opening their device
        self._numbers = itertools.count()
        self._reports: dict[int, list[JobUpdate]] = defaultdict(list)  # by ticket
        self._answers: dict[int, bool] = {}  # by ticket
        self._errors: dict[int, str] = {}  # by slot
        self._starts: Counter[int] = Counter()  # by slot: those that failed since it was last ready
        self._pausing = False
        self._closed: str | None = None
        self._changed = asyncio.Condition()

    async def _announce(self) -> None:
        async with self._changed:
            self._changed.notify_all()

    async def _until(self, condition: Callable[[], bool]) -> None:
        async with self._changed:
            await self._changed.wait_for(lambda: condition() or self._closed is not None)

    # For Tune's trials, and the driver.

    async def news(self, ticket: int, job: Job | None = None) -> list[JobUpdate]:
        """Queues the job, if one is given, and waits for reports on it."""
        if job is not None:
            if self._pausing:
                return [JobUpdate(last=True)]
            self._queue.append((ticket, job))
            await self._announce()
        await self._until(lambda: ticket in self._reports)
        if ticket not in self._reports:
            raise Dismissed(self._closed)
        return self._reports.pop(ticket)

    async def dismiss(self, ticket: int) -> None:
        """Ends a wait for `news` that had no job."""
        self._reports[ticket] = []
        await self._announce()

    async def answer(self, ticket: int, has_room: bool) -> None:
        self._answers[ticket] = has_room
        await self._announce()

    async def pause(self) -> None:
        self._pausing = True
        while self._queue:
            self._reports[self._queue.pop()[0]].append(JobUpdate(last=True))
        await self._announce()

    async def inspect(self) -> int:
        """Ends the slots that hang, and gives the number that are ready."""
        for shift in [*self._arrivals.values(), *(s for s in self._shifts.values() if s.ticket is not None)]:
            if time.monotonic() > shift.deadline:
                await self._end_hung(shift)
        return len(self._shifts)

    async def _end_hung(self, shift: Shift) -> None:
        """The worker's actor has a thread free, which can tell how far the job has come."""
        try:
            unsent, place = await asyncio.wait_for(shift.leader.execute.remote(_inquire), INQUIRY_SECONDS)
        except (TimeoutError, RayError):
            unsent, place = None, ""
        is_current = any(shift is other for other in (*self._arrivals.values(), *self._shifts.values()))
        if not is_current or time.monotonic() <= shift.deadline:  # it has died or come round meanwhile
            return
        if unsent is not None and shift.ticket is not None:
            self._reports[shift.ticket].append(unsent)
        cause = f"A worker made no progress for {as_time(self._hang_after)}, which is resources.hang_after{place}"
        await self.lose(shift.slot, cause)
        ray.kill(shift.leader)  # Ray Train then starts the whole slot again

    async def close(self, reason: str) -> None:
        self._closed = self._closed or reason
        await self._announce()

    async def why_closed(self) -> str | None:
        return self._closed

    # For Train's controllers.

    async def lose(self, slot: int, cause: str) -> None:
        cause = self._errors.pop(slot, cause)
        self._arrivals.pop(slot, None)
        numbers = [number for number, shift in self._shifts.items() if shift.slot == slot]
        for shift in map(self._shifts.pop, numbers):
            if shift.ticket is not None:
                self._reports[shift.ticket].append(JobUpdate(last=True, lost=cause))
        self._starts[slot] += not numbers
        if self._starts[slot] >= FALSE_STARTS:
            await self.close(f"slot {slot} failed to start {FALSE_STARTS} times in a row. The last time: {cause}")
        await self._announce()

    # For Train's workers.

    async def briefing(self) -> Any:
        return self._briefing

    async def arrive(self, slot: int, leader: Any) -> None:
        deadline = time.monotonic() + self._hang_after * PATIENCE_WHILE_PREPARING
        self._arrivals[slot] = Shift(slot, leader, deadline=deadline)

    async def enrol(self, slot: int, leader: Any) -> int:
        """Gives the number of the new shift."""
        await self.lose(slot, "A worker was lost with its controller")
        self._starts[slot] = 0
        self._shifts[number := next(self._numbers)] = Shift(slot, leader)
        return number

    def _shift(self, number: int) -> Shift:
        if self._closed is not None or number not in self._shifts:
            raise Dismissed(self._closed)
        return self._shifts[number]

    async def take(self, number: int) -> Job | None:
        """The next job, or None if none came for a while."""
        try:
            async with asyncio.timeout(POLL_SECONDS):
                await self._until(lambda: bool(self._queue) or number not in self._shifts)
        except TimeoutError:
            return None
        shift = self._shift(number)
        shift.ticket, job = self._queue.pop(0)
        shift.deadline = time.monotonic() + self._hang_after
        return job

    async def post(self, number: int, update: JobUpdate) -> Reply:
        shift = self._shift(number)
        ticket = shift.ticket
        assert ticket is not None
        self._reports[ticket].append(update)
        if update.last:
            shift.ticket = None
        shift.deadline = float("inf")  # while it waits for the driver
        await self._announce()
        if update.asks_to_save:
            await self._until(lambda: ticket in self._answers)
        shift.deadline = time.monotonic() + self._hang_after * (PATIENCE_WHILE_PREPARING if update.preparing else 1)
        return Reply(save=self._answers.pop(ticket, False), pause=self._pausing)

    async def blame(self, slot: int, traceback: str) -> None:
        """Keeps the first error of a slot that is about to die. Its other ranks then fail for want of that one."""
        self._errors.setdefault(slot, traceback)
