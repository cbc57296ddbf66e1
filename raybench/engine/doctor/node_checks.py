"""What is checked on one node. All of it runs there, and needs no Ray."""

import hashlib
import math
import platform
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from raybench import cache
from raybench.engine.plan import prepare, recipe_for
from raybench.errors import RaybenchError
from raybench.redaction import redact
from raybench.spec import loading
from raybench.spec.resources import Device, Resources
from raybench.storage.stores import FileStore

if TYPE_CHECKING:
    from raybench.training.accelerators import Accelerator

LEAST_FREE_BYTES = 10**9
TOLERANCE = 0.02  # of an accelerator's loss against the CPU's. It allows for bf16

_LIBRARIES = ("ray", "raybench", "torch", "transformers")
_STEPS = 8
_SMALL = {
    "data": {"name": "synthetic-en-de", "limit": {"train": 64, "validation": 16, "test": 1}},
    "model": {"family": "lstm", "units": 32, "layers": 1, "encoder": "uni", "dropout": 0},
    "optimizers": [{"name": "adam", "fixed": {"lr": 0.02}}],
    "train": {"steps": _STEPS, "batch_size": 16},
    "metrics": [],
}
_DRIVER = {
    "cpu": "Install raybench anew on this node.",
    "cuda": "See that nvidia-smi works on this node, and that its torch was built for CUDA.",
    "tpu": "See that this node has raybench's extra `tpu`, and that no other process holds its chips.",
}


class CheckResult(NamedTuple):
    subject: str
    text: str
    remedy: str | None = None  # only a failure has one


def failure(subject: str, error: BaseException, remedy: str) -> CheckResult:
    """Raybench's own errors come with their remedy."""
    if isinstance(error, RaybenchError):
        text, _, own = str(error).rpartition(". ")
        return CheckResult(subject, text, own) if text else CheckResult(subject, own, remedy)
    return CheckResult(subject, f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}", remedy)


def versions() -> dict[str, str]:
    found = {"Python": platform.python_version()}
    for name in _LIBRARIES:
        try:
            found[name] = version(name).partition("+")[0]  # a head may have torch's build for CPUs
        except PackageNotFoundError:
            found[name] = "not installed"
    # A node that missed an edit of the source has the same version number.
    files = sorted(Path(cache.__file__).parent.rglob("*.py"))
    found["raybench"] += f" ({hashlib.sha256(b''.join(map(Path.read_bytes, files))).hexdigest()[:7]})"
    return found


def everything(kind: Device, count: int, resources: Resources, note: tuple[FileStore, str] | None) -> list[CheckResult]:
    """`note` is a file that the driver left in the storage."""
    findings = list(_disks())
    can_train = not any(finding.remedy for finding in findings)
    findings += [_storage(*note, resources.storage)] if note else []
    return [*findings, *(_trainings(kind, resources, count) if can_train else ())]


def _disks() -> Iterator[CheckResult]:
    for subject, folder, variable in (
        ("cache", cache.root(), "RAYBENCH_CACHE"),
        ("temp", Path(tempfile.gettempdir()), "TMPDIR"),
    ):
        remedy = f"Set {variable} to a folder that can be written, with {LEAST_FREE_BYTES // 10**9} GB or more free."
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            yield CheckResult(subject, f"can't write to {folder}: {error.strerror}", remedy)
            continue
        free = shutil.disk_usage(folder).free
        yield CheckResult(subject, f"{folder}, {free / 1e9:.1f} GB free", remedy if free < LEAST_FREE_BYTES else None)


def _storage(store: FileStore, note: str, location: str | None) -> CheckResult:
    remedy = "Give this node the right to read and write there, or unset resources.storage."
    try:
        if store.size(note) is None:
            return CheckResult(
                "storage", "not the same here as on the driver", "Mount it on every node, or use a bucket."
            )
        with store.reading(note) as path:
            store.store(path, answer := f"{note}-{uuid.uuid4().hex}")
        store.delete(answer)
    except OSError as error:
        return CheckResult("storage", redact(str(error), location), remedy)
    return CheckResult("storage", "read and written")


def _trainings(kind: Device, resources: Resources, promised: int) -> Iterator[CheckResult]:
    """A few steps on each card, on a trial's chips, or on the CPU. Ray takes the node to have `promised` devices."""
    import torch

    from raybench.training import accelerators

    if kind != "cpu" and (found := accelerators.count(kind)) < promised:
        yield CheckResult("devices", f"Ray counts {promised} of kind {kind}, and torch finds {found}", _DRIVER[kind])
        return
    torch.set_num_threads(1)
    for index in range(promised if kind == "cuda" else 1):
        subject = f"GPU {index}" if kind == "cuda" else kind.upper()
        try:
            if kind == "cuda":
                torch.cuda.set_device(index)
            yield _judged(subject, accelerators.open_accelerator(kind, resources))
        except Exception as error:
            yield failure(subject, error, _DRIVER[kind])


def _judged(subject: str, accelerator: "Accelerator") -> CheckResult:
    from raybench.training.accelerators import open_accelerator

    before, after = _losses(accelerator)
    text = f"{accelerator.describe()}: in {_STEPS} steps the loss went from {before:.3f} to {after:.3f}"
    expected = after if accelerator.device.type == "cpu" else _losses(open_accelerator("cpu", Resources()))[1]
    if after < before and math.isclose(after, expected, rel_tol=TOLERANCE):
        return CheckResult(subject, text)
    text += "" if accelerator.device.type == "cpu" else f", and on the CPU to {expected:.3f}"
    return CheckResult(subject, text, "It computes wrongly. Install the pinned versions, or take the node out.")


def _losses(accelerator: "Accelerator") -> tuple[float, float]:
    from raybench.training.model_and_data import ModelAndData
    from raybench.training.trainer import Trainer

    spec, datasets, optimizers = prepare(loading.load(_SMALL))
    dataset = next(iter(datasets.values()))
    model_and_data = ModelAndData(spec.model, dataset, accelerator)
    training = Trainer(model_and_data, recipe_for(spec, dataset, optimizers[0], spec.seeds[0]))
    before = model_and_data.loss("validation")
    training.train(_STEPS)
    return before, model_and_data.loss("validation")
