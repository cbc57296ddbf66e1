"""Says what each search of a plan was asked to do. When that changes, its recorded trials no longer stand for it.

A definition covers only what may change within one results folder. It is compared, and never stored.
"""

import json
from typing import Any

from raybench.params import AUTO
from raybench.results.rows import UNTRAINED, Cell, Round, Start

_NOTHING_TUNED = "untuned"


def of_searches(start: Start) -> dict[Cell, str]:
    """Returns the definition of each search that a start plans."""
    if start.models:
        return {
            cell._replace(model=name): definition
            for name in start.models
            for cell, definition in of_searches(start.for_model(name)).items()
        }
    by_arm: dict[tuple[str, str], str] = {}
    for cell in start.cells:
        if (cell.optimizer, cell.mode) not in by_arm:
            by_arm[cell.optimizer, cell.mode] = _of_search(start, cell.optimizer, cell.mode)
    return {cell: by_arm[cell.optimizer, cell.mode] + _of_priors(start, cell) for cell in start.cells}


def _of_priors(start: Start, cell: Cell) -> str:
    if cell.strategy != AUTO:
        return ""
    priors = start.priors.get(cell.dataset, {})
    members = [cell.optimizer] if cell.optimizer in start.spaces else list(start.spaces)
    values = [priors[name].model_dump(exclude={"source"}) for name in members if name in priors]
    return json.dumps([start.margin, values])


def of_entrants(round_: Round) -> dict[Cell, str]:
    """Returns the definition of each training in a round of a race, which is the settings that it was given."""
    return {
        entrant.cell: _NOTHING_TUNED if entrant.cell.optimizer == UNTRAINED else json.dumps(entrant.params)
        for entrant in round_.entrants
    }


def _of_search(start: Start, optimizer: str, mode: str) -> str:
    """JSON keeps the order of a space's keys, on which TPE and grids depend."""
    if mode == "default":
        return _NOTHING_TUNED
    members = [optimizer] if optimizer in start.spaces else list(start.spaces)  # a joint search has them all
    ranges = [[tuned_ranges(start, name, mode), sweep_of(start, name)] for name in members]
    return json.dumps([float(start.spec["search"]["budget"]), ranges])


def tuned_ranges(start: Start, optimizer: str, mode: str) -> dict[str, Any]:
    """Returns the ranges that a mode tunes in one optimizer, as a spec writes them."""
    space = start.spaces[optimizer]
    return {key: values for key, values in space.items() if mode == "full" or (mode == "basic" and key == "lr")}


def sweep_of(start: Start, optimizer: str) -> dict[str, Any] | None:
    """Returns the learning-rate sweep that follows an optimizer's searches, as a spec writes it."""
    own = [entry["sweep"] for entry in start.spec["optimizers"] if entry["name"] == optimizer and entry["sweep"]]
    return dict(own[0]) if own else start.spec["search"]["sweep"]
