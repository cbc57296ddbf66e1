"""Describes the layout of the slots, and the machines that they have to fit on."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from raybench.spec.resources import Device, Resources

_NOUNS = {"cpu": "CPU worker", "cuda": "GPU", "tpu": "TPU chip"}


class Node(NamedTuple):
    """The processors and memory of one machine."""

    cpus: int
    gpus: int = 0
    tpus: int = 0
    memory: float = math.inf  # bytes. That of a node which has yet to start is unknown
    object_store_memory: float = 0  # what Ray sets aside beyond `memory`, and raybench hardly uses
    gpu_memory: float = math.inf  # of its largest card. Ray doesn't report it


@dataclass(frozen=True)
class Machine:
    """One machine, or a cluster with all the nodes that it can come to have."""

    label: str
    nodes: list[Node]
    open_ended: bool = False  # nodes of unknown size are expected too

    @property
    def cpus(self) -> int:
        return sum(node.cpus for node in self.nodes)

    @property
    def gpus(self) -> int:
        return sum(node.gpus for node in self.nodes)

    @property
    def tpus(self) -> int:
        return sum(node.tpus for node in self.nodes)

    @property
    def memory(self) -> float:
        return sum(node.memory for node in self.nodes)

    def __str__(self) -> str:
        spread = f" on {len(self.nodes)} nodes" if len(self.nodes) > 1 else ""
        return f"{self.label} has {_processors(self.cpus, self.gpus, self.tpus)}{spread}"


@dataclass(frozen=True)
class SlotLayout:
    """How many trials train at once, and what each of them gets."""

    device: Device
    slots: int
    workers: int  # in each slot
    threads: int  # of each process
    slots_per_gpu: int = 1

    @property
    def processes(self) -> int:
        """The number of processes in each slot. One process drives all of a slot's TPU chips."""
        return 1 if self.device == "tpu" else self.workers

    @property
    def request(self) -> dict[str, float]:
        """The resources that each process asks Ray for."""
        request: dict[str, float] = {"CPU": self.threads}
        if self.device == "cuda":
            # Ray counts in ten-thousandths, and fractions that were rounded up wouldn't all fit on the card.
            request["GPU"] = 10_000 // self.slots_per_gpu / 10_000
        elif self.device == "tpu":
            request["TPU"] = float(self.workers)
        return request

    @property
    def totals(self) -> Node:
        """The processors that all slots need together."""
        processes = self.slots * self.processes
        gpus = math.ceil(processes / self.slots_per_gpu) if self.device == "cuda" else 0
        tpus = self.slots * self.workers if self.device == "tpu" else 0
        return Node(processes * self.threads, gpus, tpus)

    @property
    def needs(self) -> str:
        """The totals in words, such as `8 CPUs and 2 GPUs`."""
        return _processors(*self.totals[:3])

    def shares_cards_by_choice(self, resources: Resources) -> bool:
        """Returns whether trials share a card by raybench's choice, on which no result may depend."""
        return self.device == "cuda" and self.slots_per_gpu > 1 and resources.slots_per_gpu == "auto"

    def by_devices(self, node: Node) -> int:
        """Returns how many processes a node has devices for."""
        return {"cpu": node.cpus, "cuda": node.gpus * self.slots_per_gpu, "tpu": node.tpus // self.workers}[self.device]

    def room(self, nodes: Iterable[Node], bytes_each: int = 1) -> int:
        """Returns how many slots these nodes hold, if each process needs `bytes_each` of memory.

        A slot may span nodes, and a process can't.
        """
        limits = [(self.by_devices(node), node.cpus // self.threads, node.memory / bytes_each) for node in nodes]
        return sum(int(min(of_node)) for of_node in limits) // self.processes

    def __str__(self) -> str:
        counts = {"slot": self.slots, _NOUNS[self.device]: self.workers, "thread": self.threads}
        shared = f", {self.slots_per_gpu} slots to a card" if self.device == "cuda" and self.slots_per_gpu > 1 else ""
        return " × ".join(_count(count, noun) for noun, count in counts.items()) + shared


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _processors(cpus: int, gpus: int, tpus: int) -> str:
    accelerators = [_count(count, noun) for noun, count in (("GPU", gpus), ("TPU chip", tpus)) if count]
    return " and ".join([_count(cpus, "CPU"), *accelerators])
