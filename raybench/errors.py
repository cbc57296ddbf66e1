"""The errors that users see. Each message names what is wrong, where, and what to do about it."""

import difflib
import errno
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path

from raybench.redaction import redact

INSTALL_TPU = (
    "In a clone, run: python -m pip install --constraint constraints-xla.txt '.[tpu]'\n"
    "Without one, run: python -m pip install 'raybench[tpu] @ git+URL', with the repository's address."
)


class RaybenchError(Exception):
    """A failure whose message says enough without a traceback. The secrets of any URI in it are removed."""

    def __init__(self, *parts: object) -> None:
        super().__init__(*(redact(part) if isinstance(part, str) else part for part in parts))


class BadInput(RaybenchError):
    """A spec, file or argument that the user must change."""


class BadSpec(BadInput):
    """A bad value at a dotted key of the spec. The code that read the spec adds the file and the line."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(key, problem)
        self.key = redact(key)
        self.problem = redact(problem)

    def __str__(self) -> str:
        return f"{self.key}: {self.problem}" if self.key else self.problem


class AllHeldOut(BadSpec):
    """Every training source also stands in validation or test, so that leaving those out leaves nothing."""


class NewerFormat(BadInput):
    """A stored file or MLflow run that a newer release of raybench has written."""

    def __init__(self, what: object, found: int, known: int) -> None:
        super().__init__(f"{what} has format {found}, and this raybench reads up to {known}. Upgrade raybench.")


class TimeUp(RaybenchError):
    """`resources.time_limit` has stopped a run, which can be resumed."""

    folder: Path | None = None  # the results folder, if the run got as far as opening it


def is_disk_full(error: BaseException | None) -> bool:
    """Returns whether an error or its cause is a full disk. It reads the text, as native libraries give no errno."""
    while error is not None:
        if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
            return True
        error = error.__cause__ or error.__context__
    return False


def first_line(error: BaseException) -> str:
    """Returns the first line of an error's message, without its full stop, to be quoted within a sentence."""
    if isinstance(error, SystemExit):
        return f"it raised SystemExit({error.code!r}){where_raised(error)}"
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")


def where_raised(error: BaseException) -> str:
    """Returns where in the user's code an error arose, as in ", at mine.py, line 7", or else ""."""
    return _location_in_user_code(traceback.extract_tb(error.__traceback__))


def reason_in(text: str) -> str:
    """Returns the line of a traceback that names the last exception, or the last line of any other text."""
    lines = text.strip().splitlines() or [""]
    frames = [index for index, line in enumerate(lines) if line.startswith('  File "')]
    after_frames = lines[frames[-1] :] if frames else []
    reason = next((line for line in after_frames if line and not line.startswith(" ")), lines[-1])
    return reason.removesuffix(".")


def place_in_own_code(thread: int) -> str:
    """Returns where the thread with this id is in the user's code, as in ", at mine.py, line 7", or else ""."""
    frame = sys._current_frames().get(thread)
    return _location_in_user_code(traceback.extract_stack(frame)) if frame else ""


def _location_in_user_code(stack: Sequence[traceback.FrameSummary]) -> str:
    """Returns ", at FILE, line N" for the innermost frame that is not in raybench or a library, or else ""."""
    libraries = [str(Path(__file__).parent), sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")]
    for frame in reversed(stack):
        file = Path(frame.filename)
        is_library = frame.filename.startswith("<frozen") or any(file.is_relative_to(path) for path in libraries)
        if not is_library:
            return f", at {file.name}, line {frame.lineno}"
    return ""


def unknown(kind: str, name: object, valid: Iterable[str]) -> str:
    """Returns a message that says that `name` is not a valid `kind`, and suggests the closest valid name."""
    names = list(valid)
    nearest = difflib.get_close_matches(str(name).lower(), names, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    return f"unknown {kind} {name!r}.{hint} Choose from: {', '.join(names)}."
