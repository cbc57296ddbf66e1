"""Ray Train's back ends: what a slot's workers do before the training function starts.

Ray's own for torch imports it in every slot's controller, which costs the head seconds and hundreds of megabytes each.
Its back ends for XLA are for AWS Neuron and for the package `torch_tpu`, and not for torch-xla.
"""

import os
import socket
import tempfile
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend, BackendConfig


@dataclass
class TorchConfig(BackendConfig):
    """Joins the workers in a torch process group, on CPUs or GPUs."""

    cuda: bool = False

    @property
    def backend_cls(self) -> type[Backend]:
        return _TorchBackend


class _TorchBackend(Backend):
    share_cuda_visible_devices = True  # NCCL's fast paths need each worker to see its neighbours' cards

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        # Torch's TCP store listens on every interface, and asks the DNS for each peer's name, even on loopback.
        # So workers that are all on one node meet through a file.
        store_address = None
        if len(set(worker_group.execute(_node_id))) > 1:
            store_address = worker_group.execute_single(0, _free_address)
        worker_group.execute(_join_process_group, backend_config.cuda, store_address, f"raybench-{uuid.uuid4().hex}")


def _node_id() -> str:
    return str(ray.get_runtime_context().get_node_id())


def _free_address() -> str:
    host = ray.util.get_node_ip_address()
    is_ipv6 = ":" in host
    with socket.create_server((host, 0), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET) as server:
        port = server.getsockname()[1]
    return f"tcp://[{host}]:{port}" if is_ipv6 else f"tcp://{host}:{port}"


def _join_process_group(cuda: bool, store_address: str | None, store_file: str) -> None:
    import torch

    if cuda:
        [card] = ray.get_runtime_context().get_accelerator_ids()["GPU"]
        torch.cuda.set_device(os.environ["CUDA_VISIBLE_DEVICES"].split(",").index(card))
    context = ray.train.get_context()
    if context.get_world_size() == 1:
        return
    if store_address:  # gloo would offer the address that the host's name has, which is often on loopback
        os.environ.setdefault("GLOO_SOCKET_IFNAME", _interface_of(ray.util.get_node_ip_address()))
    torch.distributed.init_process_group(
        "nccl" if cuda else "gloo",
        store_address or f"file://{Path(tempfile.gettempdir()) / store_file}",
        world_size=context.get_world_size(),
        rank=context.get_world_rank(),
    )


def _interface_of(address: str) -> str:
    import psutil

    for name, addresses in psutil.net_if_addrs().items():
        if any(one.address == address for one in addresses):
            return name
    return ""


@dataclass
class XlaConfig(BackendConfig):
    """Tells the TPU's runtime which chips are a worker's own, before anything loads it.

    A slot is one process, with one chip or several of a host, so there is no process group to join.
    """

    @property
    def backend_cls(self) -> type[Backend]:
        return _XlaBackend


class _XlaBackend(Backend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(take_chips)


def take_chips() -> None:
    """Limits this process to the TPU chips that Ray has given it."""
    from raybench.training.tpu_chips import environment_for

    os.environ.setdefault("PJRT_DEVICE", "TPU")  # or else a broken TPU would silently give way to the CPU
    chips = sorted(map(int, ray.get_runtime_context().get_accelerator_ids()["TPU"]))
    os.environ.update(environment_for(chips))
