"""Checks the card of a saved model, which may be anybody's. `raybench.pretrained` checks its other files."""

import json
from pathlib import Path
from typing import Any

from raybench.corpora.dataset import Direction
from raybench.errors import BadInput, NewerFormat
from raybench.spec.model import FAMILIES, VOCABULARY_FILES


def read_card(path: Path, newest: int) -> dict[str, Any]:
    """The card of a model that raybench saved. `newest` is the format that this release writes."""
    if not path.is_file():
        raise BadInput(f"{path.parent} is not a saved model: it has no {path.name}. Give a folder in a run's models/.")
    try:
        card: dict[str, Any] = json.loads(path.read_bytes())
        if card["format"] > newest:
            raise NewerFormat(path.parent, card["format"], newest)
        # Its vocabularies are in the folder. The paths only say where they came from.
        card["model"] = {key: value for key, value in card["model"].items() if key not in VOCABULARY_FILES}
        FAMILIES[card["model"]["family"]].model_validate(card["model"])
        card["directions"] = [_direction(one) for one in card["directions"]]
        if not isinstance(card["generate"], dict):
            raise ValueError
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise BadInput(f"{path} is damaged, or is not from raybench. Copy the folder again.") from None
    return card


def _direction(stored: dict[str, Any]) -> Direction:
    variants = stored.get("source_variant", ""), stored.get("target_variant", "")
    return Direction(stored["source"], stored["target"], stored["prefix"], *variants)
