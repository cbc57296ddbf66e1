"""Which checkpoints are kept. They only save time: a dropped one is trained again, uncharged.

`<key>-<step>.safetensors` is the state of a training or a final. `weights-<key>-<step>.safetensors` has the weights
that a trial was evaluated at, while it may still win. `model-<final>.zip` is a model that the answer may come to name.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress

from raybench.storage.stores import FileStore
from raybench.training.jobs import checkpoint_name, weights_key

_CHECKPOINT = re.compile(r"((?:weights-)?[0-9a-f]{16})-(\d+)\.safetensors")
_MODEL = re.compile(r"model-([0-9a-f]{16})\.zip")

WEIGHTS_SHARE = 0.5  # of the capacity

LossAt = Callable[[str, int], float]  # the loss to minimize of a key's checkpoint at a step


class CheckpointCache:
    """Keeps the checkpoints within `resources.disk`. Workers write them, and this decides which may stay.

    A key is a training's, a final's, or that of the weights that a trial keeps for its final. Those weights take at
    most half of the room, and are the first to go. Files with other names than raybench's are left alone.
    """

    def __init__(self, store: FileStore, capacity: int) -> None:
        self.store = store
        self.saved_models: list[str] = []  # the keys of the finals whose model was found here at the start
        self._capacity = capacity  # bytes
        self._sizes: dict[str, dict[int, int]] = defaultdict(dict)  # by key and step, with those still being written
        self._total = 0  # their sum
        self._reserved: set[tuple[str, int]] = set()
        for name in filter(_is_ours, store.unfinished()):
            store.delete(name)
        for name, size in store.sizes().items():
            checkpoint = _CHECKPOINT.fullmatch(name)
            model = _MODEL.fullmatch(name)
            if checkpoint:
                self._set_size(checkpoint[1], int(checkpoint[2]), size)
            elif model:
                self.saved_models.append(model[1])

    @property
    def keys(self) -> set[str]:
        return set(self._sizes)

    def steps(self, key: str) -> list[int]:
        """Returns the steps at which a key has checkpoints, in rising order."""
        return sorted(self._sizes.get(key, ()))

    def reserve(self, key: str, step: int, size: int, in_use: Collection[str], loss_at: LossAt) -> bool:
        """Makes room for a checkpoint of about `size` bytes, and returns whether it could. Keys `in_use` are spared."""
        fits = self._make_room(size, in_use, loss_at)
        if fits:
            self._set_size(key, step, size)
            self._reserved.add((key, step))
        return fits

    @property
    def weights_keys(self) -> list[str]:
        return [key for key in self._sizes if _holds_weights(key)]

    def reserve_weights(self, key: str, steps: list[int], size: int, more_to_come: int) -> bool:
        """Reserves room for weights at these steps, if `more_to_come` would fit too. It drops nothing for them."""
        fits = self._total + size * (len(steps) + more_to_come) <= self._capacity * WEIGHTS_SHARE
        for step in steps if fits else []:
            self._set_size(key, step, size)
            self._reserved.add((key, step))
        return fits

    def drop_all(self, key: str) -> None:
        for step in self.steps(key):
            self.drop(key, step)

    def confirm(self, key: str, step: int | None = None) -> None:
        """Replaces a reservation by the size that was written, or ends it if nothing was. By default, all the key's."""
        steps = [own_step for own_key, own_step in self._reserved if own_key == key and step in (None, own_step)]
        for reserved_step in steps:
            self._reserved.remove((key, reserved_step))
            size = None
            with suppress(OSError):
                size = self.store.size(checkpoint_name(key, reserved_step))
            if size is None:
                self.drop(key, reserved_step)
            else:
                self._set_size(key, reserved_step, size)

    def trim(self, loss_at: LossAt = lambda key, step: 0) -> None:
        """Drops what exceeds the capacity, which may be lower than it was when these were written."""
        self._make_room(0, (), loss_at)

    def drop(self, key: str, step: int) -> None:
        with suppress(OSError):  # storage is out of reach. `clear` tries again
            self.store.delete(checkpoint_name(key, step))
        self._total -= self._sizes[key].pop(step)
        if not self._sizes[key]:
            del self._sizes[key]

    def clear(self) -> None:
        with suppress(OSError):
            for name in filter(_is_ours, [*self.store.sizes(), *self.store.unfinished()]):
                self.store.delete(name)

    def _set_size(self, key: str, step: int, size: int) -> None:
        self._total += size - self._sizes[key].get(step, 0)
        self._sizes[key][step] = size

    def _make_room(self, size: int, in_use: Collection[str], loss_at: LossAt) -> bool:
        """Drops kept weights first, then the shortest trainings, and of those the worst."""
        limit = self._capacity - size
        if self._total <= limit:
            return True
        droppable = [(key, step) for key in self._sizes.keys() - in_use for step in self._sizes[key]]
        if self._total - sum(self._sizes[key][step] for key, step in droppable) > limit:
            return False
        order = sorted(droppable, key=lambda entry: (not _holds_weights(entry[0]), entry[1], -loss_at(*entry), entry))
        for key, step in order:
            self.drop(key, step)
            if self._total <= limit:
                break
        return True


def _holds_weights(key: str) -> bool:
    return key.startswith(weights_key(""))


def _is_ours(name: str) -> bool:
    return bool(_CHECKPOINT.fullmatch(name) or _MODEL.fullmatch(name))
