"""Stand-ins for named corpora that aren't downloaded yet, so that pricing an experiment downloads nothing."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from raybench.corpora import downloads, grammar, hub, languages, named, reading
from raybench.corpora.corpus import Corpus
from raybench.corpora.dataset import SPLITS, Dataset, Direction, Pairs, View
from raybench.corpora.parts import ReadOptions
from raybench.errors import BadSpec
from raybench.spec.data import Data


class _UnseenCorpus(Corpus):
    """A corpus with a published corpus's sizes, and synthetic text."""

    def draw(self, seed: int) -> Dataset:
        as_published = replace(self, data=self.data.model_copy(update={"overlap": "keep"}))  # its pairs repeat
        return replace(Corpus.draw(as_published, seed), is_stand_in=True)


def stand_in(data: Data) -> Corpus | None:
    """Returns the synthetic pairs, repeated up to the corpus's published sizes, or None if the corpus is at hand.

    Raises `BadSpec`, with a key below `data`, if only a download could tell its size.
    """
    if data.hub and not (Path(data.hub).is_dir() or hub.is_cached(hub.Hub(data.hub, data.config, data.revision))):
        raise _unknown_size("hub", data.hub)
    entry = named.look_up(data.name)
    if data.path or data.hub or entry is None:
        return None
    origin_keys = {}
    sides = reading.sides_of(data, entry)
    for source, target in sides:
        source_code, target_code = (
            language and language.code for language in map(languages.of_field, (source, target))
        )
        origin_keys[Direction(source_code, target_code)] = reading.origin_key(data, entry, ReadOptions(source, target))
    if all(_is_here(entry.origins[key]) for key in origin_keys.values()):
        return None
    if data.splits.train or not entry.sizes:
        raise _unknown_size("name", str(data.name))

    store = grammar.parts()[0].stored(ReadOptions("en", "de"))
    splits = {}
    for index, split in enumerate(SPLITS):
        sizes = {direction: entry.sizes[key][index] for direction, key in origin_keys.items()}
        splits[split] = Pairs(
            [View(store, np.arange(size) % len(store), direction) for direction, size in sizes.items()]
        )
    directions = list(origin_keys)
    task = data.task or ("translation" if directions[0].source and directions[0].target else "summarization")
    filled = {"task": task, "source": data.source or sides[0][0], "target": data.target or sides[0][1]}
    return _UnseenCorpus(data.model_copy(update=filled), directions, "", {}, splits)


def _unknown_size(key: str, name: str) -> BadSpec:
    return BadSpec(
        key,
        f"{name} must be downloaded before its training pairs can be counted, and a dry run downloads nothing. "
        "Fetch it with `raybench data`, which takes the same spec, and try again.",
    )


def _is_here(origin: named.Origin) -> bool:
    if isinstance(origin, hub.Hub):
        return hub.is_cached(origin)
    return callable(origin) or all(map(downloads.is_cached, origin))
