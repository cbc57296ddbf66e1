"""`raybench score` scores a file of outputs against files of references."""

import json
import logging
from argparse import Namespace

from raybench.engine import scoring
from raybench.metrics import registry as metrics
from raybench.metrics.texts import Score
from raybench.spec import overrides

log = logging.getLogger(__name__)


def command(arguments: Namespace) -> None:
    files = scoring.Files(
        arguments.hyp, arguments.ref, arguments.src, arguments.hyp_field, arguments.ref_field, arguments.src_field
    )
    scores = scoring.score(files, arguments.metrics or None, arguments.target, overrides.parse(arguments.set))
    print_scores(scores, arguments.json)


def print_scores(scores: dict[str, Score], as_json: bool) -> None:
    """Prints each score with its signature. With `as_json`, prints the values as JSON, and logs the signatures."""
    if as_json:
        print(json.dumps({name: one.value for name, one in scores.items()}, indent=2))
    show = log.info if as_json else print
    width = max(map(len, scores))
    for name, one in scores.items():
        digits = 2 if name in metrics.METRICS and metrics.METRICS[name].scale == 100 else 4
        show(f"{name:<{width}} {one.value:7.{digits}f}  {one.signature}")
