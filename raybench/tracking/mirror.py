"""Mirrors a journal into MLflow: a parent run for each search, and a child for each trial and final.

Every run has tags that say what it mirrors, so mirroring again adds only what is missing. After any error, nobody
knows what the store took, and so a new mirror must start from what is there.
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from raybench.digests import digest
from raybench.results.index import FolderIndex
from raybench.results.rows import Cell, Evaluation, Final, SearchRecord, TrialRecord, Underway
from raybench.spec.protocol import notice
from raybench.tracking import database, names, run_content
from raybench.tracking.embedded import Embedded
from raybench.tracking.names import ENDED_AS, MIRRORS, PARENT_RUN, SEARCH
from raybench.tracking.outline import Outline
from raybench.tracking.overview import Overview
from raybench.tracking.run_content import PARENT, RUNNING, MetricKey, RunContent
from raybench.tracking.store import Held, MlflowStore, now


@dataclass(slots=True)
class _Run:
    id: str
    started: int
    parent: str = ""
    ended_as: str = ""  # a digest of the row that it shows in full
    running: bool = True
    values: dict[MetricKey, float] | None = None  # None until they are read from the store


class Mirror:
    def __init__(self, outline: Outline, uri: str) -> None:
        self._outline, folder = outline, outline.folder
        for _ in outline.read():
            pass
        store = Embedded(folder, outline.id) if uri == database.embedded_uri(folder) else MlflowStore(uri, outline.id)
        start, self._store = outline.start, store
        store.open_experiment(start.name, names.experiment_tags(start.metrics, notice(start.spec)))
        self._overview = Overview(store, outline)
        for run in list(store.runs({"kind": names.DISCARDED})):
            store.discard(run.id)
        self._parents = self._adopt(store.runs({"kind": "search"}), by=SEARCH)
        # Only a search that may still change has its children read, and it lets go of them when it ends.
        self._children: dict[str, dict[str, _Run]] = {}
        self._growing = dict.fromkeys(outline.underway)  # trainings
        self._waiting: dict[Cell, dict[int, None]] = defaultdict(dict)  # the numbers of trials to look at
        for cell in start.cells:
            if (outline.trials[cell] or cell in outline.searches) and not self._is_finished(cell):
                self._waiting[cell] = dict.fromkeys(sorted(outline.trials[cell]))
        self._earlier = {*self._waiting, *(job.cell for job in outline.underway.values())}
        self._artifact_error: Exception | None = None
        self.written = 0  # runs

    @property
    def behind(self) -> int:
        """About how many runs are still to be written."""
        return sum(len(numbers) + 1 for numbers in self._waiting.values())

    def catch_up(self, go_on: Callable[[], bool] = lambda: True) -> None:
        """`go_on` is asked before each run."""
        for row in self._outline.read():
            if isinstance(row, TrialRecord):
                self._waiting[row.cell][row.number] = None
            elif isinstance(row, SearchRecord):
                self._waiting.setdefault(row.cell, {})
            elif isinstance(row, Underway | Evaluation):
                self._growing[row.training] = None
        self._overview.copy_journal()
        for cell, numbers in list(self._waiting.items()):
            for number in list(numbers):
                if not go_on():
                    return
                if number in self._outline.trials[cell]:
                    trial = self._outline.row(TrialRecord, self._outline.trials[cell][number])
                    self._show_trial(trial, digest(trial.model_dump_json()))
                del numbers[number]
            if not go_on():
                return
            if cell in self._outline.searches:
                self._finish(self._outline.row(SearchRecord, self._outline.searches[cell]))
            del self._waiting[cell]
        for training in list(self._growing):
            if not go_on():
                return
            if (job := self._outline.underway.get(training)) and job.number not in self._outline.trials[job.cell]:
                self._show_trial(job)
            del self._growing[training]

    def close(self, *, uploading: bool = True) -> None:
        """What didn't finish is marked as killed, until it is resumed."""
        for run in list(self._store.runs({}, running=True)):
            if self._is_stray(run):
                self._store.discard(run.id)
            elif run.tags.get(ENDED_AS):  # only its status is missing
                self._store.set_status(run.id, _ending(run.tags["status"]))
            elif run.id not in self._overview.ids:
                self._store.log(run.id, tags={"status": "interrupted"})
                self._store.set_status(run.id, "KILLED")
        self._overview.close(level=not self.behind)
        if (uploading or self._store.uploads_are_free) and not self.behind:
            self._overview.upload()
        if self._artifact_error:
            raise self._artifact_error

    def _is_stray(self, run: Held) -> bool:
        """A request that timed out may still create its run, after another has taken its place."""
        if (search := run.tags.get(SEARCH)) is None:
            return run.id not in self._overview.ids
        parent = self._parents.get(search)
        if parent and parent.ended_as:
            return run.id != parent.id
        own = parent if run.tags[MIRRORS] == PARENT else self._children.get(search, {}).get(run.tags[MIRRORS])
        return own is not None and own.id != run.id

    def _adopt(self, held: Iterable[Held], by: str) -> dict[str, _Run]:
        """By the value of a tag. Of twins, one that has ended is kept."""
        runs: dict[str, _Run] = {}
        twins = []
        for run in held:
            ended_as = run.tags.get(ENDED_AS, "") if run.status in ("FINISHED", "FAILED") else ""
            running = run.status == "RUNNING" and run.tags.get("status") == RUNNING
            new = _Run(run.id, run.started, run.tags.get(PARENT_RUN, ""), ended_as, running)
            if (old := runs.setdefault(run.tags[by], new)) is not new:
                runs[run.tags[by]], twin = (new, old) if ended_as else (old, new)
                twins.append(twin.id)
        for twin_id in twins:  # only now, or the pages would shift
            self._store.discard(twin_id)
        return runs

    def _is_finished(self, cell: Cell) -> bool:
        parent = self._parents.get(names.search_key(cell))
        return bool(parent and cell in self._outline.searches and parent.ended_as == self._digest(cell))

    def _digest(self, cell: Cell) -> str:
        """A search that was tried again may end with the same row, but not at the same place."""
        offset = self._outline.searches[cell]
        return digest(offset, self._outline.row(SearchRecord, offset).model_dump_json())

    def _opened(self, cell: Cell) -> dict[str, _Run]:
        """A search's children, by what they mirror. Its parent is running."""
        if (key := names.search_key(cell)) not in self._children:
            may_have_some = key in self._parents or cell in self._earlier
            held = self._store.runs({SEARCH: key}) if may_have_some else ()
            self._children[key] = self._adopt((run for run in held if run.tags[MIRRORS] != PARENT), by=MIRRORS)
            self._parents[key] = self._show(cell, self._parents.get(key), run_content.of_open_search(cell))
            self._gather(key)
        return self._children[key]

    def _gather(self, key: str) -> None:
        """Their parent may have been deleted, or replaced."""
        parent = self._parents[key].id
        for child in self._children[key].values():
            if child.parent != parent:
                self._store.log(child.id, tags={PARENT_RUN: parent})
                child.parent = parent

    def _show_trial(self, trial: TrialRecord | Underway, ended_as: str = "") -> None:
        children, mirrors = self._opened(trial.cell), run_content.mirrors_trial(trial)
        if not (ended_as and mirrors in children and children[mirrors].ended_as == ended_as):
            look = run_content.of_trial(trial, self._outline.curve(trial))
            children[mirrors] = self._show(trial.cell, children.get(mirrors), look, ended_as)

    def _finish(self, search: SearchRecord) -> None:
        cell, outline = search.cell, self._outline
        key, children = names.search_key(cell), self._opened(cell)
        current, diverged = set(), False
        for trial in (outline.row(TrialRecord, offset) for offset in outline.trials[cell].values()):
            current.add(run_content.mirrors_trial(trial))
            diverged |= trial.status == "diverged"
        final = outline.row(Final, outline.finals[search.final]) if search.final in outline.finals else None
        if final:
            look = run_content.of_final(search, final)
            current.add(look.mirrors)
            if look.mirrors not in children or not children[look.mirrors].ended_as:
                children[look.mirrors] = self._show(cell, children.get(look.mirrors), look, final.key)
            self._add_samples(children[look.mirrors].id, final)
        for stale in children.keys() - current:  # what was decided otherwise once failed trials were tried again
            self._store.discard(children.pop(stale).id)
        look = run_content.of_search(search, final, len(outline.trials[cell]), diverged)
        if self._contradicts(self._parents[key], look):
            self._store.discard(self._parents[key].id)
            self._parents[key] = self._show(cell, None, run_content.of_open_search(cell))
            self._gather(key)
        self._show(cell, self._parents[key], look, self._digest(cell))
        del self._children[key]

    def _add_samples(self, run_id: str, final: Final) -> None:
        samples = FolderIndex(self._outline.folder).samples(final.key)
        try:
            if samples and not self._artifact_error:
                with tempfile.TemporaryDirectory() as scratch:
                    path = Path(scratch, names.SAMPLES)
                    path.write_text("".join(f"{sample.model_dump_json()}\n" for sample in samples), "utf-8")
                    self._store.upload(run_id, path, names.SAMPLES)
        except Exception as error:  # an artifact store that is out of reach must not cost the curves
            self._store.has(run_id)  # raises if it is the server that is down, and then all is tried again
            self._artifact_error = error

    def _contradicts(self, run: _Run, look: RunContent) -> bool:
        """MLflow can't take a point back, so such a run has to be replaced."""
        return any(look.points.get(place, [None])[0] != value for place, value in self._values(run).items())

    def _values(self, run: _Run) -> dict[MetricKey, float]:
        if run.values is None:
            run.values = self._store.values(run.id)
        return run.values

    def _show(self, cell: Cell, run: _Run | None, look: RunContent, ended_as: str = "") -> _Run:
        """Adds what the run lacks, or creates it."""
        if run and ended_as and self._contradicts(run, look):
            self._store.discard(run.id)
            run = None
        if run is None:
            run = self._create(cell, look)
        elif not run.running:
            self._store.set_status(run.id, "RUNNING")
        values = self._values(run)
        new = {place: point for place, point in look.points.items() if place not in values}
        # The time follows from the journal, so a request that arrives twice stores nothing twice.
        points = [(name, value, run.started + int(1000 * at), step) for (name, step), (value, at) in new.items()]
        state = {} if run.running and look.status == RUNNING else {"status": look.status, ENDED_AS: ended_as}
        self._store.log(run.id, points, look.params, {**look.tags, **state})
        values |= {place: value for place, (value, _) in new.items()}
        if look.status != RUNNING:
            self._store.set_status(run.id, _ending(look.status))
            run.values = None
            self.written += 1
        run.running, run.ended_as = look.status == RUNNING, ended_as
        return run

    def _create(self, cell: Cell, look: RunContent) -> _Run:
        key, started = names.search_key(cell), now() - int(1000 * look.seconds)
        parent = "" if look.mirrors == PARENT else self._parents[key].id
        tags = {name: str(value) for name, value in cell._asdict().items()}
        tags |= {"kind": look.tags["kind"], "status": RUNNING, SEARCH: key, MIRRORS: look.mirrors}
        run_id = self._store.create(look.name, tags | ({PARENT_RUN: parent} if parent else {}), started)
        return _Run(run_id, started, parent, values={})


def _ending(status: str) -> str:
    return "FAILED" if status in ("diverged", "failed") else "FINISHED"
