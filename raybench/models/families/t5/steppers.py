"""Two steppers: one through transformers, for any model and device, and a faster one for T5 on a CPU."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional
from transformers.cache_utils import DynamicCache, EncoderDecoderCache, StaticCache

from raybench.fast_paths import require_close, self_check
from raybench.models.contract import Ids, Padded, Stepper
from raybench.models.families.t5 import packed
from raybench.models.lora import project


class LibraryStepper:
    """Decodes with transformers' own key-value cache. It reports no attention, since there are many heads."""

    def __init__(self, network: Any, inputs: dict[str, Tensor], prompt: Ids, end: int, cache: Any) -> None:
        self.start = prompt[-1]
        self.end = end
        self._network = network
        self._mask = inputs["attention_mask"]
        self._encoded = network.get_encoder()(**inputs)
        self._cache = cache
        self._fixed_length = cache.get_max_length() if cache is not None else 0
        for token in prompt[:-1]:
            self.step(torch.full_like(inputs["input_ids"][:, 0], token))

    def step(self, tokens: Tensor) -> tuple[Tensor, None]:
        inputs = {"encoder_outputs": self._encoded, "attention_mask": self._mask, "decoder_input_ids": tokens[:, None]}
        if self._fixed_length:  # BART and its kin would read the position back, to make a mask of that length
            inputs["decoder_attention_mask"] = tokens.new_ones(len(tokens), self._fixed_length, dtype=torch.bool)
        with self._without_reading_the_position():
            result = self._network(**inputs, cache=self._cache, use_cache=True)
        self._cache = result.cache
        return result.logits[:, -1], None

    def _without_reading_the_position(self) -> AbstractContextManager[object]:
        """Unless compiled, M2M100 and NLLB ask if their table of positions must grow. No output is long enough."""
        if not self._fixed_length or self._network.config.model_type != "m2m_100":
            return nullcontext()
        module = inspect.getmodule(type(self._network))
        return mock.patch.object(module, "is_torchdynamo_compiling", lambda: True, create=True)

    def keep(self, rows: Tensor) -> None:
        self._encoded.last_hidden_state = self._encoded.last_hidden_state[rows]
        self._mask = self._mask[rows]
        self._cache.reorder_cache(rows)


class FixedCache(EncoderDecoderCache):
    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Reorders the rows. The inherited method would first ask the device whether each layer is empty."""
        layers: list[Any] = [*self.self_attention_cache.layers, *self.cross_attention_cache.layers]
        for layer in layers:
            layer.keys, layer.values = layer.keys[beam_idx], layer.values[beam_idx]


def fixed_cache(config: Any, length: int) -> EncoderDecoderCache:
    """Returns a key-value cache of `length` tokens whose shapes never change, for a device that compiles."""
    cache_class = FixedCache if fixed_cache_works() else EncoderDecoderCache
    return cache_class(StaticCache(config, length), DynamicCache())


class _KeysAndValues(NamedTuple):
    """One block's cache. Both tensors are (sentences or rows, heads, tokens, head width)."""

    keys: Tensor
    values: Tensor

    def keep(self, rows: Tensor) -> "_KeysAndValues":
        return _KeysAndValues(self.keys.index_select(0, rows), self.values.index_select(0, rows))

    def attend(self, queries: Tensor, bias: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(queries, self.keys, self.values, bias, scale=1.0)


class PackedStepper:
    """Lets a sentence's beams share its source's keys and values, which transformers copies at every step."""

    def __init__(self, network: Any, source: Padded, prompt: Ids, end: int, max_new_tokens: int) -> None:
        self.start = prompt[-1]
        self.end = end
        self._network = network
        self._blocks = network.decoder.block
        self._heads = network.config.num_heads
        # The position bias by distance, falling to 0 at the right end. A step with n keys takes the last n values.
        self._bias = packed.position_bias(network.decoder, len(prompt) + max_new_tokens, 1).mT.flip(3)

        [groups] = packed.groups_of(source.mask)
        memory = packed.encode(network, source, groups)
        whole = packed.Group.of(source.mask)
        self._sources = []
        for block in self._blocks:
            attention = block.layer[1].EncDecAttention
            keys = whole.pad(project(attention.k, memory), self._heads).contiguous()
            values = whole.pad(project(attention.v, memory), self._heads).contiguous()
            self._sources.append(_KeysAndValues(keys, values))
        self._past = [_KeysAndValues(keys[:, :, :0], values[:, :, :0]) for keys, values in self._sources]
        self._padding_bias = whole.padding_bias
        # For each row: its sentence, its index among that sentence's rows, and its row in `_past`.
        self._sentences = self._parents = torch.arange(len(source.ids))
        self._beam_indices = torch.zeros_like(self._sentences)
        for token in prompt[:-1]:
            self.step(torch.full_like(self._sentences, token))

    def step(self, tokens: Tensor) -> tuple[Tensor, None]:
        hidden = self._network.decoder.embed_tokens(tokens)
        for index, block in enumerate(self._blocks):
            hidden = hidden + self._self_attention(block.layer[0], hidden, index)
            hidden = hidden + self._cross_attention(block.layer[1], hidden, self._sources[index])
            hidden = packed.feed_forward(block.layer[2], hidden)
        self._parents = torch.arange(len(tokens))
        return project(self._network.lm_head, packed.final_hidden(self._network, hidden)), None

    def _self_attention(self, layer: Any, hidden: Tensor, index: int) -> Tensor:
        attention = layer.SelfAttention
        normed = packed.norm(layer.layer_norm, hidden)
        query, key, value = (
            project(projection, normed).view(len(hidden), self._heads, 1, -1)
            for projection in (attention.q, attention.k, attention.v)
        )
        keys, values = self._past[index].keep(self._parents)
        past = _KeysAndValues(torch.cat([keys, key], dim=2), torch.cat([values, value], dim=2))
        self._past[index] = past
        contexts = past.attend(query, self._bias[..., -past.keys.shape[2] :])
        return project(attention.o, contexts.flatten(1))

    def _cross_attention(self, layer: Any, hidden: Tensor, source: _KeysAndValues) -> Tensor:
        attention = layer.EncDecAttention
        query = project(attention.q, packed.norm(layer.layer_norm, hidden)).view(len(hidden), self._heads, -1)
        queries = query.new_zeros(
            len(self._padding_bias), self._heads, int(self._beam_indices.max()) + 1, query.shape[2]
        )
        queries[self._sentences, :, self._beam_indices] = query
        contexts = source.attend(queries, self._padding_bias)
        return project(attention.o, contexts[self._sentences, :, self._beam_indices].flatten(1))

    def keep(self, rows: Tensor) -> None:
        self._parents = self._parents[rows]
        self._sentences = self._sentences[rows]
        self._beam_indices = (self._sentences[:, None] == self._sentences).tril(-1).sum(1)
        live, renumbered = self._sentences.unique(return_inverse=True)
        if len(live) <= 0.8 * len(self._padding_bias):  # dropping sentences costs a copy, so several go at once
            self._sentences = renumbered
            self._padding_bias = self._padding_bias[live]
            for index, cached in enumerate(self._sources):
                self._sources[index] = cached.keep(live)


@self_check("T5's decoding on a CPU")
@torch.no_grad()
def packed_stepper_works() -> None:
    for network in packed.tiny_networks():
        fast = PackedStepper(network, packed.tiny_batch(), prompt=[0], end=1, max_new_tokens=3)
        require_close(_three_steps(fast), _three_steps(_tiny_library_stepper(network, cache=None)))


@self_check("reordering a fixed-size cache")
@torch.no_grad()
def fixed_cache_works() -> None:
    network = packed.tiny_networks()[0]
    results = []
    for cache_class in (FixedCache, EncoderDecoderCache):
        cache = cache_class(StaticCache(network.config, 4), DynamicCache())
        results.append(_three_steps(_tiny_library_stepper(network, cache)))
    require_close(*results)


def _tiny_library_stepper(network: Any, cache: Any) -> LibraryStepper:
    source = packed.tiny_batch()
    inputs = {"input_ids": source.ids, "attention_mask": source.mask.long()}
    return LibraryStepper(network, inputs, prompt=[0], end=1, cache=cache)


def _three_steps(stepper: Stepper) -> list[Tensor]:
    """Returns the logits of three steps on two rows, which are swapped and then duplicated as in a beam search."""
    logits = []
    for tokens, rows in [([0, 0], [1, 0]), ([4, 9], [1, 1]), ([7, 2], [0, 1])]:
        logits.append(stepper.step(torch.tensor(tokens))[0])
        stepper.keep(torch.tensor(rows))
    return logits
