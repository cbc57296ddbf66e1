"""Joins a Ray cluster, or starts a local Ray that talks to nothing but loopback."""

import os
import secrets
import shlex
import signal
import site
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray

from raybench.errors import RaybenchError, first_line
from raybench.executors.layout import Node
from raybench.executors.ray import orphans, private
from raybench.executors.ray.logs import log
from raybench.patching import environment

LONGEST_TEMP_DIR = (
    35  # ASCII characters. Ray adds up to 68 for a socket, whose path may have 103 on macOS and 107 on Linux
)


@contextmanager
def joined(address: str) -> Iterator[None]:
    """Connects to a cluster for the block. A connection that the caller has made is used, and stays."""
    if ray.is_initialized():
        yield
        return
    try:
        _connect(address, runtime_env=_quoted_interpreter() or None)
        yield
    finally:
        ray.shutdown()


@contextmanager
def started(node: Node) -> Iterator[None]:
    """Starts a Ray with these resources, which ends with the block."""
    # Workers that start ahead of need lack the job's environment, and `ray.init` waits for ever for one that dies.
    quiet = quiet_environment() | {"RAY_enable_worker_prestart": "0", "RAY_prestart_worker_first_driver": "0"}
    if node.tpus and os.environ.get("PJRT_DEVICE") == "CPU":  # simulated chips, of which no cloud has metadata
        quiet |= {"TPU_NAME": "local", "TPU_WORKER_ID": "0", "TPU_SKIP_MDS_QUERY": "1"}
        quiet |= {"TPU_ACCELERATOR_TYPE": "v4-8", "TPU_TOPOLOGY": "2x2x1"}
    with (
        tempfile.TemporaryDirectory(prefix="raybench-home-") as home,
        orphans.cleaned_up_after_a_kill(home) as markers,
        environment(quiet),
        private.settings_read_anew(),
    ):
        # Every head asks the clouds' metadata addresses where it runs, unless its home has this file.
        # So Ray's own processes get a home that does, and the workers get the user's back.
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}\n")
        for_workers = {"HOME": str(Path.home())}
        try:
            with environment({"HOME": home, "PYTHONUSERBASE": site.getuserbase()} | markers):
                context = _start(node, for_workers)
            log.info("The logs of Ray's processes are in %s/logs", context.address_info["session_dir"])
            yield
        finally:
            ray.shutdown()


def quiet_environment() -> dict[str, str]:
    """Returns the variables that keep Ray and torch's process groups on loopback."""
    return {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then takes 127.0.0.1, and doesn't probe for its address
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # or Ray would write one into the user's home
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),  # loopback
    }


def _start(node: Node, for_workers: dict[str, str]) -> Any:
    temp_dir = os.environ.get("TMPDIR", "")
    suits_sockets = "RAY_TMPDIR" in os.environ or (temp_dir.isascii() and len(temp_dir) <= LONGEST_TEMP_DIR)
    try:
        with private.quoting_for_a_shell(), environment({} if suits_sockets else {"RAY_TMPDIR": "/tmp"}):
            return _connect(
                "local",
                num_cpus=node.cpus,
                num_gpus=node.gpus,
                resources={"TPU": node.tpus},
                include_dashboard=False,
                runtime_env={"env_vars": for_workers} | _quoted_interpreter(),
            )
    except Exception as error:
        raise RaybenchError(f"Ray could not start: {first_line(error)}.") from error


def _connect(address: str, **options: Any) -> Any:
    """Calls `ray.init`, and takes back `breakpoint()` and SIGTERM, which it would keep for itself."""
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        with environment({"PYTHONBREAKPOINT": ""}):
            job_config = private.JobConfigWithDriversPath()
            return ray.init(address, configure_logging=False, job_config=job_config, **options)
    finally:
        if threading.current_thread() is threading.main_thread() and on_sigterm is not None:
            signal.signal(signal.SIGTERM, on_sigterm)


def _quoted_interpreter() -> dict[str, str]:
    """Returns the runtime environment for a Python whose path a shell would split. Ray hands it to bash as it is.

    Any other path is left unsaid, since a cluster's nodes may each have their own.
    """
    quoted = shlex.quote(sys.executable)
    return {} if quoted == sys.executable else {"py_executable": quoted}
