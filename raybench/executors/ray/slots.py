"""A slot: one long-lived Ray Train worker group. It takes many seconds to start, so it runs job after job."""

import os
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from raybench.executors.base import WORKER_DIED
from raybench.executors.layout import SlotLayout

# Whose Ray this is: one that raybench started, a cluster that it joined, or a connection of the caller's that lives on.
RayOwner = Literal["raybench", "cluster", "caller"]

_TRAIN_SETTINGS = {
    "RAY_TRAIN_ENABLE_CONTROLLER_STRUCTURED_LOGGING": "0",  # each slot's would replace the others'
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",  # a controller has an event loop to itself
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # a process for each slot. A lost job is tried again anyway
}
# A controller asks its workers how they are at this interval, which is also how soon a dead one is noticed. All share
# the broker's process, so with many slots each asks less often.
_HEALTH_CHECK_SECONDS = 0.5
_MOST_HEALTH_CHECKS_A_SECOND = 100
# How long a slot waits for its machine. Ray frees a request when it times out or when the driver disconnects, and a
# caller's connection may live on for days. So there the slot gives up its request at intervals, and then asks again.
_WAIT_SECONDS = 10**7
_CALLERS_WAIT_SECONDS = 30


class NoMachineYet(Exception):
    """The slot has given up its request for a machine. That is no failure."""


class SlotConfig(NamedTuple):
    """What all slots of a run share."""

    layout: SlotLayout
    broker: str  # the name of its actor
    scratch: str  # a folder on the driver's node, which Ray Train demands
    owner: RayOwner


def run_slot(slot: int, config: SlotConfig, on_placement_group: Callable[[Any], None]) -> str | None:
    """Runs a worker group until the broker closes. If the group fails before that, this returns the reason."""
    layout = config.layout
    wait_seconds = _CALLERS_WAIT_SECONDS if config.owner == "caller" else _WAIT_SECONDS
    check_seconds = max(_HEALTH_CHECK_SECONDS, layout.slots * layout.processes / _MOST_HEALTH_CHECKS_A_SECOND)
    os.environ.update(
        _TRAIN_SETTINGS,
        RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S=str(wait_seconds),
        RAY_TRAIN_HEALTH_CHECK_INTERVAL_S=str(check_seconds),
    )
    from ray.train import ControllerError, WorkerGroupError
    from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig

    from raybench.executors.ray import private
    from raybench.executors.ray.backends import TorchConfig, XlaConfig

    has_autoscaler = config.owner != "raybench"
    trainer_class = private.lean_trainer(has_autoscaler=has_autoscaler, on_placement_group=on_placement_group)
    trainer = trainer_class(
        _train_loop_per_worker,
        train_loop_config={"broker": config.broker, "slot": slot},
        backend_config=XlaConfig() if layout.device == "tpu" else TorchConfig(cuda=layout.device == "cuda"),
        scaling_config=ScalingConfig(
            num_workers=layout.processes,
            use_gpu=layout.device == "cuda",
            use_tpu=layout.device == "tpu",
            resources_per_worker=layout.request,
        ),
        run_config=RunConfig(
            name=f"slot-{slot}",
            storage_path=config.scratch,
            failure_config=FailureConfig(max_failures=0, controller_failure_limit=0),  # the broker restarts it
        ),
    )
    try:
        trainer.fit()
    except WorkerGroupError:  # a worker that raises has told the broker why
        return WORKER_DIED
    except ControllerError as error:
        if private.is_start_timeout(error.controller_failure):
            raise NoMachineYet from None
        raise
    return None


def _train_loop_per_worker(config: dict[str, Any]) -> None:
    from raybench.executors.ray.train_worker import run_worker  # the broker loads this module, and needs no more

    run_worker(config["broker"], config["slot"])
