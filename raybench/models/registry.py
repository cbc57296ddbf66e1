"""Creates, saves and loads a model of any family. A saved model's card, `raybench.json`, records its config."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import sentencepiece

from raybench.corpora.dataset import Dataset, Direction
from raybench.errors import BadInput, BadSpec, NewerFormat, first_line
from raybench.models import families, own
from raybench.models.config import ModelConfig
from raybench.models.contract import Seq2Seq
from raybench.pretrained import UnusableModel, load_config
from raybench.spec.model import Generate

FORMAT = 2
CARD = "raybench.json"


def section_for(weights_name: str) -> dict[str, Any]:
    """Returns the `model` section that runs a Hugging Face model as it is, given its hub name or folder."""
    try:
        is_causal = not load_config(str(Path(weights_name).expanduser())).is_encoder_decoder
    except (OSError, ValueError, UnusableModel):
        is_causal = False  # the family says what is wrong, when it loads the model
    return {"family": "causal" if is_causal else families.DEFAULT_PRETRAINED, "pretrained": weights_name}


def create(config: ModelConfig, dataset: Dataset, *, weights: bool = True) -> Seq2Seq:
    """Builds a model for a dataset. Without `weights` it may have only shapes, so that no weights are downloaded."""
    model = config.model_class().create(config, dataset, weights=weights)
    model.origin = dataset
    model.finish()
    return model


def save(model: Seq2Seq, config: ModelConfig, settings: Generate, directions: list[Direction], folder: Path) -> None:
    """Writes the family's own files and the card."""
    folder.mkdir(parents=True, exist_ok=True)
    model.save(folder, settings)
    model.save_adapter(folder, config)
    if isinstance(config, own.OwnConfig):
        for name, content in own.LOADED[config.code_fingerprint].files.items():
            (folder / own.CODE_FOLDER / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / own.CODE_FOLDER / name).write_bytes(content)
    card = {
        "format": FORMAT,
        "model": config.model_dump(),
        "generate": settings.model_dump(),
        "directions": [direction._asdict() for direction in directions],
    }
    (folder / CARD).write_text(json.dumps(card, indent=2) + "\n", encoding="utf-8")


def read_card(folder: Path) -> dict[str, Any]:
    """Reads and checks a saved model's card, which may come from anybody."""
    path = folder / CARD
    if not path.is_file():
        raise BadInput(f"{folder} is not a saved model: it has no {CARD}. Give a folder in a run's models/.")
    try:
        card: dict[str, Any] = json.loads(path.read_bytes())
        if card["format"] > FORMAT:
            raise NewerFormat(folder, card["format"], FORMAT)
        config_class = families.config_class(card["model"]["family"])
        # The vocabularies are in the folder. Their paths only say where they came from.
        section = {key: value for key, value in card["model"].items() if key not in config_class.file_keys}
        # A card states every key of its release. One that it lacks did not exist, and has the value that was used then.
        card["model"] = config_class.format_1_defaults | section
        config_class.model_validate(card["model"])
        card["directions"] = [_direction(stored) for stored in card["directions"]]
        if not isinstance(card["generate"], dict):
            raise ValueError
    except BadSpec as error:
        raise BadInput(f"{path} is damaged, or its family is not installed: {error.problem}") from None
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise BadInput(f"{path} is damaged, or is not from raybench. Copy the folder again.") from None
    return card


def _direction(stored: dict[str, Any]) -> Direction:
    variants = stored.get("source_variant", ""), stored.get("target_variant", "")
    return Direction(stored["source"], stored["target"], stored["prefix"], *variants)


def load(folder: Path, config: ModelConfig | None = None) -> tuple[Seq2Seq, Generate]:
    """Returns a saved model and its decoding settings. `config` replaces the one that it was saved with."""
    card = read_card(folder)
    config = config or families.validate(card["model"])
    model_class = config.model_class()
    try:
        model = model_class.load(folder, config)
        settings = Generate.model_validate(card["generate"])
    except MemoryError:
        raise
    except Exception as error:  # each library that reads a file has its own errors, and some have no class of their own
        raise BadInput(_why_unreadable(folder, error)) from None
    model.origin = folder.absolute()
    return model.eval(), settings


def _why_unreadable(folder: Path, error: Exception) -> str:
    """Says which of a saved model's files made loading fail, and what to do."""
    readers: dict[str, Callable[[Path], object]] = {
        ".json": lambda path: json.loads(path.read_bytes()),
        ".safetensors": lambda path: safetensors.safe_open(path, "pt"),
        ".model": lambda path: sentencepiece.SentencePieceProcessor(str(path)),
        ".spm": lambda path: sentencepiece.SentencePieceProcessor(str(path)),
    }
    for path in sorted(path for path in folder.iterdir() if path.suffix in readers):
        try:
            readers[path.suffix](path)
        except Exception:
            return f"{path} is damaged. Copy the folder again."
    cause = error.__context__ if isinstance(error, BadSpec) else None  # a spec's advice doesn't suit a saved model
    if isinstance(cause, UnusableModel):
        return str(cause)
    reason = first_line(cause or error)
    return f"{folder} lacks a file, or has one that doesn't fit the rest ({reason}). Copy the folder again."
