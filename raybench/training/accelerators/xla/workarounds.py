"""Works around operations that optimizers use and torch-xla handles badly."""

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
