"""`--set KEY=VALUE`: changes to a spec, made before it is validated."""

from typing import Any

from raybench.errors import BadInput, BadSpec, unknown
from raybench.models import families
from raybench.models.config import Lora
from raybench.spec import limits, yaml
from raybench.spec.base import as_list
from raybench.spec.huggingface_keys import in_our_terms
from raybench.spec.space import SCALES

# Setting one of these removes the others.
_EXCLUSIVE_KEYS: list[set[str]] = [{"steps", "epochs"}, {"warmup_steps", "warmup_ratio"}, set(SCALES)]
_SEARCHABLE_SECTIONS = ("model", "train", "generate")
_LISTS_OF_NAMES = ("optimizers", "metrics")


def parse(assignments: list[str]) -> dict[str, Any]:
    """Turns `KEY=VALUE` strings into a mapping from dotted keys to values, in the order in which they apply."""
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not all(key.split(".")):
            raise BadInput(f"--set {assignment}: write KEY=VALUE, such as --set train.steps=100.")
        try:
            overrides.pop(key, None)  # the last one is also applied last
            overrides[key] = yaml.parse_value(text)
        except ValueError as error:
            raise BadInput(f"--set {key}: {error}.") from None
    return overrides


def apply(document: dict[str, Any], key: str, value: Any) -> None:
    """Sets a dotted key. In a list, a name or an index picks one entry, and any other key goes to all."""
    path = key.split(".")
    if len(path) > limits.DEPTH:
        raise BadSpec("", f"the key {key[:40]}… is nested more than {limits.DEPTH} deep.")
    if path[0] in _LISTS_OF_NAMES and len(path) > 1:
        entries = as_list(document.get(path[0], "adam" if path[0] == "optimizers" else []))
        if entries in ([], [None]):
            raise BadSpec(key, f"the spec lists no {path[0]}. List them first, as in --set metrics=bleu,chrf.")
        document[path[0]] = [{"name": entry} if isinstance(entry, str) else entry for entry in entries]
    model = document.get("model")
    is_one_entry = isinstance(model, dict) and "name" in model  # which is a list of one
    if is_one_entry and path[0] == "model" and len(path) > 2 and path[1] in ("0", str(document["model"]["name"])):
        document["model"] = [model]
    sets_model_key = path[0] == "model" and len(path) == 2
    if sets_model_key and isinstance(model, dict) and families.changes_family(model, path[1], value):
        del document["model"]  # one family's keys mean nothing to another
    if "space" in path[:-2]:
        path = _join_space_key(path)
    _assign(document, path, value, key)
    _drop_overruled_ranges(document, path)
    if key == "model.lora" and value in (None, False):  # a range of one of its keys would turn it on again
        for name in Lora.model_fields:
            _drop_overruled_ranges(document, [*path, name])


def _drop_overruled_ranges(document: dict[str, Any], path: list[str]) -> None:
    """Removes the ranges that would hide an override.

    Any range gives way to a fixed value, and an optimizer's own range gives way to a new one in `search.space`.
    """
    entries = document.get("optimizers")
    entries = entries if isinstance(entries, list) else [entries]
    if path[0] in _SEARCHABLE_SECTIONS:
        for section in filter(_has_space, [*entries, document.get("search", {})]):
            section["space"].pop(".".join(path), None)
        return
    for entry in filter(_has_space, entries):
        if path[:2] == ["search", "space"] and len(path) > 2:
            entry["space"].pop(path[2], None)
        elif path[-2:-1] == ["fixed"] and isinstance(entry.get("fixed"), dict) and path[-1] in entry["fixed"]:
            entry["space"].pop(path[-1], None)


def _has_space(section: Any) -> bool:
    return isinstance(section, dict) and isinstance(section.get("space"), dict)


def _entries_for(path: list[str], entries: list[Any]) -> list[Any]:
    """Returns all of a list's entries, but for a key such as `lora.rank` only those with LoRA, if any has it."""
    if path[0] != "lora" or len(path) == 1:
        return entries
    return [entry for entry in entries if isinstance(entry, dict) and entry.get("lora") not in (None, False)] or entries


def _join_space_key(path: list[str]) -> list[str]:
    """Joins the parts of a searched key. In `search.space.model.units.int`, `model.units` is one key."""
    start = path.index("space") + 1
    if path[start] not in _SEARCHABLE_SECTIONS:
        return path
    end = next((index for index in range(start + 2, len(path)) if path[index] in SCALES), len(path))
    return [*path[:start], ".".join(path[start:end]), *path[end:]]


def _assign(node: Any, path: list[str], value: Any, key: str) -> None:
    """Sets `path` below `node` to `value`. `key` is the whole dotted key, for error messages."""
    head, *rest = path
    if isinstance(node, list):
        names = [str(entry["name"]) if isinstance(entry, dict) and "name" in entry else "" for entry in node]
        if head not in names and not head.isdecimal():
            if key.split(".")[0] == "optimizers" and head not in ("fixed", "space", "sweep"):
                raise BadSpec(key, in_our_terms(head, in_section=True) or unknown("entry", head, names))
            for entry in _entries_for(path, node):
                _assign(entry, path, value, key)
            return
        index = names.index(head) if head in names else int(head)
        if head.isdecimal() and int(head) < len(node) and int(head) != index:
            raise BadSpec(key, f"{head} is one entry's name, and another's index. Give that entry another name.")
        if index >= len(node):
            raise BadSpec(key, f"the list has {len(node)} entries, counted from 0.")
        if rest:
            _assign(node[index], rest, value, key)
        else:
            node[index] = value
    elif not isinstance(node, dict):
        raise BadSpec(key, f"{node!r} is a single value, and has no key {head!r}.")
    elif rest:
        if node.get(head) is None or (head == "lora" and isinstance(node[head], bool)):
            node[head] = {}
        _assign(node[head], rest, value, key)
    else:
        for exclusive in _EXCLUSIVE_KEYS:
            if head in exclusive and value is not None:
                for other in exclusive:
                    node.pop(other, None)
        node[head] = value
