"""What every Ray Train worker runs. Rank 0 of a slot speaks to the broker for all its ranks."""

import os
import socket
import threading
import traceback
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ray
import ray.train

from raybench.corpora.dataset import Dataset
from raybench.errors import BadSpec, place_in_own_code
from raybench.executors.layout import SlotLayout
from raybench.executors.ray.broker import WorkerDismissed
from raybench.executors.ray.file_transfer import FileClient, register_own_code
from raybench.executors.ray.worker_warnings import WorkerWarnings
from raybench.patching import fewer_collections
from raybench.results.folder import JOURNAL
from raybench.spec.resources import Resources
from raybench.storage.inputs import FetchedInputs, InputFiles, Inputs
from raybench.storage.stores import FileAccess, FileStore
from raybench.training.jobs import JobUpdate, Reply

if TYPE_CHECKING:
    from raybench.training.worker import Worker

_WORKERS: dict[int, "Worker"] = {}  # by the thread that runs its jobs. A process has one at most


@dataclass(frozen=True)
class WorkerConfig:
    """All that a worker is told when it starts."""

    layout: SlotLayout
    resources: Resources
    datasets: Mapping[str, Dataset]  # by fingerprint
    own_code: bytes  # the user's optimizers and metrics, pickled with their code
    checkpoints: FileStore
    storage: FileStore | None  # the results folder's copy. If there is one, the checkpoints are within it
    driver_node: str
    input_files: Mapping[str, InputFiles]
    file_server: Any | None  # None on a Ray of raybench's own, which has one node


def run_worker(broker_name: str, slot: int) -> None:
    """Runs jobs until the broker closes."""
    try:
        broker: Any = ray.get_actor(broker_name)
    except ValueError:  # the run ended while this slot waited for its machine
        return
    try:
        [config] = ray.get(broker.worker_config.remote())
        _run_jobs(broker, slot, ray.get(config))
    except WorkerDismissed:
        if ray.train.get_context().get_world_size() > 1:
            raise  # so that Ray Train ends the other ranks, which wait for this one
    except BadSpec as error:
        ray.get(broker.close.remote(f"on {socket.gethostname()}, {str(error).removesuffix('.')}"))
    except (Exception, SystemExit) as error:
        ray.get(broker.report_error.remote(slot, traceback.format_exc()))
        raise RuntimeError("this slot must start again") from error  # Ray Train would take an exit for a normal end


def progress_of_job() -> tuple[JobUpdate | None, str]:
    """Returns what this process's worker has not yet sent, and where it is in the user's code."""
    for thread, worker in _WORKERS.items():
        return worker.unsent_update(), place_in_own_code(thread)
    return None, ""


def let_write_end() -> None:
    """Waits for the checkpoint that this process's worker is writing."""
    for worker in _WORKERS.values():
        worker.let_write_end()


def _run_jobs(broker: Any, slot: int, config: WorkerConfig) -> None:
    rank = ray.train.get_context().get_world_rank()
    runtime = ray.get_runtime_context()
    node = runtime.get_node_id()
    card = f"{node} {ray.get_gpu_ids()}"
    group = ray.get(broker.register.remote(slot, runtime.current_actor, card)) if rank == 0 else None

    with fewer_collections():
        import torch

        from raybench.training.accelerators import open_accelerator
        from raybench.training.accelerators.card import Card
        from raybench.training.worker import Worker

        torch.optim.SGD([torch.zeros(1)])  # the first optimizer imports torch's compiler, which takes as long again

    os.environ["PYTHONBREAKPOINT"] = "0"  # at a forgotten one, Ray would wait for a debugger that nobody knows of
    register_own_code(config.own_code)
    torch.set_num_threads(config.layout.threads)
    accelerator = open_accelerator(config.layout.device, config.resources, rank, config.layout.processes)
    accelerator.processes_on_host = config.layout.slots * config.layout.processes
    inputs, checkpoints = _files_on(node, config)
    shares_by_choice = config.layout.shares_cards_by_choice(config.resources)
    if shares_by_choice:
        Card().keep_to_part(config.layout.slots_per_gpu)
    is_crowded = Card().has_run_out_of_memory if shares_by_choice else lambda: False
    worker = Worker(accelerator, inputs, checkpoints, config.resources.checkpoint_every, slot, node[:8], is_crowded)
    _WORKERS[threading.get_ident()] = worker

    warnings = WorkerWarnings()

    def send(update: JobUpdate) -> Reply:
        if rank > 0:
            return Reply()
        warnings.move_to(update)
        reply: Reply = ray.get(broker.post.remote(group, update))
        return reply

    with warnings.collecting() if rank == 0 else nullcontext():
        while True:
            taken = ray.get(broker.take.remote(group)) if rank == 0 else None
            job = accelerator.all_gather(taken)[0]
            if job is not None:
                worker.run(job, send)


def _files_on(node: str, config: WorkerConfig) -> tuple[Inputs, FileAccess]:
    """Returns how a worker on this node reads its inputs, and where it keeps checkpoints."""
    if config.file_server is None:
        return Inputs(config.datasets), config.checkpoints
    driver = FileClient(config.file_server)
    is_drivers_node = node == config.driver_node
    inputs = FetchedInputs(config.datasets, {} if is_drivers_node else config.input_files, driver)
    if config.storage is None:
        return inputs, config.checkpoints if is_drivers_node else driver
    if not config.storage.size(JOURNAL):  # an error may pass, so it counts only as one failed start
        raise BadSpec("resources.storage", "this node doesn't find the run there. Give every node access, or unset it.")
    return inputs, config.checkpoints
