"""The pages that tools/reference.py writes."""

import re

import pytest
import reference

from raybench.spec import loading
from raybench.spec.base import Section


@pytest.mark.parametrize("page", reference.PAGES)
def test_the_page_is_up_to_date(page):
    assert (reference.DOCS / page).read_text("utf-8") == reference.render(page), "run `make docs`"


def dotted_keys(value, prefix=""):
    if isinstance(value, list):
        for entry in value:
            yield from dotted_keys(entry, prefix)
    elif isinstance(value, dict) and prefix not in ("search.sweep.lr.", "metrics."):
        for key, item in value.items():
            if not (isinstance(item, dict) and item):
                yield prefix + key
            yield from dotted_keys(item, f"{prefix}{key}.")


def test_every_key_of_a_stored_spec_is_listed_and_no_other():
    models = [{"family": "lstm"}, {"family": "t5", "lora": True}, {"family": "causal"}, {"class": "mine:Model"}]
    common = {
        "strategies": {"name": "mine", "sampler": "mine:Sampler"},
        "search": {"sweep": {"lr": {"log": [0.1, 1]}, "points": 2}},
    }
    documents = [loading.to_document(loading.load(common | {"model": model})) for model in models]
    page = (reference.DOCS / "keys.md").read_text("utf-8")
    tables = re.findall(r"^\| Key \| Default .*?\n\n", page, re.M | re.S)
    listed = set(re.findall(r"^\| `(.*?)`", "".join(tables), re.M))
    assert listed == {"model", "search.sweep.lr", *dotted_keys(documents)}


class Described(Section):
    plain: float = 0.5
    """Has its own
    default."""
    derived: int | None = None
    """Follows another key. Default: twice `plain`."""


class Undescribed(Described):
    forgotten: int = 1


def test_a_key_needs_a_description():
    assert list(reference.keys_of(Described, "a.")) == [
        ("`a.plain`", "0.5", "Has its own default."),
        ("`a.derived`", "twice `plain`", "Follows another key."),
    ]
    with pytest.raises(ValueError, match="forgotten has no description"):
        list(reference.keys_of(Undescribed))
