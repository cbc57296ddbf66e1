"""Checks one node's versions, disks, storage and devices. All of it runs on that node, and needs no Ray."""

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

MIN_FREE_BYTES = 10**9
TOLERANCE = 0.02  # of an accelerator's loss against the CPU's. It allows for bf16

_LIBRARIES = ("ray", "raybench", "torch", "transformers")
_STEPS = 8
_SMALL_SPEC = {
    "data": {"name": "synthetic-en-de", "limit": {"train": 64, "validation": 16, "test": 1}},
    "model": {"family": "lstm", "units": 32, "layers": 1, "encoder": "uni", "dropout": 0},
    "optimizers": [{"name": "adam", "fixed": {"lr": 0.02}}],
    "train": {"steps": _STEPS, "batch_size": 16},
    "metrics": [],
}
_DEVICE_REMEDIES = {
    "cpu": "Reinstall raybench on this node.",
    "cuda": "Check that nvidia-smi works on this node, and that its torch was built for CUDA.",
    "tpu": "Check that this node has raybench's extra `tpu`, and that no other process holds its chips.",
}


class CheckResult(NamedTuple):
    """The outcome of one check."""

    subject: str
    text: str
    remedy: str | None = None  # only a failure has one


def failure(subject: str, error: BaseException, remedy: str) -> CheckResult:
    """Returns a failed check. An error of raybench's own ends in its remedy, which then replaces `remedy`."""
    if isinstance(error, RaybenchError):
        text, _, last_sentence = str(error).rpartition(". ")
        return CheckResult(subject, text, last_sentence) if text else CheckResult(subject, last_sentence, remedy)
    first_line = str(error).strip().partition("\n")[0]
    return CheckResult(subject, f"{type(error).__name__}: {first_line}", remedy)


def versions() -> dict[str, str]:
    """Returns the versions of Python and the main libraries. raybench's includes a hash of its source."""
    found = {"Python": platform.python_version()}
    for name in _LIBRARIES:
        try:
            found[name] = version(name).partition("+")[0]  # a head may have torch's build for CPUs
        except PackageNotFoundError:
            found[name] = "not installed"
    # A node that missed an edit of the source has the same version number.
    files = sorted(Path(cache.__file__).parent.rglob("*.py"))
    source_hash = hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()
    found["raybench"] += f" ({source_hash[:7]})"
    return found


def check_node(
    kind: Device, count: int, resources: Resources, test_file: tuple[FileStore, str] | None
) -> list[CheckResult]:
    """Checks the disks, the storage and `count` devices. `test_file` is one that the driver left in the storage."""
    results = list(_check_disks())
    can_train = not any(result.remedy for result in results)
    if test_file:
        results.append(_check_storage(*test_file, resources.storage))
    if can_train:
        results += _check_devices(kind, resources, count)
    return results


def _check_disks() -> Iterator[CheckResult]:
    for subject, folder, variable in (
        ("cache", cache.root(), "RAYBENCH_CACHE"),
        ("temp", Path(tempfile.gettempdir()), "TMPDIR"),
    ):
        remedy = f"Set {variable} to a folder that can be written, with {MIN_FREE_BYTES // 10**9} GB or more free."
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            yield CheckResult(subject, f"can't write to {folder}: {error.strerror}", remedy)
            continue
        free = shutil.disk_usage(folder).free
        yield CheckResult(subject, f"{folder}, {free / 1e9:.1f} GB free", remedy if free < MIN_FREE_BYTES else None)


def _check_storage(store: FileStore, test_file: str, location: str | None) -> CheckResult:
    """Checks that this node can read the driver's file, and write one of its own."""
    remedy = "Give this node the right to read and write there, or unset resources.storage."
    try:
        if store.size(test_file) is None:
            return CheckResult(
                "storage", "not the same here as on the driver", "Mount it on every node, or use a bucket."
            )
        copy = f"{test_file}-{uuid.uuid4().hex}"
        with store.reading(test_file) as path:
            store.store(path, copy)
        store.delete(copy)
    except OSError as error:
        return CheckResult("storage", redact(str(error), location), remedy)
    return CheckResult("storage", "read and written")


def _check_devices(kind: Device, resources: Resources, expected_count: int) -> Iterator[CheckResult]:
    """Trains a few steps on each GPU, on a trial's TPU chips, or on the CPU. `expected_count` is Ray's count."""
    import torch

    from raybench.training import accelerators

    if kind != "cpu":
        found = accelerators.count(kind)
        if found < expected_count:
            text = f"Ray counts {expected_count} of kind {kind}, and torch finds {found}"
            yield CheckResult("devices", text, _DEVICE_REMEDIES[kind])
            return
    torch.set_num_threads(1)
    for index in range(expected_count if kind == "cuda" else 1):
        subject = f"GPU {index}" if kind == "cuda" else kind.upper()
        try:
            if kind == "cuda":
                torch.cuda.set_device(index)
            yield _check_training(subject, accelerators.open_accelerator(kind, resources))
        except Exception as error:
            yield failure(subject, error, _DEVICE_REMEDIES[kind])


def _check_training(subject: str, accelerator: "Accelerator") -> CheckResult:
    """Checks that a few steps lower the loss, and on an accelerator that it ends close to the CPU's."""
    from raybench.training.accelerators import open_accelerator

    before, after = _losses_before_and_after(accelerator)
    text = f"{accelerator.describe()}: in {_STEPS} steps the loss went from {before:.3f} to {after:.3f}"
    expected = after
    if accelerator.device.type != "cpu":
        _, expected = _losses_before_and_after(open_accelerator("cpu", Resources()))
    if after < before and math.isclose(after, expected, rel_tol=TOLERANCE):
        return CheckResult(subject, text)
    if accelerator.device.type != "cpu":
        text += f", and on the CPU to {expected:.3f}"
    return CheckResult(subject, text, "It computes wrongly. Install the pinned versions, or take the node out.")


def _losses_before_and_after(accelerator: "Accelerator") -> tuple[float, float]:
    """Returns a small LSTM's validation loss before and after a few steps."""
    from raybench.training.model_and_data import ModelAndData
    from raybench.training.trainer import Trainer

    spec, datasets, optimizers = prepare(loading.load(_SMALL_SPEC))
    dataset = next(iter(datasets.values()))
    loaded = ModelAndData(spec.model, dataset, accelerator)
    trainer = Trainer(loaded, recipe_for(spec, dataset, optimizers[0], spec.search_seeds[0]))
    before = loaded.loss("validation")
    trainer.train(_STEPS)
    return before, loaded.loss("validation")
