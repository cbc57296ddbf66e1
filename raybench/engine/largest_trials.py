"""Finds the trials that stand for a plan when a card is measured: a usual one, and the largest that it may have."""

from raybench.corpora.dataset import Dataset
from raybench.engine.model_info import largest_model
from raybench.engine.plan import Plan, SearchPlan
from raybench.optimizers.registry import optimizer_info
from raybench.params import Params
from raybench.spec.recipe import Recipe
from raybench.spec.space import plain

_FULL_BATCH = 2048  # pairs that stand for a whole split. Its micro-batches are no larger than theirs

# The keys whose highest value takes the most memory, beside the model's.
_SIZES = ("train.batch_size", "generate.beam_width", "generate.max_new_tokens")


def extremes(plan: Plan) -> list[tuple[Recipe, Recipe]]:
    """Returns a usual trial and the largest, for each model on each dataset."""
    found = []
    for own in plan.of_models.values() or [plan]:
        for (name, seed), dataset in own.datasets.items():
            if seed == plan.spec.search_seeds[0]:
                searches = [one for one in own.searches if (one.cell.dataset, one.cell.seed) == (name, seed)]
                found.append(_extremes_of(own, [search for search in searches if search.strategy], dataset))
    return found


def _extremes_of(plan: Plan, searches: list[SearchPlan], dataset: Dataset) -> tuple[Recipe, Recipe]:
    recipes = {}  # by optimizer
    for search in searches:
        for name, recipe in (search.choices or {search.cell.optimizer: search.recipe}).items():
            recipes[name] = _runnable(plan, recipe)
    usual = next(iter(recipes.values()))
    largest = recipes[max(recipes, key=lambda name: plan.optimizer_states[name])]

    ranges = [(plain(key), values) for search in searches for key, values in search.problem.space.items()]
    sizes: Params = {}
    for key in _SIZES:
        own = [value for recipe in recipes.values() for value in recipe.values_of([key]).values()]
        searched = [value for name, values in ranges if name == key for value in values.values]
        numbers = [value for value in own + searched if isinstance(value, int)]
        if numbers:
            sizes[key] = max(numbers)
    if any(key == "generate.method" and values.holds("beam") for key, values in ranges):
        sizes["generate.method"] = "beam"
    spaces = [{plain(key): values for key, values in search.problem.space.items()} for search in searches]
    return usual, largest.with_params(sizes).model_copy(update={"model": largest_model(largest.model, spaces, dataset)})


def _runnable(plan: Plan, recipe: Recipe) -> Recipe:
    """Gives each hyperparameter that has no default its range's middle. A full batch becomes a large one."""
    if optimizer_info(recipe.optimizer).full_batch:
        train = recipe.train.model_copy(update={"batch_size": _FULL_BATCH})
        return recipe.model_copy(update={"optimizer": "sgd", "hyperparameters": {"lr": 1e-3}, "train": train})
    space = next(one.whole_space for one in plan.optimizers if one.row == recipe.optimizer)
    unset = [key for key, value in recipe.hyperparameters.items() if value is None and key in space]
    return recipe.with_params({key: space[key].at(0.5) for key in unset})
