"""Captures CUDA graphs. What is captured, and when a graph may be replayed, is decided in training/graphs.py."""

import gc
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch

T = TypeVar("T")

# After a failed capture, torch's allocators may still point to the graph. So it is never destroyed.
_failed_graphs: list[torch.cuda.CUDAGraph] = []


class CudaRecorder:
    """Captures on a stream of its own, into one memory pool that all its graphs share."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def warm_up(self, work: Callable[[], T]) -> T:
        torch.cuda.synchronize(self._device)
        try:
            with torch.cuda.stream(self._stream):  # cuBLAS and cuDNN take a workspace for each stream
                return work()
        finally:
            torch.cuda.synchronize(self._device)

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        graph = torch.cuda.CUDAGraph()
        try:
            self._capture_into(graph, work)
        except torch.AcceleratorError:
            self._recover_from(graph)
            raise
        return graph.replay

    def _capture_into(self, graph: torch.cuda.CUDAGraph, work: Callable[[], object]) -> None:
        # By default, another thread's call to CUDA, as by NCCL's watchdog, would end the capture.
        capturing = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        was_collecting = gc.isenabled()
        gc.disable()  # so would the destruction of an old graph
        try:
            with torch.cuda.stream(self._stream), capturing:  # `capturing` doesn't leave its stream if it fails
                work()
        finally:
            if was_collecting:
                gc.enable()

    def _recover_from(self, graph: torch.cuda.CUDAGraph) -> None:
        """Takes the allocator and the generator out of a capture that CUDA refused to end, as older torches don't."""
        _failed_graphs.append(graph)
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
        self.start_new_pool()
        self._capture_into(torch.cuda.CUDAGraph(), lambda: torch.zeros(1, device=self._device))

    def start_new_pool(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
