"""How a slot's workers find each other."""

import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ray.train.torch import config as ray_torch


@dataclass
class FileRendezvous(ray_torch.TorchConfig):
    """Workers meet through a file in `folder`.

    Ray's default, torch's TCP store, listens on every interface and asks the DNS for the name of each peer,
    even a lone worker's own loopback address.
    """

    folder: str = ""

    @property
    def backend_cls(self) -> type["_Backend"]:
        return _Backend


class _Backend(ray_torch._TorchBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        if len(worker_group) > 1:
            meeting = Path(backend_config.folder) / f"rendezvous-{uuid.uuid4().hex}"  # a new one at each restart
            worker_group.execute(_join, backend_config.backend, meeting)


def _join(backend: str, meeting: Path) -> None:
    import ray.train
    from torch import distributed

    context = ray.train.get_context()
    rank, size = context.get_world_rank(), context.get_world_size()
    store = distributed.FileStore(str(meeting), size)  # type: ignore[attr-defined]
    distributed.init_process_group(backend, rank=rank, world_size=size, store=store)
