"""`raybench generate`."""

import sys
from argparse import Namespace
from itertools import islice

from raybench.errors import BadInput
from raybench.execution.using import generator
from raybench.spec import overrides


def command(arguments: Namespace) -> None:
    outputs_for = generator(arguments.model, arguments.source, arguments.target, overrides.parse(arguments.set))
    if hasattr(sys.stdin, "reconfigure"):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline="\n")  # a lone CR starts no line
    try:
        while lines := [line.strip() for line in islice(sys.stdin, 1 if sys.stdin.isatty() else 256)]:
            sources = [line for line in lines if line]
            outputs = iter(outputs_for(sources) if sources else [])
            print(*(" ".join(next(outputs).split()) if line else "" for line in lines), sep="\n", flush=True)
    except UnicodeDecodeError:
        raise BadInput("standard input is not UTF-8. Convert it, as with iconv -t utf-8.") from None
