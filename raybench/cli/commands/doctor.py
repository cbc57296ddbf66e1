"""`raybench doctor`: each node's checks, and the estimate of an experiment's time."""

from argparse import Namespace

from raybench.cli.display import duration
from raybench.engine.doctor.diagnosis import CheckGroup, examine
from raybench.engine.doctor.estimate import Estimate
from raybench.errors import RaybenchError
from raybench.report.text import table
from raybench.spec import overrides

_KINDS = {"objective": "trials' evaluations", "metrics": "finals' evaluations", "test": "tests"}


def command(arguments: Namespace) -> None:
    failures = 0
    for part in examine(arguments.spec, overrides.parse(arguments.set), arguments.out):
        if isinstance(part, CheckGroup):
            failures += sum(finding.remedy is not None for finding in part.results)
        print(_section(part) if isinstance(part, CheckGroup) else _estimate(part), end="\n\n", flush=True)
    if failures:
        raise RaybenchError(f"{failures} {'check' if failures == 1 else 'checks'} failed.")
    print("All checks passed.")


def _section(section: CheckGroup) -> str:
    lines = [section.title]
    for subject, text, remedy in section.results:
        lines.append(f"  {'FAILED' if remedy else 'ok':<8}{subject:<11}{text}")
        lines += [f"{'':21}{remedy}"] if remedy else []
    return "\n".join(lines)


def _estimate(estimate: Estimate) -> str:
    layout, each = estimate.layout, estimate.timings.seconds
    rows = [
        [
            unit.dataset,
            _KINDS.get(unit.kind) or f"steps of {unit.optimizer}",
            f"{count:,}",
            f"{each[unit]:.3g}",
            duration(estimate.seconds({unit: count})),
        ]
        for unit, count in sorted(estimate.work.items(), key=lambda item: (item[0].dataset, not item[0].optimizer))
    ]
    assumed = {
        f"every slot is as fast as this one was alone, and always busy: {estimate.timings.device}": True,
        "a slot's workers exchange gradients in no time": layout.processes > 1,
        "trials that share a card are together no faster than one": layout.device == "cuda"
        and layout.slots_per_gpu > 1,
        "trials cost what the spec's own model and batch size do, and none diverges": True,
        "outputs stay as long as the barely trained model's": True,
        "starting, compiling, checkpoints and lost nodes take no time": True,
    }
    return "\n".join(
        [
            f"Estimate, timed on {estimate.host}",
            table(["dataset", "work", "count", "seconds each", "time"], rows, left=2),
            "",
            f"About {duration(estimate.seconds(estimate.work))} on {layout}, "
            f"or {duration(estimate.seconds(estimate.unshared))} if the searches share no training. It assumes that",
            *(f"  - {text}" for text, holds in assumed.items() if holds),
        ]
    )
