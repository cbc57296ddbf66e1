"""Checks a model's folder before any library reads it. It may be anybody's, and must run no code."""

import json
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from raybench.corpora.dataset import Direction
from raybench.errors import BadInput, BadSpec, NewerFormat
from raybench.spec.model import FAMILIES, VOCABULARY_FILES

_SETTINGS = ("config.json", "tokenizer_config.json", "*.index.json")


def check_folder(where: str) -> None:
    """Of a Hugging Face model. A name on the hub passes."""
    folder = Path(where)
    if where and (folder / "config.json").is_file() and (problem := next(_problems(folder), None)):
        raise BadSpec("model.pretrained", f"{folder} {problem}")


def _problems(folder: Path) -> Iterator[str]:
    if not any(folder.glob("*.safetensors")) and (pickle := next(folder.glob("pytorch_model*.bin"), None)):
        yield (
            f"has its weights in {pickle.name}, a pickle, which can run code. If you trust it, load it with "
            "transformers and call save_pretrained, which writes model.safetensors."
        )
    if (folder / "adapter_config.json").exists():
        yield "is an adapter, which loads another model. Merge the two, and save that."
    for path in (path for pattern in _SETTINGS for path in folder.glob(pattern)):
        try:
            settings = dict(json.loads(path.read_bytes()))
            weights = [*dict(settings.get("weight_map", {})).values(), settings.get("transformers_weights")]
        except (OSError, ValueError, TypeError, RecursionError):
            yield f"has a damaged {path.name}. Copy the folder again."
            return
        for name in filter(None, weights):
            if PurePath(str(name)).name != name or not name.endswith(".safetensors"):
                yield f"names {name!r} in {path.name}. Weights must be .safetensors files in the folder itself."
        for key, value in settings.items():
            if "_implementation" in key and "/" in str(value):  # transformers would fetch it from the hub
                yield f"asks for the code {value!r} in {path.name}. Remove {key}."
            if key in ("vocab", "merges", "fast_tokenizer_files") or key.endswith(("_file", "_spm")):
                names = [name for name in (value if isinstance(value, list) else [value]) if isinstance(name, str)]
                if any(PurePath(name).name != name and (folder / name).exists() for name in names):
                    yield f"points outside itself in {path.name}. Remove {key}."


def read_card(path: Path, newest: int) -> dict[str, Any]:
    """The card of a model that raybench saved. `newest` is the format that this release writes."""
    if not path.is_file():
        raise BadInput(f"{path.parent} is not a saved model: it has no {path.name}. Give a folder in a run's models/.")
    try:
        card: dict[str, Any] = json.loads(path.read_bytes())
        if card["format"] > newest:
            raise NewerFormat(path.parent, card["format"], newest)
        # Its vocabularies are in the folder. The paths only say where they came from.
        card["model"] = {key: value for key, value in card["model"].items() if key not in VOCABULARY_FILES}
        FAMILIES[card["model"]["family"]].model_validate(card["model"])
        card["directions"] = [Direction(one["source"], one["target"], one["prefix"]) for one in card["directions"]]
        if not isinstance(card["generate"], dict):
            raise ValueError
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise BadInput(f"{path} is damaged, or is not from raybench. Copy the folder again.") from None
    return card
