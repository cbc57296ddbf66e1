"""Follows one search through the journal: answers what is recorded, and says what is still to be trained."""

from collections import OrderedDict, deque
from collections.abc import Iterable
from typing import NamedTuple

from raybench.engine.plan import SearchPlan
from raybench.errors import BadInput, reason_in
from raybench.results import rows
from raybench.results.index import Journal
from raybench.search.search import Search
from raybench.search.study import Trial
from raybench.spec.recipe import Recipe
from raybench.spec.steps import StepScale


class KeyedRecipe(NamedTuple):
    """A recipe, with its keys worked out once."""

    recipe: Recipe
    training: str
    decoding: str
    scale: StepScale  # from the nominal steps that its search counts to the recipe's own

    def next_stop(self, trial: Trial) -> int:
        """Returns the optimizer step of the trial's next decision point."""
        return self.scale.own_step(trial.stops[0])


class SearchRunner:
    """A strategy hears only from the journal. So a live search and a resumed one are the same code."""

    def __init__(self, planned: SearchPlan, journal: Journal) -> None:
        self.planned, self._journal = planned, journal
        self.search = Search(planned.strategy, planned.problem) if planned.strategy else None
        self.finished = False
        self.steps_done = 0  # nominal ones
        self.scales: dict[str, StepScale] = {}  # by training
        self.decodable: set[str] = set()  # the trainings that a later trial may only decode anew
        # A search may have thousands of trials open, so none of these is ever searched through.
        self._unrecorded: dict[Trial, KeyedRecipe] = {}
        self._by_training: dict[str, list[Trial]] = {}  # the unrecorded
        self.wanted: OrderedDict[Trial, KeyedRecipe] = OrderedDict()  # those that are on their way to a stop
        self._orders_seen = 0

    def may_continue(self, key: str) -> bool:
        """Whether this search may still need a training's checkpoint, or a final's."""
        finals = [self.final()]
        if self.planned.cell.mode == "default":
            finals += [keyed.recipe for keyed in self.wanted.values()]
        return key in self._by_training or any(final and key == final.final for final in finals)

    def checkpoint_pays(self, trial: Trial, keyed: KeyedRecipe) -> bool:
        """Whether anything could go on from the trial's next stop. A restart can, if its schedule is the same."""
        stop, full = keyed.next_stop(trial), keyed.recipe.steps
        restartable = stop < full and keyed.recipe.with_length(full).training == keyed.training
        return stop < keyed.recipe.length or restartable or self.planned.decodes_again

    def final(self) -> Recipe | None:
        """What is to be trained as a final, once that is known."""
        if self.search is None:
            return self.planned.recipe
        winner = self.search.winner if self.search.done else None
        return self.planned.recipe_of(winner.params) if winner else None

    def catch_up(self, touched: Iterable[str] = ()) -> set[str]:
        """`touched` are the trainings that the journal has news of. Returns those that the search has let go of."""
        released = set()
        pending = deque(trial for training in touched for trial in self._by_training.get(training, ()))
        while self.search:
            pending += self._new_orders(self.search)
            if not pending:
                break
            if (keyed := self._unrecorded.get(trial := pending.popleft())) is None:
                continue
            before = trial.step
            while trial.stops and self._answer(self.search, trial, keyed):
                pass
            self.steps_done += trial.step - before
            if trial.stops:
                self.wanted[trial] = keyed
            else:
                self.wanted.pop(trial, None)
            if trial.status:
                self._record_trial(trial, keyed)
                self._forget(trial)
                released.add(keyed.training)
        if self.search is None or self.search.done:
            self._record_search()
        return released | self.decodable if self.finished else released

    def _new_orders(self, search: Search) -> list[Trial]:
        orders = search.study.orders[self._orders_seen :]
        self._orders_seen += len(orders)
        for trial in orders:
            if trial not in self._unrecorded and trial.stops:
                recipe, scale = self.planned.recipe_and_scale_of(trial)
                self._unrecorded[trial] = keyed = KeyedRecipe(recipe, recipe.training, recipe.decoding, scale)
                self.scales[keyed.training] = scale
                self._by_training.setdefault(keyed.training, []).append(trial)
                if self.planned.decodes_again:
                    self.decodable.add(keyed.training)
        return orders

    def _forget(self, trial: Trial) -> None:
        training = self._unrecorded.pop(trial).training
        self._by_training[training].remove(trial)
        if not self._by_training[training]:
            del self._by_training[training]

    def _answer(self, search: Search, trial: Trial, keyed: KeyedRecipe) -> bool:
        """Tells the search how the trial's way to its next stop ended, and returns whether the journal knows."""
        journal, stop = self._journal, trial.stops[0]
        ahead = {nominal: own for nominal, own in keyed.scale.evaluations(stop).items() if nominal > trial.step}
        own_steps = set(ahead.values())
        known = [evaluation for evaluation in journal.evaluations(keyed.training) if evaluation.step in own_steps]
        for evaluation in known:
            if evaluation.diverged:
                caught_at = min(nominal for nominal, own in ahead.items() if own == evaluation.step)
                search.report_end(trial, "diverged", caught_at)
                return True
            if (evaluation.step, evaluation.decoding) == (ahead[stop], keyed.decoding):
                search.report(trial, journal.loss_to_minimize(evaluation.scores[keyed.recipe.objective]))
                return True
        failure = self._failure_of(keyed)
        if failure is None:
            return False
        # It pays up to the first evaluation that it missed. The step at which a worker was last heard of depends
        # on timing, and so does the evaluation at which one of a training's several decodings is first tried.
        reached = {evaluation.step for evaluation in known}
        missed = [nominal for nominal, own in ahead.items() if own not in reached]
        if failure.decoding and self.planned.decodings_differ:
            missed = []
        search.report_end(trial, "failed", min(missed, default=stop))
        return True

    def _failure_of(self, keyed: KeyedRecipe) -> rows.Failure | None:
        failed = self._journal.failed
        return failed.get(keyed.training) or failed.get(keyed.training + keyed.decoding)

    def _steps_before(self, failure: rows.Failure, trial: Trial, keyed: KeyedRecipe) -> int:
        """Returns the optimizer steps that a failed trial had completed, which may be fewer than it pays for."""
        paid_for = keyed.scale.own_step(trial.step)
        evaluated = [
            evaluation.step
            for evaluation in self._journal.evaluations(keyed.training)
            if evaluation.decoding == keyed.decoding and evaluation.step <= paid_for
        ]
        # A training that failed while it was being rebuilt had come further before.
        return min(paid_for, max([failure.step or 0, *evaluated]))

    def _record_trial(self, trial: Trial, keyed: KeyedRecipe) -> None:
        journal, cell = self._journal, self.planned.cell
        assert trial.status is not None
        failure = self._failure_of(keyed) if trial.status == "failed" else None
        steps = self._steps_before(failure, trial, keyed) if failure else keyed.scale.own_step(trial.step)
        recorded = journal.trial(cell, trial.number)
        if recorded and (recorded.training, recorded.charged) != (keyed.training, trial.step):
            raise BadInput(
                f"{cell} no longer decides as it did, as happens with another version of Optuna or HyperOpt. "
                "Install the versions in the journal's first start, or give --out a new folder."
            )
        if recorded is None:
            row = rows.TrialRecord(
                cell=cell,
                number=trial.number,
                training=keyed.training,
                decoding=keyed.decoding,
                params=keyed.recipe.hyperparameters | trial.params,
                length=keyed.recipe.length,
                stage="sweep" if trial.sweeps else "search",
                status=trial.status,
                steps=steps,
                objective=None if trial.broken else journal.loss_to_minimize(trial.loss),  # the sign undoes itself
                seconds=0,
                reason=reason_in(failure.traceback) if failure else "",
                full_length=keyed.recipe.steps,
                nominal=rows.Nominal(steps=trial.step, length=trial.length, full_length=self.planned.problem.full),
            )
            seconds = sum(evaluation.train_seconds + evaluation.eval_seconds for evaluation in journal.curve(row))
            journal.add(row.model_copy(update={"seconds": seconds}))

    def _record_search(self) -> None:
        journal, cell, final = self._journal, self.planned.cell, self.final()
        result = journal.finals.get(final.final) if final else None
        if final and result is None and final.final not in journal.failed:
            return
        row = rows.SearchRecord(cell=cell, final=result.key if result else None)
        if self.search:
            study = self.search.study
            spent = {"budget": self.planned.problem.budget, "charged": study.charged, "swept": study.swept}
            row = row.model_copy(update=spent)
            if self.search.winner and (winner := journal.trial(cell, self.search.winner.number)):
                won = {"winner": winner.number, "objective": winner.objective, "params": winner.params}
                if study.swept:
                    own = [trial.loss for trial in study.trials if trial.status == "completed" and not trial.sweeps]
                    won["before_sweep"] = journal.loss_to_minimize(min(own))
                row = row.model_copy(update=won)
        elif result:
            row = row.model_copy(update={"objective": result.validation.get(journal.start.objective)})
        if journal.search(cell) != row:
            journal.add(row)
        self.finished = True
