"""Reads the journals of experiments back from a tracking server or database, for `raybench report URI`."""

import logging
import os
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from raybench.errors import BadInput, RaybenchError, unknown
from raybench.redaction import redact, without_secrets
from raybench.tracking.writer import DEFAULT_TIMEOUT, NO_TELEMETRY

# MLflow reads some of these as it is imported.
_DEFAULTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false"}
os.environ.update(DEFAULT_TIMEOUT | _DEFAULTS | dict(os.environ) | NO_TELEMETRY)

from mlflow import MlflowClient
from mlflow.entities import Experiment, Run

from raybench.results import journal
from raybench.results.index import JournalIndex
from raybench.results.rows import Prediction
from raybench.tracking import names
from raybench.tracking.overview import JOURNAL_KIND, decode_journal
from raybench.tracking.store import all_pages, find_runs


class MlflowIndex(JournalIndex):
    """The journal that MLflow holds in the tags of `journal_run`. `origin` names it in error messages."""

    def __init__(self, client: MlflowClient, journal_run: Run, origin: str) -> None:
        names.check_format(journal_run.data.tags, origin)
        try:
            lines = decode_journal(journal_run.data.tags).split(b"\n")[:-1]
        except (ValueError, zlib.error):
            raise BadInput(f"{origin} is damaged. Delete its journal run, and repeat the run's command.") from None
        super().__init__(journal.parse(line, number, origin) for number, line in enumerate(lines, 1))
        self._client = client
        self._experiment_id = journal_run.info.experiment_id

    def samples(self, final: str) -> list[Prediction]:
        try:
            tags = {names.JOURNAL: self.id, names.MIRRORS: names.mirrors_final(final)}
            run = next(find_runs(self._client, self._experiment_id, tags))
            with tempfile.TemporaryDirectory() as scratch:
                text = Path(self._client.download_artifacts(run.info.run_id, names.SAMPLES, scratch)).read_bytes()
            return list(map(Prediction.model_validate_json, text.splitlines()))
        except Exception:  # each kind of artifact store fails in its own way, and only the page's samples need it
            return []


def read_tracked(uri: str, wanted: Sequence[str]) -> dict[str, JournalIndex]:
    """Returns the journals of the `wanted` experiments by name, or that of the only experiment if none is named.

    If several results folders share an experiment's name, each one's journal is named `NAME/ID`.
    """
    shown = without_secrets(uri)
    if uri.startswith("sqlite:///") and not Path(unquote(uri.removeprefix("sqlite:///"))).is_file():
        raise BadInput(
            f"{shown}: no such database. An absolute path has four slashes, as in sqlite:////home/mlflow.db."
        )
    for name in ("mlflow", "urllib3"):  # their warnings quote the URI
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        client = MlflowClient(uri)
        ours = all_pages(client.search_experiments, filter_string=f"tags.`{names.EXPERIMENT_TAG}` = 'true'")
        experiments = {experiment.name: experiment for experiment in ours}
        if len(experiments) != 1 and not wanted:
            remedy = f"Name one or more with --experiment: {', '.join(experiments)}" if experiments else "Check the URI"
            raise BadInput(f"{shown} has {len(experiments) or 'no'} experiments of raybench. {remedy}.")
        found: dict[str, JournalIndex] = {}
        for asked in wanted or experiments:
            name = asked.partition("/")[0]
            if name not in experiments:
                raise BadInput(f"{shown}: {unknown('experiment', name, experiments)}")
            found |= _journals(client, experiments[name], asked, shown)
        return found
    except RaybenchError:
        raise
    except Exception as error:  # from HTTP, from any database's driver, or from MLflow itself
        cause = redact(str(error), uri).strip().partition("\n")[0]
        cause = "nothing answers there" if "NewConnectionError" in cause else cause[:200]
        raise RaybenchError(
            f"can't read MLflow at {shown}: {cause}. Check the URI, and that its server runs."
        ) from None


def _journals(client: MlflowClient, experiment: Experiment, asked: str, shown: str) -> dict[str, JournalIndex]:
    """Returns the experiment's journals that `asked`, which is `NAME` or `NAME/ID`, stands for."""
    found = find_runs(client, experiment.experiment_id, {"kind": JOURNAL_KIND})
    oldest_first = sorted(found, key=lambda run: run.info.start_time)
    runs = {f"{experiment.name}/{run.data.tags[names.JOURNAL][:8]}": run for run in oldest_first}
    if "/" in asked and asked not in runs:
        raise BadInput(f"{shown}: {unknown('experiment', asked, runs)}")
    journals: dict[str, JournalIndex] = {}
    for name, run in runs.items():
        if name.startswith(asked):
            index = MlflowIndex(client, run, f"{name} at {shown}")
            if index.starts:
                journals[asked if len(runs) == 1 else name] = index
    if not journals:
        raise BadInput(f"{asked} at {shown} has no results yet. Run the experiment first.")
    return journals
