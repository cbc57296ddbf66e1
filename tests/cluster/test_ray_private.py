"""Each use of Ray's private interfaces still does what raybench needs. Run these first after upgrading Ray."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from raybench.executors.ray import discovery, private

PACKAGE = Path(private.__file__).parents[2]

# Ray is imported first, with the settings of a user who knows nothing of raybench.
SCRIPT = """
import json, os, sys, time, ray
from raybench.executors.layout import Node
from raybench.executors.ray import cluster, private, slots

@ray.remote
def look():
    print("said by a worker")
    return sys.path

@ray.remote(num_cpus=0)
class Slot:
    def run(self):
        os.environ.update(slots._TRAIN_SETTINGS, RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.1")
        from ray.train import RunConfig, get_context

        def loop():
            return f"on rank {get_context().get_world_rank()} of {get_context().get_world_size()}"

        groups = []
        trainer = private.lean_trainer(has_autoscaler=False, on_placement_group=groups.append)
        result = trainer(loop, run_config=RunConfig(storage_path=os.getcwd())).fit()
        return {"trained": result.return_value, "bundles": [group.bundle_specs for group in groups]}

heard = []
with private.worker_output_to(lambda process, lines: heard.extend(lines)), cluster.started(Node(cpus=1)):
    found = {"address": ray.util.get_node_ip_address(), "free": private.free_resources_by_node()}
    found |= {"node": ray.get_runtime_context().get_node_id(), "path": ray.get(look.remote())}
    while "said by a worker" not in heard:
        time.sleep(0.05)
    found |= ray.get(Slot.remote().run.remote())
    found["actors"] = sorted(actor["ActorClassName"] for actor in ray._private.state.actors().values())
with cluster.started(Node(cpus=0)):
    found["second"] = ray.get(ray.put("with another token"))
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("someone-elses")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    arguments = [sys.executable, "-P", "-c", SCRIPT]
    ended = subprocess.run(
        arguments,
        cwd=folder,
        env=environment | {"RAY_worker_niceness": "0"},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout) | {"folder": str(folder), "terminal": ended.stdout + ended.stderr}


def test_a_ray_that_was_imported_earlier_stays_on_loopback_and_starts_twice(found):
    assert (found["address"], found["second"]) == ("127.0.0.1", "with another token")


def test_workers_do_not_import_from_the_current_directory(found):
    assert found["folder"] not in found["path"]


def test_what_workers_print_is_heard_and_kept_off_the_terminal(found):
    assert "said by a worker" not in found["terminal"]


def test_free_resources_are_known_by_node(found):
    assert found["free"][found["node"]]["CPU"] == 1


def test_ray_quotes_its_commands_with_the_function_that_is_replaced():
    from ray._private import services

    assert "subprocess.list2cmdline(" in Path(services.__file__).read_text("utf-8")
    with private.quoting_for_a_shell():
        assert shlex.split(subprocess.list2cmdline(["Jo's python", "-m"])) == ["Jo's python", "-m"]


def test_a_timeout_of_the_start_is_told_from_other_failures():
    from ray.train.v2._internal.exceptions import WorkerGroupStartupFailedError, WorkerGroupStartupTimeoutError

    assert private.is_start_timeout(WorkerGroupStartupTimeoutError(1))
    assert not private.is_start_timeout(WorkerGroupStartupFailedError("no such device"))


def test_the_lean_trainer_runs_its_loop_and_starts_no_actor_but_its_workers(found):
    assert found["trained"] == "on rank 0 of 1"
    assert found["actors"] == ["RayTrainWorker", "Slot"]


def test_the_lean_trainer_hands_over_its_placement_group(found):
    assert found["bundles"] == [[{"CPU": 1}]]


@pytest.mark.parametrize("variable", ["RAY_TMPDIR", "TMPDIR"])
def test_the_address_that_ray_start_leaves_is_found_without_ray(variable, tmp_path, monkeypatch):
    from ray._private.utils import write_ray_address

    monkeypatch.delenv("RAY_TMPDIR", raising=False)
    monkeypatch.setenv(variable, str(tmp_path))
    assert discovery.address_left_by_ray_start() is None
    (tmp_path / "ray").mkdir()
    write_ray_address("127.0.0.1:6379")
    assert discovery.address_left_by_ray_start() == "127.0.0.1:6379"


def test_no_other_file_imports_a_private_module_of_rays():
    importing = re.compile(r"(from|import) ray(\.\w+)*\._")
    assert [path.name for path in PACKAGE.rglob("*.py") if importing.search(path.read_text("utf-8"))] == ["private.py"]
