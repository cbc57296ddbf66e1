"""Runs each side of a comparison in a process of its own. They take turns, so that a slow minute falls on all alike."""

import multiprocessing
import os
import pkgutil
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

Figures = dict[str, list[float]]  # by name, with a value for each round
MEMORY = "peak GB"


class Turns:
    """A side's end of the line."""

    def __init__(self, line: Connection) -> None:
        self._line, self._started = line, 0.0
        self.figures: Figures = defaultdict(list)

    def begin(self) -> None:
        """Ends this side's turn, and returns when its next one starts."""
        self._line.send(None)
        self._line.recv()
        self._started = clock()

    def rate(self, name: str, amount: float) -> None:
        """Records the amount for each second since the turn began."""
        self.figures[name].append(amount / (clock() - self._started))

    def decoded(self, name: str, outputs: list[str]) -> None:
        """Their length is recorded too: rates of words compare only where it is alike."""
        words = sum(len(output.split()) for output in outputs)
        self.rate(name, words)
        self.figures[name.replace("a second", "an output")].append(words / len(outputs))

    def note_memory(self) -> None:
        cuda = sys.modules["torch"].cuda
        on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        self.figures[MEMORY] = [(cuda.max_memory_allocated() if cuda.is_initialized() else on_host) / 1e9]


def clock() -> float:
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def _play(name: str, arguments: tuple[Any, ...], line: Connection, log: Path) -> None:
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    side: Callable[..., None] = pkgutil.resolve_name(f"versus.{name}")
    turns = Turns(line)
    side(turns, *arguments)
    line.send(dict(turns.figures))


def play(sides: Mapping[str, str], arguments: tuple[Any, ...], log: Path) -> dict[str, Figures]:
    """`sides` names a function for each, as `module:function`. What they print goes to `log`."""
    context, lines, processes = multiprocessing.get_context("spawn"), {}, []
    done: dict[str, Figures] = {}
    try:
        for label, name in sides.items():
            lines[label], theirs = context.Pipe()
            processes.append(context.Process(target=_play, args=(name, arguments, theirs, log)))
            processes[-1].start()
            theirs.close()
        for line in lines.values():  # nothing is timed until all have loaded
            line.recv()
        while len(done) < len(lines):
            for label in [label for label in lines if label not in done]:
                lines[label].send(None)
                figures = lines[label].recv()
                if figures is not None:
                    done[label] = figures
                    processes[list(lines).index(label)].join()
    except EOFError:
        sys.exit(f"A side failed:\n{log.read_text()[-4000:]}")
    finally:
        for process in processes:
            process.kill()
    return {label: done[label] for label in sides}
