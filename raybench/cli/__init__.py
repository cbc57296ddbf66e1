"""The command line. It is the only part that prints or exits."""

import io
import os
import pkgutil
import sys
from bdb import BdbQuit
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from raybench.cli import scripts, stopping
from raybench.cli.arguments import parser
from raybench.errors import BadInput, RaybenchError, TimeUp, first_line

if TYPE_CHECKING:
    import argparse

    from raybench.spec.loading import SpecSource
    from raybench.spec.variants import Variant

DONE, FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130


def console() -> NoReturn:
    speak_utf8()
    sys.exit(execute(parser().parse_args()))


def main(
    spec: "SpecSource | list[str]",
    overrides: Mapping[str, Any] | None = None,
    *,
    variants: Sequence["Variant"] = (),
) -> NoReturn:
    """Makes a script behave as `raybench run SPEC`: it takes --out, --set, --time-limit and --dry-run, and exits.

    `overrides` maps dotted keys to values. Each of `variants` is a flag, whose changes come after them, and before
    those of --set. A list of presets for `spec` adds --preset, with the first as its default.
    """
    speak_utf8()
    arguments = scripts.parse(spec, variants)

    def run() -> int:
        arguments.command, arguments.overrides, arguments.set = "run", scripts.changes(arguments, overrides or {}), []
        arguments.shows_cost = True
        return _handle(arguments) or DONE

    sys.exit(guarded(run, resumable=True))


def speak_utf8() -> None:
    """Under an ASCII locale, as over ssh, printing a corpus or a ± would crash."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def execute(arguments: "argparse.Namespace") -> int:
    return guarded(lambda: _handle(arguments), resumable=arguments.command == "run")


def _handle(arguments: "argparse.Namespace") -> int | None:
    status: int | None = pkgutil.resolve_name(f"{__name__}.commands.{arguments.command}:command")(arguments)
    return status


def guarded(work: Callable[[], int | None], *, resumable: bool = False) -> int:
    """Does the work with its messages shown, and turns what may go wrong into a line and an exit status."""
    try:
        with stopping.on_any_signal():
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
        print(f"\nraybench: interrupted.{stopping.how_to_resume() if resumable else ''}", file=sys.stderr)
        return INTERRUPTED
    except SystemExit as error:  # no command exits, so this is the user's optimizer or metric
        print(f"raybench: your code stopped the command before it was done: {first_line(error)}.", file=sys.stderr)
        return FAILED
    except BrokenPipeError:  # as in `raybench list | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return FAILED
