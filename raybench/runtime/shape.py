"""The shape of the pool."""

from dataclasses import dataclass

from raybench.spec.resources import Device


@dataclass(frozen=True)
class Shape:
    device: Device
    slots: int
    workers: int  # in each slot
    threads: int  # of each worker
    micro_batch_tokens: int | None

    @property
    def lanes(self) -> int:
        """How many jobs are out at once. One more than the slots, so that a slot that finishes finds another."""
        return self.slots + 1

    def __str__(self) -> str:
        counts = {"slot": self.slots, f"{self.device.upper()} worker": self.workers, "thread": self.threads}
        return " × ".join(f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items())
