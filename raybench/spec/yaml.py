"""YAML 1.2, where `1e-5` is a number, `no` is Norwegian and a repeated key is an error."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, MappingNode, Node, SequenceNode
from ruamel.yaml.error import YAMLError

from raybench.errors import BadInput


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.representer.ignore_aliases = lambda _: True
    yaml.width = 110
    return yaml


def read(path: Path) -> tuple[Any, dict[str, int]]:
    """A file's value, and the line of each dotted key in it."""
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
        return _yaml().load(text), dict(_lines(_yaml().compose(text)))
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from None
    except RecursionError:
        raise BadInput(f"{path}: this YAML is nested too deeply, or contains itself.") from None
    except (YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else str(path)
        raise BadInput(f"{where}: this is not valid YAML: {getattr(error, 'problem', error)}.") from None


def _lines(node: Node | None, prefix: str = "") -> Iterator[tuple[str, int]]:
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
    """A command line's value. Only brackets and braces make a collection, so `summarize: ` stays text."""
    bracketed = text.lstrip().startswith(("[", "{"))
    try:
        value = _yaml().load(text)
    except (YAMLError, ValueError) as error:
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
