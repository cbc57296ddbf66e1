"""Finds out whether there is a Ray cluster to join. It imports no Ray, which a local run never needs."""

import os
import socket
import sys
from pathlib import Path

import psutil

from raybench.errors import BadInput


def is_connected() -> bool:
    """Returns whether the caller's own code has connected this process to a Ray."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def find_cluster() -> str | None:
    """Returns the address of a cluster that this process is in, was pointed at, or runs on."""
    if is_connected():
        return str(sys.modules["ray"].get_runtime_context().gcs_address)
    address = os.environ.get("RAY_ADDRESS")
    if not address:
        address = address_left_by_ray_start()  # perhaps long ago
        return address if address and _answers(address) else None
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


def address_left_by_ray_start() -> str | None:
    temporary = os.environ.get("RAY_TMPDIR") or (sys.platform == "linux" and os.environ.get("TMPDIR")) or "/tmp"
    try:
        return Path(temporary, "ray", "ray_current_cluster").read_text("utf-8").strip()
    except OSError:
        return None


def _answers(address: str) -> bool:
    """Tries the address once. Ray itself would retry a dead one for minutes."""
    if address == "auto":
        names = (process.info["name"] for process in psutil.process_iter(["name"]))
        return "raylet" in names
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=5).close()
    except (OSError, ValueError):
        return False
    return True
