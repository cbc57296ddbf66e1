"""`raybench generate`: translates or summarizes standard input, with one line of output for each line of input."""

import logging
import sys
from argparse import Namespace
from itertools import islice

from raybench.engine.inference import Generated, generator
from raybench.errors import BadInput
from raybench.spec import overrides

_LINES_PER_BATCH = 256
_MAX_LINE_NUMBERS = 5  # that one warning lists

log = logging.getLogger(__name__)


def command(arguments: Namespace) -> None:
    outputs_for = generator(arguments.model, arguments.source, arguments.target, overrides.parse(arguments.set))
    if hasattr(sys.stdin, "reconfigure"):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline="\n")  # a lone CR starts no line
    batch_size = 1 if sys.stdin.isatty() else _LINES_PER_BATCH
    numbered_lines = enumerate(map(str.strip, sys.stdin), start=1)
    try:
        while batch := dict(islice(numbered_lines, batch_size)):
            sources = {number: line for number, line in batch.items() if line}
            generated = outputs_for(list(sources.values())) if sources else []
            outputs = dict(zip(sources, generated, strict=True))
            for number in batch:
                text = outputs[number].text if number in outputs else ""  # an empty line stays empty
                print(" ".join(text.split()))
            sys.stdout.flush()
            _warn_of_cuts(outputs)
    except UnicodeDecodeError:
        raise BadInput("standard input is not UTF-8. Convert it, as with iconv -t utf-8.") from None


def _warn_of_cuts(outputs: dict[int, Generated]) -> None:
    """Warns of inputs and outputs that were truncated. The keys of `outputs` are line numbers."""
    cut_sources = [number for number, output in outputs.items() if output.source_cut]
    if cut_sources:
        log.warning("The input of %s was cut at the model's limit, model.max_source_tokens.", _lines(cut_sources))
    capped = [number for number, output in outputs.items() if output.capped]
    if capped:
        remedy = "To allow more, raise it with --set generate.max_new_tokens=N."
        log.warning("The output of %s was cut at the length limit. %s", _lines(capped), remedy)


def _lines(numbers: list[int]) -> str:
    """Returns a phrase such as `line 3`, or `lines 1, 2, 3, 4, 5 and 7 more`."""
    if len(numbers) == 1:
        return f"line {numbers[0]}"
    phrase = "lines " + ", ".join(map(str, numbers[:_MAX_LINE_NUMBERS]))
    if len(numbers) > _MAX_LINE_NUMBERS:
        phrase += f" and {len(numbers) - _MAX_LINE_NUMBERS} more"
    return phrase
