"""The base class of models that fine-tune a network of transformers, whole or through a LoRA adapter."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from raybench import pretrained
from raybench.digests import digest
from raybench.errors import BadSpec, first_line
from raybench.models import lora
from raybench.models.config import FromPretrainedConfig, ModelConfig
from raybench.models.contract import Seq2Seq
from raybench.models.own import OwnConfig

ADAPTER_FOLDER = "adapter"  # within a saved model's. Beside the merged weights, transformers would apply it twice
# The model types whose training pass, for given shapes, is always the same operations.
REPLAYABLE = (
    *("t5", "mt5", "umt5", "bart", "mbart", "marian", "pegasus", "m2m_100"),
    *("gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3_text", "granite", "smollm3"),
)


class FromPretrained(Seq2Seq):
    """Resets, fingerprints and saves the weights of `network`, which a subclass sets.

    The subclass's `save` calls `save_network`. It needn't know of `model.lora`, except that a fast path must apply
    linear layers by `lora.project`. The registry adds the adapter after `create`, and a saved model has it merged.
    """

    config: FromPretrainedConfig
    network: Any

    adapter: lora.Adapter | None = None
    has_new_embeddings = False  # set by a subclass that adds tokens. A saved adapter then includes the embeddings
    pretrained_fingerprint = ""  # set by a subclass that changes the weights, before it does so
    _initial_weights: list[Tensor] | None = None

    def finish(self) -> None:
        if self.config.lora:
            self.adapter = lora.Adapter(self.network, self.config.lora)

    def switch_to(self, config: ModelConfig) -> bool:
        """Exchanges the adapter, if that is all that differs. The frozen weights stay where they are."""
        if not (self.adapter and isinstance(config, FromPretrainedConfig) and config.lora):
            return False
        if config.model_copy(update={"lora": self.config.lora}) != self.config:
            return False
        self.set_gradient_checkpointing(False)  # or peft would hook the embeddings
        self.adapter.remove()
        self.config = config
        self.finish()
        return True

    @torch.no_grad()
    def reset(self, seed: int) -> None:
        """Draws an adapter's weights from the seed. Without one, it restores the pretrained weights."""
        if self.adapter:
            self.adapter.reset(seed)
            return
        if self._initial_weights is None:
            self._initial_weights = [parameter.to("cpu", copy=True) for parameter in self.parameters()]
        # They are copied the first time too, so that a device that compiles sees the same program in every trial.
        for parameter, initial in zip(self.parameters(), self._initial_weights, strict=True):
            parameter.copy_(initial)

    def restored_weights(self) -> list[Tensor]:
        return [] if self.adapter else list(self.parameters())

    def adapted_weights(self) -> list[Tensor]:
        return self.adapter.frozen_weights() if self.adapter else []

    def set_gradient_checkpointing(self, enabled: bool) -> bool:
        network = self.network
        if enabled and network.supports_gradient_checkpointing and not network.is_activation_checkpointing:
            network.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": False})
            network.disable_input_require_grads()  # hooks that only the reentrant kind needs
        elif not enabled and network.is_activation_checkpointing:
            network.activation_checkpointing_disable()
        return bool(network.is_activation_checkpointing)

    def why_not_replayed(self) -> str | None:
        config = self.network.config
        if isinstance(self.config, OwnConfig):
            return super().why_not_replayed()
        if config.model_type not in REPLAYABLE or not type(self.network).__module__.startswith("transformers."):
            return f"raybench doesn't know whether a {config.model_type} model does the same at each step"
        if any(getattr(config, f"{side}layerdrop", 0) for side in ("", "encoder_", "decoder_")):
            return "the model draws on the host which layers to drop"
        if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
            return "the model's rotary positions depend on the text's length"
        if self.network.is_activation_checkpointing:
            return "gradient checkpointing is on"
        return None

    def fingerprint(self) -> str:
        return self.pretrained_fingerprint or weights_fingerprint(self.network)

    @property
    def output_weight(self) -> Tensor:
        weight: Tensor = self.network.get_output_embeddings().weight
        return weight

    def save_network(self, folder: Path) -> None:
        """Writes the network for plain transformers, with any adapter merged into its weights."""
        weights = self._weights_on_host()
        self.network.save_pretrained(folder, state_dict=self.adapter.merged(weights) if self.adapter else weights)

    def save_adapter(self, folder: Path, config: ModelConfig) -> None:
        if self.adapter:
            assert isinstance(config, FromPretrainedConfig)
            weights = self._weights_on_host()
            self.adapter.save(folder / ADAPTER_FOLDER, weights, config, embeddings=self.has_new_embeddings)

    def _weights_on_host(self) -> dict[str, Tensor]:
        # The library knows tied weights by their memory, so they must share it on the host too.
        weights = self.network.state_dict(keep_vars=True)
        on_host = {tensor: tensor.detach().cpu() for tensor in set(weights.values())}
        return {name: on_host[tensor] for name, tensor in weights.items()}


@contextmanager
def load_errors_explained(where: str, example: str) -> Iterator[None]:
    """Turns a failure to open the model at `where` into a refusal of `model.pretrained`."""
    try:
        yield
    except pretrained.UnusableModel as error:
        raise BadSpec("model.pretrained", str(error)) from None
    except (OSError, ValueError) as error:
        raise BadSpec(
            "model.pretrained",
            f"can't load {where!r}. Give a Hugging Face model's name, such as {example}, or its folder. "
            f"({first_line(error)})",
        ) from None


def load_in_fp32(auto_class: Any, where: str, config: Any) -> Any:
    """Loads a network. Any weight that its checkpoint lacks is drawn alike on every worker."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return pretrained.load_network(auto_class, where, config=config, dtype=torch.float32)


def run_block(function: Callable[..., Tensor], block: Any, *inputs: Any) -> Tensor:
    """Calls a fast path's function for one of the network's blocks, with gradient checkpointing if that is on."""
    if not (getattr(block, "gradient_checkpointing", False) and torch.is_grad_enabled()):
        return function(block, *inputs)
    outputs: Tensor = checkpoint(function, block, *inputs, use_reentrant=False)
    return outputs


def weights_fingerprint(network: Any) -> str:
    """Returns a digest of a network's own weights, which an adapter doesn't change."""
    sha = hashlib.sha256()
    for _, parameter in sorted(lora.without_adapter(dict(network.named_parameters())).items()):
        sha.update(parameter.detach().cpu().contiguous().numpy().data)
    return sha.hexdigest()[:16]


def tokenizer_fingerprint(tokenizer: Any) -> str:
    """Returns a digest of a tokenizer's vocabulary and rules, which doesn't depend on where its files are."""
    if tokenizer.is_fast:
        parts = json.loads(tokenizer.backend_tokenizer.to_str())
        rules = [parts[name] for name in ("model", "normalizer", "pre_tokenizer", "decoder")]
    else:
        models = [value for name, value in sorted(vars(tokenizer).items()) if name.startswith(("spm_", "sp_model"))]
        protos = [model.serialized_model_proto() for model in models if hasattr(model, "serialized_model_proto")]
        rules = [hashlib.sha256(proto).hexdigest() for proto in protos]
    settings = [type(tokenizer).__name__, tokenizer.all_special_tokens, tokenizer.clean_up_tokenization_spaces]
    return digest(transformers.__version__, rules, tokenizer.get_vocab(), settings)
