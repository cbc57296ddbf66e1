"""Opens a causal model's network and tokenizer, from a folder or the hub."""

from datetime import datetime
from typing import Any

import torch
import transformers
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM
from transformers.activations import NewGELUActivation

from raybench import pretrained
from raybench.errors import BadSpec
from raybench.models.families.causal.config import CausalConfig
from raybench.models.from_pretrained import load_errors_explained, load_in_fp32

_DROPOUTS = (
    *("dropout", "attention_dropout", "activation_dropout", "hidden_dropout", "residual_dropout", "embedding_dropout"),
    *("attn_pdrop", "resid_pdrop", "embd_pdrop", "embed_dropout", "resid_dropout"),
)
_DATE = datetime(2024, 7, 26)


def open_pretrained(spec: CausalConfig, where: str, *, weights: bool) -> tuple[Any, Any]:
    """Returns the network and the tokenizer. Without `weights`, the network has only their shapes."""
    transformers.logging.disable_progress_bar()
    with load_errors_explained(where, example="distilbert/distilgpt2"):
        config = pretrained.load_config(where)
        if config.is_encoder_decoder:
            raise BadSpec("model.family", f"{where} is an encoder-decoder model. Remove `family: causal`.")
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise BadSpec("model.pretrained", f"{where} is a {config.model_type} model, not a causal language model.")
        if spec.dropout is not None:
            text_config = config.get_text_config()
            text_config.update({name: spec.dropout for name in _DROPOUTS if hasattr(text_config, name)})
        tokenizer = pretrained.load_tokenizer(where)
        _pin_date(tokenizer)
        if not weights:
            with torch.device("meta"):
                return AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False), tokenizer
        network = load_in_fp32(AutoModelForCausalLM, where, config)
    _fuse_activations(network)
    return network, tokenizer


def _pin_date(tokenizer: Any) -> None:
    """Makes a chat template that writes today's date always write the same, so that no result depends on its day."""
    template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
    fields = "".join(f" | replace('%{code}', '{_DATE.strftime(f'%{code}')}')" for code in "aAbBdHmMSyY")
    macro = "{% macro strftime_now(format) %}{{ format" + fields + " }}{% endmacro %}\n"
    if "strftime_now" in template and not template.startswith(macro):
        tokenizer.chat_template = macro + template


def _fuse_activations(network: Any) -> None:
    """Replaces GPT-2's GELU with torch's own, which is the same formula in one pass over the values."""
    for name, module in list(network.named_modules()):
        if isinstance(module, NewGELUActivation):
            network.set_submodule(name, nn.GELU(approximate="tanh"))
