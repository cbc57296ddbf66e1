"""The few questions that sharing a GPU puts to CUDA. The measuring and the choice are elsewhere, and need no card."""

import ctypes
from collections.abc import Callable

import torch
from torch import profiler

CONTEXT_BYTES = 2**30  # what a process holds on the card outside torch's allocator: CUDA's context and libraries

_COMPUTE_MODE = 20  # CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, whose default is 0


class Card:
    """This process's current CUDA device."""

    def is_exclusive(self) -> bool:
        """Returns whether only one process may open the card, as on many shared clusters. torch doesn't tell."""
        device = torch.cuda.current_device()  # which also starts the driver
        mode = ctypes.c_int(0)
        ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute(ctypes.byref(mode), _COMPUTE_MODE, device)
        return mode.value != 0

    def keep_to_part(self, parts: int) -> None:
        """Limits this process to an equal part. torch keeps what it frees, so one trial's cache would starve others."""
        outside = CONTEXT_BYTES / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(max(1 / parts - outside, 1 / parts / 2))

    def has_run_out_of_memory(self) -> bool:
        """Returns whether an allocation has ever failed in this process, whatever caught the error."""
        return bool(torch.cuda.memory_stats().get("num_ooms"))

    def available_bytes(self) -> int:
        """Returns the memory that other programs leave free."""
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()

    def peak_bytes(self) -> int:
        """Returns the most that this process has held."""
        return torch.cuda.max_memory_reserved() + CONTEXT_BYTES

    def busy_seconds(self, work: Callable[[], object]) -> float:
        """Returns how long the card's kernels ran for the work, which must wait for them before it ends."""
        with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as profile:
            work()
        return float(sum(event.self_device_time_total for event in profile.key_averages())) / 1e6
