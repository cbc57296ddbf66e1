"""Which checkpoints are kept. They only save time: a dropped one is trained again, uncharged."""

import shutil
from collections.abc import Callable, Collection
from pathlib import Path


class Shelf:
    def __init__(self, folder: Path, capacity: int) -> None:
        self.folder, self._capacity = folder, capacity
        self._sizes: dict[tuple[str, int], int] = {}  # by training and step, with those still being written
        folder.mkdir(exist_ok=True)
        for path in folder.glob("*-*.partial"):
            path.unlink()
        for path in folder.glob("*-*.safetensors"):
            training, _, step = path.stem.partition("-")
            self._sizes[training, int(step)] = path.stat().st_size

    def path(self, training: str, step: int) -> Path:
        return self.folder / f"{training}-{step}.safetensors"

    def steps(self, training: str) -> list[int]:
        return sorted(step for name, step in self._sizes if name == training)

    def reserve(
        self,
        training: str,
        step: int,
        size: int,
        in_use: Collection[str],
        badness: Callable[[str, int], float],
    ) -> Path | None:
        """Makes room by dropping the shortest, and of those the worst. None if there can't be room."""
        droppable = [entry for entry in self._sizes if entry[0] not in in_use]
        excess = sum(self._sizes.values()) - self._sizes.get((training, step), 0) + size - self._capacity
        if excess > sum(self._sizes[entry] for entry in droppable):
            return None
        if excess > 0:
            for entry in sorted(droppable, key=lambda entry: (entry[1], -badness(*entry))):
                excess -= self._sizes[entry]
                self.drop(*entry)
                if excess <= 0:
                    break
        self._sizes[training, step] = size
        return self.path(training, step)

    def settle(self, training: str, step: int) -> None:
        """Replaces a reservation's estimate by what was written, if anything was."""
        path = self.path(training, step)
        if path.exists():
            self._sizes[training, step] = path.stat().st_size
        else:
            del self._sizes[training, step]

    def drop(self, training: str, step: int) -> None:
        self.path(training, step).unlink(missing_ok=True)
        del self._sizes[training, step]

    def clear(self) -> None:
        for entry in list(self._sizes):
            self.drop(*entry)
        for staged in self.folder.glob("model-*"):
            shutil.rmtree(staged)
        if not any(self.folder.iterdir()):
            self.folder.rmdir()
