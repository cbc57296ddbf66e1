"""Where and how an experiment runs. None of this is part of a result's key."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    ByteSize,
    PlainSerializer,
    PositiveInt,
    field_serializer,
    field_validator,
    model_validator,
)

from raybench.errors import BadSpec
from raybench.spec.base import Section

Device = Literal["cpu", "cuda", "tpu"]

_SECONDS_IN = {"d": 86400, "h": 3600, "min": 60, "m": 60, "s": 1}


def _parse_seconds(text: Any) -> float:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?(d|h|min|m|s)", str(text))
    if not found or not float(found[1]):
        raise ValueError(f"write a time with its unit, as in 90s, 10min, 6h or 2d, not {text!r}")
    return float(found[1]) * _SECONDS_IN[found[2]]


def as_time(seconds: float) -> str:
    """Returns seconds as a spec writes them, in the largest unit that divides them: 600 gives `10min`."""
    unit = next((unit for unit, size in _SECONDS_IN.items() if seconds % size == 0), "s")
    return f"{seconds / _SECONDS_IN[unit]:f}".rstrip("0").rstrip(".") + unit


Seconds = Annotated[float, BeforeValidator(_parse_seconds), PlainSerializer(as_time)]


class Resources(Section):
    device: Literal["auto", Device] = "auto"
    """`cpu`, `cuda` or `tpu`. `auto` prefers TPUs, then GPUs."""
    executor: Literal["auto", "local", "ray"] = "auto"
    """`local` trains in this process, and `ray` in Ray's workers. `auto` takes `ray` for several slots or workers, a
    cluster, or callbacks."""
    slots: PositiveInt | Literal["auto"] = "auto"
    """How many trials train at once. `auto` goes by the processors and the memory."""
    workers: PositiveInt = 1
    """The CPU workers, GPUs or TPU chips that share each batch of one trial."""
    threads: PositiveInt | None = None
    """The threads of each worker. Beside an accelerator, it gets its share of the cores, up to 16.
    Default: 1; all in `raybench train`."""
    slots_per_gpu: PositiveInt | Literal["auto"] = "auto"
    """How many trials share one GPU. `auto` measures a trial and adds more while that pays, which changes no result.
    A number also divides the default of `micro_batch_tokens`."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """`fp32`, or `bf16` on an accelerator."""
    micro_batch_tokens: PositiveInt | None = None
    """A batch is computed in pieces of this size. The gradient is still the whole batch's.
    Default: 4096; on a GPU, by its memory."""
    disk: ByteSize = ByteSize(20 * 10**9)
    """The most space that checkpoints may take. Default: `RAYBENCH_DISK`, else `20GB`."""
    storage: str | None = None
    """`gs://…`, `s3://…` or a shared folder, for checkpoints and a copy of the results. Default: `RAYBENCH_STORAGE`."""
    checkpoint_every: Seconds = 600
    """How often a training saves its place."""
    hang_after: Seconds = 1800
    """A worker that makes no progress for this long is restarted."""
    time_limit: Seconds | None = None
    """The run saves its place and stops after this long, such as `6h`."""

    def check_for_cpu(self) -> None:
        """Raises `BadSpec` if these settings need an accelerator."""
        if self.precision == "bf16":
            raise BadSpec("resources.precision", "bf16 needs an accelerator, and this runs on a CPU. Use auto or fp32.")

    @model_validator(mode="before")
    @classmethod
    def _from_environment(cls, value: Any) -> Any:
        """Takes defaults from RAYBENCH_DISK and RAYBENCH_STORAGE, which a cluster file sets for its machines."""
        if not isinstance(value, dict | None):
            return value
        variables = {key: os.environ.get(f"RAYBENCH_{key.upper()}") for key in ("disk", "storage")}
        defaults = {key: text for key, text in variables.items() if text}
        return defaults | (value or {})

    @model_validator(mode="after")
    def _several_workers_need_whole_gpus(self) -> Self:
        if self.workers > 1 and self.slots_per_gpu not in (1, "auto"):
            raise ValueError("a trial with several workers needs whole cards. Set workers or slots_per_gpu to 1")
        return self

    @field_validator("storage")
    @classmethod
    def _bucket_or_folder(cls, storage: str | None) -> str | None:
        if storage is None or re.match(r"(gs|s3)://[^/]", storage) or Path(storage).is_absolute():
            return storage
        raise ValueError(f"give gs://BUCKET/…, s3://BUCKET/… or a folder's absolute path, not {storage!r}")

    @field_validator("slots", "slots_per_gpu", mode="wrap")
    @classmethod
    def _number_or_auto(cls, value: Any, validate: Any) -> Any:
        try:
            return validate(value)
        except ValueError:
            raise ValueError(f"use auto, or a whole number from 1 up, not {value!r}") from None

    @field_validator("disk", mode="before")
    @classmethod
    def _has_a_unit(cls, disk: Any) -> Any:
        if type(disk) in (int, float) and 0 < disk < 10**6:
            raise ValueError(f"give a unit, as in {disk}GB")
        return disk

    @field_serializer("disk")
    def _readable(self, disk: ByteSize) -> str:
        return f"{disk // 10**9}GB" if disk % 10**9 == 0 else f"{int(disk)}B"
