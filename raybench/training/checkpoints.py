"""Saves and loads nested dicts and lists of tensors and numbers, as one safetensors file. It uses no pickle."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
import xxhash
from torch import Tensor

from raybench.errors import NewerFormat

FORMAT = 1


def flatten(state: Any) -> tuple[Any, dict[str, Tensor]]:
    """Returns the state's structure as JSON values, and the tensors that it refers to by name."""
    tensors: dict[str, Tensor] = {}
    return _encode(state, tensors), tensors


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Adds the value's tensors to `tensors`. A recursive closure would keep them alive until a garbage collection."""
    if isinstance(value, Tensor):
        name = str(len(tensors))
        tensors[name] = value.detach()
        # A transposed matrix must come back transposed, or its matmuls would round differently.
        return {"tensor": name, "strides": torch.empty_like(value, device="meta").stride()}
    if isinstance(value, dict):  # an optimizer's keys are numbers, which a JSON object can't keep
        return {"dict": [[key, _encode(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {"tuple" if isinstance(value, tuple) else "list": [_encode(item, tensors) for item in value]}
    return value


def _checksum(outline: str, tensors: Mapping[str, Tensor]) -> str:
    """Returns a hash of the content. safetensors notices a truncated file, but not blocks that were never written."""
    checksum = xxhash.xxh3_64(outline.encode())
    for name in sorted(tensors):
        checksum.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()


class Snapshot(NamedTuple):
    """A state that is ready to be written. Its tensors are on the host, so any thread may write it."""

    outline: str  # JSON
    tensors: dict[str, Tensor]

    @classmethod
    def of(cls, state: Any, *, copy: bool) -> "Snapshot":
        """The state's tensors may be on any device. Without `copy`, those on the host must not change until written."""
        outline, tensors = flatten(state)
        storages = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values() if tensor.is_cpu)
        for name, tensor in tensors.items():  # safetensors refuses tensors that share memory
            shared = tensor.is_cpu and storages[tensor.untyped_storage().data_ptr()] > 1
            tensors[name] = tensor.to("cpu", copy=copy or shared).contiguous()
        return cls(json.dumps(outline), tensors)

    def write(self, path: Path) -> None:
        metadata = {"format": str(FORMAT), "state": self.outline, "checksum": _checksum(self.outline, self.tensors)}
        safetensors.torch.save_file(self.tensors, path, metadata)


def save(state: Any, path: Path) -> None:
    """Writes the state, with a checksum. Its tensors may be on any device."""
    Snapshot.of(state, copy=False).write(path)


def load(path: Path) -> Any | None:
    """Returns the saved state, or None if the file is missing or corrupt: a checkpoint can be trained again."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            version = int(metadata["format"])
            if version > FORMAT:
                raise NewerFormat("a checkpoint", version, FORMAT)
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (it is no dict)
        if _checksum(metadata["state"], tensors) != metadata["checksum"]:
            return None
    except (OSError, KeyError, ValueError, safetensors.SafetensorError):
        return None

    def decode(value: Any) -> Any:
        match value:
            case {"tensor": name, "strides": strides}:
                stored = tensors.pop(name)
                return torch.empty_strided(stored.shape, strides, dtype=stored.dtype).copy_(stored)
            case {"dict": items}:
                return {key: decode(item) for key, item in items}
            case {"list": items}:
                return list(map(decode, items))
            case {"tuple": items}:
                return tuple(map(decode, items))
        return value

    return decode(json.loads(metadata["state"]))
