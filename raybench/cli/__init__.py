"""The command line. It is the only part of raybench that prints or exits."""

import io
import os
import pkgutil
import sys
from argparse import Namespace
from bdb import BdbQuit
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from raybench.cli import scripts, stopping
from raybench.cli.arguments import parser
from raybench.errors import BadInput, RaybenchError, TimeUp, first_line

if TYPE_CHECKING:
    from raybench.spec.loading import SpecSource
    from raybench.spec.variants import Variant

# Exit statuses
DONE = 0
FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130


def console() -> NoReturn:
    """Runs the `raybench` command on this process's arguments, and exits."""
    use_utf8()
    sys.exit(execute(parser().parse_args()))


def main(
    spec: "SpecSource | list[str]",
    overrides: Mapping[str, Any] | None = None,
    *,
    variants: Sequence["Variant"] = (),
) -> NoReturn:
    """Makes a script behave as `raybench run SPEC`: it takes --out, --set, --time-limit and --dry-run, and exits.

    `overrides` maps dotted keys to values. Each of `variants` adds a flag, whose changes apply after `overrides` and
    before those of --set. If `spec` is a list of presets, --preset chooses one, and the first is the default.
    """
    use_utf8()
    arguments = scripts.parse_arguments(spec, variants)

    def run() -> int | None:
        arguments.overrides = scripts.merged_overrides(arguments, overrides or {})
        arguments.set = []  # they are in the overrides now
        arguments.command = "run"
        arguments.shows_cost = True
        return _run_command(arguments)

    sys.exit(guarded(run, resumable=True))


def use_utf8() -> None:
    """Makes the output streams UTF-8. Under an ASCII locale, as over ssh, printing a corpus or a ± would crash."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def execute(arguments: Namespace) -> int:
    """Runs the command that the parsed arguments name, and returns its exit status."""
    resumable = arguments.command == "run" or (arguments.command == "train" and arguments.out is not None)
    return guarded(lambda: _run_command(arguments), resumable=resumable)


def _run_command(arguments: Namespace) -> int | None:
    """Imports the command's module from commands/, and calls its function `command`."""
    command = pkgutil.resolve_name(f"raybench.cli.commands.{arguments.command}:command")
    status: int | None = command(arguments)
    return status


def guarded(work: Callable[[], int | None], *, resumable: bool = False) -> int:
    """Calls `work` with log messages shown, and returns an exit status. An expected error is printed as one line.

    With `resumable`, an interruption also prints the command that resumes the work.
    """
    try:
        with stopping.signals_as_ctrl_c():
            from raybench.cli import display

            with display.messages():
                return work() or DONE
    except TimeUp as error:
        print(f"raybench: {error}{stopping.how_to_resume()}", file=sys.stderr)
        return INTERRUPTED
    except RaybenchError as error:
        print(f"raybench: {error}", file=sys.stderr)
        return BAD_INPUT if isinstance(error, BadInput) else FAILED
    except (KeyboardInterrupt, BdbQuit):
        advice = stopping.how_to_resume() if resumable else ""
        print(f"\nraybench: interrupted.{advice}", file=sys.stderr)
        return INTERRUPTED
    except SystemExit as error:  # no command exits, so this comes from the user's optimizer or metric
        print(f"raybench: your code stopped the command before it was done: {first_line(error)}.", file=sys.stderr)
        return FAILED
    except BrokenPipeError:  # as in `raybench list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush would fail too
        return FAILED
