"""Ray Train's back end for torch-xla. Ray's own are for AWS Neuron, and for the package `torch_tpu`.

A slot is one process, with one chip or several of a host, so there is no process group to join. What is left to do is
to tell the TPU's runtime which chips are the process's own, before anything loads it.
"""

import os
from dataclasses import dataclass
from typing import Any

import ray
from ray.train.backend import Backend, BackendConfig

_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}  # how that many chips lie on their board
_FIRST_PORT = 8476
_FIRST_METRICS_PORT = 8431


@dataclass
class XlaConfig(BackendConfig):
    """For `ScalingConfig(num_workers=1, use_tpu=True, resources_per_worker={"TPU": chips})`."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _Backend


class _Backend(Backend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(take_chips)


def take_chips() -> None:
    os.environ.setdefault("PJRT_DEVICE", "TPU")  # or else a broken TPU would silently give way to the CPU
    os.environ.update(environment_for(sorted(map(int, ray.get_runtime_context().get_accelerator_ids()["TPU"]))))


def environment_for(chips: list[int]) -> dict[str, str]:
    """Makes these chips a TPU of their own, which waits for no other process and no other host of a pod."""
    port, bounds = _FIRST_PORT + chips[0], _BOUNDS[len(chips)]
    return {
        "TPU_VISIBLE_CHIPS": ",".join(map(str, chips)),
        # The bounds have an older name, which Ray and GKE set, and a newer one. They must not disagree.
        "TPU_CHIPS_PER_HOST_BOUNDS": bounds,
        "TPU_CHIPS_PER_PROCESS_BOUNDS": bounds,
        "TPU_HOST_BOUNDS": "1,1,1",
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "CLOUD_TPU_TASK_ID": "0",
        "TPU_WORKER_ID": "0",
        "TPU_WORKER_HOSTNAMES": "localhost",
        # The processes of a host each need ports of their own, and must do without the runtime's lock file.
        "TPU_PROCESS_ADDRESSES": f"localhost:{port}",
        "TPU_PROCESS_PORT": str(port),
        "TPU_RUNTIME_METRICS_PORTS": ",".join(str(_FIRST_METRICS_PORT + chip) for chip in chips),
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }
