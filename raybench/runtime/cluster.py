"""Joins the Ray cluster that this runs on, or starts a local Ray that talks to nothing but loopback."""

import logging
import os
import secrets
import site
import socket
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray._private import ray_constants, services, worker
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from raybench.errors import BadInput
from raybench.runtime.shape import Shape

log = logging.getLogger("ray.raybench")


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _replaced(module: object, name: str, value: object) -> Iterator[None]:
    """For the two things that Ray has no setting for."""
    before = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, before)


def find_cluster() -> str | None:
    """The address of a cluster that this process is in, was pointed at, or runs on."""
    if ray.is_initialized():
        return str(ray.get_runtime_context().gcs_address)
    if address := os.environ.get("RAY_ADDRESS"):
        if address == "local":
            return None
        if not _answers(address):
            raise BadInput(f"no Ray cluster answers at RAY_ADDRESS={address}. Start it, or unset the variable.")
        return address
    address = services.find_bootstrap_address(None)  # left by `ray start`, perhaps long ago
    return address if address and _answers(address) else None


def _answers(address: str) -> bool:
    """Ray itself would retry a dead address for minutes."""
    if address == "auto":
        return bool(services.find_gcs_addresses() or services.find_bootstrap_address(None))
    host, _, port = address.removeprefix("ray://").rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError):
        return False
    return True


@contextmanager
def joined(address: str) -> Iterator[None]:
    if ray.is_initialized():  # the caller's own, which stays up
        yield
        return
    ray.init(address, configure_logging=False)
    try:
        yield
    finally:
        ray.shutdown()


def resources() -> tuple[int, int, int]:
    """The joined cluster's CPUs, GPUs and bytes of memory."""
    totals = ray.cluster_resources()
    return int(totals.get("CPU", 0)), int(totals.get("GPU", 0)), int(totals.get("memory", 0))


@contextmanager
def started(shape: Shape) -> Iterator[None]:
    """A Ray of our own, which ends with the block."""
    quiet = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then takes 127.0.0.1, and doesn't probe for its address
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # or Ray would write one into the user's home
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),  # loopback
    }
    with (
        tempfile.TemporaryDirectory(prefix="raybench-home-") as home,
        environment(quiet),
        _replaced(ray_constants, "ENABLE_RAY_CLUSTER", False),  # the same variable, read at import
    ):
        # Every head asks the clouds' metadata addresses where it runs, unless its home has this file.
        # So Ray's own processes get a home that does, and the workers get the user's back.
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}\n")
        for_workers = {"HOME": str(Path.home())}
        AuthenticationTokenLoader.instance().reset_cache()
        try:
            with environment({"HOME": home, "PYTHONUSERBASE": site.getuserbase()}):
                context: Any = ray.init(
                    "local",
                    num_cpus=shape.slots * shape.workers * shape.threads,
                    num_gpus=shape.slots * shape.workers if shape.device == "cuda" else 0,
                    include_dashboard=False,
                    configure_logging=False,
                    runtime_env={"env_vars": for_workers},
                )
            log.info("The logs of Ray's processes are in %s/logs", context.address_info["session_dir"])
            yield
        finally:
            ray.shutdown()
            AuthenticationTokenLoader.instance().reset_cache()


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Sends Ray's log messages and warnings, and what its workers print, to a file."""
    import ray.train  # these two give their loggers handlers when they are imported
    import ray.tune  # noqa: F401

    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    loggers = [logging.getLogger(name) for name in ("ray", "ray.tune", "ray.train", "ray.data")]
    before = [(logger.handlers, logger.propagate) for logger in loggers]
    log.setLevel(logging.INFO)
    logging.getLogger("ray.tune.analysis").setLevel(logging.ERROR)  # it misses log files that were never asked for
    for logger in loggers:
        logger.handlers, logger.propagate = [handler], False
    try:
        with warnings.catch_warnings(), _replaced(worker, "print_to_stdstream", _log_output):
            warnings.showwarning = lambda message, *_, **__: log.warning("%s", message)
            yield
    finally:
        for logger, (handlers, propagate) in zip(loggers, before, strict=True):
            logger.handlers, logger.propagate = handlers, propagate
        handler.close()


def _log_output(output: dict[str, Any], ignore_prefix: bool) -> None:
    log.info("(%s) %s", output.get("pid"), "\n".join(output["lines"]))
