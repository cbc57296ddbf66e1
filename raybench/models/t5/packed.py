"""T5's forward pass on a CPU, from the library's own weights, with no work spent on padding.

A batch is (real tokens, width) throughout. Only attention sees sentences, in runs of like length.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from raybench.models.contract import Padded
from raybench.models.cpu.dropout import dropout, relu_dropout_
from raybench.models.cpu.linear import linear
from raybench.models.cpu.output import output_loss

_RUN_CELLS = 2**15  # sentences × tokens², so that a run's attention weights stay in the cache


def knows(network: Any) -> bool:
    """Whether it is the library's own T5, with no layer replaced or hooked."""
    own = ("transformers.models.t5.", "transformers.activations", "torch.nn.")
    plain = all(type(module).__module__.startswith(own) for module in network.modules())
    biased = any(isinstance(module, nn.Linear) and module.bias is not None for module in network.modules())
    hooked = any(module._forward_hooks or module._forward_pre_hooks for module in network.modules())
    return type(network).__name__ == "T5ForConditionalGeneration" and plain and not biased and not hooked


class Run(NamedTuple):
    """Some neighbouring sentences of one side."""

    mask: Tensor  # (sentences, tokens of the longest)
    places: Tensor  # of the real tokens, in the flattened mask

    @classmethod
    def of(cls, mask: Tensor) -> "Run":
        mask = mask[:, : int(mask.sum(1).max())]
        return cls(mask, mask.flatten().nonzero()[:, 0])

    @property
    def full(self) -> bool:
        return len(self.places) == self.mask.numel()

    def spread(self, tokens: Tensor, heads: int) -> Tensor:
        """To (sentences, heads, tokens, width of a head)."""
        if not self.full:
            tokens = tokens.new_zeros(self.mask.numel(), tokens.shape[1]).index_copy_(0, self.places, tokens)
        return tokens.view(*self.mask.shape, heads, -1).transpose(1, 2)

    def gather(self, spread: Tensor) -> Tensor:
        tokens = spread.transpose(1, 2).reshape(self.mask.numel(), -1)
        return tokens if self.full else tokens.index_select(0, self.places)

    @property
    def hiding(self) -> Tensor:
        """Added to attention's scores, it hides the padding."""
        return torch.zeros(self.mask.shape).masked_fill(~self.mask, -torch.inf)[:, None, None]


def runs_of(*masks: Tensor) -> list[list[Run]]:
    """For each side. A run has the same sentences on all of them."""
    sizes, longest = [0], 0
    for length in torch.stack([mask.sum(1) for mask in masks]).amax(0).tolist():
        longest = max(longest, length)
        if sizes[-1] and (sizes[-1] + 1) * longest**2 > _RUN_CELLS:
            sizes.append(0)
            longest = length
        sizes[-1] += 1
    return [[Run.of(part) for part in mask.split(sizes)] for mask in masks]


class _Norm(torch.autograd.Function):
    """Autograd would keep three copies of the input, and pass over it a dozen times."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        scale = (torch.linalg.vector_norm(hidden, dim=1, keepdim=True).square() / hidden.shape[1] + epsilon).rsqrt()
        ctx.save_for_backward(unit := hidden * scale, scale, weight)
        normed: Tensor = unit * weight
        return normed

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        unit, scale, weight = ctx.saved_tensors
        both = gradient * unit
        along = (both @ weight)[:, None] / len(weight)
        return (gradient * weight).addcmul_(unit, along, value=-1).mul_(scale), both.sum(0), None


def norm(layer: Any, hidden: Tensor) -> Tensor:
    normed: Tensor = _Norm.apply(hidden, layer.weight, layer.variance_epsilon)
    return normed


def _rate(owner: Any) -> float:
    return float(owner.dropout.p) if owner.training else 0


def _dropped(owner: Any, values: Tensor) -> Tensor:
    return dropout(values, _rate(owner))


def feed_forward(layer: Any, hidden: Tensor) -> Tensor:
    dense, normed = layer.DenseReluDense, norm(layer.layer_norm, hidden)
    if not hasattr(dense, "wi"):
        inner = _dropped(dense, dense.act(linear(normed, dense.wi_0.weight)) * linear(normed, dense.wi_1.weight))
    elif isinstance(dense.act, nn.ReLU):
        inner = relu_dropout_(linear(normed, dense.wi.weight), _rate(dense))
    else:
        inner = _dropped(dense, dense.act(linear(normed, dense.wi.weight)))
    return hidden + _dropped(layer, linear(inner, dense.wo.weight))


class _Looks(NamedTuple):
    """Which tokens attend to which, and with what added to the scores, run by run."""

    askers: Sequence[Run]
    asked: Sequence[Run]
    biases: Sequence[Tensor]


def _attend(layer: Any, hidden: Tensor, looks: _Looks, memory: Tensor | None = None) -> Tensor:
    attention = layer.SelfAttention if memory is None else layer.EncDecAttention
    normed, heads = norm(layer.layer_norm, hidden), attention.n_heads

    def projected(tokens: Tensor, projection: nn.Linear, runs: Sequence[Run]) -> list[Tensor]:
        parts = linear(tokens, projection.weight).split([len(run.places) for run in runs])
        return [run.spread(part, heads) for run, part in zip(runs, parts, strict=True)]

    queries = projected(normed, attention.q, looks.askers)
    keys, values = (projected(normed if memory is None else memory, p, looks.asked) for p in (attention.k, attention.v))
    contexts = []
    for run, query, key, value, bias in zip(looks.askers, queries, keys, values, looks.biases, strict=True):
        weights = (query @ key.mT + bias).softmax(3)
        contexts.append(run.gather(dropout(weights, attention.dropout if attention.training else 0) @ value))
    return hidden + _dropped(layer, linear(torch.cat(contexts), attention.o.weight))


def position_bias(stack: Any, queries: int, keys: int) -> Tensor:
    """(1, heads, queries, keys)."""
    bias: Tensor = stack.block[0].layer[0].SelfAttention.compute_bias(queries, keys).contiguous()
    return bias


def _at_themselves(stack: Any, runs: Sequence[Run]) -> _Looks:
    length = max(run.mask.shape[1] for run in runs)
    bias = position_bias(stack, length, length)
    if stack.is_decoder:
        bias = bias + torch.full((length, length), -torch.inf).triu(1)
    biases = [bias[..., : run.mask.shape[1], : run.mask.shape[1]] for run in runs]
    return _Looks(runs, runs, [own if run.full else own + run.hiding for run, own in zip(runs, biases, strict=True)])


def _embedded(network: Any, stack: Any, tokens: Padded) -> Tensor:
    weight = stack.embed_tokens.weight
    # The output layer's gradient is dense. If this is the same matrix, a few rows are added to that.
    tied = weight is network.lm_head.weight
    return _dropped(stack, functional.embedding(tokens.ids[tokens.mask], weight, sparse=tied))


def encode(network: Any, source: Padded, runs: Sequence[Run]) -> Tensor:
    stack = network.encoder
    hidden, looks = _embedded(network, stack, source), _at_themselves(stack, runs)
    for block in stack.block:
        hidden = feed_forward(block.layer[1], _attend(block.layer[0], hidden, looks))
    return _dropped(stack, norm(stack.final_layer_norm, hidden))


def outputs(network: Any, hidden: Tensor) -> Tensor:
    """From the decoder's last block to what the output layer reads."""
    hidden = _dropped(network.decoder, norm(network.decoder.final_layer_norm, hidden))
    return hidden * network.model_dim**-0.5 if network.config.scale_decoder_outputs else hidden


def loss(network: Any, source: Padded, previous: Tensor, target: Padded, smoothing: float) -> Tensor:
    """`previous` has the token before each of the target's."""
    source_runs, target_runs = runs_of(source.mask, target.mask)
    memory, stack = encode(network, source, source_runs), network.decoder
    hidden, looks = _embedded(network, stack, Padded(previous, target.mask)), _at_themselves(stack, target_runs)
    across = _Looks(target_runs, source_runs, [run.hiding for run in source_runs])
    for block in stack.block:
        hidden = _attend(block.layer[1], _attend(block.layer[0], hidden, looks), across, memory)
        hidden = feed_forward(block.layer[2], hidden)
    return output_loss(outputs(network, hidden), network.lm_head.weight, target.ids[target.mask], smoothing)
