"""Works around operations that optimizers and models use and torch-xla handles badly."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class OpWorkarounds(TorchFunctionMode):
    """Within this mode, `addmm` and `index_select` are computed in equivalent ways that suit torch-xla."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.addmm and len(args) == 3 and "out" not in kwargs:
            # Muon scales the terms, for which torch-xla falls back to the CPU.
            term, left, right = (tensor.float() for tensor in args)  # so that the sum is rounded once
            return (kwargs.get("beta", 1) * term + kwargs.get("alpha", 1) * (left @ right)).to(args[0].dtype)
        if function in (torch.index_select, Tensor.index_select) and len(args) == 3:
            # SOAP's indices come straight from a sort, on which torch-xla aborts the process.
            return function(args[0], args[1], args[2] + 0, **kwargs)
        return function(*args, **kwargs)


def _attention_in_one_type(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    attention = torch.ops.aten.scaled_dot_product_attention.default
    return attention.decompose(query.to(value.dtype), key.to(value.dtype), value, *args, **kwargs)


# Rotary positions turn queries and keys back into fp32. CUDA's autocast then casts them again, and torch-xla's doesn't.
_library = torch.library.Library("aten", "IMPL")
_library.impl("scaled_dot_product_attention", _attention_in_one_type, "AutocastXLA")
