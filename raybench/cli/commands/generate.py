"""`raybench generate`."""

import logging
import sys
from argparse import Namespace
from itertools import islice

from raybench.engine.inference import Generated, generator
from raybench.errors import BadInput
from raybench.spec import overrides

_BATCH = 256  # lines
_MOST_NAMED = 5  # line numbers in a warning

log = logging.getLogger(__name__)


def command(arguments: Namespace) -> None:
    outputs_for = generator(arguments.model, arguments.source, arguments.target, overrides.parse(arguments.set))
    if hasattr(sys.stdin, "reconfigure"):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline="\n")  # a lone CR starts no line
    batch_size = 1 if sys.stdin.isatty() else _BATCH
    numbered = enumerate(map(str.strip, sys.stdin), start=1)
    try:
        for lines in iter(lambda: dict(islice(numbered, batch_size)), {}):
            sources = {number: line for number, line in lines.items() if line}
            outputs = dict(zip(sources, outputs_for(list(sources.values())), strict=True)) if sources else {}
            texts = [" ".join(outputs[number].text.split()) if number in outputs else "" for number in lines]
            print(*texts, sep="\n", flush=True)
            _warn_of_cuts(outputs)
    except UnicodeDecodeError:
        raise BadInput("standard input is not UTF-8. Convert it, as with iconv -t utf-8.") from None


def _warn_of_cuts(outputs: dict[int, Generated]) -> None:
    """`outputs` are by the number of their input line."""
    cut_sources = [number for number, output in outputs.items() if output.source_cut]
    if cut_sources:
        log.warning("The input of %s was cut at the model's limit, model.max_source_tokens.", _lines(cut_sources))
    capped = [number for number, output in outputs.items() if output.capped]
    if capped:
        remedy = "To allow more, raise it with --set generate.max_new_tokens=N."
        log.warning("The output of %s was cut at the length limit. %s", _lines(capped), remedy)


def _lines(numbers: list[int]) -> str:
    named = ", ".join(map(str, numbers[:_MOST_NAMED]))
    others = f" and {len(numbers) - _MOST_NAMED} more" if len(numbers) > _MOST_NAMED else ""
    return f"lines {named}{others}" if len(numbers) > 1 else f"line {named}"
