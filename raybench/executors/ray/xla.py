"""Ray Train's back end for torch-xla. Ray's own are for AWS Neuron, and for the package `torch_tpu`.

A slot is one process, with one chip or several of a host, so there is no process group to join. What is left to do is
to tell the TPU's runtime which chips are the process's own, before anything loads it.
"""

import os
from dataclasses import dataclass
from typing import Any

import ray
from ray.train.backend import Backend, BackendConfig

from raybench.training.tpu_chips import environment_for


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
