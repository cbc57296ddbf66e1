"""The actor between Tune's trials, which bring jobs, and Train's workers, which take them."""

import asyncio
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from raybench.records.rows import Failure
from raybench.training.jobs import Job, Report

PIECE_BYTES = 2**24
ATTEMPTS = 3  # at a job whose worker dies
POLL_SECONDS = 20  # well under the time that a slot's other ranks will wait for its first


class PoolClosed(Exception):
    """No worker will serve another job. The message says why."""


class Broker:
    def __init__(self, datasets: dict[str, Any], cache: Path) -> None:
        self._cache = cache
        self._datasets = datasets  # object references, by fingerprint
        self._queue: list[tuple[str, Job]] = []  # each job with the ticket of the trial that brought it
        self._held: dict[int, tuple[str, Job]] = {}  # by slot
        self._reports: dict[str, list[Report]] = defaultdict(list)  # by ticket
        self._attempts: Counter[str] = Counter()
        self._errors: dict[int, str] = {}  # by slot
        self._closed: str | None = None
        self._changed = asyncio.Condition()

    async def _announce(self) -> None:
        async with self._changed:
            self._changed.notify_all()

    async def news(self, ticket: str, job: Job | None = None) -> list[Report]:
        """Queues the job, if one is given, and waits for reports on it."""
        if job is not None:
            self._queue.append((ticket, job))
            await self._announce()
        async with self._changed:
            await self._changed.wait_for(lambda: ticket in self._reports or self._closed is not None)
        if ticket not in self._reports:
            raise PoolClosed(self._closed)
        return self._reports.pop(ticket)

    async def dismiss(self, ticket: str) -> None:
        """Ends a wait for `news` that had no job."""
        self._reports[ticket] = []
        await self._announce()

    async def take(self, slot: int) -> Job | None:
        """The next job, or None if none came for a while."""
        if lost := self._held.pop(slot, None):  # the slot died with it, and has been started again
            await self._retry(*lost, self._errors.pop(slot, "The worker died, perhaps for want of memory.\n"))
        try:
            async with asyncio.timeout(POLL_SECONDS), self._changed:
                await self._changed.wait_for(lambda: bool(self._queue) or self._closed is not None)
        except TimeoutError:
            return None
        if self._closed is not None:
            raise PoolClosed(self._closed)
        self._held[slot] = self._queue.pop(0)
        return self._held[slot][1]

    async def _retry(self, ticket: str, job: Job, cause: str) -> None:
        self._attempts[ticket] += 1
        if self._attempts[ticket] < ATTEMPTS:
            self._queue.insert(0, (ticket, job))
        else:
            self._reports[ticket].append(Report(failure=Failure(training=job.recipe.training, traceback=cause)))
        await self._announce()

    async def post(self, slot: int, report: Report) -> None:
        if self._closed is not None:
            raise PoolClosed(self._closed)
        self._reports[self._held[slot][0]].append(report)
        if report.last:
            del self._held[slot]
        await self._announce()

    async def blame(self, slot: int, traceback: str) -> None:
        """Keeps the first error of a slot that is about to die. Its other ranks then fail for want of that one."""
        self._errors.setdefault(slot, traceback)

    async def dataset(self, fingerprint: str) -> Any:
        return self._datasets[fingerprint]

    async def cached(self, name: str, offset: int) -> bytes:
        """A piece of a file in the driver's cache, for a worker on another machine."""
        with (self._cache / name).open("rb") as file:
            file.seek(offset)
            return file.read(PIECE_BYTES)

    async def close(self, reason: str) -> None:
        self._closed = self._closed or reason
        await self._announce()

    async def why_closed(self) -> str | None:
        return self._closed
