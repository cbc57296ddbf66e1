"""Checkpoints: nested dicts and lists of tensors and numbers, in one safetensors file. There is no pickle."""

import json
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

FORMAT = 1


def save(state: Any, path: Path) -> None:
    tensors: dict[str, Tensor] = {}

    def encode(value: Any) -> Any:
        if isinstance(value, Tensor):
            name = str(len(tensors))
            tensors[name] = value.detach().cpu().contiguous()
            return {"tensor": name}
        if isinstance(value, dict):  # an optimizer's keys are numbers, which a JSON object can't keep
            return {"dict": [[key, encode(item)] for key, item in value.items()]}
        if isinstance(value, list | tuple):
            return {"tuple" if isinstance(value, tuple) else "list": list(map(encode, value))}
        return value

    metadata = {"format": str(FORMAT), "state": json.dumps(encode(state))}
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
                    case {"tensor": name}:
                        return file.get_tensor(name).clone()  # detached from the file, which may be deleted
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
