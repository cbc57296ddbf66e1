"""BERTScore through `bert-score`."""

import statistics
from collections.abc import Iterator
from functools import cache
from importlib.metadata import version
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import transformers
from bert_score import BERTScorer
from bert_score.utils import greedy_cos_idf, lang2model, model2layers
from torch import Tensor

from raybench import pretrained
from raybench.metrics.embeddings import Embedder, EmbeddingCache
from raybench.metrics.texts import Score, Texts, reference_count
from raybench.placement import Placement

_CHUNK = 256  # pairs whose embeddings are held at once

_Embedded = tuple[list[int], Tensor]  # a text's ids, and their embeddings

# It lasts from one trial to the next. With roberta-large, it holds 131,072 tokens.
_references = EmbeddingCache(most_bytes=2**29)


@cache
def _scorer(model: str, layer: int, prefix_space: bool) -> Embedder:
    """Returns the network of a BERTScorer, cut at `layer`. It is loaded with the checks of `raybench.pretrained`."""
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
        return Embedder(BERTScorer(model_type="loaded", num_layers=layer, device="cpu"))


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


def _f1(embedder: Embedder, output: _Embedded, reference: _Embedded) -> float:
    """Matches one pair's tokens with the library's own function, which changes its arguments."""
    left_out = embedder.tokenizer.cls_token_id, embedder.tokenizer.sep_token_id
    arguments = []
    for ids, embeddings in (reference, output):
        weights = torch.tensor([[float(token not in left_out) for token in ids]])
        arguments += [embeddings[None].clone(), torch.ones_like(weights, dtype=torch.bool), weights]
    _, _, f1 = greedy_cos_idf(*arguments)
    return float(f1.nan_to_num(0))


def _best_f1s(embedder: Embedder, texts: Texts) -> Iterator[float]:
    """Yields each output's F1 against its best reference. An empty text, which would crash the library, scores 0."""
    placement = texts.placement or Placement(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    model = embedder, placement.device.type  # a CPU's scores must not depend on what another device has left here
    pairs = [
        (output, [reference for reference in row if reference.strip() and output.strip()])
        for output, row in zip(texts.outputs, texts.references, strict=True)
    ]
    wanted = {(model, reference) for row in texts.references for reference in row}
    for key in wanted:
        _references.get(key)  # so that other splits' references are the first to go
    for start in range(0, len(pairs), _CHUNK):
        chunk = pairs[start : start + _CHUNK]
        ids = {text: embedder.encode(text) for output, row in chunk if row for text in (*row, output)}
        kept = {text: _references.get((model, text)) for text in ids}
        embeddings = {text: found for text, found in kept.items() if found is not None}
        missing = [text for text in ids if text not in embeddings]
        for text, computed in zip(missing, embedder.embed([ids[text] for text in missing], placement), strict=True):
            embeddings[text] = computed
            if (model, text) in wanted:
                _references.add((model, text), computed, wanted)
        embedded = {text: (ids[text], embeddings[text]) for text in ids}
        for output, row in chunk:
            yield max((_f1(embedder, embedded[output], embedded[reference]) for reference in row), default=0.0)
        texts.on_progress()


def score(texts: Texts, model: str | None, layer: int | None, prefix_space: bool) -> Score:
    """Returns the mean F1. `model` defaults to the library's choice for the language, and `layer` to its best."""
    model = model or lang2model[texts.language or "en"]
    # The library's table of best layers knows the older models by their names without an owner.
    if layer is None:
        layer = model2layers.get(model, model2layers.get(Path(model).name))
    if layer is None:
        raise ValueError(f"bert-score knows no best layer for {model}. Add `layer`")
    embedder = _scorer(model, layer, prefix_space)
    try:
        values = list(_best_f1s(embedder, texts))
    finally:
        embedder.leave_device()
    versions = f"bert-score:{version('bert-score')}|transformers:{transformers.__version__}"
    settings = f"model:{model}|layer:{layer}|space:{'yes' if prefix_space else 'no'}|idf:no|rescaled:no"
    signature = f"bertscore|f1|{reference_count(texts)}|{settings}|{versions}"
    return Score(statistics.fmean(values), signature, lambda: values)
