"""Runs a saved or pretrained model without training it, for `evaluate` and `generate`: commands and functions."""

import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from raybench.corpora import languages
from raybench.corpora.corpus import Corpus
from raybench.corpora.dataset import SPLITS, Dataset, Direction, Pairs
from raybench.corpora.reading import t5_prefix
from raybench.corpora.store import system_message, tidy, with_system_message
from raybench.engine import data_checks, metric_checks, own_models, spec_checks, text_columns
from raybench.engine import machine as machines
from raybench.engine.model_folder import UNFINISHED
from raybench.errors import BadInput, BadSpec
from raybench.metrics.texts import Score
from raybench.models import families
from raybench.results.folder import ORIGIN
from raybench.results.rows import Prediction
from raybench.spec import loading
from raybench.spec.experiment import ExperimentSpec
from raybench.spec.model import Generate

if TYPE_CHECKING:
    from raybench.models.contract import Seq2Seq
    from raybench.training.accelerators import Accelerator

DEFAULT_MAX_NEW_TOKENS = 256  # where there are no references to size the outputs by
_MOST_LISTED = 5  # inputs that one warning names

log = logging.getLogger(__name__)


class Scored(NamedTuple):
    """What `evaluate` returns."""

    scores: dict[str, Score]
    outputs: Callable[[], list[Prediction]]  # lazy, since scoring each example takes as long again


def _card_of(where: str) -> dict[str, Any] | None:
    """Returns the card of a model that raybench saved, or None for any other Hugging Face model."""
    from raybench.models.registry import CARD, read_card

    folder = Path(where).expanduser()
    if (folder / UNFINISHED).is_dir() and not (folder / ORIGIN).exists():
        raise BadInput(f"the training in {where} has not finished. Run its `raybench train` again, which resumes it.")
    if (folder / CARD).is_file() or (folder.exists() and not (folder / "config.json").is_file()):
        return read_card(folder)
    is_hub_name = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", where) and not ("/" in where and folder.parent.exists())
    if not (folder.exists() or is_hub_name):
        raise BadInput(f"there is no folder {where}. Give one in a run's models/, or a Hugging Face model's name.")
    return None


def _spec_sections(where: str, card: dict[str, Any] | None, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the sections of a spec that describe this model. A saved model's own keys can't be overridden."""
    from raybench.models.registry import section_for

    if card is None:
        return {"model": section_for(where)}
    changeable = [f"model.{key}" for key in families.config_class(card["model"]["family"]).inference_keys]
    for key in overrides:
        if (key.split(".")[0] == "model" or key == "data.prefix") and key not in changeable:
            raise BadInput(f"--set {key}: a saved model keeps what it was trained with. Remove this.")
    model = own_models.saved_section(Path(where).expanduser(), card["model"], overrides)
    return {"model": model, "generate": card["generate"]}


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
        model, _ = models.load(Path(where).expanduser(), own_models.loaded_for_saved(spec.model, card["model"]))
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
    pairs = len(dataset.splits["test"])
    available = len(corpus.splits.get("test") or next(iter(corpus.splits.values())))
    subset = f" of the {available:,} test" if pairs < available else ""
    log.info("Scored %s%s pairs of %s.", f"{pairs:,}", subset, ", ".join(dict.fromkeys(part_names)))
    empty = sum(not text.text for text in texts)
    capped = sum(text.capped for text in texts)
    if empty or capped:
        log.warning("%d outputs are empty, and %d were cut at the length limit.", empty, capped)
    return Scored(scores, outputs=lambda: outputs_of(model_and_data, scores, texts))


class TextGenerator:
    """Generates with the model at `where`. That is loaded on first use, so that a bad input is refused before."""

    def __init__(self, where: str, source: str | None, target: str | None, overrides: Mapping[str, Any]) -> None:
        self._where = where
        self._overrides = overrides
        self._loaded: tuple[Seq2Seq, Accelerator, Generate] | None = None
        self._card = card = _card_of(where)
        sides = [languages.identify(side or "") for side in (source, target)]
        for flag, side, language in zip(("--source", "--target"), (source, target), sides, strict=True):
            if side and not language:
                raise BadInput(f"{flag} {side}: this is not a language. Give a code such as de.")
        source_code, target_code = (side.code if side else None for side in sides)
        direction = _with_variants(Direction(source_code, target_code), source, target)
        self.direction = _as_trained(card, direction) if card else direction
        self._document = {"data": {"name": "input"}} | _spec_sections(where, card, overrides)
        self._data = loading.load(self._document, overrides).data[0]
        self._task_prefix = "summarize: " if self._data.task == "summarization" else t5_prefix(sides[0], sides[1])

    def read(self, path: Path, field: str | None) -> text_columns.Column:
        """Reads the sources in a file: its lines, or one field of its records."""
        warnings: list[str] = []
        column = text_columns.read(path, text_columns.INPUTS, field, self.direction.source, self._data, warnings)
        for warning in dict.fromkeys(warnings):
            log.warning(warning)
        if column.field:
            log.info("Reading the field %r of %s records.", column.field, f"{len(column.texts):,}")
            empty = [number for number, row in enumerate(column.texts, 1) if not row[0]]
            if empty:
                log.warning("The field is empty or missing in %s, and so is the output.", _numbered("record", empty))
        return column

    def load(self) -> tuple["Seq2Seq", "Accelerator", Generate]:
        """Returns the model on its device, and how it decodes."""
        self._loaded = self._loaded or self._open()
        return self._loaded

    def _open(self) -> tuple["Seq2Seq", "Accelerator", Generate]:
        data = self._data
        no_pairs = {split: Pairs() for split in SPLITS}
        dataset = Dataset(data.task or "translation", [self.direction], data.prefix, self._task_prefix, no_pairs)
        with loading.opened(self._document, self._overrides) as spec:
            model, accelerator = _open(self._where, self._card, spec, dataset)
        model.select_direction(self.direction)
        settings = spec.generate
        if not self._card:
            settings = settings.model_copy(update={"max_new_tokens": settings.max_new_tokens or DEFAULT_MAX_NEW_TOKENS})
            lacks_task = not self._task_prefix and data.prefix is None and not model.takes_language_tags
            if lacks_task and spec.model.takes_task_prefix:
                log.warning("The model gets no task prefix. For T5, give --source and --target, or data.task.")
        return model, accelerator, settings

    def generate(self, texts: list[str], noun: str, first_number: int = 1) -> list[str]:
        """Returns an output for each text, and an empty one for an empty text.

        A warning names those that were cut by `noun`, such as "line", and their numbers.
        """
        from raybench.training.model_and_data import generate

        model, accelerator, settings = self.load()
        numbered = dict(enumerate(texts, first_number))
        filled = {number: self._as_in_training(text) for number, text in numbered.items() if text.strip()}
        sources = model.encode_sources(list(filled.values())) if filled else []
        outputs = dict(zip(filled, generate(model, sources, settings, accelerator), strict=True))

        cut = [number for number, ids in zip(filled, sources, strict=True) if len(ids) >= model.most_tokens[0]]
        if cut:
            log.warning("The input of %s was cut at the model's limit, model.max_source_tokens.", _numbered(noun, cut))
        capped = [number for number, output in outputs.items() if output.capped]
        if capped:
            remedy = "To allow more, raise it with --set generate.max_new_tokens=N."
            loops = "If it loops, set generate.no_repeat_ngram_size=3."
            log.warning("The output of %s was cut at the length limit. %s %s", _numbered(noun, capped), remedy, loops)
        return [outputs[number].text if number in outputs else "" for number in numbered]

    def _as_in_training(self, text: str) -> str:
        return with_system_message(self.direction.prefix + tidy(text), tidy(system_message(text)))


def _numbered(noun: str, numbers: list[int]) -> str:
    """Returns a phrase such as `line 3`, or `lines 1, 2, 3, 4, 5 and 7 more`."""
    if len(numbers) == 1:
        return f"{noun} {numbers[0]}"
    phrase = f"{noun}s " + ", ".join(map(str, numbers[:_MOST_LISTED]))
    if len(numbers) > _MOST_LISTED:
        phrase += f" and {len(numbers) - _MOST_LISTED} more"
    return phrase
