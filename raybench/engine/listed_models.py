"""Joins the plans of the models that a spec lists, and checks that they can be compared."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations
from typing import TYPE_CHECKING

from raybench.digests import differing_files
from raybench.engine import fingerprints
from raybench.errors import BadSpec
from raybench.report.text import listed
from raybench.results.rows import DataSummary
from raybench.spec.experiment import ExperimentSpec
from raybench.spec.model_list import UNNAMED
from raybench.spec.space import plain
from raybench.storage.inputs import settings_fingerprints

if TYPE_CHECKING:
    from raybench.engine.plan import Plan


def combined(spec: ExperimentSpec, plans: dict[str, "Plan"]) -> "Plan":
    """Returns the one plan of them all. The searches still start seed by seed, and within one, model by model."""
    if not spec.lists_models:
        return plans[UNNAMED]
    _check_keys_differ(plans)
    first = next(iter(plans.values()))
    searches = []
    templates = []
    digests: dict[str, str] = {}
    for name, plan in plans.items():
        searches += [replace(search, cell=search.cell._replace(model=name)) for search in plan.searches]
        templates += [replace(search, cell=cell._replace(model=name)) for cell, search in plan.race_templates.items()]
        digests |= fingerprints.of_listed_model(name, plan.fingerprints)
    return replace(
        first,
        spec=spec,
        model_bytes={name: max(plan.model_bytes[name] for plan in plans.values()) for name in first.model_bytes},
        fingerprints=digests,
        searches=sorted(searches, key=lambda search: spec.search_seeds.index(search.cell.seed)),
        data={name: _joined([plan.data[name] for plan in plans.values()]) for name in first.data},
        race_templates={search.cell: search for search in templates},
        priors={},
        footprints=[footprint for plan in plans.values() for footprint in plan.footprints],
        of_models=plans,
    )


def _joined(summaries: list[DataSummary]) -> DataSummary:
    findings = [finding for summary in summaries for finding in summary.findings]
    return summaries[0].model_copy(update={"findings": list(dict.fromkeys(findings))})


def _check_keys_differ(plans: dict[str, "Plan"]) -> None:
    """Refuses two models of which one would be given the other's results.

    A training's stored key covers the pretrained weights, but not the config and the tokenizer beside them.
    """
    recipes = {name: plan.searches[0].recipe for name, plan in plans.items()}
    for (name, recipe), (later_name, later) in combinations(recipes.items(), 2):
        if not (recipe.weights and recipe.training == later.training):
            continue
        ours, theirs = (settings_fingerprints(each.model.weights_name) for each in (recipe, later))
        files = differing_files(ours, theirs)
        if files:
            raise BadSpec(
                f"model.{list(plans).index(later_name)}",
                f"{later_name} has the same weights and keys as {name}, and only another {listed(files)}. Results are "
                "stored by weights and keys, so one folder can't tell the two apart. Run a study for each.",
            )


def caveats(spec: ExperimentSpec, plans: dict[str, "Plan"]) -> Iterator[str]:
    """Yields a warning for each setting of the decoding that holds back only some of the models."""
    hindered = [name for name, model in spec.models.items() if model.decoder_reads_source]
    if not 0 < len(hindered) < len(spec.models):
        return
    searched = {plain(key) for plan in plans.values() for search in plan.searches for key in search.problem.space}
    for key, off in {"no_repeat_ngram_size": 0, "repetition_penalty": 1}.items():
        if getattr(spec.generate, key) != off and f"generate.{key}" not in searched:
            yield (
                f"generate.{key} counts a causal model's prompt, so it keeps {listed(hindered)} from copying the "
                "source, and the other models not. For a fair comparison, remove it or search it."
            )
