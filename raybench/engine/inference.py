"""Runs a saved or pretrained model without training it, for `raybench evaluate` and `raybench generate`."""

import logging
import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from raybench.corpora import languages
from raybench.corpora.corpus import Corpus
from raybench.corpora.dataset import SPLITS, Dataset, Direction, Pairs
from raybench.corpora.reading import t5_prefix
from raybench.engine import data_checks, metric_checks, spec_checks
from raybench.engine import machine as machines
from raybench.errors import BadInput, BadSpec
from raybench.metrics.texts import Score
from raybench.models import families
from raybench.results.rows import Prediction
from raybench.spec import loading
from raybench.spec.experiment import ExperimentSpec

if TYPE_CHECKING:
    from raybench.models.contract import Seq2Seq
    from raybench.training.accelerators import Accelerator

DEFAULT_MAX_NEW_TOKENS = 256  # where there are no references to size the outputs by

log = logging.getLogger(__name__)


class Scored(NamedTuple):
    """What `evaluate` returns."""

    scores: dict[str, Score]
    outputs: Callable[[], list[Prediction]]  # lazy, since scoring each example takes as long again
    parts: str  # the names of the files or splits that were scored
    pairs: int
    available: int  # the test pairs from which `data.limit` drew those
    empty: int  # the number of empty outputs
    capped: int  # the number of outputs that the length limit stopped


class Generated(NamedTuple):
    """The output for one source."""

    text: str
    source_cut: bool  # the model read only the source's beginning
    capped: bool  # the length limit stopped the output


def _card_of(where: str) -> dict[str, Any] | None:
    """Returns the card of a model that raybench saved, or None for any other Hugging Face model."""
    from raybench.models.registry import CARD, read_card

    folder = Path(where).expanduser()
    if (folder / CARD).is_file() or (folder.exists() and not (folder / "config.json").is_file()):
        return read_card(folder)
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", where) and not ("/" in where and folder.parent.exists())
    if not (folder.exists() or is_hub_name):
        raise BadInput(f"there is no folder {where}. Give one in a run's models/, or a Hugging Face model's name.")
    return None


def _spec_sections(where: str, card: dict[str, Any] | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the sections of a spec that describe this model. A saved model's own keys can't be overridden."""
    if card is None:
        return {"model": families.section_for(where)}
    changeable = [f"model.{key}" for key in families.config_class(card["model"]["family"]).inference_keys]
    for key in overrides:
        if (key.split(".")[0] == "model" or key == "data.prefix") and key not in changeable:
            raise BadInput(f"--set {key}: a saved model keeps what it was trained with. Remove this.")
    return {"model": card["model"], "generate": card["generate"]}


def _open(
    where: str, card: dict[str, Any] | None, spec: ExperimentSpec, dataset: Dataset
) -> tuple["Seq2Seq", "Accelerator"]:
    """Loads the model onto this machine's device."""
    import torch

    from raybench.models import registry as models
    from raybench.training.accelerators import open_accelerator

    for key in spec.generate.ignored_keys:
        if not card or card["generate"].get(key) != getattr(spec.generate, key):
            log.warning("generate.%s has no effect with the method %s.", key, spec.generate.method)
    machine = machines.this_machine(spec.resources)
    torch.set_num_threads(spec.resources.threads or machine.cpus)
    accelerator = open_accelerator(machines.device_for(spec.resources, machine), spec.resources)
    if card:
        model, _ = models.load(Path(where).expanduser(), spec.model)
    else:
        model = models.create(spec.model, dataset)
    return accelerator.adopt(model), accelerator


def _as_trained(card: dict[str, Any], asked: Direction) -> Direction:
    """Returns the saved model's direction that fits these languages, with the prefix that it was trained with."""
    known: list[Direction] = card["directions"]
    fitting = [direction for direction in known if _has_languages(direction, asked)]
    if len(fitting) > 1:
        fitting = [direction for direction in fitting if _has_variants(direction, asked)]
    if len(fitting) > 1:  # `de` was asked for, and the model has both `de` and `de-CH`
        fitting = [direction for direction in fitting if direction.tags == asked.tags]
    if len(fitting) != 1:
        raise BadInput(f"this model translates {', '.join(map(str, known))}. Choose with --source and --target.")
    return fitting[0]._replace(source=asked.source or fitting[0].source, target=asked.target or fitting[0].target)


def _has_languages(direction: Direction, asked: Direction) -> bool:
    sides = (direction.source, asked.source), (direction.target, asked.target)
    return all(own is None or wanted is None or own == wanted for own, wanted in sides)


def _has_variants(direction: Direction, asked: Direction) -> bool:
    sides = (direction.source_variant, asked.source_variant), (direction.target_variant, asked.target_variant)
    return all(own == wanted or not (own and wanted) for own, wanted in sides)


def _with_variants(direction: Direction, source: object, target: object) -> Direction:
    """Adds the scripts and regions that the user's names for the sides state, where each side has one name."""
    named = [languages.variant_of(side) if isinstance(side, str) else "" for side in (source, target)]
    return direction._replace(
        source_variant=direction.source_variant or named[0], target_variant=direction.target_variant or named[1]
    )


def _test_set(corpus: Corpus, seed: int) -> Dataset:
    """Returns a dataset of the corpus's test split, or of its only split."""
    if "test" not in corpus.splits:
        if len(corpus.splits) > 1:
            problem = f"{corpus.name} has no test split. Set data.splits.test to one of: {corpus.part_names}."
            raise BadSpec("data", problem)
        corpus = replace(corpus, splits={"test": next(iter(corpus.splits.values()))})
    dataset = replace(corpus, splits={"test": corpus.splits["test"]}).as_it_is(seed, cut=False)
    if not dataset.splits["test"]:
        raise BadSpec("data", f"{corpus.name} has no test pairs.")
    return dataset


def evaluate(where: str, document: dict[str, Any], overrides: Mapping[str, Any]) -> Scored:
    """Scores the model at `where` on a test split. `document` has the spec's `data`, and perhaps its `metrics`."""
    card = _card_of(where)
    with loading.opened(document | _spec_sections(where, card, overrides), overrides) as spec:
        if card and len(card["directions"]) == 1 and not (spec.data[0].source or spec.data[0].target):
            source, target = card["directions"][0][:2]
            sides = {"source": source, "target": target} if source and target and source != target else {}
            spec = spec.model_copy(update={"data": [spec.data[0].model_copy(update=sides)]})
        metric_checks.check_names(spec.metrics or [])
        [corpus] = spec_checks.read_corpora(spec, to_score=True, prefixed=card is None)
        metrics = metric_checks.settle(spec.metrics, "loss", [corpus])
        dataset = _test_set(corpus, spec.search_seeds[0])
        if card and "test" not in corpus.splits:
            log.warning(
                "%s has no splits, so all of it is scored, with any pairs that the model trained on.", corpus.name
            )
        if card:
            views = []
            for view in dataset.splits["test"].views:
                direction = _with_variants(view.direction, corpus.data.source, corpus.data.target)
                views.append(replace(view, direction=_as_trained(card, direction)))
            dataset = replace(dataset, splits=dataset.splits | {"test": Pairs(views)})
        model, accelerator = _open(where, card, spec, dataset)

    from raybench.training.finals import outputs_of
    from raybench.training.model_and_data import ModelAndData

    data_checks.warn(corpus.name, data_checks.misfits(model, dataset))
    model_and_data = ModelAndData(spec.model, dataset, accelerator, model)
    asked = [metric for metric in metrics if metric.name != "loss" or metric in (spec.metrics or metrics)]
    scores, texts = model_and_data.score("test", asked, spec.generate)
    stores = {view.store for view in dataset.splits["test"].views}
    part_names = [part.name for parts in corpus.readings.values() for part in parts if part.store in stores]
    return Scored(
        scores,
        outputs=lambda: outputs_of(model_and_data, scores, texts),
        parts=", ".join(dict.fromkeys(part_names)),
        pairs=len(dataset.splits["test"]),
        available=len(corpus.splits.get("test") or next(iter(corpus.splits.values()))),
        empty=sum(not text.text for text in texts),
        capped=sum(text.capped for text in texts),
    )


def generator(
    where: str, source: str | None, target: str | None, overrides: Mapping[str, Any]
) -> Callable[[list[str]], list[Generated]]:
    """Loads the model at `where`, and returns a function that generates an output for each of a list of sources."""
    card = _card_of(where)
    sides = [languages.identify(side or "") for side in (source, target)]
    for flag, side, language in zip(("--source", "--target"), (source, target), sides, strict=True):
        if side and not language:
            raise BadInput(f"{flag} {side}: this is not a language. Give a code such as de.")
    source_code, target_code = (side.code if side else None for side in sides)
    direction = _with_variants(Direction(source_code, target_code), source, target)
    if card:
        direction = _as_trained(card, direction)
    with loading.opened({"data": {"name": "input"}} | _spec_sections(where, card, overrides), overrides) as spec:
        data = spec.data[0]
        task_prefix = "summarize: " if data.task == "summarization" else t5_prefix(sides[0], sides[1])
        no_pairs = {split: Pairs() for split in SPLITS}
        dataset = Dataset(data.task or "translation", [direction], data.prefix, task_prefix, no_pairs)
        model, accelerator = _open(where, card, spec, dataset)
    model.select_direction(direction)
    settings = spec.generate
    if not card:
        settings = settings.model_copy(update={"max_new_tokens": settings.max_new_tokens or DEFAULT_MAX_NEW_TOKENS})
        if not task_prefix and data.prefix is None and not model.takes_language_tags:
            log.warning("The model gets no task prefix. For T5, give --source and --target, or data.task.")

    from raybench.training.model_and_data import generate

    def run(texts: list[str]) -> list[Generated]:
        sources = model.encode_sources([direction.prefix + unicodedata.normalize("NFC", text) for text in texts])
        outputs = generate(model, sources, settings, accelerator)
        return [
            Generated(output.text, len(ids) >= model.most_tokens[0], output.capped)
            for ids, output in zip(sources, outputs, strict=True)
        ]

    return run
