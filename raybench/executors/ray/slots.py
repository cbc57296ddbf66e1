"""A slot: one long-lived Ray Train worker group. It takes many seconds to start, so it serves job after job."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.train.v2._internal.exceptions import UserExceptionWithTraceback, WorkerGroupStartupFailedError
from ray.train.v2._internal.execution.callback import WorkerGroupCallback
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from raybench.executors.layout import SlotLayout
from raybench.executors.ray.backend import TorchGroup
from raybench.executors.ray.xla import XlaConfig

SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # also how long the end of a run waits for its workers
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # a process for each slot; a lost job is tried again anyway
}


def keep_slot(slot: int, layout: SlotLayout, broker: str, scratch: Path, *, may_grow: bool) -> None:
    """Returns when the broker closes. Until then, Ray Train replaces the workers whenever one is lost.

    `may_grow` says whether there may be an autoscaler to ask for machines.
    """
    (_LeanTrainer if may_grow else _LocalTrainer)(
        _serve,
        train_loop_config={"broker": broker, "slot": slot},
        backend_config=XlaConfig() if layout.device == "tpu" else TorchGroup(cuda=layout.device == "cuda"),
        scaling_config=ScalingConfig(
            num_workers=layout.processes,
            use_gpu=layout.device == "cuda",
            use_tpu=layout.device == "tpu",
            resources_per_worker=layout.request,
        ),
        run_config=RunConfig(  # type: ignore[arg-type]
            name=f"slot-{slot}",
            storage_path=str(scratch),  # only the controller uses it, on the driver's node
            failure_config=FailureConfig(max_failures=-1),  # the broker counts those that matter
            callbacks=[_Lookout(broker, slot)],  # type: ignore[list-item]
        ),
    ).fit()


def _serve(config: dict[str, Any]) -> None:
    from raybench.executors.ray.train_worker import (
        serve,  # the controller loads this module too, and needs none of that
    )

    serve(config)


class _LeanTrainer(DataParallelTrainer):
    """Starts two processes fewer, each of which costs a slot seconds of imports.

    Ray Data isn't used, and the placement group is freed when the driver disconnects in any case.
    """

    def _create_default_callbacks(self) -> list[Any]:
        unused = ("DatasetsCallback", "PlacementGroupCleanerCallback")
        return [callback for callback in super()._create_default_callbacks() if type(callback).__name__ not in unused]


class _LocalTrainer(_LeanTrainer):
    """Nor does it wait for the process that talks to an autoscaler."""

    def _initialize_and_run_controller(self, **options: Any) -> Any:
        options["scaling_policy"] = _AsksForNothing(self.scaling_config)  # type: ignore[arg-type]
        return super()._initialize_and_run_controller(**options)


class _AsksForNothing(FixedScalingPolicy):
    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass


class _Lookout(WorkerGroupCallback):
    """Tells the broker of a loss at once. The slot itself may never come back, as when its machine is gone."""

    def __init__(self, broker: str, slot: int) -> None:
        self._broker, self._slot = broker, slot

    def _tell(self, cause: str) -> None:
        with suppress(ValueError, RayError):  # the run has ended
            ray.get(ray.get_actor(self._broker).lose.remote(self._slot, cause))

    @contextmanager
    def on_worker_group_start(self) -> Iterator[None]:
        broker: Any = ray.get_actor(self._broker)
        if reason := ray.get(broker.why_closed.remote()):
            raise RuntimeError(reason)  # or the controller would ask for machines for ever
        try:
            yield
        except WorkerGroupStartupFailedError as error:
            self._tell(str(error))
            raise

    def before_worker_group_shutdown(self, worker_group: Any) -> None:
        status = worker_group.get_latest_poll_status()
        errors = [worker.error for worker in status.worker_statuses.values()] if status else []
        raised = [error for error in errors if isinstance(error, UserExceptionWithTraceback)]
        self._tell(str(raised[0]) if raised else "A worker died, with its machine or perhaps for want of memory")
