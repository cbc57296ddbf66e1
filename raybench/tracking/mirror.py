"""Mirrors a journal into MLflow: a parent run for each search, and a child run for each trial and final.

Every run has tags that say what it mirrors, so syncing again adds only what is missing. After any error, nobody knows
which requests the store has taken. The caller must then make a new `Mirror`, which starts from what the store has.
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from raybench.digests import digest
from raybench.results.index import FolderIndex
from raybench.results.rows import Cell, Evaluation, Final, Round, SearchRecord, Start, TrialRecord, Underway
from raybench.tracking import database, names, pages, run_content
from raybench.tracking.embedded import EmbeddedStore
from raybench.tracking.logged_models import LoggedModels
from raybench.tracking.names import ENDED_AS, MIRRORS, MIRRORS_SEARCH, PARENT_RUN, SEARCH
from raybench.tracking.overview import Overview
from raybench.tracking.run_content import RUNNING, MetricKey, RunContent
from raybench.tracking.store import MlflowStore, StoredRun, now_ms


@dataclass(slots=True)
class _MirroredRun:
    """What the mirror knows of a run in the store."""

    id: str
    start_ms: int
    parent_id: str = ""
    ended_as: str = ""  # the digest of the journal row that the run shows in full, once it has ended
    running: bool = True
    params_logged: bool = False
    values: dict[MetricKey, float] | None = None  # None until they are read from the store


class Mirror:
    """Syncs the store at `uri` with a journal. Call `sync` whenever the journal may have grown, and `close` at the end.

    `damaged` says that an earlier mirror found the folder's own database damaged, so that it must be rebuilt.
    """

    def __init__(self, index: FolderIndex, uri: str, *, damaged: bool = False) -> None:
        index.refresh()
        self._index = index
        is_embedded = uri == database.embedded_uri(index.folder)
        store = EmbeddedStore(index.folder, index.id, damaged=damaged) if is_embedded else MlflowStore(uri, index.id)
        self._store = store
        experiment_tags = store.open_experiment(index.start.name, names.EXPERIMENT_TAGS)
        store.tag_experiment(pages.missing_tags(index.start, store.experiment_id, experiment_tags))
        self._overview = Overview(store, index)
        for run in store.runs({"kind": names.DISCARDED}):
            store.discard(run.id)

        # Both are by the SEARCH tag. A search's children are only read, and kept, while it may still change.
        self._parents = self._adopt(store.runs({"kind": "search"}), by_tag=SEARCH)
        self._children: dict[str, dict[str, _MirroredRun]] = {}

        # These are the queues of work, as ordered sets: the numbers of ended trials, and trainings with new points.
        self._pending: dict[Cell, dict[int, None]] = defaultdict(dict)
        self._growing = dict.fromkeys(index.underway)
        self._begun_earlier = set(index.begun)  # these may have children even if their parent is gone
        self._queue_unsynced(index.recorded_cells)
        self._artifact_error: Exception | None = None
        self.runs_written = 0

    def _queue_unsynced(self, cells: Iterable[Cell]) -> None:
        for cell in cells:
            trials = self._index.trials_of(cell)
            has_results = trials or self._index.search(cell) or self._index.replaced_trials(cell)
            if has_results and not self._search_is_synced(cell):
                self._pending[cell] = dict.fromkeys(trial.number for trial in trials)
                self._begun_earlier.add(cell)

    @property
    def runs_left(self) -> int:
        """About how many runs are still to be written."""
        return sum(len(numbers) + 1 for numbers in self._pending.values())

    def sync(self, keep_going: Callable[[], bool] = lambda: True) -> None:
        """Reads the journal's new rows, and writes what the store lacks. It stops once `keep_going` is false."""
        for row in self._index.refresh():
            if isinstance(row, TrialRecord):
                self._pending[row.cell][row.number] = None
            elif isinstance(row, SearchRecord):
                self._pending.setdefault(row.cell, {})
            elif isinstance(row, Start):
                self._queue_unsynced(self._index.recorded_cells)
            elif isinstance(row, Round):  # a resumed race brings back the searches that it had
                self._queue_unsynced(entrant.cell for entrant in row.entrants)
            elif isinstance(row, Underway | Evaluation):
                self._growing[row.training] = None
        self._overview.copy_journal()

        for cell, numbers in list(self._pending.items()):
            for number in list(numbers):
                if not keep_going():
                    return
                trial = self._index.trial(cell, number)
                if trial and cell in self._index.planned:  # a later start may have dropped the trial or its search
                    self._write_trial(trial)
                del numbers[number]
            search = self._index.search(cell)
            # Until a search has ended, it may yet come to the trials that it had under an earlier plan.
            is_settled = search or cell not in self._index.planned
            for trial in self._index.replaced_trials(cell) if is_settled else []:
                if not keep_going():
                    return
                self._write_trial(trial)
            if not keep_going():
                return
            if search:
                self._finish_search(search)
            del self._pending[cell]

        for training in list(self._growing):
            if not keep_going():
                return
            job = self._index.underway.get(training)
            if job and not self._index.trial(job.cell, job.number):
                self._write_trial(job)
            del self._growing[training]

    def close(self, *, upload: bool = True) -> None:
        """Ends every open run, and adds the artifacts and models. An unfinished run is KILLED until it resumes."""
        for run in self._store.runs({}, only_running=True):
            if run.id not in self._overview.run_ids:
                self._close_run(run)
        synced = not self.runs_left
        self._overview.close(synced=synced)
        if synced and (upload or self._store.uploads_are_cheap):
            self._overview.upload_artifacts()
            experiment_run, _ = self._overview.run_ids
            models = LoggedModels(self._store, self._index, experiment_run, self._run_of, self._rewrite_search_run)
            models.sync(is_finished=self._overview.experiment_is_finished)
        if self._artifact_error:
            raise self._artifact_error
        self._store.close(self._index.bytes_read if synced else None)

    def _close_run(self, run: StoredRun) -> None:
        """Ends a run that is RUNNING. A request that timed out may still have created or reopened it, much later."""
        search_key = run.tags.get(SEARCH, "")
        parent = self._parents.get(search_key)
        mirrors = run.tags.get(MIRRORS, "")
        if mirrors == MIRRORS_SEARCH or (parent and parent.ended_as):
            expected = parent
        else:
            expected = self._children.get(search_key, {}).get(mirrors)

        if not search_key or (expected and expected.id != run.id):
            self._store.discard(run.id)
        elif expected and expected.ended_as and run.tags.get(ENDED_AS):
            self._store.set_status(run.id, _mlflow_status(run.tags["status"]))
        else:
            self._store.log(run.id, tags={"status": "interrupted"})
            self._store.set_status(run.id, "KILLED")

    def _adopt(self, stored: Iterable[StoredRun], by_tag: str) -> dict[str, _MirroredRun]:
        """Returns the runs by their value of a tag. Of duplicates, it keeps one that has ended and deletes the rest."""
        runs: dict[str, _MirroredRun] = {}
        for run in stored:
            has_ended = run.status in ("FINISHED", "FAILED")
            adopted = _MirroredRun(
                run.id,
                run.start_ms,
                parent_id=run.tags.get(PARENT_RUN, ""),
                ended_as=run.tags.get(ENDED_AS, "") if has_ended else "",
                running=run.status == "RUNNING" and run.tags.get("status") == RUNNING,
            )
            key = run.tags[by_tag]
            if key not in runs:
                runs[key] = adopted
            elif adopted.ended_as:
                self._store.discard(runs[key].id)
                runs[key] = adopted
            else:
                self._store.discard(adopted.id)
        return runs

    def _search_is_synced(self, cell: Cell) -> bool:
        parent = self._parents.get(names.search_key(cell))
        search = self._index.search(cell)
        return bool(parent and search and parent.ended_as == self._search_digest(search))

    def _search_digest(self, search: SearchRecord) -> str:
        """Includes the row's offset in the journal, since a search that was retried may end with an equal row.

        It is stored, so it covers only the fields of format 1.
        """
        row = digest(self._index.search_offsets[search.cell], search.model_dump_json(exclude={"flat"}))
        stage = self._index.stage_of(search.cell)
        return row if stage == "search" else digest(row, stage)

    def _open_search(self, cell: Cell) -> dict[str, _MirroredRun]:
        """Makes sure that the search has a running parent, and returns its children by their MIRRORS tag."""
        key = names.search_key(cell)
        if key not in self._children:
            may_have_children = key in self._parents or cell in self._begun_earlier
            stored = self._store.runs({SEARCH: key}) if may_have_children else []
            children = [run for run in stored if run.tags[MIRRORS] != MIRRORS_SEARCH]
            self._children[key] = self._adopt(children, by_tag=MIRRORS)
            self._parents[key] = self._write(cell, self._parents.get(key), run_content.of_running_search(cell))
            self._reparent_children(key)
        return self._children[key]

    def _reparent_children(self, search_key: str) -> None:
        """Points a search's children at its parent run, which may have been deleted or replaced."""
        parent_id = self._parents[search_key].id
        for child in self._children[search_key].values():
            if child.parent_id != parent_id:
                self._store.log(child.id, tags={PARENT_RUN: parent_id})
                child.parent_id = parent_id

    def _write_trial(self, trial: TrialRecord | Underway) -> None:
        children = self._open_search(trial.cell)
        mirrors = run_content.mirrors_trial(trial)
        ended_as = digest(trial.model_dump_json()) if isinstance(trial, TrialRecord) else ""
        if ended_as and mirrors in children and children[mirrors].ended_as == ended_as:
            return
        if mirrors in children and children[mirrors].ended_as and mirrors == run_content.mirrors_as_present(trial):
            # That run may show where an earlier plan ended this trial. It then stays, as that earlier trial's.
            for earlier in self._index.replaced_trials(trial.cell):
                if earlier.number == trial.number and earlier.training == trial.training:
                    self._write_trial(earlier)

        # Other searches may have taken the same training further than this trial has come.
        last_step = trial.steps if isinstance(trial, TrialRecord) else trial.until
        evaluations = self._index.evaluations(trial.training)
        curve = [evaluation for evaluation in evaluations if evaluation.is_on_curve(trial.decoding, last_step)]
        content = run_content.of_trial(trial, curve)
        run = children.get(mirrors)
        if run is None and isinstance(trial, TrialRecord):
            run = self._take_over_run(trial, content, children)
        children[mirrors] = self._write(trial.cell, run, content, ended_as)

    def _take_over_run(
        self, trial: TrialRecord, content: RunContent, children: dict[str, _MirroredRun]
    ) -> _MirroredRun | None:
        """Removes from `children` the run that showed the trial before it left the plan or came back, if any."""
        for mirrors in (run_content.mirrors_as_present(trial), run_content.mirrors_as_earlier(trial)):
            run = children.get(mirrors)
            if run and run.ended_as and not self._contradicts(run, content):
                return children.pop(mirrors)
        return None

    def _finish_search(self, search: SearchRecord) -> None:
        """Writes the search's final, deletes the children that it no longer has, and ends its parent run."""
        cell = search.cell
        key = names.search_key(cell)
        children = self._open_search(cell)
        trials = self._index.trials_of(cell)
        present = trials if cell in self._index.planned else []
        wanted = {run_content.mirrors_trial(trial) for trial in [*present, *self._index.replaced_trials(cell)]}

        final = self._index.final_of(search)
        if final:
            content = run_content.of_final(search, final)
            wanted.add(content.mirrors)
            run = children.get(content.mirrors)
            if run is None or not run.ended_as:
                children[content.mirrors] = self._write(cell, run, content, ended_as=final.key)
            self._upload_samples(children[content.mirrors].id, final)

        for stale in children.keys() - wanted:  # a former final, or a trial from before failed ones were retried
            self._store.retire(children.pop(stale).id)

        content = run_content.of_search(search, final, trials, self._index.stage_of(cell))
        if self._contradicts(self._parents[key], content):
            self._store.retire(self._parents[key].id)
            self._parents[key] = self._write(cell, None, run_content.of_running_search(cell))
            self._reparent_children(key)
        self._write(cell, self._parents[key], content, ended_as=self._search_digest(search))
        del self._children[key]

    def _run_of(self, cell: Cell) -> str:
        return self._parents[names.search_key(cell)].id

    def _rewrite_search_run(self, run_id: str) -> None:
        """Replaces the run of a search that has ended by an equal one, unless a user has added to it."""
        for cell in self._index.recorded_cells:
            search = self._index.search(cell)
            key = names.search_key(cell)
            is_its_run = key in self._parents and self._parents[key].id == run_id
            if search and is_its_run and not self._store.was_added_to(run_id):
                self._store.discard(self._parents.pop(key).id)
                self._begun_earlier.add(cell)
                self._finish_search(search)

    def _upload_samples(self, run_id: str, final: Final) -> None:
        samples = self._index.samples(final.key)
        if not samples or self._artifact_error:
            return
        try:
            with tempfile.TemporaryDirectory() as scratch:
                path = Path(scratch, names.SAMPLES)
                path.write_text("".join(f"{sample.model_dump_json()}\n" for sample in samples), "utf-8")
                self._store.upload(run_id, path, names.SAMPLES)
        except Exception as error:  # an artifact store that is out of reach must not hold up the curves
            self._store.check_exists(run_id)  # this raises if the tracking server is down too
            self._artifact_error = error

    def _contradicts(self, run: _MirroredRun, content: RunContent) -> bool:
        """Returns whether the run has a point that it shouldn't. MLflow can't delete one, so it must be replaced."""
        stored = self._values(run)
        return any(key not in content.points or content.points[key][0] != value for key, value in stored.items())

    def _values(self, run: _MirroredRun) -> dict[MetricKey, float]:
        if run.values is None:
            run.values = self._store.metric_values(run.id)
        return run.values

    def _write(self, cell: Cell, run: _MirroredRun | None, content: RunContent, ended_as: str = "") -> _MirroredRun:
        """Adds to a run what it lacks of `content`, or creates it, and returns the run that now shows it.

        A new run that has already ended takes three requests: `create_run`, `log_batch` and `set_terminated`.
        """
        if run and ended_as and self._contradicts(run, content):
            self._store.retire(run.id)
            run = None

        still_running = content.status == RUNNING
        tags = {**content.tags, "status": content.status, ENDED_AS: ended_as}
        if run is None:
            run = self._create_run(cell, content, tags)
            tags = {}
        elif not run.running:
            self._store.set_status(run.id, "RUNNING")
        elif still_running:
            tags = {}  # it has them all, and a request that arrived late would undo the run's end

        values = self._values(run)
        missing = {key: point for key, point in content.points.items() if key not in values}
        # A point's time follows from the journal, so a request that arrives twice stores nothing twice.
        points = [
            (name, value, run.start_ms + int(1000 * seconds), step)
            for (name, step), (value, seconds) in missing.items()
        ]
        self._store.log(run.id, points, {} if run.params_logged else content.params, tags)
        values.update((key, value) for key, (value, _) in missing.items())
        run.params_logged = True

        if not still_running:
            self._store.set_status(run.id, _mlflow_status(content.status))
            run.values = None
            self.runs_written += 1
        run.running = still_running
        run.ended_as = ended_as
        return run

    def _create_run(self, cell: Cell, content: RunContent, tags: dict[str, str]) -> _MirroredRun:
        search_key = names.search_key(cell)
        tags = tags | names.cell_tags(cell)
        tags |= {SEARCH: search_key, MIRRORS: content.mirrors}
        if content.mirrors != MIRRORS_SEARCH:
            tags[PARENT_RUN] = self._parents[search_key].id
        start_ms = now_ms() - int(1000 * content.seconds)
        run_id = self._store.create_run(content.name, tags, start_ms)
        return _MirroredRun(run_id, start_ms, parent_id=tags.get(PARENT_RUN, ""), values={})


def _mlflow_status(status: str) -> str:
    """Returns MLflow's status for a run that has ended with this status of raybench's."""
    return "FAILED" if status in ("diverged", "failed") else "FINISHED"
