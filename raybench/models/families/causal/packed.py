"""A causal network's loss on a CPU, which runs the library's own code and spends no work on padding.

A micro-batch is packed into one row. While the network runs, `_Kernels` replaces a few of torch's functions: attention
stays within each example, and matmuls and dropout take the faster versions of `raybench.models.cpu`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from raybench.models import lora
from raybench.models.cpu.dropout import dropout, gain
from raybench.models.cpu.linear import linear
from raybench.models.cpu.matmul import uses_onednn

# Given a mask of four dimensions, the library builds none, and hands this one to attention.
_NO_MASK = torch.ones(1, 1, 1, 1, dtype=torch.bool)


class FastMatmuls(TorchFunctionMode):
    """Within this mode, `nn.Linear` and GPT-2's `Conv1D` multiply through `linear`."""

    def __init__(self) -> None:
        super().__init__()
        self._transposed: dict[Tensor, Tensor] = {}  # in a loop, `linear` knows a weight by its identity

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.linear and not kwargs and isinstance(args[1], nn.Parameter):
            return linear(*args)
        if function is torch.addmm and not kwargs and isinstance(args[2], nn.Parameter):
            bias, inputs, weight = args
            if uses_onednn(inputs, weight):
                return linear(inputs, self._transposed.setdefault(weight, weight.T), bias)
        return function(*args, **(kwargs or {}))


class _Kernels(FastMatmuls):
    def __init__(self, lengths: list[int]) -> None:
        super().__init__()
        self._lengths = lengths

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is functional.scaled_dot_product_attention:
            return self._attend(*args, **kwargs)
        if function is functional.dropout and kwargs["training"]:
            return dropout(args[0], kwargs["p"])
        return super().__torch_function__(function, types, args, kwargs)

    def _attend(
        self, *projections: Tensor, attn_mask: Tensor, dropout_p: float, scale: float | None, is_causal: bool
    ) -> Tensor:
        """Takes queries, keys and values of (1, heads, packed tokens, head width), and attends within each example."""
        if attn_mask is not _NO_MASK:
            raise ValueError("its attention has a mask or a bias of its own")
        examples = zip(*(tensor.transpose(1, 2).split(self._lengths, 1) for tensor in projections), strict=True)
        contexts = []
        for example in examples:
            queries, keys, values = (tensor.transpose(1, 2) for tensor in example)
            contexts.append(_causal_attention(queries, keys, values, dropout_p, scale).transpose(1, 2))
        return torch.cat(contexts, 1).transpose(1, 2)


def _causal_attention(queries: Tensor, keys: Tensor, values: Tensor, rate: float, scale: float | None) -> Tensor:
    if not rate:
        return functional.scaled_dot_product_attention(queries, keys, values, is_causal=True, scale=scale)
    scale = queries.shape[3] ** -0.5 if scale is None else scale
    contexts: Tensor = _AttentionWithDropout.apply(queries[0], keys[0], values[0], rate, scale)
    return contexts[None]


class _AttentionWithDropout(torch.autograd.Function):
    """Causal attention on (heads, tokens, head width). torch's fused kernel has no dropout on a CPU.

    Autograd would save the weights, the mask and their product. This saves the weights, negated where they are dropped.
    """

    @staticmethod
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, rate: float, scale: float) -> Tensor:
        future = torch.full((queries.shape[1],) * 2, -torch.inf).triu(1)
        weights = torch.baddbmm(future, queries, keys.mT, alpha=scale).softmax(2)
        kept = dropout(weights, rate)
        contexts = kept @ values
        ctx.scale = scale
        ctx.save_for_backward(queries, keys, values, contexts, weights.copysign_(kept.sign().sub_(0.5)))
        ctx.gain = gain(rate)
        return contexts

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        queries, keys, values, contexts, signed = ctx.saved_tensors
        kept = signed.relu()
        amplified = gradient * ctx.gain
        along = (gradient * contexts).sum(2, keepdim=True)
        scores_gradient = (amplified @ values.mT).mul_(kept).addcmul_(signed.abs(), along, value=-1)
        scaled = scores_gradient.mul_(ctx.scale)
        return scaled @ keys, scaled.mT @ queries, kept.mT @ amplified, None, None


@contextmanager
def _last_mlp_only_at(network: Any, positions: Tensor, length: int) -> Iterator[None]:
    """Spares the last layer's feed-forward block the other positions, where nothing would read its output."""
    depth = network.config.get_text_config().num_hidden_layers
    blocks = [module for name, module in network.named_modules() if name.endswith(f".{depth - 1}.mlp")]
    if len(blocks) != 1 or not type(blocks[0]).__name__.endswith("MLP"):
        yield
        return

    def select(block: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(tensor.index_select(1, positions) for tensor in inputs)

    def restore(block: nn.Module, inputs: Any, output: Tensor) -> Tensor:
        return output.new_zeros(1, length, output.shape[2]).index_copy_(1, positions, output)

    with blocks[0].register_forward_pre_hook(select), blocks[0].register_forward_hook(restore):
        yield


@contextmanager
def _fused_adapters(network: Any) -> Iterator[None]:
    """Adds each adapter's output within its matmul. peft would make two more tensors of that size."""
    layers = [module for module in network.modules() if lora.is_plain(module)]
    for layer in layers:
        layer.forward = partial(lora.project, layer)
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


@contextmanager
def packing(network: Any, lengths: list[int], places: Tensor) -> Iterator[Tensor]:
    """Lets the network run on one row that holds examples of these lengths, and yields the mask to give it.

    Its output is right only at `places` in that row.
    """
    with _last_mlp_only_at(network, places, sum(lengths)), _fused_adapters(network), _Kernels(lengths):
        yield _NO_MASK
