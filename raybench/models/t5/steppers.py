"""Two ways to decode a token at a time: the library's, for any model and device, and a faster one for T5 on a CPU."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers.cache_utils import EncoderDecoderCache

from raybench.models.contract import Ids, Padded
from raybench.models.cpu.linear import linear
from raybench.models.t5 import packed


class LibraryStepper:
    """Steps through the library's cache of keys and values. It has many heads, so it gives no one attention."""

    def __init__(self, network: Any, inputs: dict[str, Tensor], prompt: Ids, end: int, cache: Any) -> None:
        self.start, self.end = prompt[-1], end
        self._network, self._mask = network, inputs["attention_mask"]
        self._encoded = network.get_encoder()(**inputs)
        self._cache = cache
        for token in prompt[:-1]:
            self.step(torch.full_like(inputs["input_ids"][:, 0], token))

    def step(self, tokens: Tensor) -> tuple[Tensor, None]:
        result = self._network(
            encoder_outputs=self._encoded,
            attention_mask=self._mask,
            decoder_input_ids=tokens[:, None],
            cache=self._cache,
            use_cache=True,
        )
        self._cache = result.cache
        return result.logits[:, -1], None

    def keep(self, rows: Tensor) -> None:
        self._encoded.last_hidden_state, self._mask = self._encoded.last_hidden_state[rows], self._mask[rows]
        self._cache.reorder_cache(rows)


class FixedCache(EncoderDecoderCache):
    def reorder_cache(self, beam_idx: Tensor) -> None:
        """The library's own first asks the device whether each layer is empty."""
        layers: list[Any] = [*self.self_attention_cache.layers, *self.cross_attention_cache.layers]
        for layer in layers:
            layer.keys, layer.values = layer.keys[beam_idx], layer.values[beam_idx]


class _Cached(NamedTuple):
    """One block's, each (sentences or rows, heads, tokens, width of a head)."""

    keys: Tensor
    values: Tensor

    def keep(self, rows: Tensor) -> "_Cached":
        return _Cached(self.keys.index_select(0, rows), self.values.index_select(0, rows))

    def attend(self, queries: Tensor, bias: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(queries, self.keys, self.values, bias, scale=1.0)


class PackedStepper:
    """A sentence's beams share its source's keys and values, which the library copies for each at every step."""

    def __init__(self, network: Any, source: Padded, prompt: Ids, end: int, most_new: int) -> None:
        self.start, self.end = prompt[-1], end
        self._network, self._blocks, self._heads = network, network.decoder.block, network.config.num_heads
        # It depends on the distance alone. That falls from left to right, to 0.
        self._bias = packed.position_bias(network.decoder, len(prompt) + most_new, 1).mT.flip(3)

        memory, whole = packed.encode(network, source, *packed.runs_of(source.mask)), packed.Run.of(source.mask)
        self._sources = [
            _Cached(*(whole.spread(linear(memory, p.weight), self._heads).contiguous() for p in (across.k, across.v)))
            for across in (block.layer[1].EncDecAttention for block in self._blocks)
        ]
        self._past = [_Cached(keys[:, :, :0], values[:, :, :0]) for keys, values in self._sources]
        self._hiding = whole.hiding
        # For each row: its sentence, its place among that sentence's rows, and its row in `_past`.
        self._sentences = self._parents = torch.arange(len(source.ids))
        self._places = torch.zeros_like(self._sentences)
        for token in prompt[:-1]:
            self.step(torch.full_like(self._sentences, token))

    def step(self, tokens: Tensor) -> tuple[Tensor, None]:
        hidden = self._network.decoder.embed_tokens(tokens)
        for index, block in enumerate(self._blocks):
            hidden = hidden + self._look_back(block.layer[0], hidden, index)
            hidden = hidden + self._look_across(block.layer[1], hidden, self._sources[index])
            hidden = packed.feed_forward(block.layer[2], hidden)
        self._parents = torch.arange(len(tokens))
        return linear(packed.outputs(self._network, hidden), self._network.lm_head.weight), None

    def _look_back(self, layer: Any, hidden: Tensor, index: int) -> Tensor:
        attention, normed = layer.SelfAttention, packed.norm(layer.layer_norm, hidden)
        query, key, value = (
            linear(normed, projection.weight).view(len(hidden), self._heads, 1, -1)
            for projection in (attention.q, attention.k, attention.v)
        )
        keys, values = self._past[index].keep(self._parents)
        self._past[index] = past = _Cached(torch.cat([keys, key], dim=2), torch.cat([values, value], dim=2))
        return linear(past.attend(query, self._bias[..., -past.keys.shape[2] :]).flatten(1), attention.o.weight)

    def _look_across(self, layer: Any, hidden: Tensor, source: _Cached) -> Tensor:
        attention = layer.EncDecAttention
        query = linear(packed.norm(layer.layer_norm, hidden), attention.q.weight).view(len(hidden), self._heads, -1)
        queries = query.new_zeros(len(self._hiding), self._heads, int(self._places.max()) + 1, query.shape[2])
        queries[self._sentences, :, self._places] = query
        contexts = source.attend(queries, self._hiding)
        return linear(contexts[self._sentences, :, self._places].flatten(1), attention.o.weight)

    def keep(self, rows: Tensor) -> None:
        self._parents, self._sentences = self._parents[rows], self._sentences[rows]
        self._places = (self._sentences[:, None] == self._sentences).tril(-1).sum(1)
        live, renumbered = self._sentences.unique(return_inverse=True)
        if len(live) <= 0.8 * len(self._hiding):  # dropping sentences costs a copy, so several go at once
            self._sentences, self._hiding = renumbered, self._hiding[live]
            for index, cached in enumerate(self._sources):
                self._sources[index] = cached.keep(live)
