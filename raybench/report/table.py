"""A table, apart from its format."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

SPREAD = "the mean ± the sample standard deviation over seeds"


class Number(NamedTuple):
    value: float
    form: str  # how it is shown. CSV keeps every digit


class Spread(NamedTuple):
    mean: float
    deviation: float | None  # one value has none
    form: str


Entry = str | int | Number | Spread | None


def number(value: float | None, form: str) -> Number | None:
    return None if value is None else Number(value, form)


def mean(values: Iterable[float], form: str) -> Number | None:
    values = list(values)
    return Number(statistics.fmean(values), form) if values else None


def spread(values: Iterable[float], form: str) -> Spread | None:
    values = list(values)
    if not values:
        return None
    return Spread(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None, form)


def shown(entry: Entry) -> str:
    match entry:
        case None:
            return "–"
        case Spread(value, None, form) | Number(value, form):
            return format(value, form)
        case Spread(value, deviation, form):
            return f"{value:{form}} ± {deviation:{form}}"
    return f"{entry:,}" if isinstance(entry, int) else str(entry)


@dataclass(frozen=True)
class Table:
    kind: str  # with the dataset, it names the files
    dataset: str | None
    title: str
    header: list[str]
    rows: list[list[Entry]]
    about: str  # what the numbers are, with their spread and their seeds
    signatures: list[str] = field(default_factory=list)
    subset: str = ""  # which of the corpus's pairs the numbers are from, if not from all

    @property
    def caption(self) -> str:
        caption = f"{self.title}, on {self.dataset}" if self.dataset else self.title
        return f"{caption} ({self.subset})" if self.subset else caption

    @property
    def numeric(self) -> list[bool]:
        """For each column: whether it is aligned to the right."""
        return [any(not isinstance(row[i], str | None) for row in self.rows) for i in range(len(self.header))]
