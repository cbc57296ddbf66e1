"""The variables that tell the TPU's runtime which of a host's chips a process may use. This imports no torch-xla."""

import os

BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}  # how that many chips lie on their board
_FIRST_PORT = 8476
_FIRST_METRICS_PORT = 8431


def visible_chips(on_host: int) -> list[int]:
    """Returns the numbers of the chips that `TPU_VISIBLE_CHIPS` allows, or of all the host's if it is not set."""
    allowed = os.environ.get("TPU_VISIBLE_CHIPS")
    if allowed is None:
        return list(range(on_host))
    names = [name.strip() for name in allowed.split(",")]
    return [chip for chip in range(on_host) if str(chip) in names]


def environment_for(chips: list[int]) -> dict[str, str]:
    """Returns variables that make these chips a TPU of their own, which waits for no other process or host."""
    port = _FIRST_PORT + chips[0]
    bounds = BOUNDS[len(chips)]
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
