"""`raybench evaluate`: scores a saved or hub model on a corpus's test split."""

from argparse import Namespace

from raybench.cli import naming
from raybench.cli.commands.score import print_scores
from raybench.engine.inference import evaluate
from raybench.errors import BadInput
from raybench.metrics import registry as metrics
from raybench.results.folder import write_atomically
from raybench.spec import overrides


def command(arguments: Namespace) -> None:
    if arguments.outputs and (arguments.outputs.exists() or not arguments.outputs.absolute().parent.is_dir()):
        raise BadInput(f"--outputs {arguments.outputs}: give a new file, in a folder that exists.")
    if arguments.outputs and arguments.metrics == metrics.LOSS:
        raise BadInput("--outputs needs a metric that reads outputs. Add one, as in --metrics loss,bleu.")
    document = {"data": naming.data_section(arguments)}
    if arguments.metrics:
        document["metrics"] = arguments.metrics
    scored = evaluate(arguments.model, document, overrides.parse(arguments.set))
    print_scores(scored.scores, arguments.json)
    if arguments.outputs:
        write_atomically(arguments.outputs, "".join(f"{output.model_dump_json()}\n" for output in scored.outputs()))
