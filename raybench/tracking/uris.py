"""Checks a tracking URI without connecting to it, and without importing MLflow, which takes seconds."""

from importlib.metadata import entry_points
from pathlib import Path
from urllib.parse import urlsplit

from raybench.redaction import without_secrets

_SERVERS = ("http", "https")
_DATABASES = ("sqlite", "postgresql", "mysql", "mssql")
_PLUGINS = "mlflow.tracking_store"  # the group of entry points by which a package adds a scheme to MLflow
_REMEDY = "Give a server (http://host:5000) or a database (sqlite:///mlflow.db), or leave it unset."


def problem_with(uri: str) -> str | None:
    """Returns why this URI can never be written, and the remedy. Returns None if it may work."""
    scheme = uri.partition(":")[0].lower()
    if scheme.startswith("databricks"):
        return f"raybench can't write to Databricks, whose experiments must be paths in a workspace. {_REMEDY}"
    if scheme in _SERVERS:
        cause = _problem_with_server(uri)
    elif scheme.partition("+")[0] in _DATABASES:
        cause = _problem_with_database(uri)
    elif entry_points(group=_PLUGINS, name=scheme):
        cause = None
    elif scheme == "file" or "://" not in uri:
        cause = "it is neither a server nor a database"
    else:
        cause = f"it knows no scheme {scheme}://"
    return cause and f"MLflow can't write to {without_secrets(uri)}: {cause}. {_REMEDY}"


def _problem_with_server(uri: str) -> str | None:
    try:
        parts = urlsplit(uri)
        host, _ = parts.hostname, parts.port
    except ValueError:
        return "its host or port is not valid"
    if parts.fragment:
        return "it is a page of the UI, and the server's address ends before the #"
    return None if host else "it names no host"


def _problem_with_database(uri: str) -> str | None:
    from sqlalchemy import make_url  # imported late, since most runs name no database
    from sqlalchemy.exc import ArgumentError

    try:
        url = make_url(uri)
        url.get_dialect().import_dbapi()
    except ImportError as error:
        return f"its driver, the Python package {error.name}, is not installed"
    except (ArgumentError, ValueError):
        return "it is no database URL that SQLAlchemy can read"
    if url.get_backend_name() != "sqlite":
        return None
    if url.host or url.database in (None, "", ":memory:"):
        return "it names no file, whose path must follow three slashes"
    return "it is a folder" if Path(str(url.database)).is_dir() else None
