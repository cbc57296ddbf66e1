"""Trains on a TPU, through torch-xla: on one chip, or on several of a host that share each batch's rows.

torch-xla records what is asked of it, and at each `sync` runs that as one program, which it compiles unless it has met
the very same before. So shapes are fixed, numbers are sent as data, and a step is cut into programs that vary apart:
one that zeroes the gradients, one for each shape of micro-batch, and one for the optimizer.
"""

import math
import os
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
import torch_xla
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only
from torch_xla._internal import tpu
from torch_xla.core import xla_model

from raybench import fast_paths
from raybench.errors import INSTALL_TPU, BadSpec
from raybench.models.contract import Ids, Output, Seq2Seq
from raybench.optimizers.registry import OptimizerInfo
from raybench.optimizers.traced import trace
from raybench.params import Params
from raybench.spec.model import Generate
from raybench.spec.resources import Resources
from raybench.training import tpu_chips
from raybench.training.accelerators.base import Accelerator
from raybench.training.accelerators.xla.decoding import XlaDecoder
from raybench.training.accelerators.xla.mesh import DeviceMesh
from raybench.training.accelerators.xla.monitor import SlowStepMonitor
from raybench.training.accelerators.xla.workarounds import OpWorkarounds
from raybench.training.shapes import BatchShape, DecodingShapes

_ON_CPU = os.environ.get("PJRT_DEVICE") == "CPU"
_PRECISIONS = {"auto": "fp32 with default products", "fp32": "fp32", "bf16": "bf16"}


class Xla(Accelerator):
    """All the chips of one trial, driven by one process."""

    default_micro_batch_tokens = 16384  # on each chip: the optimizer study's 16 rows of 512 + 512
    fixed_shapes = True

    def __init__(self, resources: Resources) -> None:
        self.mesh = DeviceMesh(resources.workers)
        super().__init__(torch_xla.device(), resources.micro_batch_tokens)
        self.chips = self.mesh.count
        self._precision = resources.precision
        # `xla_device_kind` can't be asked: it fails in SPMD mode, whose one device is virtual.
        self._kind = "XLA on CPU" if _ON_CPU else f"TPU {tpu.get_tpu_type()}"
        self._shapes: DecodingShapes
        self.placement = self.mesh
        self._decoder = XlaDecoder(self.mesh)
        self._monitor = SlowStepMonitor()
        self._traced = False  # the optimizer's step is raybench's own, with its hyperparameters as data

    @classmethod
    def count(cls) -> int:
        """Counts the chips on the PCI bus, since asking the runtime would claim them."""
        if _ON_CPU:
            return int(os.environ.get("CPU_NUM_DEVICES", "1"))
        return len(tpu_chips.visible_chips(tpu.num_available_chips()))

    @classmethod
    def open(cls, resources: Resources, rank: int, workers: int) -> Self:
        """Claims a trial's `resources.workers` chips. A process's first call decides how many it has for good."""
        chips = resources.workers
        found = cls.count()
        if not found:
            raise BadSpec("resources.device", "this machine has no TPU. To try XLA on its CPU, set PJRT_DEVICE=CPU.")
        if chips > found:
            raise BadSpec("resources.workers", f"a trial's {chips} chips must be on one host, and this has {found}.")
        if _ON_CPU:
            os.environ["CPU_NUM_DEVICES"] = str(chips)
        else:
            _take_chips(chips)
        torch_xla._XLAC._xla_set_mat_mul_precision("highest" if resources.precision == "fp32" else "default")
        # torch starts a thread for each device at its first backward pass, and has none for a device opened later.
        torch.autograd.set_multithreading_enabled(False)
        return cls(resources)

    def may_be_faulted(self, error: BaseException) -> bool:
        """Recognizes XLA's errors, which have no class: a fault is a RuntimeError, and a failed compile a ValueError.

        A program that is too large for a chip's memory fails to compile, and its outputs are then unusable for good.
        """
        if not isinstance(error, ValueError):
            return isinstance(error, RuntimeError)
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        raised_by_xla = bool(modules) and modules[-1].startswith(("torch_xla", __package__))
        return raised_by_xla or "XLA" in str(error)  # reading a tensor's value compiles too, wherever that is done

    def describe(self) -> str:
        return f"{self._kind} x {self.mesh.count}, {_PRECISIONS[self._precision]}"

    @property
    def tolerance(self) -> fast_paths.Tolerance:
        is_exact = self._precision == "fp32" or (_ON_CPU and self._precision == "auto")
        return fast_paths.FP32 if is_exact else fast_paths.BF16

    def adopt(self, model: Seq2Seq) -> Seq2Seq:
        """Moves the model to the device, and ties its weights again: `to` makes a new tensor for every name."""
        first_name: dict[Tensor, str] = {}
        names = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            names[name] = first_name.setdefault(parameter, name)
        model.to(self.device)
        for name, original in names.items():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter(original))
        for weight in model.parameters():
            self.mesh.replicate(weight)
        model.fixed_shapes = True
        return model

    def prepare_shapes(self, model: Seq2Seq, largest: BatchShape, max_tokens: int) -> None:
        self._shapes = DecodingShapes(largest, model.most_tokens[0], max_tokens, self.mesh.count)
        self._flush_pending(model)

    def _flush_pending(self, model: Seq2Seq) -> None:
        """Runs the pending operations, mostly changes of weights, which would otherwise alter the next program.

        The weights are listed because `sync` takes them in the order of their earlier changes, and each order would be
        another program.
        """
        torch_xla._XLAC._xla_sync_multi(list(model.parameters()), devices=[], wait=False)
        torch_xla.sync()

    def begin_batch(self, model: Seq2Seq) -> None:
        self._flush_pending(model)

    def to_device(self, rows: Tensor) -> Tensor:
        return self.mesh.shard_rows(rows)

    def decoding_batch_size(self, longest: int, settings: Generate, max_tokens: int) -> int:
        """Every chip gets the same number of sources, with all their beams."""
        sources = max(1, self._shapes.for_length(longest).rows // settings.width)
        return math.ceil(sources / self.mesh.count) * self.mesh.count

    def decode(self, model: Seq2Seq, sources: Sequence[Ids], settings: Generate) -> list[Output]:
        longest = max(map(len, sources))
        shape = self._shapes.for_length(longest)._replace(rows=self.decoding_batch_size(longest, settings, 0))
        return self._decoder.decode(model, sources, settings, shape)

    def manual_seed(self, seed: int) -> None:
        super().manual_seed(seed)  # some models draw on the host which layers to drop
        torch_xla.manual_seed(seed >> 1)

    def training_precision(self, model: Seq2Seq) -> AbstractContextManager[object]:
        return torch.autocast("xla", torch.bfloat16, enabled=self._precision == "bf16")

    def scalars(self, *values: float) -> tuple[Tensor, ...]:
        """Sends the numbers as one vector. torch-xla compiles a lone 0 or 1 in, and merges equal lone numbers."""
        return self.mesh.replicate(torch.tensor(values, dtype=torch.float32)).unbind()

    def loss_accumulator(self, start: float = 0.0) -> Tensor:
        return self.mesh.replicate(torch.tensor([start], dtype=torch.float32))  # a TPU has no 64-bit arithmetic

    def zero_gradients(self, model: Seq2Seq) -> None:
        """Sets gradients to zeros, not None, so that the first micro-batch runs the same program as the rest."""
        self._flush_pending(model)
        for weight in model.trainable():
            weight.grad = torch.zeros_like(weight)
        torch_xla.sync()

    def clip_gradients(self, parameters: Sequence[Tensor], limit: float | None) -> None:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norm = torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()
        [max_norm] = self.scalars(limit or 0)
        scale = torch.where(max_norm > 0, (max_norm / (norm + 1e-6)).clamp(max=1), 1)
        for gradient in gradients:
            gradient.mul_(scale)

    def build_optimizer(self, info: OptimizerInfo, hyperparameters: Params, model: Seq2Seq) -> Optimizer:
        optimizer = super().build_optimizer(info, hyperparameters, model)
        self._traced = trace(optimizer, self.mesh.replicate)
        self._monitor.start(type(optimizer).__name__)
        return optimizer

    def optimizer_step(self, optimizer: Optimizer, learning_rate_factor: float) -> None:
        workarounds = nullcontext() if self._traced else OpWorkarounds()
        with self._monitor.step(), workarounds:
            super().optimizer_step(optimizer, learning_rate_factor)
            torch_xla.sync()

    def end_micro_batch(self, loss_sum: Tensor) -> None:
        torch_xla.sync()

    def prepare_to_save(self, state: dict[str, Any]) -> dict[str, Any]:
        on_host: dict[str, Any] = tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), state)
        return on_host

    def synchronize(self) -> None:
        torch_xla.sync()
        xla_model.wait_device_ops()


def _take_chips(count: int) -> None:
    """Limits this process to that many chips. It would otherwise claim all the host's, and wait for a pod's others."""
    if not torch_xla._found_libtpu:
        raise BadSpec("resources.device", f"the TPU's runtime, libtpu, is missing. {INSTALL_TPU}")
    if count not in tpu_chips.BOUNDS:
        raise BadSpec("resources.workers", f"a trial takes 1, 2, 4 or 8 chips of one TPU host, not {count}.")
    os.environ.setdefault("PJRT_DEVICE", "TPU")
    visible = tpu_chips.visible_chips(tpu.num_available_chips())
    os.environ.update(tpu_chips.environment_for(visible[:count]))
