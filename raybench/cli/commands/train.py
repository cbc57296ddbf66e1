"""`raybench train`: trains one configuration in this process, from a spec or from a recorded trial."""

import json
import logging
from argparse import Namespace

from raybench.cli.training_progress import describe_scores, training_progress
from raybench.engine.single_training import train
from raybench.results.rows import Final
from raybench.spec import overrides

# The fields of `Final` that --json prints under their own names.
_JSON_FIELDS = {
    "test",
    "best_step",
    "target_tokens_per_second",
    "empty_share",
    "capped_share",
    "signatures",
    "hyperparameters",
}

log = logging.getLogger(__name__)


def command(arguments: Namespace) -> None:
    changes = overrides.parse(arguments.set)
    with training_progress() as (on_step, on_evaluation):
        final = train(
            arguments.spec,
            changes,
            on_step,
            on_evaluation,
            out=arguments.out,
            trial_id=arguments.trial,
            all_data=arguments.all_data,
        )
    if arguments.json:
        print(_as_json(final))
    else:
        _print_scores(final)
    if arguments.out:
        log.info("The model of step %s is in %s.", final.best_step, arguments.out)


def _print_scores(final: Final) -> None:
    last = final.curve[-1]
    if last.scores:
        print(f"validation at step {last.step}: {describe_scores(last.scores)}")
    if final.test:
        which = "the best on validation" if last.scores else "the last"
        print(f"test at step {final.best_step}, {which}: {describe_scores(final.test)}")
    if last.step:
        print(f"{final.target_tokens_per_second:,.0f} target tokens a second")


def _as_json(final: Final) -> str:
    last = final.curve[-1]
    result = {"steps": last.step, "validation": last.scores, "best_validation": final.validation}
    return json.dumps(result | final.model_dump(include=_JSON_FIELDS), indent=2)
