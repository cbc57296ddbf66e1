"""Text pairs, split for one seed."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from raybench.spec.data import Task

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")


class Pair(NamedTuple):
    source: str
    target: str


@dataclass(frozen=True)
class Dataset:
    task: Task
    language: str | None  # of the targets, as a two-letter code, where it is known
    prefix: str | None  # the user's own, which every pretrained model gets
    t5_prefix: str  # how T5's pretraining named this task
    splits: dict[Split, list[Pair]]

    @cached_property
    def fingerprint(self) -> str:
        """Depends on the text, and not on where or in which format it was stored."""
        sha = hashlib.sha256(json.dumps([self.task, self.language, self.prefix, self.t5_prefix]).encode())
        for split in SPLITS:
            sha.update(split.encode())
            for pair in self.splits[split]:
                sha.update(json.dumps(pair).encode())
        return sha.hexdigest()[:16]
