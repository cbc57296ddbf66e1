"""Stand-ins for named corpora that aren't downloaded yet, so that pricing an experiment fetches no gigabytes."""

import numpy as np

from raybench.corpora import downloads, grammar, hub, languages, named, reading
from raybench.corpora.corpus import Corpus
from raybench.corpora.dataset import SPLITS, Direction, Pairs, View
from raybench.corpora.parts import Wanted
from raybench.spec.data import Data


def stand_in(data: Data) -> Corpus | None:
    """The synthetic pairs, repeated up to the corpus's published sizes. None if there is no need, or no such size."""
    row = named.look_up(data.name)
    if data.path or data.hub or data.splits.given or not (row and row.sizes):
        return None
    keys = {}
    for source, target in reading.sides_of(data, row):
        spoken, written = (language and language.code for language in map(languages.of_field, (source, target)))
        keys[Direction(spoken, written)] = reading.origin_key(data, row, Wanted(source, target))
    if all(_is_here(row.origins[key]) for key in keys.values()):
        return None

    store = grammar.parts()[0].stored(Wanted("en", "de"))
    splits = {
        split: Pairs([View(store, np.arange(row.sizes[key][index]) % len(store), way) for way, key in keys.items()])
        for index, split in enumerate(SPLITS)
    }
    task = data.task or ("translation" if all(next(iter(keys))[:2]) else "summarization")
    return Corpus(data.model_copy(update={"task": task}), list(keys), "", {}, splits)


def _is_here(origin: named.Origin) -> bool:
    if isinstance(origin, hub.Hub):
        return hub.is_cached(origin)
    return callable(origin) or all(map(downloads.is_cached, origin))
