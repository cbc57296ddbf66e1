"""T5's forward pass on a CPU, which uses the weights of the transformers model and spends no work on padding.

A batch is packed as (real tokens, width) throughout. Only attention needs to know the sentences, so it pads them
again, in groups of neighbouring sentences with similar lengths.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from raybench.fast_paths import require_close, self_check, with_gradients
from raybench.models.contract import Padded
from raybench.models.cpu.dropout import dropout, relu_dropout_
from raybench.models.cpu.output import output_loss
from raybench.models.from_pretrained import run_block
from raybench.models.lora import is_plain, project

_GROUP_CELLS = 2**15  # sentences × tokens², so that a group's attention weights stay in the cache


def supports(network: Any) -> bool:
    """Tells whether the network is transformers' own T5, with no layer hooked, or replaced but by a LoRA layer."""
    own = ("transformers.models.t5.", "transformers.activations", "torch.nn.")
    plain = all(type(module).__module__.startswith(own) or is_plain(module) for module in network.modules())
    biased = any(isinstance(module, nn.Linear) and module.bias is not None for module in network.modules())
    hooked = any(module._forward_hooks or module._forward_pre_hooks for module in network.modules())
    return type(network).__name__ == "T5ForConditionalGeneration" and plain and not biased and not hooked


class Group(NamedTuple):
    """Neighbouring sentences of one side, which attention pads to one length."""

    mask: Tensor  # (sentences, tokens of the longest)
    positions: Tensor  # of the real tokens, in the flattened mask

    @classmethod
    def of(cls, mask: Tensor) -> "Group":
        mask = mask[:, : int(mask.sum(1).max())]
        return cls(mask, mask.flatten().nonzero()[:, 0])

    @property
    def has_no_padding(self) -> bool:
        return len(self.positions) == self.mask.numel()

    def pad(self, tokens: Tensor, heads: int) -> Tensor:
        """Turns packed tokens, (real tokens, width), into (sentences, heads, tokens, head width)."""
        if not self.has_no_padding:
            tokens = tokens.new_zeros(self.mask.numel(), tokens.shape[1]).index_copy_(0, self.positions, tokens)
        return tokens.view(*self.mask.shape, heads, -1).transpose(1, 2)

    def unpad(self, padded: Tensor) -> Tensor:
        """Undoes `pad`."""
        tokens = padded.transpose(1, 2).reshape(self.mask.numel(), -1)
        return tokens if self.has_no_padding else tokens.index_select(0, self.positions)

    @property
    def padding_bias(self) -> Tensor:
        """What is added to the attention scores to hide the padding, as (sentences, 1, 1, tokens)."""
        return torch.zeros(self.mask.shape).masked_fill(~self.mask, -torch.inf)[:, None, None]


def groups_of(*masks: Tensor) -> list[list[Group]]:
    """Returns a list of groups for each mask. All the lists divide the sentences in the same way."""
    sizes = [0]
    longest = 0
    for length in torch.stack([mask.sum(1) for mask in masks]).amax(0).tolist():
        longest = max(longest, length)
        if sizes[-1] and (sizes[-1] + 1) * longest**2 > _GROUP_CELLS:
            sizes.append(0)
            longest = length
        sizes[-1] += 1
    return [[Group.of(part) for part in mask.split(sizes)] for mask in masks]


class _RmsNorm(torch.autograd.Function):
    """T5's layer norm. Autograd's version would save three copies of the input, and pass over it a dozen times."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = (torch.linalg.vector_norm(hidden, dim=1, keepdim=True).square() / hidden.shape[1] + epsilon).rsqrt()
        unit = hidden * scale
        ctx.save_for_backward(unit, scale, weight)
        normed: Tensor = unit * weight
        return normed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        unit, scale, weight = ctx.saved_tensors
        weighted = gradient * unit
        along = (weighted @ weight)[:, None] / len(weight)
        weight_gradient = weighted.sum(0) if ctx.needs_input_grad[1] else None
        return (gradient * weight).addcmul_(unit, along, value=-1).mul_(scale), weight_gradient, None


def norm(layer: Any, hidden: Tensor) -> Tensor:
    normed: Tensor = _RmsNorm.apply(hidden, layer.weight, layer.variance_epsilon)
    return normed


def _dropout_rate(module: Any) -> float:
    return float(module.dropout.p) if module.training else 0


def _with_dropout(module: Any, values: Tensor) -> Tensor:
    return dropout(values, _dropout_rate(module))


def feed_forward(layer: Any, hidden: Tensor) -> Tensor:
    """Applies a block's feed-forward layer, with its norm and residual connection, to (tokens, width)."""
    dense = layer.DenseReluDense
    normed = norm(layer.layer_norm, hidden)
    if not hasattr(dense, "wi"):  # it is gated, as in T5 1.1
        inner = _with_dropout(dense, dense.act(project(dense.wi_0, normed)) * project(dense.wi_1, normed))
    elif isinstance(dense.act, nn.ReLU):
        inner = relu_dropout_(project(dense.wi, normed), _dropout_rate(dense))
    else:
        inner = _with_dropout(dense, dense.act(project(dense.wi, normed)))
    return hidden + _with_dropout(layer, project(dense.wo, inner))


class _AttentionLayout(NamedTuple):
    """Says which keys each group of queries attends to, and what is added to its scores."""

    query_groups: Sequence[Group]
    key_groups: Sequence[Group]
    biases: Sequence[Tensor]


def _attend(layer: Any, hidden: Tensor, layout: _AttentionLayout, memory: Tensor | None = None) -> Tensor:
    """Applies self-attention, or cross-attention to `memory`, with its norm and residual connection."""
    attention = layer.SelfAttention if memory is None else layer.EncDecAttention
    normed = norm(layer.layer_norm, hidden)
    attended = normed if memory is None else memory
    dropout_rate = attention.dropout if attention.training else 0

    def projected(tokens: Tensor, projection: nn.Linear, groups: Sequence[Group]) -> list[Tensor]:
        parts = project(projection, tokens).split([len(group.positions) for group in groups])
        return [group.pad(part, attention.n_heads) for group, part in zip(groups, parts, strict=True)]

    queries = projected(normed, attention.q, layout.query_groups)
    keys = projected(attended, attention.k, layout.key_groups)
    values = projected(attended, attention.v, layout.key_groups)
    contexts = []
    for group, query, key, value, bias in zip(layout.query_groups, queries, keys, values, layout.biases, strict=True):
        weights = (query @ key.mT + bias).softmax(3)
        contexts.append(group.unpad(dropout(weights, dropout_rate) @ value))
    return hidden + _with_dropout(layer, project(attention.o, torch.cat(contexts)))


def position_bias(stack: Any, queries: int, keys: int) -> Tensor:
    """Returns a stack's relative position bias, as (1, heads, queries, keys)."""
    bias: Tensor = stack.block[0].layer[0].SelfAttention.compute_bias(queries, keys).contiguous()
    return bias


def _self_attention_layout(stack: Any, groups: Sequence[Group]) -> _AttentionLayout:
    length = max(group.mask.shape[1] for group in groups)
    bias = position_bias(stack, length, length)
    if stack.is_decoder:
        bias = bias + torch.full((length, length), -torch.inf).triu(1)
    biases = [bias[..., : group.mask.shape[1], : group.mask.shape[1]] for group in groups]
    for index, group in enumerate(groups):
        if not group.has_no_padding:
            biases[index] = biases[index] + group.padding_bias
    return _AttentionLayout(groups, groups, biases)


def _embedded(network: Any, stack: Any, tokens: Padded) -> Tensor:
    weight = stack.embed_tokens.weight
    # A tied matrix already gets a dense gradient from the output layer, to which a sparse one is cheap to add.
    tied = weight is network.lm_head.weight
    return _with_dropout(stack, functional.embedding(tokens.ids[tokens.mask], weight, sparse=tied))


def _encoder_block(block: Any, hidden: Tensor, layout: _AttentionLayout) -> Tensor:
    return feed_forward(block.layer[1], _attend(block.layer[0], hidden, layout))


def _decoder_block(
    block: Any, hidden: Tensor, layout: _AttentionLayout, memory: Tensor, cross_layout: _AttentionLayout
) -> Tensor:
    hidden = _attend(block.layer[0], hidden, layout)
    hidden = _attend(block.layer[1], hidden, cross_layout, memory)
    return feed_forward(block.layer[2], hidden)


def encode(network: Any, source: Padded, groups: Sequence[Group]) -> Tensor:
    """Runs the encoder, and returns (real source tokens, width)."""
    stack = network.encoder
    hidden = _embedded(network, stack, source)
    layout = _self_attention_layout(stack, groups)
    for block in stack.block:
        hidden = run_block(_encoder_block, block, hidden, layout)
    return _with_dropout(stack, norm(stack.final_layer_norm, hidden))


def final_hidden(network: Any, hidden: Tensor) -> Tensor:
    """Turns the output of the decoder's last block into the input of the output layer."""
    hidden = _with_dropout(network.decoder, norm(network.decoder.final_layer_norm, hidden))
    return hidden * network.model_dim**-0.5 if network.config.scale_decoder_outputs else hidden


def loss(network: Any, source: Padded, previous: Tensor, target: Padded, smoothing: float) -> Tensor:
    """Returns the summed cross-entropy. `previous` holds the decoder's input ids, in the target's shape."""
    source_groups, target_groups = groups_of(source.mask, target.mask)
    memory = encode(network, source, source_groups)
    stack = network.decoder
    hidden = _embedded(network, stack, Padded(previous, target.mask))
    layout = _self_attention_layout(stack, target_groups)
    cross_layout = _AttentionLayout(target_groups, source_groups, [group.padding_bias for group in source_groups])
    for block in stack.block:
        hidden = run_block(_decoder_block, block, hidden, layout, memory, cross_layout)
    return output_loss(final_hidden(network, hidden), network.lm_head.weight, target.ids[target.mask], smoothing)


def tiny_networks() -> list[Any]:
    """Returns a tiny random T5 of the original kind and one of version 1.1, without dropout, for the self-checks."""
    sizes: dict[str, Any] = {"vocab_size": 12, "d_model": 8, "d_kv": 3, "num_heads": 2, "d_ff": 10, "num_layers": 2}
    original = transformers.T5Config(**sizes)
    version_1_1: dict[str, Any] = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
    gated = transformers.T5Config(**sizes, **version_1_1)
    return [transformers.T5ForConditionalGeneration(config).eval() for config in (original, gated)]


def tiny_batch() -> Padded:
    """Returns two sentences of different lengths for `tiny_networks`."""
    return Padded.of([[2, 3, 4, 5, 1], [6, 7, 1]], torch.device("cpu"))


@self_check("T5's loss on a CPU")
def loss_works() -> None:
    source = tiny_batch()
    target = Padded(source.ids.flip(0), source.mask.flip(0))
    previous = functional.pad(target.ids[:, :-1], (1, 0))
    for network in tiny_networks():
        logits = network(source.ids, source.mask.long(), decoder_input_ids=previous, use_cache=False).logits
        plain = functional.cross_entropy(
            logits[target.mask], target.ids[target.mask], reduction="sum", label_smoothing=0.1
        )
        fast = loss(network, source, previous, target, smoothing=0.1)
        require_close(with_gradients(fast, network.parameters()), with_gradients(plain, network.parameters()))
