"""`resources.slots_per_gpu: auto`: how many trials share each card.

The number changes no result. Each trial has the micro-batches of a whole card, and one that runs out of memory in its
part doesn't shrink them: the run goes on with fewer trials to a card, as `crowding.py` says.
"""

import logging
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from raybench.corpora.dataset import by_fingerprint
from raybench.engine import machine as machines
from raybench.engine.cost import race_steps
from raybench.engine.largest_trials import extremes
from raybench.engine.plan import Plan, SearchPlan
from raybench.errors import BadSpec, first_line
from raybench.executors.layout import Machine, SlotLayout
from raybench.results.folder import ResultsFolder
from raybench.search.search import Search
from raybench.spec.resources import as_time

if TYPE_CHECKING:
    from raybench.training.trial_load import TrialLoad

MOST_PER_CARD = 8
LEAST_GAIN = 1.125  # in a card's steps a second, for one more trial to pay for the switching between them
FEWEST_STEPS = 3000  # of a run that gains more than measuring and starting Ray cost
HEADROOM = 1.25  # over the measured memory, on the card and on the host
MOST_OF_TIME_LEFT = 0.25  # for measuring. It is done at each start, so it must leave a short time limit some training

log = logging.getLogger(__name__)


class Limit(NamedTuple):
    """The most trials to a card that one consideration allows."""

    trials: int
    reason: str


def limit_before_measuring(
    plan: Plan, searches: Sequence[SearchPlan], machine: Machine, layout: SlotLayout, folder: ResultsFolder
) -> Limit | None:
    """Returns what the host and the unfinished `searches` allow, or None if the spec leaves nothing to choose."""
    resources = plan.spec.resources
    is_open = resources.slots_per_gpu == resources.slots == "auto" and resources.executor != "local"
    if not (is_open and layout.device == "cuda" and layout.workers == 1 and machine.gpus):
        return None
    searches = [search for search in searches if search.strategy]
    race = race_steps(plan)[0]
    if sum(search.problem.budget for search in searches) + race < FEWEST_STEPS:
        return Limit(1, "the run is too short for more to pay")

    # The driver and MLflow need a core too.
    by_cores = min((node.cpus - 1) // node.gpus // (resources.threads or 1) for node in machine.nodes if node.gpus)
    at_once = _trials_at_once(searches, MOST_PER_CARD * machine.gpus) * (plan.spec.search.min_seeds if race else 1)
    limit = _tightest(
        Limit(at_once // machine.gpus, "the searches have no more to train at once"),
        Limit(by_cores, "the host has cores for no more"),
        Limit(MOST_PER_CARD, "that is the most that auto takes"),
    )
    while limit.trials > 1 and not _fills_every_card(plan, machine, folder, limit.trials):
        limit = Limit(limit.trials - 1, "the host's memory, its disk or the searches' budgets suffice for no more")
    return limit


def _trials_at_once(searches: Sequence[SearchPlan], enough: int) -> int:
    """Counts the trials that the searches begin with, until there are enough."""
    count = 0
    for planned in searches:
        if planned.strategy and count < enough:
            count += len(Search(planned.strategy, planned.problem).advance(lambda trial: None))
    return count


def _fills_every_card(plan: Plan, machine: Machine, folder: ResultsFolder, trials: int) -> bool:
    """Ray fills one card before it takes the next, so with fewer slots some cards would stay idle."""
    try:
        layout = machines.fit(machines.with_resources(plan, slots_per_gpu=trials), machine, folder)
    except BadSpec:
        return False
    return layout.slots >= trials * machine.gpus


def limit_of(load: "TrialLoad", host_bytes_per_card: float) -> Limit:
    """Returns how many trials of this load pay and fit. Processes take turns on a card, so each fills others' gaps."""
    paying = 1
    while paying < MOST_PER_CARD and min(1, (paying + 1) * load.busy) >= LEAST_GAIN * paying * load.busy:
        paying += 1
    on_card = load.available_bytes / (HEADROOM * load.card_bytes)
    on_host = min(MOST_PER_CARD, host_bytes_per_card / (HEADROOM * load.host_bytes))
    return _tightest(
        Limit(paying, "more would not be faster"),
        Limit(int(on_card), "the card has memory for no more"),
        Limit(int(on_host), "the host has memory for no more"),
    )


def _tightest(*limits: Limit) -> Limit:
    return min((limit._replace(trials=max(1, limit.trials)) for limit in limits), key=lambda limit: limit.trials)


def choose(plan: Plan, machine: Machine, most: Limit, *, on_cluster: bool, deadline: float = math.inf) -> Limit:
    """Measures a trial if `most` leaves a choice. Where that fails, it warns, and chooses one trial to a card."""
    if most.trials == 1:
        return most
    seconds = min(plan.spec.resources.hang_after, MOST_OF_TIME_LEFT * (deadline - time.monotonic()))
    if seconds <= 0:
        return Limit(1, "the time limit is reached")
    log.info("Measuring a trial, to see how many can share a card.")
    try:
        load = _measure(plan, on_cluster, seconds)
    except Exception as error:
        cause = f"no answer in {as_time(math.ceil(seconds))}" if isinstance(error, TimeoutError) else first_line(error)
        log.warning("A trial could not be measured: %s. To share cards anyway, set resources.slots_per_gpu.", cause)
        return Limit(1, "none could be measured")
    if load is None:
        return Limit(1, "its compute mode admits only one process")
    host_bytes_per_card = min(node.memory / node.gpus for node in machine.nodes if node.gpus)
    limit = _tightest(most, limit_of(load, host_bytes_per_card))
    memory = f"{load.card_bytes / 1e9:.1f} of {load.available_bytes / 1e9:.1f} GB"
    return limit._replace(
        reason=f"{limit.reason}. One keeps it busy {load.busy:.0%} of the time, and the largest takes {memory}"
    )


def _measure(plan: Plan, on_cluster: bool, seconds: float) -> "TrialLoad | None":
    from raybench.executors.ray import card_task  # Ray and torch take seconds to import
    from raybench.training.accelerators.card import Card
    from raybench.training.trial_load import measure

    trials = extremes(plan)
    task = partial(measure, trials, "cuda", plan.spec.resources, Card())
    run = card_task.run_on_cluster if on_cluster else card_task.run_here
    return run(task, by_fingerprint(plan.datasets.values()), [one for pair in trials for one in pair], seconds)


def layout_with(trials: int, plan: Plan, machine: Machine) -> SlotLayout:
    """Returns the layout with this many trials to a card, which must be within `limit_before_measuring`."""
    shared = machines.with_resources(plan, slots_per_gpu=trials)
    layout = machines.smallest_layout(shared.spec.resources, machine)
    return replace(layout, slots=machines.slots_for_plan(shared, machine))


def describe(limit: Limit) -> str:
    """Returns a choice in words, with no full stop."""
    return f"{limit.trials} {'trial' if limit.trials == 1 else 'trials'} to a card, since {limit.reason}"
