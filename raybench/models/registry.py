"""The model families by name, and saved models of any family."""

import json
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import sentencepiece

from raybench.corpora.dataset import Dataset, Direction
from raybench.errors import BadInput, BadSpec, first_line
from raybench.models import vetting
from raybench.models.contract import Seq2Seq
from raybench.pretrained import UnusableModel
from raybench.spec.model import FAMILIES, Generate, Model

FORMAT = 1
CARD = "raybench.json"

# Named, not imported: an LSTM run never pays for importing transformers.
_CLASSES = {"t5": "raybench.models.t5.model:Pretrained", "lstm": "raybench.models.lstm.model:LstmSeq2Seq"}


def _class(family: str) -> type[Seq2Seq]:
    found: type[Seq2Seq] = pkgutil.resolve_name(_CLASSES[family])
    return found


def create(spec: Model, dataset: Dataset, *, weights: bool = True) -> Seq2Seq:
    return _class(spec.family).create(spec.model_dump(), dataset, weights=weights)


def save(model: Seq2Seq, spec: Model, settings: Generate, directions: list[Direction], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    model.save(folder, settings)
    card = {"format": FORMAT, "model": spec.model_dump(), "generate": settings.model_dump()}
    card["directions"] = [direction._asdict() for direction in directions]
    (folder / CARD).write_text(json.dumps(card, indent=2) + "\n", encoding="utf-8")


def read_card(folder: Path) -> dict[str, Any]:
    card = vetting.read_card(folder / CARD, FORMAT)
    # A card states every key of its release. One that it lacks did not exist, and has the value that was used then.
    card["model"] = FAMILIES[card["model"]["family"]].format_1_defaults | card["model"]
    return card


def load(folder: Path, spec: Model | None = None) -> tuple[Seq2Seq, Generate]:
    """Opens a saved model. `spec` replaces the model section that it was saved with."""
    card = read_card(folder)
    section = spec.model_dump() if spec else card["model"]
    try:
        return _class(section["family"]).load(folder, section).eval(), Generate.model_validate(card["generate"])
    except MemoryError:
        raise
    except Exception as error:  # each library that reads a file has its own errors, and some have no class of their own
        raise BadInput(_why_unreadable(folder, error)) from None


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
