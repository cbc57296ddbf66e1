"""Reads experiments back from a tracking server or database."""

import logging
import os
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

from raybench.errors import BadInput, RaybenchError, unknown
from raybench.redaction import redact, without_secrets
from raybench.tracking.writer import QUIET, TIMEOUT

# MLflow reads some of these as it is imported.
_USUAL = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false"}
os.environ.update(TIMEOUT | _USUAL | dict(os.environ) | QUIET)

from mlflow import MlflowClient
from mlflow.entities import Experiment, Run

from raybench.results import journal
from raybench.results.index import JournalIndex
from raybench.results.rows import Prediction
from raybench.tracking import blocks, names, store
from raybench.tracking.overview import COPY


class Tracked(JournalIndex):
    def __init__(self, client: MlflowClient, copy: Run, origin: str) -> None:
        names.check_format(copy.data.tags, origin)
        try:
            lines = blocks.decode(copy.data.tags).split(b"\n")[:-1]
        except (ValueError, zlib.error):
            raise BadInput(f"{origin} is damaged. Delete its journal run, and repeat the run's command.") from None
        super().__init__(journal.parse(line, number, origin) for number, line in enumerate(lines, 1))
        self._client, self._experiment = client, copy.info.experiment_id

    def samples(self, final: str) -> list[Prediction]:
        try:
            tags = {names.JOURNAL: self.id, names.MIRRORS: names.mirrors_final(final)}
            run = next(store.find(self._client, self._experiment, tags))
            with tempfile.TemporaryDirectory() as scratch:
                text = Path(self._client.download_artifacts(run.info.run_id, names.SAMPLES, scratch)).read_bytes()
            return list(map(Prediction.model_validate_json, text.splitlines()))
        except Exception:  # each kind of artifact store fails in its own way, and only the page's samples need it
            return []


def read_tracked(uri: str, wanted: Sequence[str]) -> dict[str, JournalIndex]:
    """The named experiments, or the only one. Results folders that share a name are each `NAME/ID`."""
    shown = without_secrets(uri)
    if uri.startswith("sqlite:///") and not Path(unquote(uri.removeprefix("sqlite:///"))).is_file():
        raise BadInput(
            f"{shown}: no such database. An absolute path has four slashes, as in sqlite:////home/mlflow.db."
        )
    for name in ("mlflow", "urllib3"):  # their warnings quote the URI
        logging.getLogger(name).setLevel(logging.CRITICAL)
    try:
        client = MlflowClient(uri)
        experiments = {experiment.name: experiment for experiment in _experiments(client)}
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


def _experiments(client: MlflowClient) -> Iterator[Experiment]:
    token = None
    while True:
        page = client.search_experiments(filter_string=f"tags.`{names.OURS}` = 'true'", page_token=token)
        yield from page
        if not (token := page.token):
            return


def _journals(client: MlflowClient, experiment: Experiment, asked: str, shown: str) -> dict[str, JournalIndex]:
    runs = sorted(store.find(client, experiment.experiment_id, {"kind": COPY}), key=lambda run: run.info.start_time)
    copies = {f"{experiment.name}/{run.data.tags[names.JOURNAL][:8]}": run for run in runs}
    if "/" in asked and asked not in copies:
        raise BadInput(f"{shown}: {unknown('experiment', asked, copies)}")
    read = {name: Tracked(client, run, f"{name} at {shown}") for name, run in copies.items() if name.startswith(asked)}
    if not (started := {name: records for name, records in read.items() if records.starts}):
        raise BadInput(f"{asked} at {shown} has no results yet. Run the experiment first.")
    return {asked if len(copies) == 1 else name: records for name, records in started.items()}
