"""The real writer and a real `mlflow server`, with a proxy between them that makes the trouble."""

import http.client
import json
import os
import random
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import psutil
import pytest
from helpers import command, run_in_process
from mlflow import MlflowClient
from processes import RAYBENCH, alive, named, running, wait_for
from tracked import assert_synced, damage_curves, mirror, models_of, runs_of

from raybench.results.folder import ResultsFolder
from raybench.results.index import FolderIndex
from raybench.tracking import database, embedded, overview, ui, writer

SPEC = {"strategies": ["random", "asha"], "metrics": ["chrf++"]}
SECRET = "hunter2hunter2"

# The writer's process, with short pauses.
QUICK_WRITER = """
import raybench.tracking.process as process
process.POLL_SECONDS = 0.1
process.MAX_RETRY_SECONDS = 0.3
{settings}
process.main()
"""


def quick_writer(settings=""):
    return [sys.executable, "-P", "-c", QUICK_WRITER.format(settings=settings)]


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(writer, "COMMAND", quick_writer())


def answers(port):
    with socket.socket() as caller:
        return caller.connect_ex(("127.0.0.1", port)) == 0


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def copy_database(source, target):
    with closing(sqlite3.connect(source)) as one, closing(sqlite3.connect(target, timeout=60)) as other:
        one.backup(other)


class Server(NamedTuple):
    port: int
    client: MlflowClient
    wipe: object


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    home, port = tmp_path_factory.mktemp("server"), free_port()
    empty = embedded.empty_database()
    shutil.copy(empty, home / "live.db")
    options = f"--host=127.0.0.1 --port={port} --workers=1 --backend-store-uri=sqlite:///{home}/live.db"
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with running(sys.executable, "-m", "mlflow", "server", *options.split(), cwd=home, env=environment):
        yield Server(port, MlflowClient(f"http://127.0.0.1:{port}"), lambda: copy_database(empty, home / "live.db"))


@pytest.fixture
def server(started, finished):
    """The module's one server, emptied. It starts while `finished` trains."""
    wait_for(lambda: answers(started.port))
    started.wipe()
    return started


class Trouble(BaseHTTPRequestHandler):
    """Passes requests on to the server. For each one, the proxy's function `fate` returns one of these words.

    pass: it is stored and answered. drop: it is neither. hang: it waits until the test ends. late: it is stored when
    the test says so. unanswered: it is stored, and the connection is cut. timeout: it is stored, and never answered.
    unknown: it is answered as by a server that lacks the endpoint.
    """

    def handle_request(self):
        proxy = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fate = proxy.fate(self.path)
        proxy.fates.append(fate)
        if fate == "hang":
            proxy.closing.wait()
        elif fate == "late":
            proxy.late.append(lambda: self.forward(body))
        elif fate == "unknown":
            self.send_error(404)
        elif fate != "drop":
            status, content = self.forward(body)
            if fate == "timeout":
                self.rfile.read(1)  # returns when the writer gives up
            if fate != "pass":
                return
            with suppress(OSError):
                self.send_response(status)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = handle_request

    def forward(self, body):
        with closing(http.client.HTTPConnection("127.0.0.1", self.server.behind)) as connection:
            connection.request(self.command, self.path, body, {"Content-Type": self.headers.get("Content-Type", "")})
            response = connection.getresponse()
            return response.status, response.read()

    def log_message(self, *_):
        pass


@pytest.fixture
def proxy(server):
    with ThreadingHTTPServer(("127.0.0.1", 0), Trouble) as proxy:
        proxy.behind = server.port
        proxy.uri = f"http://me:{SECRET}@127.0.0.1:{proxy.server_port}"
        proxy.fate = lambda path: "pass"
        proxy.fates = []
        proxy.late = []
        proxy.closing = threading.Event()
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        yield proxy
        proxy.closing.set()
        proxy.shutdown()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return run_in_process(tmp_path_factory.mktemp("finished"), SPEC)


class Growing:
    """A results folder whose journal is written again, bit by bit."""

    def __init__(self, finished, root):
        self.folder = ResultsFolder(shutil.copytree(finished.folder.root, root, ignore=shutil.ignore_patterns("ml*")))
        self._lines, self._written = self.folder.journal.read_bytes().splitlines(keepends=True), 2
        self.folder.journal.write_bytes(b"".join(self._lines[:2]))

    def to(self, share):
        """Short of the end, it stops where a trial is under way."""
        kinds = [json.loads(line)["kind"] for line in self._lines]
        ends = [index for index, kind in enumerate(kinds) if kind == "trial"]
        jobs = [index + 1 for index, kind in enumerate(kinds) if kind == "underway" and index > ends[0]]
        end = len(self._lines) if share == 1 else jobs[int(share * len(jobs))]
        with self.folder.journal.open("ab") as file:
            file.writelines(self._lines[self._written : end])
        self._written = end
        return len(FolderIndex.read(self.folder.root).trials)


@pytest.fixture
def growing(finished, tmp_path):
    return Growing(finished, tmp_path / "mes résultats")


def writers(parent=None):
    return [child for child in named(parent or psutil.Process(), "raybench.tracking.process") if alive(child)]


def ended_trials(client):
    time.sleep(0.3)  # the server has one worker, and polling it any faster would hold up the writer
    with suppress(Exception):  # such as a database in the middle of being wiped
        return len(runs_of(client, "tags.kind = 'trial' and status != 'RUNNING'"))
    return 0


def test_one_run_catches_up_after_an_outage_a_wipe_a_deletion_and_a_kill(
    growing, finished, server, proxy, monkeypatch, caplog
):
    # While the journal doesn't grow, the writer notices a deletion only when it next copies the journal.
    copy_often = "from raybench.tracking import overview; overview.COPY_EVERY_SECONDS = 1"
    monkeypatch.setattr(writer, "COMMAND", quick_writer(copy_often))
    client = server.client
    proxy.fate = lambda path: "drop"
    with writer.following(growing.folder, proxy.uri):
        trials = growing.to(0.2)
        wait_for(lambda: "Training goes on" in caplog.text)
        proxy.fate = lambda path: "pass"
        wait_for(lambda: ended_trials(client) >= trials and runs_of(client, "tags.status = 'running'"))

        server.wipe()
        trials = growing.to(0.5)
        wait_for(lambda: ended_trials(client) >= trials)
        client.delete_experiment(client.get_experiment_by_name("tiny").experiment_id)
        trials = growing.to(0.8)
        wait_for(lambda: ended_trials(client) >= trials)

        [process] = writers()

        def kill_in_mid_request(path):
            if "log-batch" in path and alive(process):
                process.kill()
            return "pass"

        proxy.fate = kill_in_mid_request
        growing.to(1)
        wait_for(lambda: not alive(process))
    assert "behind the journal" not in caplog.text
    assert_synced(client, finished)
    log = (growing.folder.logs / "mlflow.log").read_text()
    assert "Traceback" in log and "127.0.0.1" in log and SECRET not in log + caplog.text


def test_requests_that_time_out_or_arrive_late_store_nothing_twice(growing, finished, server, proxy, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "3")
    dice, seen = random.Random(1), []
    troubles = [(call, fate) for call in ("runs/create", "log-batch", "runs/update") for fate in ("unanswered", "late")]
    troubles[0] = ("runs/create", "timeout")

    def fate(path):
        seen.append(path)
        trouble = next((trouble for trouble in troubles if trouble[0] in path), None)
        if trouble and sum("runs/create" in earlier for earlier in seen) > 5 and dice.random() < 0.3:
            troubles.remove(trouble)
            return trouble[1]
        return "pass"

    proxy.fate = fate
    with writer.following(growing.folder, proxy.uri):
        trials = growing.to(1)
        wait_for(lambda: ended_trials(server.client) >= trials)
        wait_for(lambda: len(runs_of(server.client, "tags.kind = 'search' and status = 'FINISHED'")) == 3)
        proxy.fate = lambda path: "pass"
        assert not troubles and [send()[0] for send in proxy.late] == [200] * 3
    assert_synced(server.client, finished)


def test_a_hanging_server_holds_up_no_run_and_track_finishes_later(
    growing, finished, server, proxy, monkeypatch, caplog
):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "3600")
    monkeypatch.setattr(writer, "FINISH_SECONDS", 1)
    monkeypatch.setattr(writer, "STOP_SECONDS", 1)
    proxy.fate = lambda path: "hang" if proxy.fates[30:] else "pass"
    growing.to(1)
    with writer.following(growing.folder, proxy.uri):
        wait_for(lambda: "hang" in proxy.fates)
    assert "MLflow is behind the journal" in caplog.text and "raybench track" in caplog.text
    assert SECRET not in caplog.text

    proxy.fate = lambda path: "pass"
    proxy.closing.set()
    assert command("track", growing.folder.root, proxy.uri).status == 0
    assert_synced(server.client, finished)


def test_a_server_without_logged_models_gets_the_runs(growing, server, proxy):
    proxy.fate = lambda path: "unknown" if "logged-models" in path else "pass"
    growing.to(1)
    mirror(growing.folder, proxy.uri)
    assert "unknown" in proxy.fates and runs_of(server.client, "tags.kind = 'experiment' and status = 'FINISHED'")


def test_a_server_that_stays_down_costs_a_warning(growing, caplog):
    growing.to(1)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))  # and never listens
        with writer.following(growing.folder, f"http://127.0.0.1:{reserved.getsockname()[1]}/?token={SECRET}"):
            pass
    log = (growing.folder.logs / "mlflow.log").read_text()
    assert "MLflow is behind the journal" in caplog.text and "Traceback" in log and SECRET not in log + caplog.text


DRIVER = """
import sys, time
from raybench.results.folder import ResultsFolder
from raybench.tracking import writer
root, uri, *writer.COMMAND = sys.argv[1:]
with writer.following(ResultsFolder(root), uri):
    time.sleep(600)
"""


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGKILL])
def test_the_writer_closes_its_runs_when_the_driver_ends(sent, growing, server, proxy):
    growing.to(0.3)
    with running(sys.executable, "-c", DRIVER, growing.folder.root, proxy.uri, *quick_writer()) as driver:
        wait_for(lambda: runs_of(server.client, "tags.kind = 'trial' and status = 'RUNNING'"))
        [process] = writers(driver)
        os.killpg(driver.pid, sent)
        driver.wait(60)
        wait_for(lambda: not alive(process), 45)
    statuses = {run.info.status for run in runs_of(server.client)}
    assert "KILLED" in statuses and "RUNNING" not in statuses


def test_the_writer_of_a_killed_driver_goes_even_if_the_server_hangs(growing, proxy, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "3600")
    proxy.fate = lambda path: "hang"
    short_lived = quick_writer("process.EXIT_SECONDS = 1")
    with running(sys.executable, "-c", DRIVER, growing.folder.root, proxy.uri, *short_lived) as driver:
        wait_for(lambda: proxy.fates)
        [process] = writers(driver)
        driver.kill()
        wait_for(lambda: not alive(process), 45)


def test_the_folders_own_database_survives_a_full_disk_damage_and_deletion(growing, finished, caplog):
    folder = growing.folder

    def ended():
        query = "SELECT count(*) FROM tags JOIN runs USING (run_uuid) WHERE key = 'stage' AND status != 'RUNNING'"
        with suppress(sqlite3.Error), closing(sqlite3.connect(f"{folder.mlflow.as_uri()}?mode=ro", uri=True)) as db:
            return db.execute(query).fetchone()[0]
        return 0

    with writer.following(folder, database.embedded_uri(folder)):
        trials = growing.to(0.3)
        wait_for(lambda: ended() >= trials > 0)
        [process] = writers()
        room = process.rlimit(psutil.RLIMIT_FSIZE)
        process.rlimit(psutil.RLIMIT_FSIZE, (folder.mlflow.stat().st_size // 2, room[1]))  # fails a write midway
        trials = growing.to(0.5)
        wait_for(lambda: "Training goes on" in caplog.text)
        process.rlimit(psutil.RLIMIT_FSIZE, room)
        wait_for(lambda: ended() >= trials)
        assert not (folder.logs / "mlflow.old.db").exists()

        damage_curves(folder)
        trials = growing.to(1)
        wait_for(lambda: (folder.logs / "mlflow.old.db").exists() and ended() >= trials, 90)

        folder.mlflow.unlink()
    assert_synced(MlflowClient(database.embedded_uri(folder)), finished)


def test_the_report_from_a_server_alone_equals_the_folders(server, tmp_path, monkeypatch):
    monkeypatch.setattr(overview, "BLOCK_BYTES", 20_000)  # so that this journal takes several
    monkeypatch.setattr("raybench.report.writing._plots", lambda *_: [])  # they are slow, and drawn from the same
    spec = {"optimizers": "sgd,adam", "seeds": "1,2", "search.budget": 2, "metrics": ["chrf++"]}
    results, uri, client = run_in_process(tmp_path / "results", spec), server.client.tracking_uri, server.client
    assert command("report", results.folder.root).status == 0 and results.bytes_read > 2 * overview.BLOCK_BYTES

    mirror(results.folder, uri)
    kept = results.folder.root.rename(tmp_path / "elsewhere") / "report"
    assert command("report", uri, "--out", tmp_path / "out").status == 0
    assert "Did you mean 'tiny'?" in command("report", uri, "--experiment", "tini").err

    finals = runs_of(client, "tags.kind = 'final' and tags.optimizer = 'sgd' and tags.seed = '2'")
    assert [run.info.run_name for run in finals] == ["final (sgd basic asha, seed 2, synthetic-en-de)"]
    assert "test_chrf_plus_plus" in finals[0].data.metrics
    [experiment_run] = runs_of(client, "tags.kind = 'experiment'")
    places = "", "report", "models/synthetic-en-de"
    held = {file.path for place in places for file in client.list_artifacts(experiment_run.info.run_id, place)}
    assert {"spec.yaml", "report/index.html", "models/synthetic-en-de/model.safetensors"} <= held

    page = kept / "index.html"  # only a results folder has a model for the page to link to
    page.write_bytes(re.sub(rb'(?s)<p class="detail">\s*The best model.*?</p>\n', b"", page.read_bytes()))
    files = [path.relative_to(kept) for path in kept.rglob("*.*")]
    assert {"verdicts.csv", "index.html", "tables/cost-synthetic-en-de.tex"} <= set(map(str, files))
    assert [name for name in files if (tmp_path / "out" / name).read_bytes() != (kept / name).read_bytes()] == []
    assert "no such database" in command("report", f"sqlite:///{tmp_path}/none.db").err
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    gone = command("report", f"http://me:{SECRET}@127.0.0.1:{free_port()}")
    assert gone.status == 1 and "nothing answers there" in gone.err and SECRET not in gone.err


def test_the_ui_does_not_wait_for_a_database_that_is_still_being_filled(growing, finished, monkeypatch, caplog):
    monkeypatch.setattr(ui, "SYNC_SECONDS", 0.02)
    growing.to(1)
    with caplog.at_level("INFO", "raybench"), ui.server_for(growing.folder, None) as served:
        assert "still being filled" in caplog.text
        wait_for(lambda: database.is_synced(growing.folder))
    client = MlflowClient(database.embedded_uri(growing.folder))
    assert f"/#/experiments/{client.get_experiment_by_name('tiny').experiment_id}/runs" in served.url
    assert_synced(client, finished)


def test_a_moved_folder_opens_on_loopback_alone_with_its_artifacts_and_runs_none_of_its_files(
    growing, tmp_path, monkeypatch
):
    first = growing.folder
    growing.to(1)
    first.report.mkdir(exist_ok=True)
    (first.report / "index.html").write_text("<p>The report.</p>")
    mirror(first)
    moved = ResultsFolder(shutil.copytree(first.root, tmp_path / "autre machine/mes résultats"))
    shutil.rmtree(first.root)
    monkeypatch.setenv("HOME", str(tmp_path / "autre machine/home"))
    for module in ("mlflow", "uvicorn", "fastapi", "flask", "sqlalchemy"):
        (moved.root / f"{module}.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")

    port, direct = free_port(), urllib.request.build_opener(urllib.request.ProxyHandler({}))
    arguments = sys.executable, "-P", "-m", "raybench", "ui", ".", "--port", port
    with running(*arguments, cwd=moved.root, stderr=subprocess.PIPE) as process:
        wait_for(lambda: process.poll() is not None or (answers(port) and database.is_synced(moved)))
        [run] = runs_of(MlflowClient(f"http://127.0.0.1:{port}"), "tags.kind = 'experiment'")
        for path in ("report/index.html", "models/synthetic-en-de/model.safetensors"):
            served = direct.open(f"http://127.0.0.1:{port}/get-artifact?run_id={run.info.run_id}&path={path}")
            assert served.read() == (moved.root / path).read_bytes()
        [model] = models_of(MlflowClient(f"http://127.0.0.1:{port}"))
        files = f"http://127.0.0.1:{port}/ajax-api/2.0/mlflow/logged-models/{model.model_id}/artifacts/files"
        assert direct.open(f"{files}?artifact_file_path=model.safetensors").read() == (moved.root / path).read_bytes()
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
        listening = {c.laddr for one in family for c in one.net_connections() if c.status == psutil.CONN_LISTEN}
        assert listening == {("127.0.0.1", port)}

        busy = command("ui", moved.root, "--port", port)
        assert busy.status == 2 and f"port {port} can't be used" in busy.err
        os.killpg(process.pid, signal.SIGINT)  # as Ctrl-C does
        errors = [line for line in process.communicate(timeout=60)[1].splitlines() if "still being filled" not in line]
        assert (errors, process.returncode) == ([], 0) and not any(map(alive, family))
    assert not (tmp_path / "ran").exists() and not first.root.exists()


@pytest.fixture(scope="module")
def synced(finished, tmp_path_factory):
    """A results folder, only just begun, that `raybench track` has synced with its own database."""
    folder = Growing(finished, tmp_path_factory.mktemp("synced") / "results").folder
    assert command("track", folder.root).status == 0 and database.is_synced(folder)
    return folder


@pytest.mark.parametrize("victim", ["command", "server"])
def test_the_ui_ends_without_a_traceback_or_a_process_left_while_it_starts(victim, synced):
    with running(*RAYBENCH, "ui", synced.root, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert "MLflow will be at" in process.stdout.readline()
        [server] = wait_for(lambda: named(process, "mlflow server"))
        if victim == "command":
            process.terminate()
        else:
            server.kill()
        errors = process.communicate(timeout=60)[1]
        assert not alive(server)
    assert "Traceback" not in errors
    assert (process.returncode, "mlflow-ui.log" in errors) == ((0, False) if victim == "command" else (1, True))
