"""A corpus as the spec describes it, from which each seed draws its dataset."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from raybench.corpora import grammar, languages, splits
from raybench.corpora.dataset import SPLITS, Dataset, Pair, Split
from raybench.corpora.files import Reading, read_files
from raybench.errors import BadSpec, unknown
from raybench.spec.data import SYNTHETIC, Data, Task

CORPORA: dict[str, Callable[[], Reading]] = {SYNTHETIC: lambda: Reading(grammar.generate(), "en", "de")}

_SUMMARY_FIELDS = ("summary", "highlights", "abstract", "tldr")


@dataclass(frozen=True)
class Corpus:
    data: Data  # with its name, task, source and target filled in
    splits: dict[Split, list[Pair]]
    dropped: int  # pairs with an empty side

    @property
    def name(self) -> str:
        return str(self.data.name)

    def draw(self, seed: int) -> Dataset:
        drawn = splits.limit(splits.complete(self.splits, seed), self.data.limit, seed)
        for split in SPLITS:
            if not drawn[split]:
                raise BadSpec("data", f"{self.data.path} leaves no pairs for {split}. Give it more pairs.")
        assert self.data.task is not None
        language = _language(self.data.target) if self.data.task == "translation" else None
        return Dataset(self.data.task, language.code if language else None, self.data.prefix, self.t5_prefix, drawn)

    @property
    def t5_prefix(self) -> str:
        if self.data.task == "summarization":
            return "summarize: "
        source, target = _language(self.data.source), _language(self.data.target)
        return f"translate {source.name} to {target.name}: " if source and target else ""


def read_corpus(data: Data) -> Corpus:
    """Raises `BadSpec` with keys below `data`."""
    reading = _read_named(data) if data.path is None else read_files(data)
    if reading.source == reading.target:
        raise BadSpec("target", f"source and target are both {reading.source!r}. Name two different sides.")
    kept = {split: [pair for pair in map(_tidy, pairs) if all(pair)] for split, pairs in reading.splits.items()}
    dropped = sum(map(len, reading.splits.values())) - sum(map(len, kept.values()))
    task = data.task or _guess_task(reading)
    name = data.name or _label(data, reading, task)
    filled = {"name": name, "task": task, "source": reading.source, "target": reading.target}
    return Corpus(data.model_copy(update=filled), kept, dropped)


def _read_named(data: Data) -> Reading:
    if data.name not in CORPORA:
        raise BadSpec("name", f"{unknown('corpus', data.name, CORPORA)} For files of your own, set data.path.")
    if data.splits.model_dump(exclude_none=True):
        raise BadSpec("splits", f"{data.name} has its own splits. Remove this key, or set data.path.")
    reading = CORPORA[data.name]()
    if (data.source or reading.source, data.target or reading.target) != (reading.source, reading.target):
        raise BadSpec("source", f"{data.name} goes from {reading.source} to {reading.target} only.")
    return reading


def _tidy(pair: Pair) -> Pair:
    return Pair(*(side.replace("\r\n", "\n").strip() for side in pair))


def _language(field: str | None) -> languages.Language | None:
    return languages.identify(str(field).rpartition(".")[2])


def _guess_task(reading: Reading) -> Task:
    if _language(reading.source) and _language(reading.target):
        return "translation"
    if reading.target.lower() in _SUMMARY_FIELDS:
        return "summarization"
    raise BadSpec("task", f"is {reading.source} → {reading.target} translation or summarization? Set data.task.")


def _label(data: Data, reading: Reading, task: Task) -> str:
    assert data.path is not None
    label = data.path.resolve().name if data.path.is_dir() else data.path.name.split(".")[0]
    source, target = _language(reading.source), _language(reading.target)
    if task == "translation" and source and target and not label.endswith(f"{source.code}-{target.code}"):
        label += f"-{source.code}-{target.code}"
    return re.sub(r"[^\w.+-]+", "-", label)[-80:].strip(".+-") or "corpus"
