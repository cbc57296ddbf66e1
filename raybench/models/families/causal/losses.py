"""A causal network's logits and loss on the target, for which the output layer sees only the target's positions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from raybench.models.contract import Packed, PackedBatch, Padded, cross_entropy
from raybench.models.cpu.output import output_loss
from raybench.models.families.causal.packed import packing


def takes_masks(network: Any, tokens: int) -> bool:
    """Tells whether, in a text of this length, positions meet only in torch's attention, causal or in a window."""
    config = network.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    return (
        network.is_backend_compatible()
        and config._attn_implementation == "sdpa"
        and kinds <= {"full_attention", "sliding_attention", "chunked_attention"}
        and tokens <= (getattr(config, "attention_chunk_size", None) or tokens)
    )


def attends_to_all_before(network: Any, tokens: int) -> bool:
    """Tells whether, in a text of this length, positions meet only in torch's attention, with a plain causal mask."""
    window = getattr(network.config.get_text_config(), "sliding_window", None)
    return takes_masks(network, tokens) and tokens <= (window or tokens)


def _joined(source: Padded, previous: Tensor) -> Tensor:
    """Returns each prompt followed at once by `previous` less its first token, and then by padding."""
    lengths = source.mask.sum(1, keepdim=True)
    both = torch.cat([source.ids, previous[:, 1:]], dim=1)
    columns = torch.arange(both.shape[1], device=both.device)
    skipping_padding = (columns + source.ids.shape[1] - lengths).clamp(max=both.shape[1] - 1)
    return both.gather(1, torch.where(columns < lengths, columns, skipping_padding))


def _logits(network: Any, inputs: dict[str, Any], select: Callable[[Tensor], Tensor]) -> Tensor:
    """Runs the network, whose output layer gets what `select` makes of its input. Any scaling or capping follows."""
    with network.get_output_embeddings().register_forward_pre_hook(lambda _, hidden: (select(hidden[0]),)):
        logits: Tensor = network(**inputs, use_cache=False).logits
    return logits


def target_logits(network: Any, source: Padded, previous: Tensor) -> Tensor:
    """Returns (sentences, target tokens, vocabulary), on any device, in shapes that depend on no tensor's values."""
    ids = _joined(source, previous)
    inputs = {"input_ids": ids}  # the padding needs no mask, since it comes last
    columns = torch.arange(ids.shape[1], device=ids.device)
    if not ids.is_cpu and attends_to_all_before(network, len(columns)):
        # Without a whole mask, the library waits for the device to learn which one it should make.
        inputs["attention_mask"] = (columns <= columns[:, None])[None, None]
    else:
        inputs["attention_mask"] = torch.ones_like(ids)
    places = source.mask.sum(1, keepdim=True) - 1 + columns[: previous.shape[1]]
    return _logits_at(network, inputs, places)


def _logits_at(network: Any, inputs: dict[str, Any], places: Tensor) -> Tensor:
    return _logits(network, inputs, lambda hidden: hidden.gather(1, places[..., None].expand(-1, -1, hidden.shape[2])))


def shared_row_logits(network: Any, batch: PackedBatch) -> Tensor:
    """Returns (rows, target tokens, vocabulary), in shapes that depend on no tensor's values.

    The network reads a row's prompts and then its targets. The positions and the mask join each target to its prompt.
    """
    source, target, _ = batch
    prompts, targets = source.segments[:, None, :], target.segments[:, :, None]
    prompt_lengths = ((prompts == targets) & (prompts > 0)).sum(2)
    prompt_ends = ((prompts <= targets) & (prompts > 0)).sum(2)
    continued = target._replace(positions=target.positions + prompt_lengths)
    row = Packed(*(torch.cat(sides, dim=1) for sides in zip(source, continued, strict=True)))
    columns = source.ids.shape[1] + torch.arange(target.ids.shape[1], device=target.ids.device)
    places = (torch.where(target.positions == 0, prompt_ends, columns) - 1).clamp(min=0)
    inputs = {"input_ids": row.ids, "position_ids": row.positions, "attention_mask": _masks(network, row)}
    return _logits_at(network, inputs, places)


def _masks(network: Any, row: Packed) -> Tensor | dict[str, Tensor]:
    """Returns the attention mask, or one for each kind of layer if only some have a sliding window."""
    config = network.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    kinds = sorted(set(getattr(config, "layer_types", None) or ["sliding_attention"]))
    masks = {kind: row.causal_attention(window if kind == "sliding_attention" else None) for kind in kinds}
    return masks if len(kinds) > 1 else masks[kinds[0]]


def packed_loss(network: Any, source: Padded, target: Padded, smoothing: float, *, fused: bool) -> Tensor:
    """Returns the summed cross-entropy, on a CPU. `fused` needs logits that are the output layer's product as it is."""
    ids = torch.cat([source.ids, target.ids], dim=1)
    real = torch.cat([source.mask, target.mask], dim=1)
    is_target = torch.cat([torch.zeros_like(source.mask), target.mask], dim=1)
    lengths = real.sum(1)
    positions = (real.cumsum(1) - 1)[real]
    is_read = positions < (lengths - 1).repeat_interleave(lengths)  # an example's last token predicts nothing
    places = is_target[real].roll(-1)[is_read].nonzero()[:, 0]
    labels = target.ids[target.mask]
    selected = []

    def select(hidden: Tensor) -> Tensor:
        selected.append(hidden.index_select(1, places))
        return selected[0][:, :0] if fused else selected[0]

    with packing(network, (lengths - 1).tolist(), places) as mask:
        inputs = {"input_ids": ids[real][is_read][None], "position_ids": positions[is_read][None]}
        logits = _logits(network, inputs | {"attention_mask": mask}, select)
    if fused:
        return output_loss(selected[0][0], network.get_output_embeddings().weight, labels, smoothing)
    return cross_entropy(logits[0], labels, smoothing)
