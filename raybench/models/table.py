"""The model families by name, and saved models of any family."""

import json
import pkgutil
from pathlib import Path
from typing import Any

from raybench.corpora.dataset import Dataset, Direction
from raybench.models import vetting
from raybench.models.contract import Seq2Seq
from raybench.spec.model import Generate, Model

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
    return vetting.read_card(folder / CARD, FORMAT)


def load(folder: Path) -> tuple[Seq2Seq, Generate]:
    card = read_card(folder)
    model = _class(card["model"]["family"]).load(folder, card["model"])
    return model.eval(), Generate.model_validate(card["generate"])
