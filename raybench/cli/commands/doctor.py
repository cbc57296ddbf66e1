"""`raybench doctor`: prints each node's checks, the fast paths' gains, and how long an experiment will take."""

from argparse import Namespace
from collections.abc import Iterator

from raybench.engine.doctor.diagnosis import CheckGroup, examine
from raybench.engine.doctor.estimate import Estimate
from raybench.engine.doctor.gains import Gains
from raybench.errors import RaybenchError
from raybench.report.text import counted, duration, table
from raybench.spec import overrides

# What the estimate calls each kind of work, apart from training steps.
_WORK_LABELS = {"objective": "trials' evaluations", "metrics": "finals' evaluations", "test": "tests"}


def command(arguments: Namespace) -> None:
    failures = 0
    for part in examine(arguments.spec, overrides.parse(arguments.set), arguments.out):
        if isinstance(part, CheckGroup):
            failures += sum(finding.remedy is not None for finding in part.results)
            print(_describe_checks(part), end="\n\n", flush=True)
        elif isinstance(part, Gains):
            print(_describe_gains(part, is_stand_in=arguments.spec is None), end="\n\n", flush=True)
        else:
            print(_describe_estimate(part), end="\n\n", flush=True)
    if failures:
        raise RaybenchError(f"{counted(failures, 'check')} failed.")
    print("All checks passed.")


def _describe_checks(group: CheckGroup) -> str:
    lines = [group.title]
    for subject, text, remedy in group.results:
        status = "FAILED" if remedy else "ok"
        lines.append(f"  {status:<8}{subject:<11}{text}")
        if remedy:
            lines.append(" " * 21 + remedy)  # under the text
    return "\n".join(lines)


def _describe_gains(gains: Gains, *, is_stand_in: bool) -> str:
    lines = [f"Fast paths of {gains.model}, in batches of {gains.batch_size} ({gains.device})"]
    for name, why_off, by_activity in sorted(gains.paths, key=lambda path: path.why_off is not None):
        timed = ", ".join(f"{activity} {gain:.1f} times as fast" for activity, gain in by_activity.items())
        lines.append(f"  {'off' if why_off else 'on':<8}{name}: {why_off or timed}")
    if is_stand_in:
        lines.append("  That is a small stand-in. `raybench doctor SPEC` shows the paths of the spec's own model.")
    return "\n".join(lines)


def _describe_estimate(estimate: Estimate) -> str:
    rows = []
    training_first = sorted(estimate.work, key=lambda unit: (unit.dataset, not unit.optimizer))
    for unit in training_first:
        label = _WORK_LABELS.get(unit.kind) or f"steps of {unit.optimizer}"
        count = estimate.work[unit]
        total_time = duration(estimate.seconds({unit: count}))
        rows.append([unit.dataset, label, f"{count:,}", f"{estimate.timings.seconds[unit]:.3g}", total_time])
    time = duration(estimate.seconds(estimate.work))
    unshared_time = duration(estimate.seconds(estimate.unshared))
    lines = [
        f"Estimate, timed on {estimate.host}",
        table(["dataset", "work", "count", "seconds each", "time"], rows, left=2),
        "",
        f"About {time} on {estimate.layout}, or {unshared_time} if the searches share no training. It assumes that",
        *(f"  - {assumption}" for assumption in _assumptions(estimate)),
    ]
    return "\n".join(lines)


def _assumptions(estimate: Estimate) -> Iterator[str]:
    layout = estimate.layout
    if estimate.race_seeds:
        yield f"the race ends after its first {estimate.race_seeds} seeds, which is the least that it takes"
    yield f"every slot is as fast as this one was alone, and always busy: {estimate.timings.device}"
    if layout.processes > 1:
        yield "a slot's workers exchange gradients in no time"
    if layout.device == "cuda" and layout.slots_per_gpu > 1:
        yield "trials that share a card are together no faster than one"
    yield "trials cost what the spec's own model and batch size do, and none diverges"
    yield "outputs stay as long as the barely trained model's"
    yield "starting, compiling, checkpoints and lost nodes take no time"
