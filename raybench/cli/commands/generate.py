"""`raybench generate`: translates or summarizes a file or standard input, with a line of output for each source."""

import json
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterable
from itertools import chain, islice, repeat
from pathlib import Path

from raybench.engine import table_signs, text_columns
from raybench.engine.inference import TextGenerator
from raybench.errors import BadInput
from raybench.spec import overrides

_SOURCES_PER_BATCH = 256


def command(arguments: Namespace) -> None:
    generator = TextGenerator(arguments.model, arguments.source, arguments.target, overrides.parse(arguments.set))
    if arguments.file not in (None, Path("-")):
        _print_column(generator, generator.read(arguments.file, arguments.field), arguments.json)
        return
    if hasattr(sys.stdin, "reconfigure"):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline="\n")  # a lone CR starts no line
    try:
        _from_standard_input(generator, arguments.field, arguments.json)
    except UnicodeDecodeError:
        raise BadInput("standard input is not UTF-8. Give the file as an argument, or convert it.") from None


def _from_standard_input(generator: TextGenerator, field: str | None, as_json: bool) -> None:
    """Answers plain lines as they come. Records are read to their end first, as a file of them is."""
    if sys.stdin.isatty() and not field:
        generator.load()  # so that nobody types for a model that can't be opened
        _print_outputs(generator, sys.stdin, as_json, batch_size=1)
        return
    head = list(islice(sys.stdin, table_signs.HEAD_LINES))
    lines = chain(head, sys.stdin)
    if not (field or table_signs.may_be_records(head, generator.direction.source)):
        _print_outputs(generator, lines, as_json)
        return
    with tempfile.TemporaryDirectory(prefix="raybench-") as folder:
        copy = Path(folder) / "input"
        with copy.open("w", encoding="utf-8", newline="") as file:
            file.writelines(lines)
        try:
            column = generator.read(copy, field)
        except BadInput as error:
            raise BadInput(str(error).replace(str(copy), "standard input")) from None
    _print_column(generator, column, as_json)


def _print_column(generator: TextGenerator, column: text_columns.Column, as_json: bool) -> None:
    sources = [row[0] for row in column.texts]
    _print_outputs(generator, sources, as_json, noun="record" if column.field else "line", ids=column.ids)


def _print_outputs(
    generator: TextGenerator,
    sources: Iterable[str],
    as_json: bool,
    *,
    noun: str = "line",
    ids: list[str] | None = None,
    batch_size: int = _SOURCES_PER_BATCH,
) -> None:
    """Prints one line for each source, a batch at a time. `noun` is what a warning calls a source."""
    generator.load()
    waiting = zip(sources, ids or repeat(None), strict=False)
    done = 0
    while batch := list(islice(waiting, batch_size)):
        outputs = generator.generate([source for source, _ in batch], noun, first_number=done + 1)
        for (source, record_id), output in zip(batch, outputs, strict=True):
            record = ({"id": record_id} if ids else {}) | {"source": source.strip(), "output": output}
            print(json.dumps(record, ensure_ascii=False) if as_json else " ".join(output.split()))
        sys.stdout.flush()
        done += len(batch)
