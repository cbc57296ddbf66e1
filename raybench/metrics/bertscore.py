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
    """Returns a BERTScorer whose model was loaded with the checks of `raybench.pretrained`."""
    where = pretrained.location(model)
    pretrained.check(where)
    config = transformers.AutoConfig.from_pretrained(where, trust_remote_code=False)
    if not 0 <= layer <= config.num_hidden_layers:
        raise ValueError(f"{model} has {config.num_hidden_layers} layers, so `layer` can't be {layer}")
    # The library asks for the space at each call, which transformers 5 ignores.
    spacing: dict[str, Any] = {"add_prefix_space": True} if prefix_space else {"use_fast": False}
    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(where, trust_remote_code=False, **spacing)
    if tokenizer.model_max_length > 10**6:  # the tokenizer states no limit, and its placeholder would overflow
        tokenizer.model_max_length = min(512, getattr(config, "max_position_embeddings", 512))
    network = _network(where, config)
    # The library takes only a name, and would load it by rules of its own. It is handed what is loaded here.
    with mock.patch.multiple(
        "bert_score.utils", AutoModel=_fake_auto_class(network), AutoTokenizer=_fake_auto_class(tokenizer)
    ):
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


def _fake_auto_class(loaded: Any) -> SimpleNamespace:
    """Returns an object whose `from_pretrained` gives what is already loaded."""
    return SimpleNamespace(from_pretrained=lambda name, **options: loaded)


@contextmanager
def _on_its_device(scorer: Any) -> Iterator[None]:
    """Keeps the scorer's model on its device only during the block, so that trials can use the GPU's memory."""
    try:
        scorer._model.to(scorer.device)
        yield
    finally:
        scorer._model.cpu()
        torch.cuda.empty_cache()


def _f1(scorer: Any, outputs: list[str], references: list[list[str]]) -> list[float]:
    def in_batches_of(size: int) -> list[float]:
        _, _, f1 = scorer.score(outputs, references, batch_size=size)
        return list(f1.nan_to_num(0).tolist())

    # The library batches in the order of a set, which differs between processes, and so would the rounding.
    # A CPU's results must be reproducible, so there each pair is scored alone.
    if scorer.device != "cpu":
        for size in (64, 8):
            with suppress(torch.OutOfMemoryError):
                return in_batches_of(size)
    return in_batches_of(1)


def score(texts: Texts, model: str | None, layer: int | None, prefix_space: bool) -> Score:
    """Returns the mean F1. `model` defaults to the library's choice for the language, and `layer` to its best."""
    model = model or lang2model[texts.language or "en"]
    # The library's table of best layers knows the older models by their names without an owner.
    if layer is None:
        layer = model2layers.get(model, model2layers.get(Path(model).name))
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
    settings = f"model:{model}|layer:{layer}|space:{'yes' if prefix_space else 'no'}|idf:no|rescaled:no"
    signature = f"bertscore|f1|{reference_count(texts)}|{settings}|{versions}"
    return Score(statistics.fmean(values), signature, lambda: values)
