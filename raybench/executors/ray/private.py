"""Every use of Ray's private interfaces. None has a public equivalent. See tests/cluster/test_ray_private.py."""

import asyncio
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ray.job_config import JobConfig

from raybench.patching import replaced


@contextmanager
def settings_read_anew() -> Iterator[None]:
    """Makes a Ray that is already imported heed two variables that it reads only once: loopback, and its token."""
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    AuthenticationTokenLoader.instance().reset_cache()
    try:
        with replaced(ray_constants, "ENABLE_RAY_CLUSTER", False):
            yield
    finally:
        AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def quoting_for_a_shell() -> Iterator[None]:
    """Ray quotes its raylet's commands for Windows, and the raylet then takes a path's apostrophe for a quote."""
    with replaced(subprocess, "list2cmdline", shlex.join):
        yield


class JobConfigWithDriversPath(JobConfig):
    """Lets workers import only from where the driver can. Ray adds the current directory, which may be anybody's."""

    def _serialize(self) -> Any:
        own = {str(Path(entry).absolute()) for entry in sys.path}
        self._py_driver_sys_path = [entry for entry in self._py_driver_sys_path if entry in own]
        return super()._serialize()


@contextmanager
def worker_output_to(receive: Callable[[str, list[str]], None]) -> Iterator[None]:
    """Passes what Ray's processes print to a function, as their name and lines. Enter it before `ray.init`."""
    from ray._private import worker

    def forward(output: dict[str, Any], ignore_prefix: bool) -> None:
        receive(str(output.get("pid")), output["lines"])

    with replaced(worker, "print_to_stdstream", forward):
        yield


def free_resources_by_node() -> dict[str, dict[str, float]]:
    """Returns what is free on each node, by its id. `ray.available_resources` gives only the sum."""
    from ray._private.state import available_resources_per_node

    return dict(available_resources_per_node())


def is_start_timeout(error: Exception) -> bool:
    """Returns whether a Train controller failed only because its workers' resources didn't come in time."""
    from ray.train.v2._internal.exceptions import WorkerGroupStartupTimeoutError

    return isinstance(error, WorkerGroupStartupTimeoutError)


def lean_trainer(*, has_autoscaler: bool, on_placement_group: Callable[[Any], None]) -> Any:
    """Returns a `DataParallelTrainer` that starts no process but its workers. Use it only in an actor of raybench's.

    Ray's own starts four more on the caller's node. Here the controller runs in the thread that calls `fit`. Ray Data
    isn't used, and neither are `ray.train.report` and its barrier, which need the synchronization actor. The placement
    group goes to `on_placement_group`, in place of an actor that would remove it if this process died.
    """
    from ray.train.v2._internal.execution.controller import TrainController
    from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
    from ray.train.v2._internal.execution.worker_group import state, worker_group
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    no_actor = SimpleNamespace(options=lambda **_: SimpleNamespace(remote=lambda **_: "no synchronization actor"))
    vars(worker_group)["SynchronizationActor"] = no_actor
    vars(state)["_shutdown_sync_actor"] = lambda actor: None

    class WithoutRequests(FixedScalingPolicy):
        def after_controller_start(self, train_run_context: Any) -> None:
            pass

        def _maybe_send_resource_request(self) -> None:
            pass

    class ReportingWorkerGroup(worker_group.WorkerGroup):
        def _create_placement_group(self, *arguments: Any, **options: Any) -> Any:
            handle = super()._create_placement_group(*arguments, **options)
            on_placement_group(handle.placement_group)
            return handle

    class Controller(TrainController):
        worker_group_cls = ReportingWorkerGroup

    class LeanTrainer(DataParallelTrainer):
        def _create_default_callbacks(self) -> list[Any]:
            unused = ("DatasetsCallback", "PlacementGroupCleanerCallback")
            return [one for one in super()._create_default_callbacks() if type(one).__name__ not in unused]

        def _initialize_and_run_controller(self, **options: Any) -> Any:
            if not has_autoscaler:
                options["scaling_policy"] = WithoutRequests(self.scaling_config)  # type: ignore[arg-type]
            return asyncio.run(control(options))

    async def control(options: dict[str, Any]) -> Any:
        controller = Controller(**options)
        await controller.run()
        return controller.get_result()

    return LeanTrainer
