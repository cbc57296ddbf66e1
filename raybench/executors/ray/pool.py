"""The driver's end of the pool of warm workers. It fetches jobs from the source, and hands their updates back."""

import itertools
import logging
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from raybench.errors import RaybenchError, reason_in
from raybench.executors.base import JobSource, RunContext
from raybench.executors.layout import Machine
from raybench.executors.ray import nodes
from raybench.executors.ray.broker import Broker, BrokerStatus, SubmittedJob
from raybench.executors.ray.file_transfer import on_this_node, pickled_own_code, start_file_server
from raybench.executors.ray.logs import StartupMonitor
from raybench.executors.ray.slots import RayOwner, SlotConfig
from raybench.executors.ray.train_worker import WorkerConfig
from raybench.storage import inputs
from raybench.storage.stores import Directory
from raybench.training.jobs import LAST_WRITE_SECONDS, Job, JobUpdate

CLOSING_SECONDS = 3
RESIZE_EVERY_SECONDS = 1
REMIND_EVERY_SECONDS = 120  # of slots that are still not ready

log = logging.getLogger(__name__)


class WorkerPool:
    """Keeps one more job out than there are slots, so that a slot that finishes finds another at once.

    A final or a baseline goes straight to the broker. A trial's job waits in `for_tune` until a Tune trial carries it.
    """

    def __init__(
        self, source: JobSource, context: RunContext, startup: StartupMonitor, wanted_slots: Callable[[], int]
    ) -> None:
        """`wanted_slots` gives the number of slots to ask for now, which on a cluster may grow."""
        self.name = f"raybench-{uuid.uuid4().hex}"
        self.source = source
        self.for_tune: deque[Job] = deque()
        self.capacity = 1  # the most jobs that are out at once
        self.on_job_end: Callable[[SubmittedJob, JobUpdate], None] = lambda submitted, update: None
        self.broker: Any = None
        self._context = context
        self._startup = startup
        self._wanted_slots = wanted_slots
        self._on_cluster = False
        self._submitted: dict[int, SubmittedJob] = {}
        self._placement_groups: list[Any] = []  # all that the slots have asked for
        self._job_ids = itertools.count()
        self._next_status: Any = None  # a reference to the answer of the broker's `poll`
        self._pausing = False
        self._has_heard = False  # from any worker
        self._slots = 0
        self._resized_at = -float("inf")
        self._last_notice = (0, False)  # the slots that were ready, and whether machines were missing
        self._noticed_at = time.monotonic()

    @contextmanager
    def running(self, owner: RayOwner, scratch: Path) -> Iterator[None]:
        """Starts the broker and the slots, and waits for neither."""
        context = self._context
        self._on_cluster = owner != "raybench"
        config = self._worker_config(scratch)
        slot_config = SlotConfig(context.layout, self.name, str(scratch), owner)
        # Every waiting worker and Tune trial holds one of its calls open.
        options = {"name": self.name, "max_concurrency": 100_000, **on_this_node()}
        broker_class: Any = ray.remote(Broker).options(**options)
        self.broker = broker_class.remote([ray.put(config)], slot_config, context.resources.hang_after)
        try:
            self._resize(ready_slots=0)
            self._next_status = self.broker.poll.remote()
            self._fetch_jobs()
            yield
        except KeyboardInterrupt:
            if self._has_heard:  # a second Ctrl-C ends this wait
                with suppress(RayError):
                    ray.get(self.broker.let_writes_end.remote(), timeout=LAST_WRITE_SECONDS)
            raise
        finally:
            self.close()
            if self._on_cluster:  # it lives on, so the slots should free their resources
                with suppress(RayError):
                    ray.get(self.broker.wait_for_slots_to_end.remote(), timeout=CLOSING_SECONDS)
            if owner == "caller":
                self.broker.exit_after_slots.remote()
            elif owner == "cluster":
                self._collect_placement_groups()
                ray.kill(self.broker)  # which ends the workers that it owns
                self._free_resources()
            if config.file_server:
                ray.kill(config.file_server)

    def _collect_placement_groups(self) -> None:
        """A slot may have started again since the last status. Its part of a card would block the run's next pool."""
        unread = [status for status in (self._next_status, self.broker.poll.remote()) if status is not None]
        with suppress(RayError):
            for status in ray.get(unread, timeout=CLOSING_SECONDS):
                self._placement_groups += status.placement_groups

    def _free_resources(self) -> None:
        """Does for a broker that has died what it can't. Ray would hold the resources until the driver disconnects."""
        for group in self._placement_groups:
            with suppress(RayError):
                ray.util.remove_placement_group(group)
        self._placement_groups.clear()

    def _worker_config(self, scratch: Path) -> WorkerConfig:
        context = self._context
        input_files = {}
        file_server = None
        if self._on_cluster:
            input_files = inputs.input_files(context.recipes)
            paths = inputs.corpus_files(context.datasets.values()) | inputs.served_paths(input_files.values())
            checkpoints = context.checkpoints.root if isinstance(context.checkpoints, Directory) else scratch
            file_server = start_file_server(paths, checkpoints)
        return WorkerConfig(
            layout=context.layout,
            resources=context.resources,
            datasets=context.datasets,
            own_code=pickled_own_code(context.optimizers, context.recipes),
            checkpoints=context.checkpoints,
            storage=context.storage,
            driver_node=ray.get_runtime_context().get_node_id(),
            input_files=input_files,
            file_server=file_server,
        )

    @property
    def finished(self) -> bool:
        """Whether no job is out. The source then has no more, or the deadline has passed."""
        return not (self._submitted or self.for_tune)

    def submit(self, job: Job, tune_trial: str | None = None) -> None:
        submitted = SubmittedJob(next(self._job_ids), job, tune_trial)
        self._submitted[submitted.id] = submitted
        self.broker.submit.remote(submitted)

    def close(self) -> None:
        """Ends every call that waits in the broker."""
        self.broker.close.remote("the run has ended")

    def process_updates(self, timeout: float = 0) -> None:
        """Hands the source the updates that arrive within `timeout` seconds, and fetches jobs for the freed slots."""
        problem = self._startup.problem()
        if problem:
            raise RaybenchError(f"the run stopped: {problem}")
        if not self._pausing and (time.monotonic() > self._context.deadline or self._context.must_pause()):
            self._pause()
        status = self._status(timeout)
        if status is None:
            return
        for job_id, update in status.updates:
            self._has_heard = True
            submitted = self._submitted.pop(job_id) if update.last else self._submitted[job_id]
            has_room = self.source.receive(submitted.job, update)
            if update.asks_to_save:
                self.broker.reply.remote(job_id, has_room)
            if update.last:
                self.on_job_end(submitted, update)
        if status.closed_because:
            raise RaybenchError(f"the run stopped: {status.closed_because.strip()}. The same command resumes it.")
        self._resize(status.ready_slots)
        self._fetch_jobs()

    def _status(self, timeout: float) -> BrokerStatus | None:
        arrived, _ = ray.wait([self._next_status], timeout=timeout)
        if not arrived:
            return None
        try:
            status: BrokerStatus = ray.get(self._next_status)
        except RayError as error:
            self._free_resources()
            cause = f"the pool's broker died or could not start: {reason_in(str(error))}"
            raise RaybenchError(f"the run stopped: {cause}. The same command resumes it.") from None
        self._next_status = self.broker.poll.remote()
        self._placement_groups += status.placement_groups
        return status

    def _fetch_jobs(self) -> None:
        while not self._pausing and len(self._submitted) + len(self.for_tune) < self.capacity:
            job = self.source.next_job()
            if job is None:
                return
            if job.trial:
                self.for_tune.append(job)
            else:
                self.submit(job)

    def _pause(self) -> None:
        self._pausing = True
        self.broker.pause.remote()
        while self.for_tune:
            self.source.receive(self.for_tune.popleft(), JobUpdate(last=True))

    def _resize(self, ready_slots: int) -> None:
        """Asks for more slots if the cluster can now hold them, and says how many are ready."""
        if time.monotonic() - self._resized_at < RESIZE_EVERY_SECONDS:
            return
        self._resized_at = time.monotonic()
        wanted = self._wanted_slots()
        if wanted > self._slots:
            self._slots = wanted
            self.broker.grow.remote(wanted)
        self._startup.note_ready(ready_slots, self._slots)
        fitting = self._slots
        if self._on_cluster:
            fitting = min(fitting, self._context.layout.room(nodes.present()))
            self._log_readiness(ready_slots, lacks_machines=fitting < self._slots)
        self.capacity = max(self.capacity, fitting + 1)

    def _log_readiness(self, ready: int, *, lacks_machines: bool) -> None:
        is_unchanged = (ready, lacks_machines) == self._last_notice
        is_reminder = ready < self._slots and time.monotonic() - self._noticed_at > REMIND_EVERY_SECONDS
        if is_unchanged and not is_reminder:
            return
        count = f"{ready} of {self._slots} slots {'is' if ready == 1 else 'are'} ready"
        if ready < self._slots and (lacks_machines or is_unchanged):
            layout = self._context.layout
            cluster = Machine("the cluster now", nodes.present())
            available = ray.available_resources()
            free = ", ".join(f"{available.get(name, 0):g} {name}" for name in layout.request)
            each = replace(layout, slots=1).needs
            log.info("Waiting for machines: %s. Each needs %s, and %s (free: %s).", count, each, cluster, free)
        elif ready != self._last_notice[0]:
            log.info("%s.", count)
        self._last_notice = (ready, lacks_machines)
        self._noticed_at = time.monotonic()
