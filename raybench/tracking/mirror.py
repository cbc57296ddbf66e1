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
from mlflow.entities import Metric, Param, Run, RunTag

from raybench.records.folder import Folder
from raybench.records.results import Results
from raybench.records.rows import FORMAT, Cell, Evaluation, Final, Params, Search, Start, Trial

JOURNAL, SEARCH, MIRRORS, FINISHED_AS = (f"raybench.{name}" for name in ("journal", "search", "mirrors", "finished_as"))
PARENT = "search"

Point = tuple[str, float, int]  # name, value, step


class Mirror:
    def __init__(self, results: Results, uri: str) -> None:
        self.results, self.client = results, MlflowClient(uri)
        results.refresh()
        self.experiment = self._experiment(local=uri.startswith("sqlite"))
        self._runs: dict[str, dict[str, str]] = defaultdict(dict)  # run ids, by search and by what they mirror
        self._finished: dict[str, str] = {}  # by search: the row that its parent shows
        self._open: set[str] = set()
        self._adopt()
        self._mirror(results.start.cells)

    def _experiment(self, local: bool) -> str:
        name = self.results.start.name
        if found := self.client.get_experiment_by_name(name):
            if found.lifecycle_stage == "deleted":
                self.client.restore_experiment(found.experiment_id)
            return str(found.experiment_id)
        artifacts = (self.results.folder.root / "mlartifacts").as_uri() if local else None
        return self.client.create_experiment(name, artifact_location=artifacts)

    def _existing(self) -> Iterable[Run]:
        token = None
        while True:
            page = self.client.search_runs(
                [self.experiment], f"tags.`{JOURNAL}` = '{self.results.id}'", page_token=token
            )
            yield from page
            if not (token := page.token):
                return

    def _adopt(self) -> None:
        for run in list(self._existing()):
            tags, run_id = run.data.tags, run.info.run_id
            if tags[MIRRORS] != PARENT and run.info.status == "RUNNING":  # half written when a writer was killed
                self._discard(run_id)
                continue
            self._runs[tags[SEARCH]][tags[MIRRORS]] = run_id
            if run.info.status == "RUNNING":
                self._open.add(run_id)
            elif tags[MIRRORS] == PARENT and FINISHED_AS in tags:
                self._finished[tags[SEARCH]] = tags[FINISHED_AS]

    def _discard(self, run_id: str) -> None:
        self.client.set_terminated(run_id, "KILLED")
        self.client.delete_run(run_id)

    def catch_up(self) -> None:
        cells: dict[Cell, None] = {}
        for row in self.results.refresh():
            if isinstance(row, Trial | Search):
                cells[row.cell] = None
            elif isinstance(row, Start):
                cells |= dict.fromkeys(row.cells)
        self._mirror(cells)

    def close(self) -> None:
        """A search that didn't finish is marked as killed, until it is resumed."""
        for run_id in self._open:
            self.client.set_terminated(run_id, "KILLED")

    def _mirror(self, cells: Iterable[Cell]) -> None:
        for cell in cells:
            trials, search = self.results.trials_of(cell), self.results.search(cell)
            if not (trials or search) or (search and self._finished.get(str(cell)) == _digest(search)):
                continue
            runs = self._runs[str(cell)]
            if PARENT not in runs:
                runs[PARENT] = self._create(cell, PARENT, str(cell), {"kind": "search"})
            elif runs[PARENT] not in self._open:
                self.client.update_run(runs[PARENT], status="RUNNING")
            self._open.add(runs[PARENT])
            current = {PARENT, *map(self._trial, trials)}
            if search:
                if final := self.results.final_of(search):
                    current.add(self._final(search, final))
                for stale in runs.keys() - current:  # failed trials that have been tried again
                    self._discard(runs.pop(stale))
                self._finish(search, final, len(trials))

    def _trial(self, trial: Trial) -> str:
        mirrors = f"trial {trial.number} {trial.training} {trial.status}"
        if mirrors not in self._runs[str(trial.cell)]:
            tags = {"kind": "trial", "status": trial.status, "trial": trial.id, "stage": trial.stage}
            run_id = self._create(trial.cell, mirrors, trial.id, tags, trial.seconds)
            points = _curve(self.results.curve(trial)) + _summary(
                trial.steps, objective=trial.objective, steps=trial.steps
            )
            self._end(run_id, points, trial.params, {}, failed=trial.objective is None)
        return mirrors

    def _final(self, search: Search, final: Final) -> str:
        mirrors = f"final {final.key}"
        if mirrors not in self._runs[str(search.cell)]:
            seconds = sum(evaluation.train_seconds + evaluation.eval_seconds for evaluation in final.curve)
            tags = {"kind": "final", "status": "completed" if final.test else "diverged"}
            run_id = self._create(search.cell, mirrors, f"{search.cell}/final", tags, seconds)
            signatures = {f"signature.{name}": signature for name, signature in final.signatures.items()}
            self._end(
                run_id,
                _curve(final.curve) + _test(final),
                search.params | final.optimizer,
                signatures,
                not final.test,
            )
        return mirrors

    def _finish(self, search: Search, final: Final | None, trials: int) -> None:
        run_id = self._runs[str(search.cell)][PARENT]
        points = _summary(0, objective=search.objective, steps_charged=search.charged, trials=trials)
        # Tags, not parameters: those can't change, and a winner can when failed trials are tried again.
        tags = {f"winner.{key}": str(value) for key, value in search.params.items()} | {FINISHED_AS: _digest(search)}
        self._end(run_id, points + (_test(final) if final else []), {}, tags, failed=not (final and final.test))
        self._open.remove(run_id)
        self._finished[str(search.cell)] = _digest(search)

    def _create(self, cell: Cell, mirrors: str, name: str, tags: Mapping[str, str], seconds: float = 0) -> str:
        runs = self._runs[str(cell)]
        tags = {
            **tags,
            **{key: str(value) for key, value in cell._asdict().items()},
            **{JOURNAL: self.results.id, SEARCH: str(cell), MIRRORS: mirrors, "raybench.format": str(FORMAT)},
            **({} if mirrors == PARENT else {"mlflow.parentRunId": runs[PARENT]}),
        }
        run = self.client.create_run(self.experiment, int((time.time() - seconds) * 1000), tags, name)
        runs[mirrors] = str(run.info.run_id)
        return runs[mirrors]

    def _end(self, run_id: str, points: list[Point], params: Params, tags: Mapping[str, str], failed: bool) -> None:
        now = int(time.time() * 1000)
        self.client.log_batch(
            run_id,
            [Metric(name, value, now, step) for name, value, step in points],
            [Param(key, str(value)) for key, value in params.items()],
            [RunTag(key, value) for key, value in tags.items()],
        )
        self.client.set_terminated(run_id, "FAILED" if failed else "FINISHED")


def _digest(search: Search) -> str:
    return hashlib.sha256(search.model_dump_json().encode()).hexdigest()[:16]


def _summary(step: int, **values: float | None) -> list[Point]:
    return [(name, value, step) for name, value in values.items() if value is not None]


def _curve(evaluations: Iterable[Evaluation]) -> list[Point]:
    return [
        point
        for e in evaluations
        for point in _summary(e.step, train_loss=e.train_loss, **{f"validation_{k}": v for k, v in e.scores.items()})
    ]


def _test(final: Final) -> list[Point]:
    test = {f"test_{name}": value for name, value in final.test.items()}
    return _summary(final.best_step or 0, **test, empty_share=final.empty_share, capped_share=final.capped_share)


def follow(folder: Folder, uri: str) -> None:
    """Mirrors until standard input closes."""
    parent = threading.Thread(target=os.read, args=(0, 1), daemon=True)
    parent.start()
    with FileLock(folder.logs / "mlflow.lock"):  # the writer of a killed run may still be catching up
        mirror = Mirror(Results(folder), uri)
        try:
            while parent.is_alive():
                parent.join(1)
                mirror.catch_up()
            mirror.catch_up()
        finally:
            mirror.close()


if __name__ == "__main__":
    follow(Folder(sys.argv[1]), os.environ["MLFLOW_TRACKING_URI"])
