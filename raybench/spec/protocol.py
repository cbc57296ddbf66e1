"""Tells whether a stored spec follows the protocol of Poulos 2024, so that its results can say so."""

from collections.abc import Mapping
from typing import Any

from raybench.spec.variants import POULOS_2024


def notice(spec: Mapping[str, Any]) -> str:
    """Returns a warning about the protocol, or "" for any other spec. The words before its colon name the protocol."""
    if not spec["train"].get("loss_on_padding"):
        return ""
    published = POULOS_2024.overrides
    faults = {
        "padding counts in the loss": True,
        "outputs stop at 21 tokens": spec["generate"].get("max_new_tokens") == published["generate.max_new_tokens"],
        "ROUGE reads only a-z and 0-9": any(metric.get("ascii") for metric in spec.get("metrics") or []),
        "rates stop at 0.001": spec["search"]["space"].get("lr") == published["search.space.lr"],
        "each search is 30 trials of TPE": (spec["strategies"], spec["search"]["budget"])
        == (published["strategies"], published["search.budget"]),
    }
    how = "As published: this run follows" if all(faults.values()) else "Partly as published: this run borrows from"
    kept = "; ".join(fault for fault, holds in faults.items() if holds)
    return f"{how} the protocol of Poulos 2024, in which {kept}. Use it to reproduce that, not to choose an optimizer."
