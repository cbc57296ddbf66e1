"""A metric that is a plain function of the user's: `function(outputs, references)`."""

import inspect
import math
import numbers
import reprlib
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

from raybench.metrics.texts import Score, Texts
from raybench.spec.classes import as_reference
from raybench.spec.metric import FUNCTION, Metric
from raybench.user_code.fingerprint import function_fingerprint, local_modules
from raybench.user_code.loading import LOCAL_MODULES, load

_ONE_REFERENCE = ("reference", "ref", "target", "label", "gold")


class OwnMetric(NamedTuple):
    """A user's function, with the digest of its code."""

    function: Callable[..., Any]
    fingerprint: str


# By the metric's name and the reference to its function, which alone wouldn't tell two lambdas apart.
OWN_METRICS: dict[tuple[str, str], OwnMetric] = {}


def register(metric: Metric, hang_after: float = math.inf) -> Metric:
    """Loads a metric's function, and returns the metric with a reference to it. Any problem raises ValueError."""
    given = metric.options[FUNCTION]
    function: Any = load(given, hang_after, kind="function") if isinstance(given, str) else given
    if not inspect.isfunction(inspect.unwrap(function)):
        raise ValueError(f"{given} is not a plain function. Write one as `def {metric.name}(outputs, references):`")
    parameters = list(inspect.signature(function).parameters)
    if parameters[1:2] and parameters[1] in _ONE_REFERENCE:
        raise ValueError(
            f"its argument `{parameters[1]}` suggests one pair, but it is given lists of them all. "
            "Take (outputs, references), and return a list with each pair's score"
        )
    LOCAL_MODULES.update(local_modules([function]))
    reference = str(as_reference(given))
    OWN_METRICS[metric.name, reference] = OwnMetric(function, function_fingerprint(function))
    return Metric(name=metric.name, **(metric.options | {FUNCTION: reference}))


def registered(metric: Metric) -> OwnMetric:
    return OWN_METRICS[metric.name, metric.options[FUNCTION]]


def score(texts: Texts, metric: Metric, options: dict[str, Any]) -> Score:
    """Calls a registered metric's function, with `options` and whichever further inputs it names as arguments."""
    function, code = registered(metric)
    parameters = inspect.signature(function).parameters
    if "sources" in parameters and texts.sources is None:
        raise ValueError("it needs the sources too. Give --src")
    on_request = {
        "sources": list(texts.sources or ()),
        "all_references": list(map(list, texts.references)),
        "language": texts.language,
    }
    asked = {name: value for name, value in on_request.items() if name in parameters}
    returned = function(list(texts.outputs), [references[0] for references in texts.references], **asked, **options)

    value, per_example = _as_numbers(returned, len(texts.outputs))
    stated = "".join(f"|{name}:{option}" for name, option in options.items())
    uses_all = "all_references" in asked or max(map(len, texts.references)) == 1
    signature = f"{function.__name__}{stated}|refs:{'all' if uses_all else 'first'}|code:{code}"
    return Score(value, signature, None if per_example is None else lambda: per_example)


def _as_numbers(returned: Any, count: int) -> tuple[float, list[float] | None]:
    """Returns the score of all `count` outputs, and each one's own if the function gave those."""
    plain = _plain(returned)
    values = list(map(_plain, plain)) if isinstance(plain, list | tuple) else None
    if values is not None and len(values) != count:
        raise ValueError(
            f"it returned {len(values):,} scores for {count:,} outputs. Return one for each, or one in all"
        )
    if isinstance(plain, bool) or not all(isinstance(value, numbers.Real) for value in values or [plain]):
        raise ValueError(f"it returned {reprlib.repr(plain)}. Return one number, or a list with one for each output")
    for value in values or [plain]:
        if not math.isfinite(value):
            raise ValueError(f"it returned {value}. Return a finite number, for an empty output too")
    return (float(plain), None) if values is None else (statistics.fmean(values), list(map(float, values)))


def _plain(value: Any) -> Any:
    """Turns NumPy's and torch's numbers and arrays into Python's."""
    return value.tolist() if hasattr(value, "tolist") else value
