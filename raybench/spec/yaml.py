"""YAML 1.2, where `1e-5` is a number, `no` is Norwegian and a repeated key is an error."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, SequenceNode, events
from ruamel.yaml.error import YAMLError

from raybench.errors import BadInput
from raybench.spec import limits

# ruamel.yaml raises built-in errors too, as for a key that is a list, or a tag that doesn't fit its value.
_INVALID = (YAMLError, ValueError, TypeError, LookupError, AttributeError, AssertionError)


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.representer.ignore_aliases = lambda _: True
    yaml.width = 110
    return yaml


def read(path: Path) -> tuple[Any, dict[str, int]]:
    """Returns a file's value, and the line number of each dotted key in it."""
    try:
        with path.open("rb") as file:
            raw = file.read(limits.BYTES + 1)
        if len(raw) > limits.BYTES:
            raise limits.TooLarge(f"is over {limits.BYTES:,} bytes")
        text = raw.decode("utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
        return _load(text), dict(_lines(_yaml().compose(text)))
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    except limits.TooLarge as error:
        raise BadInput(f"{path}: the spec {error}. Make it smaller.") from None
    except _INVALID as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else str(path)
        raise BadInput(f"{where}: this is not valid YAML: {getattr(error, 'problem', error)}.") from None


def _load(text: str) -> Any:
    limits.check_size(characters=len(text))
    _measure(text)
    return _yaml().load(text)


def _measure(text: str) -> None:
    """Raises TooLarge if the text is too large once its aliases are expanded, without expanding them."""
    nodes = characters = 0
    opened: list[tuple[str | None, int, int]] = []  # each collection's anchor, and the counts before it
    anchored: dict[str | None, tuple[int, int]] = {}
    entries = [0]  # of the document, and of each open collection
    for event in _yaml().parse(text):
        if isinstance(event, events.NodeEvent):
            entries[-1] += 1
        if isinstance(event, events.CollectionStartEvent):
            opened.append((event.anchor, nodes, characters))
            entries.append(0)
            nodes += 1
        elif isinstance(event, events.CollectionEndEvent):
            anchor, nodes_before, characters_before = opened.pop()
            entries.pop()
            anchored[anchor] = nodes - nodes_before, characters - characters_before
        elif isinstance(event, events.ScalarEvent):
            anchored[event.anchor] = 1, len(event.value)
            nodes += 1
            characters += len(event.value)
        elif isinstance(event, events.AliasEvent):
            if any(anchor == event.anchor for anchor, *_ in opened):
                limits.check_size(depth=limits.DEPTH + 1)
            more_nodes, more_characters = anchored.get(event.anchor, (1, 0))
            nodes += more_nodes
            characters += more_characters
        limits.check_size(len(opened), nodes, characters, entries[-1])


def _lines(node: Node | None, prefix: str = "") -> Iterator[tuple[str, int]]:
    """Yields each dotted key below a node, with its line number."""
    if isinstance(node, MappingNode):
        children = [(key.value, key, value) for key, value in node.value]
    elif isinstance(node, SequenceNode):
        children = [(index, item, item) for index, item in enumerate(node.value)]
    else:
        return
    for name, start, child in children:
        yield f"{prefix}{name}", start.start_mark.line + 1
        yield from _lines(child, f"{prefix}{name}.")


def parse_value(text: str) -> Any:
    """Parses a command line's value. Only brackets and braces make a collection, so `summarize: ` stays text."""
    bracketed = text.lstrip().startswith(("[", "{"))
    try:
        value = _load(text)
    except limits.TooLarge as error:
        raise ValueError(f"this value {error}") from None
    except _INVALID as error:
        if bracketed:
            raise ValueError(f"{text!r} is not valid YAML: {getattr(error, 'problem', error)}") from None
        return text
    if bracketed or isinstance(value, bool | int | float) or text in ("null", "~"):
        return value
    return value if isinstance(value, str) and text[0] in "'\"" else text


def dump(value: Any) -> str:
    stream = io.StringIO()
    _yaml().dump(value, stream)
    return stream.getvalue()
