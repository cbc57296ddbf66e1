"""A head and two nodes that share no disk."""

import re
import shutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil
import pytest
from helpers import TINY, chosen, read_csv, run_in_process
from loopback import cluster_on_loopback, free_port
from own_optimizer import write_signum
from processes import can_mount, descendants, mlflow_runs, named, rows, running, wait_for

from raybench.results.index import FolderIndex
from raybench.spec import loading
from raybench.storage.stores import open_store

pytestmark = pytest.mark.skipif(not can_mount(), reason="needs unshare, to give each node folders of its own")

ROOT = Path(__file__).parents[2]
TWO_MAY_COME = {
    "max_workers": 2,
    "head_node_type": "head",
    "available_node_types": {"head": {"resources": {"CPU": 0}}, "worker": {"resources": {"CPU": 1}, "max_workers": 2}},
}
S3 = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "a-secret-key", "AWS_EC2_METADATA_DISABLED": "true"}


def assert_equals_a_local_run(out, scratch):
    local = run_in_process(scratch, loading.to_document(loading.load(out / "spec.yaml")) | {"resources": {}}).folder
    assert (out / "results.csv").read_bytes() == local.results.read_bytes()
    assert read_csv(out / "trials.csv", ["seconds"]) == read_csv(local.trials, ["seconds"])
    [model] = out.glob("models/*/model.safetensors")
    assert model.read_bytes() == (local.root / model.relative_to(out)).read_bytes()


def nodes_that_worked(out):
    return {work.node for work in FolderIndex.read(out).work} if rows(out, "work") else set()


def actors_on(node):
    """Counts a node's processes that run an actor or a task, by its name. Ray gives each the title `ray::NAME`."""
    titles = []
    for process in descendants(node):
        with suppress(psutil.Error):
            titles += re.findall(r"^ray::(\w+)", " ".join(process.cmdline()))
    names = ("raybench" if title == "ResourceTrainable" else title for title in titles)  # idle, and in a call
    return Counter(name for name in names if name not in ("IDLE", "DashboardAgent", "RuntimeEnvAgent"))


def lasting_actors_on(node):
    """The median of several counts, since tasks come and go, and Tune replaces an actor now and then."""
    counts = []
    for _ in range(5):
        counts.append(actors_on(node))
        time.sleep(0.3)
    return +Counter({name: median(count[name] for count in counts) for name in set().union(*counts)})


def test_the_smoke_study_waits_for_nodes_uses_them_as_they_join_and_survives_losing_one(tmp_path):
    with cluster_on_loopback(TWO_MAY_COME) as cluster, (log := tmp_path / "log").open("w") as output:
        script = shutil.copy(ROOT / "experiments/full_mode.py", cluster.home)
        out = cluster.home / "results/full-mode-smoke"

        with cluster.submit(script, "--smoke", "--set", "resources.slots=3", stderr=subprocess.PIPE) as refused:
            message = refused.communicate(timeout=120)[1]
        assert refused.returncode == 2 and re.search(r"3 slots .* need 3 CPUs, .* has 2 CPUs .* at most", message)
        assert not out.exists()

        with cluster.submit(script, "--smoke", stdout=output, stderr=output) as run:
            wait_for(lambda: "Waiting for machines: 0 of 2 slots" in log.read_text() or run.poll() is not None)
            assert "Steps:     at most" in log.read_text()
            cluster.add("a")
            wait_for(lambda: nodes_that_worked(out) or run.poll() is not None)
            [first_worker] = named(cluster.nodes["a"], "RayTrainWorker")
            first_worker.suspend()  # on a fast CPU, it would end the study before the next node has started
            cluster.add("b")
            wait_for(lambda: len(nodes_that_worked(out)) == 2 or run.poll() is not None)
            on_head, on_b = lasting_actors_on(cluster.nodes["head"]), lasting_actors_on(cluster.nodes["b"])
            cluster.remove("a")
            trials_then = rows(out, "trial")
            assert run.wait(900) == 0, log.read_text()

        # Tune has an actor for each of the two slots' jobs, and one for the job that waits. No other comes with a slot.
        assert on_head.pop("raybench", 0) <= 2 + 1
        assert on_head == {"Broker": 1, "FileServer": 1, "_AutoscalingCoordinatorActor": 1}
        assert on_b == {"RayTrainWorker": 1}

        results = FolderIndex.read(out)
        assert "A worker died" in log.read_text()
        assert 0 < trials_then < len(results.trials)
        assert "is missing or torn" not in log.read_text()
        assert sum(run.data.tags["kind"] == "trial" for run in mlflow_runs(out)) == len(results.trials)
        assert all(list((cluster.root / "homes" / node).glob(".cache/raybench/pairs/*/text")) for node in "ab")
        assert_equals_a_local_run(out, tmp_path / "local")


@pytest.fixture
def bucket(monkeypatch):
    from pyarrow import fs

    for name, value in S3.items():
        monkeypatch.setenv(name, value)
    port = free_port()
    query = f"?endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"
    with running(sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port, stderr=subprocess.PIPE) as server:
        assert any("Running on" in line for line in server.stderr)
        with running("cat", stdin=server.stderr, stdout=subprocess.DEVNULL):  # it logs every request
            fs.FileSystem.from_uri(f"s3://runs{query}&allow_bucket_creation=true")[0].create_dir("runs")
            yield f"s3://runs/ray/bench{query}"


def test_a_new_head_resumes_from_s3_with_a_model_and_an_optimizer_that_only_the_head_has(bucket, tiny_t5, tmp_path):
    def head():
        return cluster_on_loopback(environment=S3 | {"RAYBENCH_STORAGE": bucket})

    def spec_on(cluster, **resources):
        spec = {
            "model": {"pretrained": str(shutil.copytree(tiny_t5, cluster.home / "my-t5")), "dropout": 0},
            "optimizers": ["adam", write_signum(cluster.home / "code")],
            "strategies": ["successive_halving", "asha"],
            "data.limit.train": 17,  # an epoch's last batch leaves one worker with nothing
        }
        document = loading.to_document(loading.load(TINY, spec)) | {"resources": resources}
        (cluster.home / "spec.yaml").write_text(loading.yaml.dump(document))
        return spec

    copy = open_store(bucket).below("tiny")
    with head() as cluster:
        cluster.add("a")
        spec_on(cluster)
        with cluster.submit("-m raybench run spec.yaml") as run:
            wait_for(lambda: rows(cluster.home / "results/tiny", "trial") >= 3 or run.poll() is not None)
            run.terminate()
            assert run.wait(60) == 130
        before = FolderIndex.read(cluster.home / "results/tiny")
        assert any(name.startswith("checkpoints/") for name in copy.sizes())
        assert not list(before.folder.root.glob("checkpoints/*.safetensors"))

    with head() as cluster:  # with other folders, and with one trial's two workers on two nodes
        cluster.add("b")
        cluster.add("c")
        spec = spec_on(cluster, workers=2)
        with cluster.submit("-m raybench doctor spec.yaml", stdout=subprocess.PIPE) as doctor:
            findings = doctor.communicate(timeout=300)[0]
        assert doctor.returncode == 0 and "About " in findings, findings
        assert findings.count("the loss went from") == findings.count("read and written") == 3, findings

        with cluster.submit("-m raybench run spec.yaml", stderr=subprocess.PIPE) as run:
            messages = run.communicate(timeout=600)[1]
        assert run.returncode == 0 and "Resuming from the copy in s3://runs/ray/bench" in messages, messages
        after, local = FolderIndex.read(cluster.home / "results/tiny"), run_in_process(tmp_path / "local", spec)

        assert after.work[: len(before.work)] == before.work and "missing or torn" not in messages
        assert sum(work.trained for work in after.work) <= sum(work.trained for work in local.work)
        assert [trial.steps for trial in after.trials] == [trial.steps for trial in local.trials]
        assert [t.objective for t in after.trials] == pytest.approx([t.objective for t in local.trials], rel=1e-3)
        assert chosen(after)[1].test == pytest.approx(chosen(local)[1].test, rel=1e-3)
        assert sum(run.data.tags["kind"] == "trial" for run in mlflow_runs(after.folder.root)) == len(after.trials)

        sizes = copy.sizes()
        for name in ("journal.jsonl", "results.csv", "report/index.html", "models/synthetic-en-de/model.safetensors"):
            assert sizes[name] == (after.folder.root / name).stat().st_size
        assert not any(name.startswith("checkpoints/") for name in sizes)


def test_a_slot_that_never_got_its_machine_leaves_no_request_in_the_callers_ray():
    script = f"""
import time, ray, raybench
from contextlib import suppress
ray.init("auto")
with suppress(raybench.TimeUp):
    raybench.run({TINY}, "out", overrides={{"resources.time_limit": "20s"}})
groups = ray.util.placement_group_table
assert ray.is_initialized()
while not groups() or any(group["state"] != "REMOVED" for group in groups().values()):
    time.sleep(0.2)
"""
    with cluster_on_loopback(TWO_MAY_COME) as cluster:
        (cluster.home / "waiting.py").write_text(script)
        with cluster.submit("waiting.py") as run:
            assert run.wait(180) == 0


def test_a_node_trains_an_own_model_and_an_adapter_whose_files_only_the_head_has(tiny_t5, tmp_path):
    with cluster_on_loopback() as cluster:
        cluster.add("a")
        code = shutil.copy(ROOT / "tests/own_transformer.py", cluster.home / "mine.py")
        models = [
            {"name": "own", "class": f"{code}:Transformer", "width": 8, "layers": 1, "vocabulary": "words"},
            {"name": "lora", "pretrained": str(shutil.copytree(tiny_t5, cluster.home / "my-t5")), "lora": True},
        ]
        space = {"model.width": {"choice": [8, 12]}, "model.lora.rank": {"choice": [2, 4]}}
        spec = TINY | {"model": models, "modes": ["full"], "search": {"budget": 2, "space": space}}
        (cluster.home / "spec.yaml").write_text(loading.yaml.dump(spec))
        for command in ("doctor", "run"):
            with cluster.submit(f"-m raybench {command} spec.yaml", stderr=subprocess.PIPE) as process:
                messages = process.communicate(timeout=600)[1]
            assert process.returncode == 0, messages
        assert_equals_a_local_run(cluster.home / "results/tiny", tmp_path / "local")
