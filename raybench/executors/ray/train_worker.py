"""What every Train worker runs. The first of a slot speaks to the broker for all."""

import os
import socket
import threading
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import ray
import ray.train

from raybench.corpora.dataset import Dataset
from raybench.errors import BadSpec, place_in_own_code
from raybench.executors.layout import SlotLayout
from raybench.executors.ray.broker import Dismissed
from raybench.executors.ray.file_transfer import FileClient
from raybench.optimizers.registry import OWN
from raybench.results.folder import JOURNAL
from raybench.spec.resources import Resources
from raybench.storage.inputs import FetchedInputs, InputFiles, Inputs
from raybench.storage.stores import FileAccess, FileStore
from raybench.training.jobs import JobUpdate, Reply

_UNSENT: dict[int, Callable[[], JobUpdate | None]] = {}  # by the thread that serves jobs. A process has one


@dataclass(frozen=True)
class WorkerConfig:
    """All that a worker is told when it starts."""

    layout: SlotLayout
    resources: Resources
    datasets: Mapping[str, Dataset]  # by fingerprint
    optimizers: bytes  # the user's own, with their code
    checkpoints: FileStore
    copy: FileStore | None  # of the results folder, if there is storage. The checkpoints are then within it
    home: str  # the driver's node
    parcels: Mapping[str, InputFiles]
    porter: Any | None  # none on a Ray of our own, which has one node


def serve(config: dict[str, Any]) -> None:
    try:
        broker: Any = ray.get_actor(config["broker"])
    except ValueError:  # the run ended while this slot waited for its machine
        return
    try:
        _serve(broker, config["slot"], ray.get(ray.get(broker.briefing.remote())[0]))
    except Dismissed:
        if ray.get(broker.why_closed.remote()) is None:
            raise  # so that the slot starts again
    except BadSpec as error:
        ray.get(broker.close.remote(f"on {socket.gethostname()}, {str(error).removesuffix('.')}"))
    except (Exception, SystemExit) as error:
        ray.get(broker.blame.remote(config["slot"], traceback.format_exc()))
        raise RuntimeError("this slot must start again") from error  # Ray Train would take an exit for a normal end


def whereabouts() -> tuple[JobUpdate | None, str]:
    """What this process's worker has not yet reported, and where it is in the user's code."""
    for thread, unsent in _UNSENT.items():
        return unsent(), place_in_own_code(thread)
    return None, ""


def _serve(broker: Any, slot: int, briefing: WorkerConfig) -> None:
    train, runtime = ray.train.get_context(), ray.get_runtime_context()
    if not train.get_world_rank():
        ray.get(broker.arrive.remote(slot, runtime.current_actor))

    import torch

    from raybench.training.accelerators import open_accelerator
    from raybench.training.worker import Worker

    os.environ["PYTHONBREAKPOINT"] = "0"  # at a forgotten one, Ray would wait for a debugger that nobody knows of
    OWN.update(ray.cloudpickle.loads(briefing.optimizers))
    torch.set_num_threads(briefing.layout.threads)
    accelerator = open_accelerator(
        briefing.layout.device, briefing.resources, train.get_world_rank(), train.get_world_size()
    )
    node = runtime.get_node_id()
    worker = Worker(accelerator, *_files(briefing, node), briefing.resources.checkpoint_every, slot, node[:8])
    _UNSENT[threading.get_ident()] = worker.unsent

    if accelerator.rank:
        while True:
            if job := accelerator.gather(None)[0]:
                worker.serve(job, lambda update: Reply())

    def send(update: JobUpdate) -> Reply:
        reply: Reply = ray.get(broker.post.remote(shift, update))
        return reply

    shift = ray.get(broker.enrol.remote(slot, runtime.current_actor))
    while True:
        if job := accelerator.gather(ray.get(broker.take.remote(shift)))[0]:
            worker.serve(job, send)


def _files(briefing: WorkerConfig, node: str) -> tuple[Inputs, FileAccess]:
    if briefing.porter is None:
        return Inputs(briefing.datasets), briefing.checkpoints
    relay, at_home = FileClient(briefing.porter), node == briefing.home
    inputs = FetchedInputs(briefing.datasets, {} if at_home else briefing.parcels, relay)
    if briefing.copy is None:
        return inputs, briefing.checkpoints if at_home else relay
    if not briefing.copy.size(JOURNAL):  # an error may pass, so it counts only as one false start
        raise BadSpec("resources.storage", "this node doesn't find the run there. Give every node access, or unset it.")
    return inputs, briefing.checkpoints
