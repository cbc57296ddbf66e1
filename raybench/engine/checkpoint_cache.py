"""Which checkpoints are kept. They only save time: a dropped one is trained again, uncharged."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress

from raybench.storage.stores import FileStore
from raybench.training.jobs import checkpoint_name

_CHECKPOINT = re.compile(r"([0-9a-f]{16})-(\d+)\.safetensors")
_MODEL = re.compile(r"model-([0-9a-f]{16})\.zip")


class CheckpointCache:
    """A key is a training's, or a final's. Files with other names than raybench's are left alone."""

    def __init__(self, store: FileStore, capacity: int) -> None:
        self.store, self._capacity = store, capacity
        self._sizes: dict[str, dict[int, int]] = defaultdict(dict)  # by key and step, with those still being written
        self._reserved: set[tuple[str, int]] = set()
        self._held = 0  # their sum
        self.models: list[str] = []  # the finals whose model was found waiting
        for name in filter(_is_ours, store.unfinished()):
            store.delete(name)
        for name, size in store.sizes().items():
            if found := _CHECKPOINT.fullmatch(name):
                self._count(found[1], int(found[2]), size)
            elif found := _MODEL.fullmatch(name):
                self.models.append(found[1])

    @property
    def keys(self) -> set[str]:
        return set(self._sizes)

    def steps(self, key: str) -> list[int]:
        return sorted(self._sizes.get(key, ()))

    def _count(self, key: str, step: int, size: int) -> None:
        self._held += size - self._sizes[key].get(step, 0)
        self._sizes[key][step] = size

    def reserve(
        self, key: str, step: int, size: int, in_use: Collection[str], loss_to_minimize: Callable[[str, int], float]
    ) -> bool:
        """False if there can't be room."""
        if fits := self._make_room(size, in_use, loss_to_minimize):
            self._count(key, step, size)
            self._reserved.add((key, step))
        return fits

    def trim(self, loss_to_minimize: Callable[[str, int], float] = lambda key, step: 0) -> None:
        """The cap may be lower than it was when these were written."""
        self._make_room(0, (), loss_to_minimize)

    def _make_room(self, size: int, in_use: Collection[str], loss_to_minimize: Callable[[str, int], float]) -> bool:
        """Drops the shortest, and of those the worst."""
        excess = self._held + size - self._capacity
        if excess > 0:
            droppable = {(k, s): held for k in self._sizes.keys() - in_use for s, held in self._sizes[k].items()}
            if excess > sum(droppable.values()):
                return False
            for entry in sorted(droppable, key=lambda entry: (entry[1], -loss_to_minimize(*entry), entry[0])):
                self.drop(*entry)
                if (excess := excess - droppable[entry]) <= 0:
                    break
        return True

    def settle(self, key: str, step: int | None = None) -> None:
        """Replaces a reservation's estimate by what was written, if anything was. With no step: all of the key's."""
        for entry in [entry for entry in self._reserved if entry[0] == key and step in (None, entry[1])]:
            self._reserved.remove(entry)
            size = None
            with suppress(OSError):
                size = self.store.size(checkpoint_name(*entry))
            if size is None:
                self.drop(*entry)
            else:
                self._count(*entry, size)

    def drop(self, key: str, step: int) -> None:
        with suppress(OSError):  # storage is out of reach. `clear` tries again
            self.store.delete(checkpoint_name(key, step))
        self._held -= self._sizes[key].pop(step)
        if not self._sizes[key]:
            del self._sizes[key]

    def clear(self) -> None:
        with suppress(OSError):
            for name in filter(_is_ours, [*self.store.sizes(), *self.store.unfinished()]):
                self.store.delete(name)


def _is_ours(name: str) -> bool:
    return bool(_CHECKPOINT.fullmatch(name) or _MODEL.fullmatch(name))
