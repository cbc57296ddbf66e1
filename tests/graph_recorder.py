"""A recorder for the CPU that behaves as CUDA graphs do, and a count of the operations that the host issues."""

from collections import Counter
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_READS = (aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2, aten.is_nonzero)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _address(tensor):
    return tensor.untyped_storage().data_ptr()


def reads_back(op, args):
    """Tells whether the host would wait for a card here, to learn a value or a shape."""
    by_mask = op.overloadpacket in _INDEXING and any(index.dtype == torch.bool for index in _tensors(args[1]))
    counts_repeats = op is aten.repeat_interleave.Tensor
    return op.overloadpacket in _READS or by_mask or counts_repeats


class HostOperations(TorchDispatchMode):
    """Counts the operators that the host dispatches, less views, which launch nothing."""

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if reads_back(op, args):
            self.counts["reads"] += 1
        if not op.is_view:
            self.counts["operations"] += 1
        return op(*args, **kwargs or {})


def operations_of_a_step(trainer):
    """Counts a whole step, after two that warm up. Each tensor of a batch is one copy, and each replay one launch."""
    batcher, recorder = trainer.loaded.batcher, trainer.accelerator.graphs.recorder
    lay_out = batcher._on_device

    def on_the_host(*arguments, **options):
        with _disable_current_modes():
            micro_batch = lay_out(*arguments, **options)
        host.counts["operations"] += len(tree_leaves(micro_batch))
        return micro_batch

    trainer.step = 0
    trainer.train(2)
    trainer.step, replays = 1, recorder.replays
    with mock.patch.object(batcher, "_on_device", on_the_host), HostOperations() as host:
        trainer._update()
    return host.counts + Counter(operations=recorder.replays - replays)


class _Capture(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []
        self.own = set()  # the addresses of its pool
        self.overwritten = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if reads_back(op, args) or (op is aten.lift_fresh.default and args[0].dim()):
            raise RuntimeError(f"{op} is not permitted when capturing")
        for argument, value in zip(op._schema.arguments, args, strict=False):
            if argument.alias_info and argument.alias_info.is_write:
                self.overwritten += [(t, t.clone()) for t in _tensors(value) if _address(t) not in self.own]
        frozen = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))  # addresses, and not objects
        result = op(*args, **kwargs)
        self.own |= {*map(_address, _tensors(result))} - {*map(_address, _tensors(frozen))}
        if not (op.is_view or torch.Tag.inplace_view in op.tags):
            self.steps.append((op, *frozen, [tensor.detach() for tensor in _tensors(result)]))
        return result


class Recorder:
    """A capture changes no tensor and allows no read. A replay runs no model's Python, and is hidden from any count."""

    def __init__(self):
        self.captures = self.replays = 0

    def warm_up(self, work):
        return work()

    def capture(self, work):
        with _Capture() as capture:
            work()
        for tensor, before in reversed(capture.overwritten):
            tensor.detach().copy_(before)
        self.captures += 1

        def replay():
            self.replays += 1
            with _disable_current_modes():
                for op, args, kwargs, outputs in capture.steps:
                    for output, value in zip(outputs, _tensors(op(*args, **kwargs)), strict=True):
                        if _address(output) != _address(value):
                            output.copy_(value)

        return replay

    def start_new_pool(self):
        pass
