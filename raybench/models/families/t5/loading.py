"""Opens a Hugging Face model's network and tokenizer, from a folder or the hub."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForSeq2SeqLM

from raybench import pretrained
from raybench.errors import BadSpec
from raybench.models.families.t5.config import HuggingFaceConfig
from raybench.models.from_pretrained import load_errors_explained, load_in_fp32

_DROPOUTS = ("dropout_rate", "dropout", "attention_dropout", "activation_dropout")


def open_pretrained(spec: HuggingFaceConfig, where: str, *, weights: bool) -> tuple[Any, Any]:
    """Returns the network and the tokenizer. Without `weights`, the network has only their shapes."""
    transformers.logging.disable_progress_bar()
    with load_errors_explained(where, example="google-t5/t5-small"):
        folder = pretrained.check(where)
        config = pretrained.load_config(where)
        if not config.is_encoder_decoder:
            problem = f"{where} is a {config.model_type} model, not an encoder-decoder one."
            raise BadSpec("model.pretrained", f"{problem} For a decoder-only one, set model.family: causal.")
        if spec.dropout is not None:
            config.update({name: spec.dropout for name in _DROPOUTS if hasattr(config, name)})
        tokenizer = pretrained.load_tokenizer(where)
        if not weights:
            return _network_without_weights(config, folder), tokenizer
        return load_in_fp32(AutoModelForSeq2SeqLM, where, config), tokenizer


def _network_without_weights(config: Any, folder: Path) -> Any:
    """Builds the network on the meta device, where it has shapes and takes no memory."""
    with torch.device("meta"):
        network = AutoModelForSeq2SeqLM.from_config(config, trust_remote_code=False)
    # The library ties every T5's output layer to its embeddings, and unties it only when it reads the weights.
    stated, _ = config.get_config_dict(folder)
    if stated.get("tie_word_embeddings") is False or stated.get("scale_decoder_outputs") is False:
        output_layer = network.get_output_embeddings()
        output_layer.weight = torch.nn.Parameter(torch.empty_like(output_layer.weight))
    return network
