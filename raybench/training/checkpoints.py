"""Checkpoints: nested dicts and lists of tensors and numbers, in one safetensors file. There is no pickle."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

FORMAT = 1


def flatten(state: Any) -> tuple[Any, dict[str, Tensor]]:
    """The state as JSON values, and the tensors that those name."""
    tensors: dict[str, Tensor] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, Tensor):
            name = str(len(tensors))
            tensors[name] = value.detach()
            # A transposed matrix must come back transposed, or its products would round differently.
            return {"tensor": name, "strides": torch.empty_like(value, device="meta").stride()}
        if isinstance(value, dict):  # an optimizer's keys are numbers, which a JSON object can't keep
            return {"dict": [[key, encode(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return {"tuple" if isinstance(value, tuple) else "list": list(map(encode, value))}
        return value

    return encode(state), tensors


def save(state: Any, path: Path) -> None:
    outline, tensors = flatten(state)
    metadata = {"format": str(FORMAT), "state": json.dumps(outline)}
    storages = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    for name, tensor in tensors.items():  # safetensors refuses two names for one memory
        shared = storages[tensor.untyped_storage().data_ptr()] > 1
        tensors[name] = tensor.to("cpu", copy=shared).contiguous()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    safetensors.torch.save_file(tensors, partial, metadata)
    partial.replace(path)


def load(path: Path) -> Any | None:
    """None if the file is missing, torn or of another format: a checkpoint can always be trained again."""
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if metadata.get("format") != str(FORMAT):
                return None

            def decode(value: Any) -> Any:
                match value:
                    case {"tensor": name, "strides": strides}:
                        stored = file.get_tensor(name)
                        return torch.empty_strided(stored.shape, strides, dtype=stored.dtype).copy_(stored)
                    case {"dict": items}:
                        return {key: decode(item) for key, item in items}
                    case {"list": items}:
                        return list(map(decode, items))
                    case {"tuple": items}:
                        return tuple(map(decode, items))
                return value

            return decode(json.loads(metadata["state"]))
    except (OSError, safetensors.SafetensorError):
        return None
