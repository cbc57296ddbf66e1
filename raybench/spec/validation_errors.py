"""Rewrites pydantic's validation errors in the spec's own terms."""

import re

from pydantic import ValidationError

from raybench.errors import BadSpec, unknown
from raybench.spec.base import Section
from raybench.spec.huggingface_keys import in_our_terms


def explain(error: ValidationError, whole: type[Section] = Section) -> BadSpec:
    """Turns the first error into a BadSpec. A misplaced key is looked for in the other sections of `whole`."""
    first = error.errors()[0]
    kind = first["type"]
    context = first.get("ctx", {})
    value = first["input"]
    path = [str(part) for part in first["loc"]]
    if "at" in context:
        path.append(context["at"])
        problem = context["problem"]
        proper_keys = _proper_keys(context["at"], whole)
        advice = in_our_terms(context["at"], in_section=True)
        if kind == "unknown_key" and advice:
            problem = advice
        elif kind == "unknown_key" and proper_keys and len(path) <= 2:
            problem = f"unknown key. Did you mean {' or '.join(proper_keys)}?"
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


def _proper_keys(key: str, whole: type[Section]) -> list[str]:
    """Returns the dotted keys that a key in the wrong section may have been meant as."""
    proper_keys = [key] if key in whole.valid_keys() else []
    for name, field in whole.model_fields.items():
        section = field.annotation  # for `model`, only a base class: its keys depend on the family
        if (
            name != "model"
            and isinstance(section, type)
            and issubclass(section, Section)
            and key in section.valid_keys()
        ):
            proper_keys.append(f"{name}.{key}")
    return proper_keys
