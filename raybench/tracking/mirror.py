"""Mirrors a journal into MLflow: a parent run for each search, and a child for each trial and final.

Every run has a tag that says what it mirrors, so mirroring again adds only what is missing.
"""

import hashlib
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Run

from raybench.records.folder import Folder
from raybench.records.results import Results
from raybench.records.rows import FORMAT, Cell, Evaluation, Final, Params, Search, Start, Trial, Underway
from raybench.tracking import names, store, ui
from raybench.tracking.names import FINISHED_AS, JOURNAL, MIRRORS, SEARCH
from raybench.tracking.overview import Overview
from raybench.tracking.store import Point

PARENT = "search"
EVERY_SECONDS = 2


class Mirror:
    def __init__(self, results: Results, uri: str) -> None:
        self.results, self.client = results, MlflowClient(uri)
        results.refresh()
        self.experiment = self._experiment(local=not uri.startswith(("http", "databricks")))
        self._runs: dict[str, dict[str, str]] = defaultdict(dict)  # run ids, by search and by what they mirror
        self._finished: dict[str, str] = {}  # by search: the row that its parent shows
        self._open: dict[str, int] = {}  # by run id: the last step that it shows
        self._artifact_error: Exception | None = None
        existing = list(store.find(self.client, self.experiment, {JOURNAL: results.id}))
        self._adopt(run for run in existing if SEARCH in run.data.tags)
        self._overview = Overview(self.client, self.experiment, results, {r.data.tags["kind"]: r for r in existing})
        self._overview.copy_journal()
        self._mirror(results.start.cells)

    def _experiment(self, local: bool) -> str:
        """A database, unlike a server, has no place of its own for artifacts. They go into the results folder."""
        name, tags = self.results.start.name, ui.experiment_tags(self.results.start.metrics)
        if found := self.client.get_experiment_by_name(name):
            if found.lifecycle_stage == "deleted":
                self.client.restore_experiment(found.experiment_id)
            for key in tags.keys() - found.tags.keys():
                self.client.set_experiment_tag(found.experiment_id, key, tags[key])
            return str(found.experiment_id)
        artifacts = (self.results.folder.root / "mlartifacts").as_uri() if local else None
        return self.client.create_experiment(name, artifacts, tags)

    def _adopt(self, runs: Iterable[Run]) -> None:
        for run in runs:
            tags, run_id = run.data.tags, run.info.run_id
            if tags[MIRRORS] != PARENT and run.info.status in ("RUNNING", "KILLED"):  # half written
                self._discard(run_id)
                continue
            self._runs[tags[SEARCH]][tags[MIRRORS]] = run_id
            if run.info.status == "RUNNING":
                self._open[run_id] = 0
            elif tags[MIRRORS] == PARENT and run.info.status != "KILLED" and FINISHED_AS in tags:
                self._finished[tags[SEARCH]] = tags[FINISHED_AS]

    def _discard(self, run_id: str) -> None:
        self.client.set_terminated(run_id, "KILLED")
        self.client.delete_run(run_id)
        self._open.pop(run_id, None)

    def catch_up(self) -> None:
        cells: dict[Cell, None] = {}
        trainings: dict[str, None] = {}
        for row in self.results.refresh():
            if isinstance(row, Trial | Search):
                cells[row.cell] = None
            elif isinstance(row, Start):
                cells |= dict.fromkeys(row.cells)
            elif isinstance(row, Underway | Evaluation):
                trainings[row.training] = None
        self._mirror(cells)
        for training in trainings:
            if (job := self.results.underway.get(training)) and not self.results.trial(job.cell, job.number):
                self._underway(job)
        self._overview.copy_journal()

    def close(self) -> None:
        """What didn't finish is marked as killed, until it is resumed."""
        for run_id in self._open:
            self.client.set_tag(run_id, "status", "interrupted")
            self.client.set_terminated(run_id, "KILLED")
        self._overview.close()
        self._overview.upload()
        if self._artifact_error:
            raise self._artifact_error

    def _mirror(self, cells: Iterable[Cell]) -> None:
        for cell in cells:
            trials, search = self.results.trials_of(cell), self.results.search(cell)
            if not (trials or search) or (search and self._finished.get(str(cell)) == _digest(search)):
                continue
            runs = self._opened(cell)
            current = {PARENT, *map(self._trial, trials)}
            if search:
                if final := self.results.final_of(search):
                    current.add(self._final(search, final))
                for stale in runs.keys() - current:  # failed trials that have been tried again
                    self._discard(runs.pop(stale))
                self._finish(search, final, len(trials))

    def _opened(self, cell: Cell) -> dict[str, str]:
        """A search's runs, with its parent among them and running."""
        runs = self._runs[str(cell)]
        if PARENT not in runs:
            self._create(cell, PARENT, names.search(cell), {"kind": "search"})
        elif runs[PARENT] not in self._open:
            self.client.update_run(runs[PARENT], status="RUNNING")
            self.client.set_tag(runs[PARENT], "status", "running")
            self._open[runs[PARENT]] = 0
        return runs

    def _started(self, trial: Trial | Underway, seconds: float = 0) -> str:
        mirrors, name = _mirrors(trial, "running"), names.trial(trial.cell, trial.number, trial.params)
        tags = {"kind": "trial", "trial": f"{trial.cell}/{trial.number}"}
        return self._opened(trial.cell).get(mirrors) or self._create(trial.cell, mirrors, name, tags, seconds)

    def _underway(self, job: Underway) -> None:
        run_id = self._started(job)
        curve = [e for e in self.results.evaluations(job.training) if e.decoding == job.decoding and e.on_grid]
        new = [evaluation for evaluation in curve if self._open[run_id] < evaluation.step <= job.until]
        store.log(self.client, run_id, _curve(new), job.params)
        self._open[run_id] = new[-1].step if new else self._open[run_id]

    def _trial(self, trial: Trial) -> str:
        mirrors, runs = _mirrors(trial, trial.status), self._runs[str(trial.cell)]
        if mirrors not in runs:
            runs[mirrors] = run_id = self._started(trial, trial.seconds)
            del runs[_mirrors(trial, "running")]
            points = _curve(e for e in self.results.curve(trial) if e.step > self._open[run_id])
            points += _summary(trial.steps, {"objective": trial.objective, "steps": trial.steps})
            self._end(run_id, points, trial.params, {MIRRORS: mirrors, "stage": trial.stage}, trial.status)
        return mirrors

    def _final(self, search: Search, final: Final) -> str:
        mirrors = names.mirrors_final(final.key)
        if mirrors not in self._runs[str(search.cell)]:
            seconds = sum(evaluation.train_seconds + evaluation.eval_seconds for evaluation in final.curve)
            run_id = self._create(search.cell, mirrors, names.final(search.cell), {"kind": "final"}, seconds)
            self._samples(run_id, final)
            signatures = {f"signature.{name}": signature for name, signature in final.signatures.items()}
            points = _curve(final.curve) + _test(final)
            self._end(run_id, points, search.params | final.optimizer, signatures, _status(final))
        return mirrors

    def _samples(self, run_id: str, final: Final) -> None:
        lines = "".join(f"{sample.model_dump_json()}\n" for sample in self.results.samples(final.key))
        try:
            if lines and not self._artifact_error:
                self.client.log_text(run_id, lines, names.SAMPLES)
        except Exception as error:  # an artifact store that is out of reach must not cost the curves
            self._artifact_error = error

    def _finish(self, search: Search, final: Final | None, trials: int) -> None:
        run_id = self._runs[str(search.cell)][PARENT]
        points = _summary(0, {"objective": search.objective, "steps_charged": search.charged, "trials": trials})
        if final:  # so that the UI's charts compare searches without any being unfolded
            points += _curve(final.curve) + _test(final)
        # Tags, not parameters: those can't change, and a winner can when failed trials are tried again.
        tags = {f"winner.{key}": str(value) for key, value in search.params.items()} | {FINISHED_AS: _digest(search)}
        statuses = {trial.status for trial in self.results.trials_of(search.cell)}
        lost = "diverged" if "diverged" in statuses and search.winner is None else "failed"
        self._end(run_id, points, {}, tags, _status(final) if final else lost)
        self._finished[str(search.cell)] = _digest(search)

    def _create(self, cell: Cell, mirrors: str, name: str, tags: Mapping[str, str], seconds: float = 0) -> str:
        runs = self._runs[str(cell)]
        tags = {
            **tags,
            **{key: str(value) for key, value in cell._asdict().items()},
            **{JOURNAL: self.results.id, SEARCH: str(cell), MIRRORS: mirrors, "raybench.format": str(FORMAT)},
            **({} if mirrors == PARENT else {names.PARENT_RUN: runs[PARENT]}),
            "status": "running",
        }
        run = self.client.create_run(self.experiment, int((time.time() - seconds) * 1000), tags, name)
        runs[mirrors] = str(run.info.run_id)
        self._open[runs[mirrors]] = 0
        return runs[mirrors]

    def _end(self, run_id: str, points: list[Point], params: Params, tags: Mapping[str, str], status: str) -> None:
        store.log(self.client, run_id, points, params, {**tags, "status": status})
        self.client.set_terminated(run_id, "FAILED" if status in ("diverged", "failed") else "FINISHED")
        del self._open[run_id]


def _mirrors(trial: Trial | Underway, status: str) -> str:
    return f"trial {trial.number} {trial.training} {status}"


def _status(final: Final) -> str:
    return "completed" if final.test else "diverged"


def _digest(search: Search) -> str:
    return hashlib.sha256(search.model_dump_json().encode()).hexdigest()[:16]


def _summary(step: int, values: Mapping[str, float | None]) -> list[Point]:
    return [(name, value, step) for name, value in values.items() if value is not None]


def _curve(evaluations: Iterable[Evaluation]) -> list[Point]:
    return [
        point
        for e in evaluations
        for point in _summary(
            e.step, {"train_loss": e.train_loss} | {f"validation_{k}": v for k, v in e.scores.items()}
        )
    ]


def _test(final: Final) -> list[Point]:
    shares = {"empty_share": final.empty_share, "capped_share": final.capped_share}
    return _summary(final.best_step or 0, shares | {f"test_{name}": value for name, value in final.test.items()})


def follow(folder: Folder, uri: str) -> None:
    """Mirrors until standard input closes."""
    parent = threading.Thread(target=os.read, args=(0, 1), daemon=True)
    parent.start()
    with FileLock(folder.logs / "mlflow.lock"):  # the writer of a killed run may still be catching up
        mirror = Mirror(Results(folder), uri)
        try:
            while parent.is_alive():
                parent.join(EVERY_SECONDS)
                mirror.catch_up()
            mirror.catch_up()
        finally:
            mirror.close()


if __name__ == "__main__":
    follow(Folder(sys.argv[1]), os.environ["MLFLOW_TRACKING_URI"])
