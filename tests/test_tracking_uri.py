"""A tracking URI that can never be written is refused before anything is trained."""

from importlib.util import find_spec

import pytest
from helpers import command

from raybench.errors import BadSpec
from raybench.results.folder import ResultsFolder
from raybench.tracking.writer import choose_uri


@pytest.mark.parametrize(
    ("uri", "cause"),
    [
        ("wandb://team/project", "no scheme wandb://"),
        ("postgres://me:hunter2@localhost/runs", "no scheme postgres://"),
        ("databricks", "Databricks"),
        ("databricks://profile", "Databricks"),
        ("databricks-uc", "Databricks"),
        ("mlruns", "neither a server nor a database"),
        ("file:///srv/mlruns", "neither a server nor a database"),
        ("localhost:5000", "neither a server nor a database"),
        ("http://", "no host"),
        ("http://localhost:port", "host or port"),
        ("http://localhost:5000/#/experiments/1", "page of the UI"),
        ("sqlite://mlflow.db", "three slashes"),
        ("sqlite:///:memory:", "names no file"),
        ("sqlite:///.", "is a folder"),
        ("sqlite:mlflow.db", "no database URL"),
        ("postgresql+nothing://me:hunter2@localhost/runs", "no database URL"),
    ],
)
def test_a_uri_that_can_never_work_is_refused_with_its_cause(uri, cause, tmp_path, monkeypatch):
    with pytest.raises(BadSpec, match=rf"^tracking.uri: .*{cause}.*Give a server") as refusal:
        choose_uri(uri, ResultsFolder(tmp_path))
    assert "hunter2" not in str(refusal.value)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with pytest.raises(BadSpec, match=rf"^MLFLOW_TRACKING_URI: .*{cause}"):
        choose_uri(None, ResultsFolder(tmp_path))


@pytest.mark.skipif(find_spec("pymysql") is not None, reason="the driver is installed")
def test_a_missing_database_driver_is_named(tmp_path):
    with pytest.raises(BadSpec, match="pymysql, is not installed"):
        choose_uri("mysql+pymysql://localhost/runs", ResultsFolder(tmp_path))


def test_a_uri_that_may_work_is_accepted_and_nothing_is_created(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for uri in ("http://localhost:5000", "https://me:secret@[::1]/mlflow", "sqlite:///new/mlflow.db"):
        assert choose_uri(uri, ResultsFolder(tmp_path)) == uri
    assert not list(tmp_path.iterdir())


def test_a_scheme_that_a_plugin_adds_to_mlflow_is_accepted(tmp_path, monkeypatch):
    package = tmp_path / "lab_store-1.0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: lab-store\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text("[mlflow.tracking_store]\nlab = lab_store:Store\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert choose_uri("lab://runs", ResultsFolder(tmp_path)) == "lab://runs"


def test_the_dry_run_refuses_it_too(tmp_path):
    result = command("run", "quickstart", "--dry-run", "--out", tmp_path / "out", "--set", "tracking.uri=wandb://x")
    assert result.status == 2 and "no scheme wandb://" in result.err and not (tmp_path / "out").exists()
