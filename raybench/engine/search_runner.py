"""Runs one search against the journal: feeds its strategy what is recorded, and lists what is still to be trained."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from raybench.engine.plan import SearchPlan
from raybench.errors import BadInput, reason_in
from raybench.results.index import JournalIndex
from raybench.results.rows import Failure, Nominal, SearchRecord, TrialRecord
from raybench.search.search import EarlyEnd, Search
from raybench.search.study import Trial
from raybench.spec.recipe import Recipe
from raybench.spec.steps import StepScale


class KeyedRecipe(NamedTuple):
    """A trial's recipe, with the journal's keys for it, which are slow to compute."""

    recipe: Recipe
    training: str
    decoding: str
    scale: StepScale  # from the nominal steps that its search counts to the recipe's own

    def next_stop(self, trial: Trial) -> int:
        """Returns the optimizer step of the trial's next decision point."""
        return self.scale.own_step(trial.stops[0])


class SearchRunner:
    """A strategy hears only from the journal, so a live search and a resumed one are the same code."""

    def __init__(self, plan: SearchPlan, journal: JournalIndex) -> None:
        self.plan = plan
        self.search = Search(plan.strategy, plan.problem) if plan.strategy else None  # a baseline has none
        self.finished = False
        self.steps_done = 0  # nominal ones
        self.wanted: OrderedDict[Trial, KeyedRecipe] = OrderedDict()  # the trials that wait to be trained to a stop
        self.scales: dict[str, StepScale] = {}  # by training key
        self.decodable: set[str] = set()  # the keys of trainings that a later trial may only decode anew
        self._journal = journal
        # A search may have thousands of open trials, so they are indexed and never searched through.
        self._open: dict[Trial, KeyedRecipe] = {}
        self._open_by_training: dict[str, list[Trial]] = {}
        self._counted_steps: dict[Trial, int] = {}
        self._leader: tuple[tuple[float, int], str] | None = None  # the best full-length trial's rank and training

    def advance(self, changed_trainings: Iterable[str] = ()) -> set[str]:
        """Takes the strategy as far as the journal allows, and records the trials that end, and at last the search.

        `changed_trainings` are the keys that the journal has news of. It returns the keys that the search has let go.
        """
        released = set()
        if self.search:
            retry = [trial for training in changed_trainings for trial in self._open_by_training.get(training, ())]
            for trial in self.search.advance(self._result_of, retry):
                keyed = self._open.get(trial)
                if keyed:
                    self._update(trial, keyed)
                    if trial.status:
                        released.add(keyed.training)
        if self.search is None or self.search.done:
            self._record_search()
        return released | self.decodable if self.finished else released

    def final(self) -> Recipe | None:
        """Returns what is to be trained as the final: the winner once there is one, or the untrained baseline."""
        if self.search is None:
            return self.plan.recipe
        winner = self.search.winner if self.search.done else None
        return self.plan.recipe_of(winner.params) if winner else None

    def has_open_trial(self, training: str) -> bool:
        return training in self._open_by_training

    def needs_checkpoint(self, key: str) -> bool:
        """Returns whether this search may still go on from the checkpoint of a training or a final."""
        finals = [self.final()]
        if self.plan.is_one_training:
            finals += [keyed.recipe for keyed in self.wanted.values()]
        return self.has_open_trial(key) or any(final and key == final.final for final in finals)

    def possible_winners(self) -> list[str]:
        """Returns the keys of the trainings that its final may yet be made of."""
        return [*self._open_by_training, *(self._leader[1:] if self._leader else ())]

    def should_checkpoint(self, trial: Trial, keyed: KeyedRecipe) -> bool:
        """Returns whether anything could go on from the trial's next stop. A restart can, if its schedule allows."""
        stop = keyed.next_stop(trial)
        recipe = keyed.recipe
        restartable = stop < recipe.steps and recipe.with_length(recipe.steps).training == keyed.training
        return stop < recipe.length or restartable or self.plan.decodes_again

    def _keyed(self, trial: Trial) -> KeyedRecipe:
        if trial not in self._open:
            recipe, scale = self.plan.recipe_and_scale_of(trial)
            keyed = KeyedRecipe(recipe, recipe.training, recipe.decoding, scale)
            self._open[trial] = keyed
            self._open_by_training.setdefault(keyed.training, []).append(trial)
            self.scales[keyed.training] = scale
            if self.plan.decodes_again:
                self.decodable.add(keyed.training)
        return self._open[trial]

    def _result_of(self, trial: Trial) -> float | EarlyEnd | None:
        """Looks up in the journal how the trial's training up to its next stop went."""
        keyed = self._keyed(trial)
        stop = trial.stops[0]
        # The evaluations on the way there, from their nominal step to their own.
        ahead = {nominal: own for nominal, own in keyed.scale.evaluations(stop).items() if nominal > trial.step}
        own_steps = set(ahead.values())
        known = [evaluation for evaluation in self._journal.evaluations(keyed.training) if evaluation.step in own_steps]
        for evaluation in known:
            if evaluation.diverged:
                return EarlyEnd("diverged", min(nominal for nominal, own in ahead.items() if own == evaluation.step))
            if evaluation.step == ahead[stop] and evaluation.decoding == keyed.decoding:
                return self._journal.loss_to_minimize(evaluation.scores[keyed.recipe.objective])

        failure = self._failure_of(keyed)
        if failure is None:
            return None
        # It pays up to the first evaluation that it missed. The step at which a worker was last heard of depends
        # on timing, and so does the evaluation at which one of a training's several decodings is first tried.
        if failure.decoding and self.plan.decodings_differ:
            return EarlyEnd("failed", stop)
        reached = {evaluation.step for evaluation in known}
        return EarlyEnd("failed", min((nominal for nominal, own in ahead.items() if own not in reached), default=stop))

    def _failure_of(self, keyed: KeyedRecipe) -> Failure | None:
        failed = self._journal.failed
        return failed.get(keyed.training) or failed.get(keyed.training + keyed.decoding)

    def _update(self, trial: Trial, keyed: KeyedRecipe) -> None:
        self.steps_done += trial.step - self._counted_steps.get(trial, 0)
        self._counted_steps[trial] = trial.step
        if trial.stops:
            self.wanted[trial] = keyed
        else:
            self.wanted.pop(trial, None)
        if trial.status == "completed" and (self._leader is None or trial.rank < self._leader[0]):
            self._leader = trial.rank, keyed.training
        if trial.status:
            self._record_trial(trial, keyed)
            del self._open[trial], self._counted_steps[trial]
            self._open_by_training[keyed.training].remove(trial)
            if not self._open_by_training[keyed.training]:
                del self._open_by_training[keyed.training]

    def _record_trial(self, trial: Trial, keyed: KeyedRecipe) -> None:
        journal = self._journal
        recorded = journal.trial(self.plan.cell, trial.number)
        if recorded:
            if (recorded.training, recorded.charged) != (keyed.training, trial.step):
                raise BadInput(
                    f"{self.plan.cell} no longer decides as it did, as happens with another version of Optuna, "
                    "HyperOpt or your sampler. Install the versions in the journal's first start, "
                    "or give --out a new folder."
                )
            return
        assert trial.status is not None
        failure = self._failure_of(keyed) if trial.status == "failed" else None
        record = TrialRecord(
            cell=self.plan.cell,
            number=trial.number,
            training=keyed.training,
            decoding=keyed.decoding,
            params=keyed.recipe.hyperparameters | trial.params,
            length=keyed.recipe.length,
            stage="race" if self.plan.in_race else "sweep" if trial.in_sweep else "search",
            status=trial.status,
            steps=self._steps_before(failure, trial, keyed) if failure else keyed.scale.own_step(trial.step),
            objective=None if trial.broken else journal.objective_of(trial.loss),
            seconds=0,
            reason=reason_in(failure.traceback) if failure else "",
            full_length=keyed.recipe.steps,
            nominal=Nominal(steps=trial.step, length=trial.length, full_length=self.plan.problem.full),
        )
        seconds = sum(evaluation.train_seconds + evaluation.eval_seconds for evaluation in journal.curve(record))
        journal.add(record.model_copy(update={"seconds": seconds}))

    def _steps_before(self, failure: Failure, trial: Trial, keyed: KeyedRecipe) -> int:
        """Returns the optimizer steps that a failed trial had completed, which may be fewer than it pays for."""
        paid_for = keyed.scale.own_step(trial.step)
        evaluated = [
            evaluation.step
            for evaluation in self._journal.evaluations(keyed.training)
            if evaluation.decoding == keyed.decoding and evaluation.step <= paid_for
        ]
        # A training that failed while it was being rebuilt had come further before.
        return min(paid_for, max([failure.step or 0, *evaluated]))

    def _record_search(self) -> None:
        """Ends the search, unless its final is still to be trained."""
        journal = self._journal
        recipe = self.final()
        final = journal.finals.get(recipe.final) if recipe else None
        if recipe and final is None and recipe.final not in journal.failed:
            return
        record = SearchRecord(cell=self.plan.cell, final=final.key if final else None)
        if self.search:
            record = record.model_copy(update=self._outcome(self.search))
        elif final:
            record = record.model_copy(update={"objective": final.validation.get(journal.start.objective)})
        if journal.search(self.plan.cell) != record:
            journal.add(record)
        self.finished = True

    def _outcome(self, search: Search) -> dict[str, object]:
        """Returns the fields of its record that say what the search spent, and what won."""
        study = search.study
        fields: dict[str, object] = {"budget": search.problem.budget, "charged": study.charged, "swept": study.swept}
        fields["flat"] = study.is_flat
        winner = self._journal.trial(self.plan.cell, search.winner.number) if search.winner else None
        if winner:
            fields |= {"winner": winner.number, "objective": winner.objective, "params": winner.params}
        if winner and study.swept:
            own = [trial.loss for trial in study.trials if trial.status == "completed" and not trial.in_sweep]
            fields["before_sweep"] = self._journal.objective_of(min(own))
        return fields
