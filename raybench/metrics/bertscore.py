"""BERTScore through `bert-score`."""

import statistics
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import transformers
from bert_score import BERTScorer
from bert_score.utils import lang2model, model2layers

from raybench import pretrained
from raybench.metrics.texts import Score, Texts, reference_count

_CHUNK = 256  # pairs whose embeddings are held at once


@cache
def _scorer(model: str, layer: int, prefix_space: bool) -> Any:
    where = pretrained.location(model)
    pretrained.check(where)
    config = transformers.AutoConfig.from_pretrained(where, trust_remote_code=False)
    if not 0 <= layer <= config.num_hidden_layers:
        raise ValueError(f"{model} has {config.num_hidden_layers} layers, so `layer` can't be {layer}")
    # The library asks for the space at each call, which transformers 5 ignores.
    spacing: dict[str, Any] = {"add_prefix_space": True} if prefix_space else {"use_fast": False}
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(where, trust_remote_code=False, **spacing)
    if tokenizer.model_max_length > 10**6:  # none is stated, and the stand-in overflows
        tokenizer.model_max_length = min(512, getattr(config, "max_position_embeddings", 512))
    network = _network(where, config)
    # The library takes only a name, and would load it by rules of its own. It is handed what is loaded here.
    with mock.patch.multiple("bert_score.utils", AutoModel=_giving(network), AutoTokenizer=_giving(tokenizer)):
        return BERTScorer(model_type="loaded", num_layers=layer)


def _network(where: str, config: Any) -> Any:
    model_class = transformers.T5EncoderModel if "t5" in config.model_type else transformers.AutoModel
    transformers.logging.disable_progress_bar()
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it lists the pretraining head's weights, which aren't needed
    try:
        with torch.random.fork_rng(devices=[]):
            return pretrained.load_network(model_class, where)
    finally:
        transformers.logging.set_verbosity(verbosity)


def _giving(loaded: Any) -> SimpleNamespace:
    return SimpleNamespace(from_pretrained=lambda name, **options: loaded)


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

    values = [0.0] * len(texts.outputs)  # an empty text crashes the library
    references = [[reference for reference in row if reference.strip()] for row in texts.references]
    filled = [index for index, output in enumerate(texts.outputs) if output.strip() and references[index]]
    with _on_its_device(scorer):
        for start in range(0, len(filled), _CHUNK):
            chunk = filled[start : start + _CHUNK]
            scores = _f1(scorer, [texts.outputs[i] for i in chunk], [references[i] for i in chunk])
            for index, value in zip(chunk, scores, strict=True):
                values[index] = value
            texts.on_progress()
    versions = f"bert-score:{version('bert-score')}|transformers:{transformers.__version__}"
    how = f"model:{model}|layer:{layer}|space:{'yes' if prefix_space else 'no'}|idf:no|rescaled:no"
    signature = f"bertscore|f1|{reference_count(texts)}|{how}|{versions}"
    return Score(statistics.fmean(values), signature, lambda: values)
