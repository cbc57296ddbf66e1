"""A Ray cluster on loopback, whose nodes can't see one another's folders."""

import json
import os
import shlex
import socket
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from processes import kill_tree, running, wait_for

from raybench.executors.ray.cluster import quiet_environment

# The setting that keeps Ray on loopback also makes `ray start` refuse to add a node. Only that check is told otherwise.
RAY = [
    sys.executable,
    "-c",
    "import types; from ray.scripts import scripts;"
    "scripts.ray_constants = types.SimpleNamespace(**vars(scripts.ray_constants) | {'ENABLE_RAY_CLUSTER': True});"
    "scripts.main()",
]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Cluster:
    """Its head has no CPU to train on. `limits` is what `ray up` would leave there of the cluster file."""

    def __init__(self, stack, limits, environment):
        self._stack, self._port = stack, free_port()
        # Not under pytest's folder: a socket's path may have only 107 bytes.
        self.root = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rb", ignore_cleanup_errors=True)))
        inherited = {
            k: v
            for k, v in os.environ.items()
            if not k.startswith(("RAYBENCH", "RAY_ADDRESS", "XDG_", "HF_HOME", "MLFLOW_"))
        }
        self._environment = inherited | quiet_environment() | environment | {"RAY_TMPDIR": str(self.root / "t")}
        self.home = self._home("head")
        (self.home / "ray_bootstrap_config.yaml").write_text(json.dumps(limits))
        self.nodes = {}
        self._start("head", [], "--head", f"--port={self._port}", "--include-dashboard=false", "--num-cpus=0")

    def _home(self, name):
        for folder in (self.root / "t", self.root / "homes" / name / "t"):
            folder.mkdir(parents=True, exist_ok=True)
        return self.root / "homes" / name

    def environment(self, name="head"):
        return self._environment | {"HOME": str(self._home(name))}

    def _start(self, name, prefix, *options, attempts=3):
        log = self.root / f"{name}.log"
        ports = [f"--{port}=0" for port in ("min-worker-port", "max-worker-port", "dashboard-agent-listen-port")]
        self.nodes[name] = process = self._stack.enter_context(
            running(
                *[*prefix, *RAY, "start", "--block", "--object-store-memory=200000000", *ports, *options],
                env=self.environment(name) | {"PYTHONUNBUFFERED": "1"},
                cwd="/",
                stdout=(output := self._stack.enter_context(log.open("w"))),
                stderr=output,
            )
        )
        wait_for(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None)
        if "timed out during startup" in log.read_text() and attempts > 1:  # Ray gives a busy machine only 30 s
            kill_tree(process)
            self._start(name, prefix, *options, attempts=attempts - 1)
            return
        assert process.poll() is None, log.read_text()

    def add(self, name):
        """In the node's own mounts, `homes` has its home alone, and Ray's temporary folder is within that."""
        home, homes, temporary = (
            shlex.quote(str(path)) for path in (self._home(name), self.home.parent, self.root / "t")
        )
        mounts = (
            f"mount --bind {home} {temporary} && mount -t tmpfs none {homes} && mkdir {home} && "
            f'mount --bind {temporary} {home} && mount --bind {home}/t {temporary} && exec "$@"'
        )
        prefix = ["unshare", "-rm", "sh", "-c", mounts, "sh"]
        self._start(name, prefix, f"--address=127.0.0.1:{self._port}", "--num-cpus=1")

    def remove(self, name):
        kill_tree(self.nodes.pop(name))

    def submit(self, *words, **options):
        """As `ray submit` does: from the home folder, on one thread, with the words joined and unquoted."""
        line = " ".join([sys.executable, *map(str, words)])
        environment = self.environment() | {"OMP_NUM_THREADS": "1"}
        return running("bash", "-c", f"exec {line}", cwd=self.home, env=environment, **options)


@contextmanager
def cluster_on_loopback(limits=None, environment=None):
    with ExitStack() as stack:
        yield Cluster(stack, limits or {}, environment or {})
