"""Ray Train's back end for CPUs and GPUs: how a slot's workers find each other.

Ray's own imports torch in every slot's controller, which costs the head seconds and hundreds of megabytes for each.
"""

import os
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray._common.network_utils import build_address  # type: ignore[attr-defined]
from ray.train._internal.utils import get_address_and_port
from ray.train.backend import Backend, BackendConfig


@dataclass
class TorchGroup(BackendConfig):
    cuda: bool = False

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class _Backend(Backend):
    share_cuda_visible_devices = True  # NCCL's fast paths need each worker to see its neighbours' cards

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        # Torch's TCP store listens on every interface, and asks the DNS for each peer's name, even on loopback.
        # So workers that are all on one node meet through a file.
        meeting = None
        if len({worker.metadata.node_id for worker in worker_group.get_workers()}) > 1:
            meeting = f"tcp://{build_address(*worker_group.execute_single(0, get_address_and_port))}"
        worker_group.execute(_join, backend_config.cuda, meeting, f"raybench-{uuid.uuid4().hex}")


def _interface_of(address: str) -> str:
    import psutil

    return next((name for name, held in psutil.net_if_addrs().items() if any(a.address == address for a in held)), "")


def _join(cuda: bool, meeting: str | None, file: str) -> None:
    import ray.train
    import torch
    from torch import distributed

    if cuda:
        [card] = ray.get_runtime_context().get_accelerator_ids()["GPU"]
        torch.cuda.set_device(os.environ["CUDA_VISIBLE_DEVICES"].split(",").index(card))
    context = ray.train.get_context()
    if (size := context.get_world_size()) > 1:
        if meeting:  # gloo would offer the address that the host's name has, which is often on loopback
            os.environ.setdefault("GLOO_SOCKET_IFNAME", _interface_of(ray.util.get_node_ip_address()))
        meeting = meeting or f"file://{Path(tempfile.gettempdir()) / file}"
        distributed.init_process_group(
            "nccl" if cuda else "gloo", meeting, world_size=size, rank=context.get_world_rank()
        )
