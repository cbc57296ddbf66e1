"""An encoder-decoder's logits for rows that each hold several examples, by the library's own code on any device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from raybench.models.contract import Packed, PackedBatch

# T5's position bias depends only on the distance between two tokens, which is the same wherever an example starts.
_RELATIVE_POSITIONS = ("t5", "mt5", "umt5")
_ABSOLUTE_POSITIONS = ("bart", "mbart", "marian", "pegasus", "m2m_100")


def why_not(network: Any) -> str | None:
    """Returns why masks and positions can't keep this network's examples apart, or None if they can."""
    kind = network.config.model_type
    if kind not in _RELATIVE_POSITIONS + _ABSOLUTE_POSITIONS:
        return f"raybench doesn't know how a {kind} model numbers its positions"
    if network.config._attn_implementation != "sdpa":
        return f"this {kind} model doesn't use torch's attention"
    return None


def logits(network: Any, batch: PackedBatch) -> Tensor:
    """Returns (rows, target tokens, vocabulary)."""
    source, target, previous = batch
    encoder = network.get_encoder()
    with _positions_of(source, encoder):
        memory = encoder(input_ids=source.ids, attention_mask=source.attention_to(source))
    with _positions_of(target._replace(ids=previous), network.get_decoder()):
        outputs: Tensor = network(
            encoder_outputs=memory,
            attention_mask=target.attention_to(source),  # only cross-attention reads it, as the encoder has run
            decoder_input_ids=previous,
            decoder_attention_mask=target.causal_attention(),
            use_cache=False,
        ).logits
    return outputs


@contextmanager
def _positions_of(tokens: Packed, stack: Any) -> Iterator[None]:
    """Makes an encoder or a decoder embed each token's position in its example, and not that in its row."""
    if stack.config.model_type in _RELATIVE_POSITIONS:
        yield
        return
    layer = stack.embed_positions
    if stack.config.model_type == "m2m_100":  # it counts the tokens that aren't its padding token, from that one's id
        counts = tokens.ids != layer.padding_idx
        counted = (tokens.causal_attention()[:, 0] & counts[:, None]).sum(2)
        embedded = functional.embedding(
            torch.where(counts & tokens.mask, counted, 0) + layer.padding_idx, layer.weights
        )
    else:
        embedded = functional.embedding(tokens.positions + getattr(layer, "offset", 0), layer.weight)
    layer.forward = lambda *_, **__: embedded
    try:
        yield
    finally:
        del layer.forward
