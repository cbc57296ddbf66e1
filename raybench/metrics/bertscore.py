"""BERTScore through `bert-score`."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import transformers
from bert_score import BERTScorer
from bert_score.utils import lang2model, model2layers

from raybench.metrics.texts import Score, Texts, reference_count

_CHUNK = 256  # pairs whose embeddings are held at once


@cache
def _scorer(model: str, layer: int, prefix_space: bool) -> Any:
    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it lists the pretraining head's weights, which aren't needed
    try:
        if not 0 <= layer <= (layers := transformers.AutoConfig.from_pretrained(model).num_hidden_layers):
            raise ValueError(f"{model} has {layers} layers, so `layer` can't be {layer}")
        with torch.random.fork_rng(devices=[]):
            scorer = BERTScorer(model_type=model, num_layers=layer)
    finally:
        transformers.logging.set_verbosity(verbosity)
    if prefix_space:  # the library asks for it at each call, which transformers 5 ignores
        scorer._tokenizer = transformers.AutoTokenizer.from_pretrained(model, add_prefix_space=True)
    if scorer._tokenizer.model_max_length > 10**6:  # none is stated, and the stand-in overflows
        scorer._tokenizer.model_max_length = min(512, getattr(scorer._model.config, "max_position_embeddings", 512))
    return scorer


@contextmanager
def _on_its_device(scorer: Any) -> Iterator[None]:
    """Between scorings, a card's memory is the trials'."""
    try:
        scorer._model.to(scorer.device)
        yield
    finally:
        scorer._model.cpu()
        torch.cuda.empty_cache()


def _f1(scorer: Any, outputs: list[str], references: list[list[str]]) -> list[float]:
    # The library batches in the order of a set, which differs between processes, and so would the rounding.
    for batch_size in () if scorer.device == "cpu" else (64, 8):
        with suppress(torch.OutOfMemoryError):
            return list(scorer.score(outputs, references, batch_size=batch_size)[2].nan_to_num(0).tolist())
    return list(scorer.score(outputs, references, batch_size=1)[2].nan_to_num(0).tolist())


def score(texts: Texts, model: str | None, layer: int | None, prefix_space: bool) -> Score:
    model = model or lang2model[texts.language or "en"]
    # The library's table of best layers knows the older models by their names without an owner.
    layer = model2layers.get(model, model2layers.get(Path(model).name)) if layer is None else layer
    if layer is None:
        raise ValueError(f"bert-score knows no best layer for {model}. Add `layer`")
    scorer = _scorer(model, layer, prefix_space)

    values = [0.0] * len(texts.outputs)  # an empty output crashes the library
    filled = [index for index, output in enumerate(texts.outputs) if output.strip()]
    with _on_its_device(scorer):
        for start in range(0, len(filled), _CHUNK):
            chunk = filled[start : start + _CHUNK]
            scores = _f1(scorer, [texts.outputs[i] for i in chunk], [list(texts.references[i]) for i in chunk])
            for index, value in zip(chunk, scores, strict=True):
                values[index] = value
            texts.on_progress()
    versions = f"bert-score:{version('bert-score')}|transformers:{transformers.__version__}"
    how = f"model:{model}|layer:{layer}|space:{'yes' if prefix_space else 'no'}|idf:no|rescaled:no"
    signature = f"bertscore|f1|{reference_count(texts)}|{how}|{versions}"
    return Score(statistics.fmean(values), signature, lambda: values)
