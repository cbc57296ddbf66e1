"""Decodes with transformers' own key-value cache."""

import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.cache_utils import StaticCache, StaticLayer

from raybench.models.contract import Padded
from raybench.models.families.causal.packed import FastMatmuls

# While it decodes, the fast matmul keeps a second copy of each weight, which a larger model can't afford.
_MOST_PARAMETERS_TO_COPY = 500_000_000


class FixedCache(StaticCache):
    """A key-value cache whose shapes never change, for a device that compiles."""

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Reorders the rows. The inherited method would first ask the device whether each layer is empty."""
        layers: list[Any] = self.layers
        for layer in layers:
            if isinstance(layer, StaticLayer) and layer.keys is not None and layer.values is not None:
                layer.keys, layer.values = layer.keys[beam_idx], layer.values[beam_idx]
            else:
                layer.reorder_cache(beam_idx)


class CachedStepper:
    """Reads the prompts at once, padded on the left so that they end together, and then a token at a time."""

    def __init__(self, network: Any, source: Padded, end: int, max_positions: int, fixed_length: int | None) -> None:
        """With `fixed_length`, the cache has that many tokens from the start."""
        self.start = self.end = end
        self._network = network
        self._last_position = max_positions - 1
        self._takes_positions = "position_ids" in inspect.signature(network.forward).parameters
        self._has_attention = hasattr(network.config.get_text_config(), "num_attention_heads")
        fixed_length = fixed_length if self._has_attention else None  # a recurrent state never grows
        self._grows = fixed_length is None
        self._cache = FixedCache(network.config, fixed_length) if fixed_length else None
        self._kernels: AbstractContextManager[Any] = FastMatmuls() if source.ids.is_cpu else nullcontext()

        width = source.ids.shape[1]
        positions = torch.arange(width, device=source.ids.device) - width + source.mask.sum(1, keepdim=True)
        # The room in a fixed cache needs no hiding, since it lies in the future.
        self._mask = functional.pad((positions >= 0).long(), (0, (fixed_length or width) - width), value=1)
        positions = positions.clamp(min=0)
        self._positions = positions[:, -1:]
        self._first_logits: Tensor | None = self._read(source.ids.gather(1, positions), positions)
        if network.num_parameters() > _MOST_PARAMETERS_TO_COPY:
            self._kernels = nullcontext()

    def _read(self, ids: Tensor, positions: Tensor) -> Tensor:
        inputs = {"input_ids": ids, "attention_mask": self._mask, "cache": self._cache, "use_cache": True}
        if self._takes_positions:  # the others count them from the mask
            inputs["position_ids"] = positions
        output_layer = self._network.get_output_embeddings()
        with output_layer.register_forward_pre_hook(lambda _, hidden: (hidden[0][:, -1:],)), self._kernels:
            output = self._network(**inputs)
        self._cache = output.cache
        logits: Tensor = output.logits[:, -1]
        return logits

    def step(self, tokens: Tensor) -> tuple[Tensor, None]:
        """The first step's logits are those of the prompt's last token, so it ignores `tokens`."""
        if self._first_logits is not None:
            logits, self._first_logits = self._first_logits, None
            return logits, None
        if not self._has_attention:  # its mask covers only the tokens that it is given
            self._mask = torch.ones_like(tokens)[:, None]
        elif self._grows:
            self._mask = functional.pad(self._mask, (0, 1), value=1)
        # In fixed shapes, a row that has ended is still computed, and may pass the model's last position.
        self._positions = (self._positions + 1).clamp(max=self._last_position)
        return self._read(tokens[:, None], self._positions), None

    def keep(self, rows: Tensor) -> None:
        assert self._cache is not None
        self._mask = self._mask[rows]
        self._positions = self._positions[rows]
        self._cache.reorder_cache(rows)
