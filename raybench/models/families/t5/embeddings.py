"""Gives a pretrained network the embeddings of characters that were added to its tokenizer."""

import unicodedata
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raybench.models.contract import Ids

# A new row is a weighted sum of its relatives' mean row, and of noise with the matrix's own standard deviation.
_RELATIVES_WEIGHT = 0.8
_NOISE_WEIGHT = 0.4


@torch.no_grad()
def add_embeddings(network: Any, old_tokenizer: Any, new_tokenizer: Any, characters: str) -> None:
    """Sets each new character's row, in the embeddings and the output layer. Spare rows are used first."""
    known = old_tokenizer.get_vocab()
    new_ids = {
        character: new_tokenizer.convert_tokens_to_ids(character) for character in characters if character not in known
    }
    if not new_ids:
        return
    layers = [network.get_input_embeddings(), network.get_output_embeddings()]
    layers += [stack.get_input_embeddings() for stack in (network.get_encoder(), network.get_decoder())]
    matrices = list(dict.fromkeys(layer.weight for layer in layers))  # a tied matrix is here once
    _grow(network, matrices, max(new_ids.values()) + 1)
    if network.device.type == "meta":
        return

    deviations = [matrix[: len(known)].double().std(0).float() for matrix in matrices]
    for character, row in new_ids.items():
        relatives = _relatives(old_tokenizer, known, character)
        generator = torch.Generator().manual_seed(ord(character))
        noise = torch.randn(matrices[0].shape[1], generator=generator)
        for matrix, deviation in zip(matrices, deviations, strict=True):
            matrix[row] = _RELATIVES_WEIGHT * matrix[relatives].mean(0) + _NOISE_WEIGHT * deviation * noise


def _relatives(tokenizer: Any, known: dict[str, int], character: str) -> Ids:
    """Returns the tokens that a character starts from: what the model read in its place, and any letter like it.

    For "Ö" these are the unknown token and "ö". For "²" it is "2".
    """
    read_as = [known.get(piece, tokenizer.unk_token_id) for piece in tokenizer.tokenize(character) if piece != "▁"]
    base_letter = unicodedata.normalize("NFKD", character)[0]
    alike = [known[other] for other in (character.swapcase(), base_letter) if other in known]
    return [*read_as, *alike[:1]] or [tokenizer.unk_token_id]


def _grow(network: Any, matrices: list[Tensor], rows: int) -> None:
    """Lengthens the matrices in place. `resize_token_embeddings` would tie FLAN-T5's output layer, and so lose it."""
    missing = rows - len(matrices[0])
    if missing <= 0:
        return
    for matrix in matrices:
        matrix.data = functional.pad(matrix.data, (0, 0, 0, missing))
    for module in network.modules():
        if isinstance(module, nn.Embedding):
            module.num_embeddings = len(module.weight)
    output_layer = network.get_output_embeddings()
    output_layer.out_features = rows
    if output_layer.bias is not None:
        output_layer.bias.data = functional.pad(output_layer.bias.data, (0, missing))
    if hasattr(network, "final_logits_bias"):
        network.final_logits_bias = functional.pad(network.final_logits_bias, (0, missing))
    for config in (network.config, network.get_encoder().config, network.get_decoder().config):
        config.update({name: rows for name in ("vocab_size", "decoder_vocab_size") if hasattr(config, name)})
