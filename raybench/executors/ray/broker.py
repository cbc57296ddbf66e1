"""The actor at the centre of a Ray run. It queues the jobs, keeps the slots running, and passes their updates on.

Each slot's Ray Train controller is a thread here. So the only process that a slot adds to the head is a Tune trial's.

driver ── submit ──▶ broker ◀── take, post ── Train workers
driver ◀── poll ──── broker ◀── next_result ── Tune trials
"""

import asyncio
import itertools
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayError

from raybench.executors.base import LOADING_PATIENCE
from raybench.executors.ray.logs import MOST_FAILED_STARTS
from raybench.executors.ray.slots import NoMachineYet, SlotConfig, run_slot
from raybench.spec.resources import as_time
from raybench.training.jobs import Job, JobUpdate, Reply

_TAKE_SECONDS = 20  # well under the time that a slot's other ranks will wait for rank 0
_POLL_SECONDS = 1
_INQUIRY_SECONDS = 5  # for a hung worker to say where it is


class WorkerDismissed(Exception):
    """The run has ended, or this worker was given up for lost."""


class SubmittedJob(NamedTuple):
    id: int
    job: Job
    tune_trial: str | None  # the id of the Tune trial that carries it. A final or a baseline has none


class BrokerStatus(NamedTuple):
    updates: list[tuple[int, JobUpdate]]  # each with its job's id
    ready_slots: int
    closed_because: str | None
    placement_groups: list[Any]  # those that slots have asked for since the last status


@dataclass
class _WorkerGroup:
    """One life of a slot's workers."""

    slot: int
    rank_0: Any  # its actor
    card: str  # names the GPU that it may share with other groups
    deadline: float  # for its next sign of life, as a value of `time.monotonic`
    is_ready: bool = False  # it has opened its device
    running: SubmittedJob | None = None


@dataclass
class _TuneTrial:
    unstarted: list[SubmittedJob] = field(default_factory=list)  # it starts when the trial asks for a result
    results: deque[dict[str, Any]] = field(default_factory=deque)
    evaluations: int = 0


class Broker:
    def __init__(self, worker_config: list[Any], slot_config: SlotConfig, hang_after: float) -> None:
        """`worker_config` holds a reference, in a list so that Ray doesn't load it here and import all it needs."""
        self._worker_config = worker_config
        self._slot_config = slot_config
        self._hang_after = hang_after
        self._queue: deque[SubmittedJob] = deque()
        self._updates: list[tuple[int, JobUpdate]] = []  # for the driver
        self._replies: dict[int, bool] = {}  # by job: whether there is room for its checkpoint
        self._tune_trials: dict[str, _TuneTrial] = {}
        self._slot_threads: list[threading.Thread] = []
        self._groups: dict[int, _WorkerGroup] = {}  # by a number that no other life of any slot has
        self._group_numbers = itertools.count()
        self._tracebacks: dict[int, str] = {}  # by slot: why it is about to die
        self._failed_starts: Counter[int] = Counter()  # by slot, since it was last ready
        self._new_placement_groups: deque[Any] = deque()  # the slots' threads append to it
        self._pausing = False
        self._closed_because: str | None = None
        self._changed = asyncio.Condition()
        self._watchdog = asyncio.ensure_future(self._end_hung_workers())

    async def _notify(self) -> None:
        async with self._changed:
            self._changed.notify_all()

    async def _wait_until(self, condition: Callable[[], object], seconds: float | None = None) -> None:
        """Also returns when the broker closes."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds), self._changed:
                await self._changed.wait_for(lambda: condition() or self._closed_because is not None)

    # For the driver.

    async def grow(self, slots: int) -> None:
        """Starts slots until there are this many."""
        loop = asyncio.get_running_loop()
        for slot in range(len(self._slot_threads), slots):
            thread = threading.Thread(target=self._keep_slot_running, args=(slot, loop), daemon=True)
            self._slot_threads.append(thread)
            thread.start()

    async def submit(self, submitted: SubmittedJob) -> None:
        if submitted.tune_trial is None or self._pausing:
            self._enqueue(submitted)
        else:
            self._tune_trial(submitted.tune_trial).unstarted.append(submitted)
        await self._notify()

    async def poll(self) -> BrokerStatus:
        """Waits up to a second for updates."""
        await self._wait_until(lambda: self._updates, _POLL_SECONDS)
        updates = self._updates
        self._updates = []
        ready_slots = sum(group.is_ready for group in self._groups.values())
        placement_groups = [self._new_placement_groups.popleft() for _ in range(len(self._new_placement_groups))]
        return BrokerStatus(updates, ready_slots, self._closed_because, placement_groups)

    async def reply(self, job_id: int, has_room: bool) -> None:
        self._replies[job_id] = has_room
        await self._notify()

    async def forget_tune_trial(self, trial_id: str) -> None:
        """If Tune has lost the trial before its job started, the job runs without it."""
        for submitted in self._tune_trials.pop(trial_id, _TuneTrial()).unstarted:
            self._enqueue(submitted._replace(tune_trial=None))
        await self._notify()

    async def pause(self) -> None:
        """Tells the running jobs to save their place, and hands back those that have not begun."""
        self._pausing = True
        waiting = list(self._queue)
        self._queue.clear()
        for trial in self._tune_trials.values():
            waiting += trial.unstarted
            trial.unstarted.clear()
        for submitted in waiting:
            self._publish(submitted, JobUpdate(last=True))
        await self._notify()

    async def let_writes_end(self) -> None:
        """Waits for the checkpoints that are being written."""
        busy = [group.rank_0 for group in self._groups.values() if group.running]
        await asyncio.gather(*(rank_0.execute.remote(_let_write_end) for rank_0 in busy), return_exceptions=True)

    async def close(self, reason: str) -> None:
        self._closed_because = self._closed_because or reason
        await self._notify()

    async def wait_for_slots_to_end(self) -> None:
        while any(thread.is_alive() for thread in self._slot_threads):
            await asyncio.sleep(0.05)

    async def exit_after_slots(self) -> None:
        """Ends the workers, and exits once each slot has freed its resources or given up its request for them."""
        for group in self._groups.values():
            ray.kill(group.rank_0)
        await self.wait_for_slots_to_end()
        ray.actor.exit_actor()

    # For Tune's trials.

    async def next_result(self, trial_id: str) -> dict[str, Any] | None:
        """Starts the trial's job, and waits for its next evaluation. Returns None if the run has ended."""
        trial = self._tune_trial(trial_id)
        while self._closed_because is None:
            if trial.results:
                return trial.results.popleft()
            while trial.unstarted:
                self._enqueue(trial.unstarted.pop(0))
                await self._notify()
            await self._wait_until(lambda: trial.results or trial.unstarted)
        return None

    def _tune_trial(self, trial_id: str) -> _TuneTrial:
        return self._tune_trials.setdefault(trial_id, _TuneTrial())

    def _enqueue(self, submitted: SubmittedJob) -> None:
        if self._pausing:
            self._publish(submitted, JobUpdate(last=True))
        else:
            self._queue.append(submitted)

    def _publish(self, submitted: SubmittedJob, update: JobUpdate) -> None:
        """Passes an update to the driver, and its evaluations to the job's Tune trial."""
        self._updates.append((submitted.id, update))
        if submitted.tune_trial is not None:
            trial = self._tune_trial(submitted.tune_trial)
            trial.results += tune_results(submitted.job, update, trial.evaluations)
            trial.evaluations += len(update.evaluations)

    # For Train's workers.

    async def worker_config(self) -> list[Any]:
        return self._worker_config

    async def register(self, slot: int, rank_0: Any, card: str) -> int:
        """Returns the number of a new worker group, which is about to open its device."""
        number = next(self._group_numbers)
        deadline = time.monotonic() + self._hang_after * LOADING_PATIENCE
        self._groups[number] = _WorkerGroup(slot, rank_0, card, deadline)
        return number

    async def take(self, number: int) -> Job | None:
        """Returns the next job, or None if none came for a while."""
        group = self._group(number)
        group.is_ready = True
        group.deadline = math.inf
        self._failed_starts[group.slot] = 0
        await self._wait_until(lambda: self._has_job_for(group) or number not in self._groups, _TAKE_SECONDS)
        group = self._group(number)
        if not self._queue:
            return None
        group.running = submitted = self._queue.popleft()
        group.deadline = time.monotonic() + self._hang_after
        if self._queue:  # the next may be for a group that has let this one pass
            await self._notify()
        return submitted.job

    def _has_job_for(self, group: _WorkerGroup) -> bool:
        if not self._queue or self._slot_config.layout.slots_per_gpu == 1:
            return bool(self._queue)
        return is_on_least_busy_card(group, self._groups.values())

    async def post(self, number: int, update: JobUpdate) -> Reply:
        group = self._group(number)
        submitted = group.running
        assert submitted is not None
        self._publish(submitted, update)
        if update.last:
            group.running = None
        group.deadline = math.inf  # while it waits for the driver
        await self._notify()
        if update.asks_to_save:
            await self._wait_until(lambda: submitted.id in self._replies)
        group.deadline = time.monotonic() + self._hang_after * (LOADING_PATIENCE if update.loading else 1)
        return Reply(save=self._replies.pop(submitted.id, False), pause=self._pausing)

    async def report_error(self, slot: int, traceback: str) -> None:
        """Keeps the first error of a slot that is about to die. Its other ranks then fail for want of that one."""
        self._tracebacks.setdefault(slot, traceback)

    def _group(self, number: int) -> _WorkerGroup:
        if self._closed_because is not None or number not in self._groups:
            raise WorkerDismissed
        return self._groups[number]

    # Slots that die or hang.

    def _keep_slot_running(self, slot: int, loop: asyncio.AbstractEventLoop) -> None:
        while self._closed_because is None:
            try:
                cause = run_slot(slot, self._slot_config, self._new_placement_groups.append)
            except NoMachineYet:
                continue
            except Exception as error:  # its workers could not be set up
                cause = str(error)
            asyncio.run_coroutine_threadsafe(self._on_slot_ended(slot, cause or "A worker stopped"), loop).result()

    async def _on_slot_ended(self, slot: int, cause: str) -> None:
        cause = self._tracebacks.pop(slot, cause)
        numbers = [number for number, group in self._groups.items() if group.slot == slot]
        was_ready = any(self._groups[number].is_ready for number in numbers)
        for number in numbers:
            self._give_up(number, cause)
        if not was_ready:
            self._failed_starts[slot] += 1
        if self._failed_starts[slot] >= MOST_FAILED_STARTS:
            await self.close(f"slot {slot} failed to start {MOST_FAILED_STARTS} times in a row. The last time: {cause}")
        await self._notify()

    def _give_up(self, number: int, cause: str) -> None:
        group = self._groups.pop(number)
        if group.running:
            self._publish(group.running, JobUpdate(last=True, lost=cause))

    async def _end_hung_workers(self) -> None:
        while self._closed_because is None:
            await asyncio.sleep(_POLL_SECONDS)
            for number, group in list(self._groups.items()):
                if time.monotonic() > group.deadline:
                    await self._end_hung_group(number, group)

    async def _end_hung_group(self, number: int, group: _WorkerGroup) -> None:
        try:  # the worker's actor has a thread free, which can tell how far the job has come
            unsent, place = await asyncio.wait_for(group.rank_0.execute.remote(_inquire), _INQUIRY_SECONDS)
        except (TimeoutError, RayError, AttributeError):
            unsent, place = None, ""
        if number not in self._groups or time.monotonic() <= group.deadline:  # it has died or recovered meanwhile
            return
        if unsent is not None and group.running:
            self._publish(group.running, unsent)
        cause = f"A worker made no progress for {as_time(self._hang_after)}, which is resources.hang_after{place}"
        self._tracebacks[group.slot] = cause
        self._give_up(number, cause)
        await self._notify()
        ray.kill(group.rank_0)  # the whole slot then starts again


def is_on_least_busy_card(group: _WorkerGroup, groups: Collection[_WorkerGroup]) -> bool:
    """Returns whether no idle group's card runs fewer jobs. A few jobs then never share one card while others idle."""
    jobs = Counter(other.card for other in groups if other.running)
    return all(jobs[group.card] <= jobs[other.card] for other in groups if other.is_ready and not other.running)


def _inquire() -> tuple[JobUpdate | None, str]:
    from raybench.executors.ray.train_worker import progress_of_job  # this runs in the worker

    return progress_of_job()


def _let_write_end() -> None:
    from raybench.executors.ray.train_worker import let_write_end  # this runs in the worker

    let_write_end()


def can_continue_after(update: JobUpdate) -> bool:
    """Returns whether the Tune trial outlives a job that ends with this update, and can carry its next job."""
    return update.work is not None and bool(update.evaluations)


def tune_results(job: Job, update: JobUpdate, earlier_evaluations: int) -> list[dict[str, Any]]:
    """Returns what a Tune trial reports of an update: a result for each evaluation, and then how the job ended."""
    results: list[dict[str, Any]] = []
    for number, evaluation in enumerate(update.evaluations, earlier_evaluations + 1):
        results.append(
            {
                **(evaluation.scores or {job.recipe.objective: math.nan}),
                "train_loss": math.nan if evaluation.train_loss is None else evaluation.train_loss,
                "diverged": evaluation.diverged,
                "step": evaluation.step,
                "timesteps_total": evaluation.step,  # Tune's loggers take this for their axis
                "training_iteration": number,
                "end_of_segment": False,
            }
        )
    if update.last and can_continue_after(update):
        results[-1]["end_of_segment"] = True
    elif update.last:
        results.append({"error": update.failure.traceback if update.failure else update.lost})
    return results
