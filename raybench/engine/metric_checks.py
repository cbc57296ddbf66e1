"""Checks the spec's metrics, and tries each on a few sentences, so that none first fails after hours of training."""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from raybench import pretrained
from raybench.corpora.corpus import Corpus
from raybench.corpora.dataset import Pairs
from raybench.corpora.parts import checksum
from raybench.digests import digest
from raybench.errors import BadSpec, first_line, unknown, where_raised
from raybench.metrics import own
from raybench.metrics.registry import CURVE, EVALUATE, LOSS, METRICS, USUAL, metric_info, score
from raybench.metrics.scripts import language_of
from raybench.metrics.texts import Texts
from raybench.spec.metric import FUNCTION, Metric
from raybench.user_code.watchdog import call_with_timeout

_REFERENCES = ["The old ferry leaves the harbour at noon.", "She has never seen so much snow in April."]
_WRONG = ["Seven green lamps", "Why not ask him?"]
_PAIRS_TRIED = 8  # on a function of the user's
_NO_DIRECTION = "it doesn't show whether higher is better. Add `maximize: true` or `maximize: false`"

log = logging.getLogger(__name__)


def expand(metric: Metric) -> Metric:
    """Expands `evaluate:sari`, or a folder's path, into `{name: sari, evaluate: sari}`."""
    if FUNCTION in metric.options:
        return metric
    name = metric.name
    where = metric.options.get(EVALUATE)
    if where is None and (name.startswith(f"{EVALUATE}:") or (name not in METRICS and "/" in name)):
        where = name.removeprefix(f"{EVALUATE}:")
        name = Path(where).stem
        name = f"{name}_{EVALUATE}" if name in METRICS else name
    if not isinstance(where, str):
        return metric
    local = Path(where).expanduser()
    if local.exists():
        where = str(local.absolute())  # workers run in another directory
    return Metric(name=name, **(metric.options | {EVALUATE: where}))


def check_names(metrics: Sequence[Metric], objective: str = LOSS) -> None:
    """Refuses an unknown metric or objective, and an option that is unknown or of the wrong type."""
    metrics = list(map(expand, metrics))
    for index, metric in enumerate(metrics):
        if EVALUATE in metric.options or FUNCTION in metric.options:
            _check_own(f"metrics.{index}", metric)
            continue
        if metric.name not in METRICS:
            hint = f"For one of the evaluate library, write {EVALUATE}:{metric.name}. For your own, add `class`."
            raise BadSpec(f"metrics.{index}", f"{unknown('metric', metric.name, METRICS)} {hint}")
        for option, value in metric.options.items():
            key = f"metrics.{index}.{option}"
            options = METRICS[metric.name].options
            if option not in options:
                raise BadSpec(key, unknown(f"option of {metric.name}", option, ["name", *options]))
            optional = isinstance(options[option], type)
            kind = options[option] if optional else type(options[option])
            if type(value) is not kind and not (optional and value is None):
                like = {bool: "true or false", int: "a whole number", str: "a word"}[kind]
                raise BadSpec(key, f"give {like}, not {value!r}.")
            if option in ("tokenize", "smooth") and value is not None:
                _check_bleu_choice(key, option, value)
    names = [*METRICS, *(metric.name for metric in metrics if metric.name not in METRICS)]
    if objective not in names:
        raise BadSpec("search.objective", f"{unknown('metric', objective, names)} List one of your own in `metrics`.")


def _check_own(key: str, metric: Metric) -> None:
    """Checks the entry of a user's function, or of a metric of the `evaluate` library."""
    if metric.name in METRICS:
        raise BadSpec(f"{key}.name", f"{metric.name} is taken by a built-in. Give yours another name.")
    if FUNCTION not in metric.options:
        return
    if not re.fullmatch(r"\w[\w.-]{0,79}", metric.name):
        raise BadSpec(f"{key}.name", f"{metric.name!r} can't be a name. Use up to 80 letters, digits and . _ -")
    if EVALUATE in metric.options:
        raise BadSpec(key, f"give {FUNCTION} or {EVALUATE}, not both.")
    for option in ("maximize", CURVE):
        if not isinstance(metric.options.get(option, True), bool):
            raise BadSpec(f"{key}.{option}", f"give true or false, not {metric.options[option]!r}.")


def _check_bleu_choice(key: str, option: str, value: str) -> None:
    from raybench.metrics.sacre import BLEU_CHOICES

    if value not in BLEU_CHOICES[option]:
        raise BadSpec(key, f"{option} is one of {', '.join(BLEU_CHOICES[option])}, not {value!r}.")


def settle(
    metrics: Sequence[Metric] | None,
    objective: str,
    corpora: Sequence[Corpus],
    *,
    download: bool = True,
    hang_after: float = math.inf,
) -> list[Metric]:
    """Returns the loss, the spec's metrics or else the task's usual ones, and the objective, with all options set.

    A function of the user's may take `hang_after` seconds to load, and as long for each try.
    """
    usual = [Metric(name=name) for corpus in corpora for name in USUAL[str(corpus.data.task)]]
    listed = usual if metrics is None else list(map(expand, metrics))
    chosen = {LOSS: Metric(name=LOSS)} | {metric.name: metric for metric in listed}
    chosen.setdefault(objective, Metric(name=objective))
    languages = {language for corpus in corpora for language in _scored_languages(corpus)}
    settled = []
    for metric in chosen.values():
        if not download and _may_download(metric):
            log.info("%s isn't tried until the run starts, since that may download its model or code.", metric.name)
            settled.append(Metric(name=metric.name, **(metric_info(metric).defaults | metric.options)))
            continue
        with blamed_on(listed.index(metric) if metric in listed else None, metric):
            if FUNCTION in metric.options:
                loaded = own.register(metric, hang_after)
                settled.append(_tried_on_corpus(loaded, corpora[0], metric.name == objective, hang_after))
            else:
                settled.append(_tried(metric, languages, metric.name == objective))
    return settled


def _may_download(metric: Metric) -> bool:
    from_the_hub = EVALUATE in metric.options and not Path(str(metric.options[EVALUATE])).exists()
    fetches_a_tokenizer = metric.options.get("tokenize") in ("spm", "flores101", "flores200", "spBLEU-1K")
    return metric_info(metric).downloads or from_the_hub or fetches_a_tokenizer


def _scored_languages(corpus: Corpus) -> Iterator[str | None]:
    """Yields the language as which each direction is scored. Where none is stated, its references show it."""
    for direction in corpus.directions:
        views = [view for pairs in corpus.splits.values() for view in pairs.views if view.direction == direction]
        yield language_of(direction.target, [pair.references[0] for pair in Pairs(views).sample(200)])


@contextmanager
def blamed_on(index: int | None, metric: Metric) -> Iterator[None]:
    """Turns any error in the block into a BadSpec at this metric's key. An `index` of None is the objective."""
    try:
        yield
    except (Exception, SystemExit) as error:  # from anybody's code
        cause = first_line(error)
        if FUNCTION in metric.options and isinstance(error, Exception) and where_raised(error):
            cause = f"{type(error).__name__}: {cause}{where_raised(error)}"
        key = "search.objective" if index is None else f"metrics.{index}"
        raise BadSpec(key, f"{metric.name} can't be computed: {cause}.") from None


def _tried(metric: Metric, languages: set[str | None], is_objective: bool) -> Metric:
    """Returns the metric with all its options. Unless it is a plain built-in, it is first tried on two sentences.

    For a metric of the `evaluate` library, that also shows whether higher is better.
    """
    options = metric_info(metric).defaults | metric.options
    if options != metric_info(metric).defaults or metric_info(metric).downloads:
        for language in languages:
            right = Texts(_REFERENCES, [[text] for text in _REFERENCES], language, _WRONG)
            best = score(metric, right).value
        if EVALUATE in options and "maximize" not in options:
            worst = score(metric, right._replace(outputs=_WRONG)).value
            if best == worst and is_objective:
                raise ValueError(_NO_DIRECTION)
            options["maximize"] = best >= worst
    return Metric(name=metric.name, **options)


def _tried_on_corpus(metric: Metric, corpus: Corpus, is_objective: bool, hang_after: float) -> Metric:
    """Tries a user's function on right, empty and misplaced outputs, and returns the metric with its direction."""
    view = next(view for pairs in corpus.splits.values() for view in pairs.views if len(view))
    pairs = list(Pairs([view]).sample(_PAIRS_TRIED))
    sources = [pair.source.removeprefix(view.direction.prefix) for pair in pairs]
    right = [pair.references[0] for pair in pairs]

    def value_of(outputs: list[str]) -> float:
        texts = Texts(outputs, [pair.references for pair in pairs], view.direction.target, sources)
        return call_with_timeout(lambda: score(metric, texts).value, f"Trying {metric.name}", hang_after)

    best = value_of(right)
    try:
        value_of([""] * len(pairs))
    except Exception as error:
        cause = f"{first_line(error)}{where_raised(error)}"
        raise ValueError(f"it fails on empty outputs, which a model may well give: {cause}") from None
    if "maximize" in metric.options:
        return metric
    worst = value_of([*right[1:], right[0]])
    shows_direction = not math.isclose(best, worst)
    if is_objective and not shows_direction:
        raise ValueError(_NO_DIRECTION)
    maximize = best > worst or not shows_direction
    if shows_direction:
        better = "Higher" if maximize else "Lower"
        log.info("%s %s is better: right outputs score %.3g, and wrong ones %.3g.", better, metric.name, best, worst)
    else:
        log.warning("Higher %s is taken to be better. Say so with `maximize: true`, or else `false`.", metric.name)
    return Metric(name=metric.name, **metric.options, maximize=maximize)


def script_fingerprint(metric: Metric) -> str | None:
    """Returns a digest of the metric's local `evaluate` script or folder, if it has one."""
    path = _local_path(metric, EVALUATE)
    if path is None:
        return None
    scripts = sorted(path.glob("*.py")) if path.is_dir() else [path]
    return digest(*map(checksum, scripts))


def model_fingerprint(metric: Metric) -> str | None:
    """Returns a digest of the weights of the metric's local model, if it has one."""
    path = _local_path(metric, "model")
    if path is None:
        return None
    weights = pretrained.weights_files(path) if path.is_dir() else [path]
    return digest(*map(checksum, weights))


def _local_path(metric: Metric, option: str) -> Path | None:
    path = Path(str(metric.options.get(option, "")))
    return path if path.is_absolute() and path.exists() else None


def fingerprints(metric: Metric, languages: set[str | None]) -> dict[str, str]:
    """Covers a metric's local script or model, or what it finds installed. The keys are stored: never reword one."""
    script = own.registered(metric).fingerprint if FUNCTION in metric.options else script_fingerprint(metric)
    if script:
        return {f"code of metric {metric.name}": script}
    model = model_fingerprint(metric)
    if model:
        return {f"model of metric {metric.name}": model}
    mecab_languages = sorted({"ja", "ko"}.intersection(languages))
    if metric.name == "bleu" and metric.options.get("tokenize") is None and mecab_languages:
        from raybench.metrics.sacre import usual_tokenizer

        return {f"BLEU tokenizer for {language}": usual_tokenizer(language) for language in mecab_languages}
    if metric.name == "meteor" and metric.options.get("wordnet") is None:
        from raybench.metrics.meteor import installed_wordnet

        return {"WordNet for METEOR": "installed" if installed_wordnet() else "none"}
    return {}
