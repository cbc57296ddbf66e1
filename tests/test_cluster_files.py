"""The cluster files, against Ray's validation and Google's description of its API. Nothing is launched or asked."""

import json
import os
import re
import shlex
import subprocess
import tomllib
from functools import cache
from pathlib import Path

import pytest
from ray.autoscaler._private.autoscaler import StandardAutoscaler
from ray.autoscaler._private.load_metrics import LoadMetrics
from ray.autoscaler._private.providers import _get_default_config
from ray.autoscaler._private.util import prepare_config, validate_config, with_envs
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig

from raybench.spec import yaml

ROOT = Path(__file__).parent.parent
FILES = {path.stem: path for path in sorted((ROOT / "cluster").glob("*.yaml"))}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

every_file = pytest.mark.parametrize("name", ["gpu", "own-machines", "tpu"])
cloud_files = pytest.mark.parametrize("name", ["gpu", "tpu"])


def written(name):
    return yaml.read(FILES[name])[0]


@pytest.mark.parametrize("name", FILES)
def test_it_passes_rays_validation_and_takes_none_of_its_defaults(name):
    validate_config(prepare_config(written(name)))
    assert written(name).keys() >= _get_default_config(written(name)["provider"]).keys()


@every_file
def test_every_node_gets_what_builds_the_package_and_installs_it_pinned(name):
    config = prepare_config(written(name))
    [command] = config["head_setup_commands"]
    assert config["worker_setup_commands"][0] == command
    _, script, constraints, extras, *_ = shlex.split(command)
    assert set(extras.split(",")) <= PROJECT["optional-dependencies"].keys()
    assert ("tpu" in extras) == ("xla" in constraints) == (name == "tpu")

    sent = [
        "raybench",
        "cluster/install.sh",
        "pyproject.toml",
        PROJECT["readme"],
        *PROJECT["license-files"],
        constraints,
    ]
    assert config["file_mounts"] == {f"~/raybench-source/{path}": f"./{path}" for path in sent}
    assert all((ROOT / path).exists() for path in sent) and script in config["file_mounts"]
    assert re.search(r"^python_version=3\.11\.\d+$", (ROOT / "cluster/install.sh").read_text(), re.M)


@cloud_files
def test_a_worker_installs_once_though_the_autoscaler_merges_the_commands_again(name):
    on_the_head = json.loads(json.dumps(prepare_config(written(name))))  # as `ray up` leaves it there
    commands = AutoscalingConfig(on_the_head, skip_content_hash=True).get_worker_setup_commands(name)
    assert sum("install.sh" in command for command in commands) == 1


def run_with_stand_ins(command, folder, **programs):
    """Runs a shell command in which these programs are small scripts, and returns its output."""
    for name, script in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    environment = {"PATH": f"{folder}:{os.defpath}"}
    return subprocess.run(["bash", "-c", command], env=environment, capture_output=True, text=True, check=True).stdout


@cloud_files
def test_apt_is_told_to_ask_nothing_though_sudo_clears_the_environment(name, tmp_path):
    [command] = written(name)["initialization_commands"]
    programs = {
        "python3": "exit 1",
        "sudo": 'exec env -i PATH="$PATH" "$@"',
        "apt-get": 'echo "$DEBIAN_FRONTEND $NEEDRESTART_MODE $*"',
    }
    install = run_with_stand_ins(command, tmp_path, **programs).splitlines()[-1]
    assert re.fullmatch(r"noninteractive l .* install -y python3-pip", install)


class RecordedCommands:
    """Stands in for the module `subprocess`, through which Ray's autoscaler calls ssh and rsync."""

    def __init__(self):
        self.commands = []

    def check_call(self, command, **options):
        self.commands.append(" ".join(command))
        return b""

    check_output = check_call


@pytest.mark.parametrize("workers", [["127.0.0.2"], ["127.0.0.2", "127.0.0.3"]])
def test_every_one_of_your_own_machines_is_set_up_and_started(workers, tmp_path, monkeypatch):
    config = written("own-machines")
    start_head = with_envs(config["head_start_ray_commands"], {"RAY_enable_autoscaler_v2": "1"})[-1]  # as `ray up`
    assert run_with_stand_ins(start_head, tmp_path, ray="echo $RAY_enable_autoscaler_v2") == "0\n"

    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path / "head"))  # the provider keeps its state there
    config["provider"] |= {"head_ip": "127.0.0.1", "worker_ips": workers, "foreground_node_launch": True}
    config |= {"file_mounts": {}, "auth": {"ssh_user": "me"}}
    on_the_head, ssh = json.dumps(prepare_config(config)), RecordedCommands()
    autoscaler = StandardAutoscaler(
        lambda: json.loads(on_the_head), LoadMetrics(), None, process_runner=ssh, update_interval_s=0, max_failures=0
    )
    for _ in range(3):
        autoscaler.update()
        for updater in list(autoscaler.updaters.values()):
            updater.join()
    for step in ("cluster/install.sh", "ray start --address"):
        assert sorted(re.search(r"me@(\S+)", command)[1] for command in ssh.commands if step in command) == workers


def test_every_ray_submit_in_the_manual_starts_its_cluster():
    paths = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("experiments/*.py"), *FILES.values()]
    commands = [found for path in paths for found in re.findall(r"ray submit cluster/[^`\n]*", path.read_text())]
    assert commands and [command for command in commands if "--start" not in command.partition(" -- ")[0]] == []


def test_the_launcher_has_the_nodes_ray():
    pins = [re.findall(r"^ray==.*", path.read_text(), re.M) for path in ROOT.glob("constraints*.txt")]
    assert len(pins) == 2 and pins[0] == pins[1] != []


@every_file
def test_the_dashboard_is_on_loopback_and_the_other_ports_ask_for_a_token(name):
    config = written(name)
    assert re.findall(r"--dashboard-host=(\S+)", " ".join(config["head_start_ray_commands"])) == ["127.0.0.1"]
    assert config["auth_mode"] == "token"


@cloud_files
def test_workers_are_declared_and_cost_nothing_when_idle(name):
    config = prepare_config(written(name))
    head, worker = (config["available_node_types"][key] for key in ("head", name))
    assert list(head["resources"]) == ["CPU"] and list(worker["resources"]) == ["CPU", name.upper()]
    assert worker["min_workers"] == 0 < worker["max_workers"] and config["idle_timeout_minutes"] <= 5
    assert "googleapis.com/auth" in json.dumps(worker["node_config"])  # for gs:// storage
    checkpoints = int(re.search(r"RAYBENCH_DISK=(\d+)GB", config["head_setup_commands"][0])[1])
    assert head["node_config"]["disks"][0]["initializeParams"]["diskSizeGb"] >= checkpoints + 100


@cache
def schemas(api):
    """Google's client comes with these."""
    documents = pytest.importorskip("googleapiclient.discovery_cache")
    return json.loads(documents.get_static_doc(*api.split()))["schemas"]


def check(value, schema, api):
    schema = schemas(api)[schema["$ref"]] if "$ref" in schema else schema
    if schema["type"] == "object":
        for key, item in value.items():
            check(item, schema["properties"][key], api)
    elif schema["type"] == "array":
        assert isinstance(value, list)
        for item in value:
            check(item, schema["items"], api)
    else:
        kind = int if schema.get("format") == "int64" else {"string": str, "boolean": bool}[schema["type"]]
        assert type(value) is kind and value in schema.get("enum", [value])


@cloud_files
def test_googles_api_knows_every_key_of_the_machines(name, tmp_path):
    """Ray passes them on unread. The lines that a user may uncomment are checked too."""
    (tmp_path / "all.yaml").write_text(re.sub(r"^( {8})# (\w+: \w+)$", r"\1\2", FILES[name].read_text(), flags=re.M))
    for key, node in yaml.read(tmp_path / "all.yaml")[0]["available_node_types"].items():
        kind, api = ("Node", "tpu v2alpha1") if key == "tpu" else ("Instance", "compute v1")
        check(node["node_config"], {"$ref": kind}, api)


def test_each_tpu_in_the_table_is_one_host_with_the_chips_it_declares():
    pytest.importorskip("googleapiclient")
    from ray.autoscaler._private.gcp import config as gcp

    rows = re.findall(r"^# +(\S+) +(\S+) +\{CPU: \d+, TPU: (\d+)\} +(\S+) +\S+$", FILES["tpu"].read_text(), re.M)
    assert [row[3][:2] for row in rows] == ["v4", "v5", "v6"]
    for region, zone, chips, kind in rows:
        node = {"acceleratorType": kind}
        assert gcp.get_node_type(node).value == "tpu" and gcp._is_single_host_tpu(node)
        assert gcp._get_num_tpu_chips(node) == int(chips) and zone.startswith(f"{region}-")
