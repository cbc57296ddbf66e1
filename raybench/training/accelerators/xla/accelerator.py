"""A TPU, through torch-xla: one chip, or several of a host that share each batch's rows.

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

from raybench.errors import INSTALL_TPU, BadSpec
from raybench.models import decoding
from raybench.models.contract import Example, Ids, Output, Padded, Seq2Seq
from raybench.optimizers.registry import OptimizerInfo
from raybench.optimizers.traced import trace
from raybench.spec.base import Params
from raybench.spec.model import Generate
from raybench.spec.resources import Resources
from raybench.training import tpu_chips
from raybench.training.accelerators.base import Accelerator
from raybench.training.accelerators.xla.chips import Chips
from raybench.training.accelerators.xla.decoding import FixedRows
from raybench.training.accelerators.xla.mending import Mended
from raybench.training.accelerators.xla.watch import Watch
from raybench.training.shapes import BatchShape, FixedShapes, filled_sources, filled_targets

_HOST = torch.device("cpu")
_ON_CPU = os.environ.get("PJRT_DEVICE") == "CPU"
_PRECISIONS = {"auto": "fp32 with default products", "fp32": "fp32", "bf16": "bf16"}


class Xla(Accelerator):
    usual_tokens = 16384  # on each chip: the optimizer study's 16 rows of 512 + 512

    def __init__(self, resources: Resources) -> None:
        self.chips = Chips(resources.workers)
        super().__init__(torch_xla.device(), resources.micro_batch_tokens)
        self._precision = resources.precision
        # `xla_device_kind` can't be asked: it fails in SPMD mode, whose one device is virtual.
        self._kind = "XLA on CPU" if _ON_CPU else f"TPU {tpu.get_tpu_type()}"
        self._shapes: FixedShapes
        self._watch, self._traced = Watch(), False

    @classmethod
    def count(cls) -> int:
        """From the PCI bus: asking the runtime would claim the chips."""
        if _ON_CPU:
            return int(os.environ.get("CPU_NUM_DEVICES", "1"))
        return len(tpu_chips.visible_chips(tpu.num_available_chips()))

    @classmethod
    def open(cls, resources: Resources, rank: int, workers: int) -> Self:
        """One process drives all of a trial's `resources.workers` chips. Its first call decides how many it has."""
        chips = resources.workers
        if not (found := cls.count()):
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
        """XLA has no exception of its own. A fault is a RuntimeError, and a failure to compile is a ValueError.

        A program that is too large for a chip's memory fails to compile, and its outputs are then unusable for good.
        """
        if not isinstance(error, ValueError):
            return isinstance(error, RuntimeError)
        modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
        raised_by_xla = bool(modules) and modules[-1].startswith(("torch_xla", __package__))
        return raised_by_xla or "XLA" in str(error)  # reading a tensor's value compiles too, wherever that is done

    def describe(self) -> str:
        return f"{self._kind} x {self.chips.count}, {_PRECISIONS[self._precision]}"

    def adopt(self, model: Seq2Seq) -> Seq2Seq:
        """`to` makes a new weight for every name, so one with several names is put back together."""
        first: dict[Tensor, str] = {}
        names = {name: first.setdefault(p, name) for name, p in model.named_parameters(remove_duplicate=False)}
        model.to(self.device)
        for name, original in names.items():
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, model.get_parameter(original))
        for weight in model.parameters():
            self.chips.copy(weight)
        model.fixed_shapes = True
        return model

    def expect(self, model: Seq2Seq, largest: BatchShape, most_tokens: int) -> None:
        self._shapes = FixedShapes(largest, model.most_tokens, most_tokens, self.chips.count)
        self._settle(model)

    def _settle(self, model: Seq2Seq) -> None:
        """Runs what is still recorded, which would make the next program a new one. Mostly that is a change of weights.

        They are named, because `sync` takes them in the order of their earlier changes, and each order is a program.
        """
        torch_xla._XLAC._xla_sync_multi(list(model.parameters()), devices=[], wait=False)
        torch_xla.sync()

    def cut(self, model: Seq2Seq, examples: Sequence[Example], most_tokens: int) -> list[list[Example]]:
        return self._shapes.cut(examples)

    def pad(self, piece: Sequence[Example]) -> tuple[Padded, Padded]:
        shape, (sources, targets) = self._shapes.of(piece), zip(*piece, strict=True)
        return self._sent(filled_sources(sources, shape)), self._sent(filled_targets(targets, shape))

    def _sent(self, rows: Padded) -> Padded:
        return Padded(*map(self.chips.send, rows))

    def decoded_together(self, longest: int, settings: Generate, most_tokens: int) -> int:
        return max(1, self._shapes.holding(longest).rows // settings.width)

    def decode(self, model: Seq2Seq, sources: Sequence[Ids], settings: Generate) -> list[Output]:
        shape = self._shapes.holding(max(map(len, sources)))
        one_beam = math.ceil(settings.width / self.chips.count) * self.chips.count
        shape = shape._replace(rows=max(shape.rows, one_beam))
        stepper = model.stepper(self._sent(filled_sources(sources, shape)), settings)
        rows = FixedRows(stepper, shape.rows, len(sources), self.chips)
        source = Padded.of(sources, _HOST, shape.source)
        return decoding.decode(rows, source, model.limits(source, settings), settings)

    def seed(self, seed: int) -> None:
        super().seed(seed)  # some models draw on the host which layers to drop
        torch_xla.manual_seed(seed >> 1)

    def training_precision(self, model: Seq2Seq) -> AbstractContextManager[object]:
        return torch.autocast("xla", torch.bfloat16, enabled=self._precision == "bf16")

    def numbers(self, *values: float) -> tuple[Tensor, ...]:
        """In one vector. torch-xla builds a lone 0 or 1 into the program, and merges lone numbers that are equal."""
        return self.chips.copy(torch.tensor(values, dtype=torch.float32)).unbind()

    def total(self, start: float = 0.0) -> Tensor:
        return self.chips.copy(torch.tensor([start], dtype=torch.float32))  # a TPU has no 64-bit arithmetic

    def zero_gradients(self, model: Seq2Seq) -> None:
        """Zeros, not None, so that a step's first micro-batch runs the same program as the others."""
        self._settle(model)
        for weight in model.trainable():
            weight.grad = torch.zeros_like(weight)
        torch_xla.sync()

    def clip(self, parameters: Sequence[Tensor], limit: float | None) -> None:
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        norm = torch.stack([gradient.square().sum() for gradient in gradients]).sum().sqrt()
        [most] = self.numbers(limit or 0)
        scale = torch.where(most > 0, (most / (norm + 1e-6)).clamp(max=1), 1)
        for gradient in gradients:
            gradient.mul_(scale)

    def optimizer(self, method: OptimizerInfo, hyperparameters: Params, model: Seq2Seq) -> Optimizer:
        optimizer = super().optimizer(method, hyperparameters, model)
        self._traced = trace(optimizer, self.chips.copy)
        self._watch.start(type(optimizer).__name__)
        return optimizer

    def update(self, optimizer: Optimizer, learning_rate_factor: float) -> None:
        with self._watch.step(), nullcontext() if self._traced else Mended():
            super().update(optimizer, learning_rate_factor)
            torch_xla.sync()

    def end_piece(self, total: Tensor) -> None:
        torch_xla.sync()

    def to_save(self, state: dict[str, Any]) -> dict[str, Any]:
        on_host: dict[str, Any] = tree_map_only(Tensor, lambda tensor: tensor.detach().cpu(), state)
        return on_host

    def wait(self) -> None:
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
