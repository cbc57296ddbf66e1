"""Joins the Ray cluster that this runs on, or starts a local Ray that talks to nothing but loopback."""

import os
import secrets
import shlex
import signal
import site
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray
from ray._private import auto_init_hook, ray_constants, services, state, utils, worker
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]
from ray.exceptions import RayError
from ray.job_config import JobConfig

from raybench.errors import BadInput, RaybenchError, first_line
from raybench.executors.layout import Node
from raybench.executors.ray import orphans
from raybench.executors.ray.logs import log
from raybench.patching import environment, replaced

POOL_THREAD = "raybench-pool"  # the name of each
ENDING_SECONDS = 3
LONGEST_TEMP_DIR = 35  # bytes. Ray adds up to 68 for a socket, whose path may have 103 on macOS and 107 on Linux


def find_cluster() -> str | None:
    """The address of a cluster that this process is in, was pointed at, or runs on."""
    if ray.is_initialized():
        return str(ray.get_runtime_context().gcs_address)
    if address := os.environ.get("RAY_ADDRESS"):
        if address == "local":
            return None
        if address.startswith(("ray://", "http")):
            raise BadInput(
                f"RAY_ADDRESS={address}: raybench has to run on one of the cluster's nodes. "
                "Use `ray submit` or `ray job submit`, or set RAY_ADDRESS=local to run here."
            )
        if not _answers(address):
            raise BadInput(f"no Ray cluster answers at RAY_ADDRESS={address}. Start it, or unset the variable.")
        return address
    address = services.find_bootstrap_address(None)  # left by `ray start`, perhaps long ago
    return address if address and _answers(address) else None


def _answers(address: str) -> bool:
    """Ray itself would retry a dead address for minutes."""
    if address == "auto":
        return bool(services.find_gcs_addresses() or services.find_bootstrap_address(None))
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError):
        return False
    return True


class _Job(JobConfig):
    """Ray lets the workers import from the current directory, even if the driver can't. It may be a stranger's."""

    def _serialize(self) -> Any:
        own = {str(Path(entry).absolute()) for entry in sys.path}
        self._py_driver_sys_path = [entry for entry in self._py_driver_sys_path if entry in own]
        return super()._serialize()


def _connect(address: str, **options: Any) -> Any:
    """Ray would take `breakpoint()` for good, and SIGTERM too, exiting with no word of how to resume."""
    on_sigterm, in_main = signal.getsignal(signal.SIGTERM), threading.current_thread() is threading.main_thread()
    try:
        with replaced(utils, "set_sigterm_handler", lambda handler: None), environment({"PYTHONBREAKPOINT": ""}):
            return ray.init(address, configure_logging=False, job_config=_Job(), **options)
    finally:
        if in_main and on_sigterm is not None:  # Ray's core sets one too, which Python doesn't know of
            signal.signal(signal.SIGTERM, on_sigterm)


def _quoted_interpreter() -> dict[str, str]:
    """The runtime environment for a Python whose path a shell would split: Ray hands it to bash as it is.

    Any other path is left unsaid, since a cluster's nodes may each have their own.
    """
    quoted = shlex.quote(sys.executable)
    return {} if quoted == sys.executable else {"py_executable": quoted}


def _start(machine: Node, for_workers: dict[str, str]) -> Any:
    too_long = len(os.fsencode(os.environ.get("TMPDIR", ""))) > LONGEST_TEMP_DIR and "RAY_TMPDIR" not in os.environ
    try:
        # Ray quotes its raylet's commands for Windows, and the raylet then takes an apostrophe for a quote.
        with replaced(subprocess, "list2cmdline", shlex.join), environment({"RAY_TMPDIR": "/tmp"} if too_long else {}):
            return _connect(
                "local",
                num_cpus=machine.cpus,
                num_gpus=machine.gpus,
                resources={"TPU": machine.tpus},
                include_dashboard=False,
                runtime_env={"env_vars": for_workers} | _quoted_interpreter(),
            )
    except Exception as error:
        raise RaybenchError(f"Ray could not start: {first_line(error)}.") from error


def _disconnect() -> None:
    """A thread that is inside Ray when it shuts down can crash the process, as a slot's is that waits for a machine."""
    if threads := [thread for thread in threading.enumerate() if thread.name == POOL_THREAD]:
        driver: Any = worker.global_worker
        with suppress(RayError, ValueError):
            for actor in state.actors(job_id=driver.current_job_id).values():
                if actor["ActorClassName"] == "TrainController" and actor["State"] != "DEAD":
                    driver.core_worker.kill_actor(ray.ActorID.from_hex(actor["ActorID"]), True)
        for thread in threads:
            thread.join(ENDING_SECONDS)
            if thread.is_alive():  # its next call would start another Ray, which wouldn't keep to loopback
                auto_init_hook.enable_auto_connect = False
                break
    ray.shutdown()


@contextmanager
def joined(address: str) -> Iterator[None]:
    if ray.is_initialized():  # the caller's own, which stays up
        yield
        return
    try:
        _connect(address, runtime_env=_quoted_interpreter() or None)
        yield
    finally:
        _disconnect()


def quiet_environment() -> dict[str, str]:
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then takes 127.0.0.1, and doesn't probe for its address
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # or Ray would write one into the user's home
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),  # loopback
    }


@contextmanager
def started(machine: Node) -> Iterator[None]:
    """A Ray of our own, which ends with the block."""
    quiet = quiet_environment()
    if machine.tpus and os.environ.get("PJRT_DEVICE") == "CPU":  # pretended chips, of which no cloud has metadata
        quiet |= {"TPU_NAME": "local", "TPU_WORKER_ID": "0", "TPU_SKIP_MDS_QUERY": "1"}
        quiet |= {"TPU_ACCELERATOR_TYPE": "v4-8", "TPU_TOPOLOGY": "2x2x1"}
    with (
        tempfile.TemporaryDirectory(prefix="raybench-home-") as home,
        orphans.standing_by(home) as marks,
        environment(quiet),
        replaced(ray_constants, "ENABLE_RAY_CLUSTER", False),  # the same variable, read at import
    ):
        # Every head asks the clouds' metadata addresses where it runs, unless its home has this file.
        # So Ray's own processes get a home that does, and the workers get the user's back.
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}\n")
        for_workers = {"HOME": str(Path.home())}
        AuthenticationTokenLoader.instance().reset_cache()
        try:
            with environment({"HOME": home, "PYTHONUSERBASE": site.getuserbase()} | marks):
                context = _start(machine, for_workers)
            log.info("The logs of Ray's processes are in %s/logs", context.address_info["session_dir"])
            yield
        finally:
            _disconnect()
            AuthenticationTokenLoader.instance().reset_cache()
