"""LoRA (Hu et al. 2022) through peft, for any network of transformers."""

import copy
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from raybench.errors import BadSpec, unknown
from raybench.models.config import ALL_LINEAR, FromPretrainedConfig, Lora
from raybench.models.cpu.dropout import dropout
from raybench.models.cpu.linear import linear

_NAME = "default"  # peft's name for a network's only adapter


class Adapter:
    """A low-rank adapter within a network, whose own weights it freezes. The network is changed in place."""

    def __init__(self, network: Any, config: Lora) -> None:
        import peft  # it takes a second, which a model without an adapter is spared

        layers = _layers_to_adapt(network, config.modules)
        settings = peft.LoraConfig(
            r=config.rank,
            lora_alpha=config.alpha,  # type: ignore[arg-type]  # peft only divides it
            lora_dropout=config.dropout,
            target_modules=list(layers),
            fan_in_fan_out=all(isinstance(layer, Conv1D) for layer in layers.values()),
            task_type="SEQ_2_SEQ_LM" if network.config.is_encoder_decoder else "CAUSAL_LM",
        )
        self._network = network
        self._names = list(layers)
        with torch.random.fork_rng(devices=[]):
            self._wrapper = peft.PeftModel(network, settings)  # only to save and remove the adapter
        network.train(network.training)

    def _layers(self) -> Iterator[tuple[str, Any]]:
        return ((name, self._network.get_submodule(name)) for name in self._names)

    @torch.no_grad()
    def reset(self, seed: int) -> None:
        """Draws the weights as peft does, but from this seed alone: A is uniform in ±1/√inputs, and B is 0."""
        generator = torch.Generator().manual_seed(seed)
        for _, layer in self._layers():
            down, up = layer.lora_A[_NAME].weight, layer.lora_B[_NAME].weight
            bound = 1 / math.sqrt(down.shape[1])
            down.copy_(torch.empty(down.shape).uniform_(-bound, bound, generator=generator))
            up.copy_(torch.zeros(up.shape))

    def frozen_weights(self) -> list[Tensor]:
        """Returns the matrices that it adapts."""
        return [layer.base_layer.weight for _, layer in self._layers()]

    def remove(self) -> None:
        """Gives the network its own layers back, whose weights stay frozen."""
        self._wrapper.unload()

    @torch.no_grad()
    def merged(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Turns a copy of the network's state dict into that of a plain network that computes the same.

        peft would merge in place, and its unmerging leaves rounding errors in weights that the next trial shares.
        """
        for name, layer in self._layers():
            change = weights[f"{name}.lora_B.{_NAME}.weight"] @ weights[f"{name}.lora_A.{_NAME}.weight"]
            change = change.T if isinstance(layer.base_layer, Conv1D) else change
            frozen = f"{name}.base_layer.weight"
            weights[frozen] = weights[frozen] + layer.scaling[_NAME] * change  # this frees a copy from a device
        return without_adapter(weights)

    def save(self, folder: Path, weights: dict[str, Tensor], base: FromPretrainedConfig, *, embeddings: bool) -> None:
        """Writes the adapter in peft's format, from a copy of the network's state dict.

        With `embeddings`, it includes those and the output layer, for a vocabulary that is no longer that of `base`.
        """
        import peft

        settings = copy.copy(self._wrapper.peft_config[_NAME])
        settings.base_model_name_or_path = base.pretrained  # peft would name this machine's copy
        settings.revision = base.revision
        settings.inference_mode = True
        settings.save_pretrained(str(folder))
        prefixed = {f"base_model.model.{name}": weight for name, weight in weights.items()}
        own = peft.get_peft_model_state_dict(self._wrapper, prefixed, save_embedding_layers=embeddings)
        untied = {name: weight.clone() for name, weight in own.items()}
        # `save_file` would let only the owner read it.
        (folder / "adapter_model.safetensors").write_bytes(safetensors.torch.save(untied, {"format": "pt"}))


def _layers_to_adapt(network: Any, modules: str) -> dict[str, nn.Module]:
    """Returns the linear layers that `model.lora.modules` names. As in peft, a name is the end of a layer's path."""
    output_layer = network.get_output_embeddings()
    layers: dict[str, nn.Module] = {
        path: layer
        for path, layer in network.named_modules()
        if isinstance(layer, nn.Linear | Conv1D) and layer is not output_layer
    }
    if modules == ALL_LINEAR:
        return layers
    chosen = set()
    for name in modules.split(","):
        matching = {path for path in layers if f".{path}".endswith(f".{name}")}
        if not matching:
            names = sorted({path.rpartition(".")[2] for path in layers})
            raise BadSpec("model.lora.modules", unknown("linear layer", name, [*names, ALL_LINEAR]))
        chosen |= matching
    return {path: layer for path, layer in layers.items() if path in chosen}


def without_adapter(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns a network's own weights, under the names that they have without an adapter."""
    added = f".lora_A.{_NAME}.weight", f".lora_B.{_NAME}.weight"
    return {name.replace(".base_layer.", "."): weight for name, weight in weights.items() if not name.endswith(added)}


def is_plain(module: Any) -> bool:
    """Tells whether a module is a layer of peft's that `project` computes: one adapter, active and not merged."""
    if not (type(module).__module__.startswith("peft.tuners.lora.") and type(module).__name__ == "Linear"):
        return False
    has_one = list(module.lora_A) == module.active_adapters == [_NAME]
    has_extras = module.lora_variant or module.lora_B[_NAME].bias is not None if has_one else False
    return has_one and not (has_extras or module.merged or module.disable_adapters)


def project(layer: Any, inputs: Tensor) -> Tensor:
    """Applies a linear layer with its adapter, if it has one, through the CPU's fast matmul and dropout.

    A fast path must call this. The `weight` of an adapted layer is the frozen one alone.
    """
    base = getattr(layer, "base_layer", layer)
    outputs = linear(inputs, base.weight.T if isinstance(base, Conv1D) else base.weight, base.bias)
    if base is layer:
        return outputs
    rate = getattr(layer.lora_dropout[_NAME], "p", 0) if layer.training else 0
    narrow = functional.linear(dropout(inputs, rate), layer.lora_A[_NAME].weight)
    up = layer.lora_B[_NAME].weight
    summed = torch.addmm(outputs.flatten(0, -2), narrow.flatten(0, -2), up.T, alpha=layer.scaling[_NAME])
    return summed if inputs.dim() == 2 else summed.view(outputs.shape)
