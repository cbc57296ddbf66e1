"""Stands in for `raybench.training.accelerators.card.Card`, where there is no GPU."""

import time

import psutil


class CpuAsCard:
    """It works a quarter of the time, and its memory is this process's."""

    def is_exclusive(self):
        return False

    def has_run_out_of_memory(self):
        return False

    def available_bytes(self):
        return 80 * 10**9

    def peak_bytes(self):
        return psutil.Process().memory_info().rss

    def busy_seconds(self, work):
        started = time.perf_counter()
        work()
        return (time.perf_counter() - started) / 4
