"""pydantic's complaints, in the spec's own terms."""

import re

from pydantic import ValidationError

from raybench.errors import BadSpec, unknown
from raybench.spec.base import Section
from raybench.spec.model import FAMILIES


def explain(error: ValidationError, whole: type[Section] = Section) -> BadSpec:
    """The first complaint. A key in the wrong section is looked for in the others of `whole`."""
    first = error.errors()[0]
    kind, context, value = first["type"], first.get("ctx", {}), first["input"]
    path = [str(part) for part in first["loc"]]
    if path[:1] == ["model"] and path[1:2] and path[1] in FAMILIES:
        del path[1]  # pydantic's name for a branch of the union
    if "at" in context:
        path.append(context["at"])
        problem = context["problem"]
        if kind == "unknown_key" and (homes := _homes(context["at"], whole)) and len(path) <= 2:
            problem = f"unknown key. Did you mean {' or '.join(homes)}?"
    elif kind == "literal_error":
        problem = unknown("value", value, re.findall(r"'(.*?)'", context["expected"]))
    elif kind == "value_error":
        problem = f"{context['error']}."
    elif kind == "missing":
        problem = "this key is required."
    elif kind == "too_short":
        problem = "list at least one."
    elif kind == "string_pattern_mismatch":
        problem = f"{value!r} can't be a name. Use up to 80 letters, digits, spaces and . _ + -"
    elif kind in ("model_type", "dict_type", "model_attributes_type"):
        problem = f"write a mapping here, such as {{key: value}}, not {value!r}."
    elif kind == "bool_type" and path[-1] == "bool":
        path.pop()
        problem = f"give one number, word or true/false, not {value!r}."
    else:
        problem = f"{first['msg'].replace('Input should', 'must').replace('a valid', 'a')}, not {value!r}."
    return BadSpec(".".join(path), problem)


def _homes(key: str, whole: type[Section]) -> list[str]:
    """Where a key that was put in the wrong section belongs."""
    homes = [key] if key in whole.valid_keys() else []
    for name, field in whole.model_fields.items():
        section = field.annotation
        if isinstance(section, type) and issubclass(section, Section) and key in section.valid_keys():
            homes.append(f"{name}.{key}")
    return homes
