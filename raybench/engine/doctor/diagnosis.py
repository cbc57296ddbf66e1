"""Goes round the nodes, and compares what each finds."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from raybench.engine import machine as machines
from raybench.engine.doctor import node_checks
from raybench.engine.doctor.estimate import Estimate, estimate
from raybench.engine.doctor.node_checks import CheckResult, failure
from raybench.engine.executor import cluster_for
from raybench.engine.opening import folder_for
from raybench.engine.plan import Plan, make_plan, prepare
from raybench.errors import BadSpec
from raybench.executors.layout import Machine, SlotLayout
from raybench.executors.ray import cluster, logs, nodes
from raybench.executors.ray.node_tasks import ClusterNodes, Host, LocalNodes, NodeRunner, NodeTask
from raybench.redaction import redact, without_secrets
from raybench.spec import loading
from raybench.spec.resources import Device, Resources
from raybench.storage.stores import FileStore, open_store

_REINSTALL = "Install the driver's copy of raybench there, with its constraints file."


class CheckGroup(NamedTuple):
    title: str
    findings: list[CheckResult]


def examine(
    source: loading.SpecSource | None, overrides: Mapping[str, Any], out: Path | None = None
) -> Iterator[CheckGroup | Estimate]:
    """The machines as a whole, then each node, and then, given a spec, its estimate. It changes no results."""
    with ExitStack() as stack:
        with loading.opened(source or "quickstart", overrides) as spec:
            plan = make_plan(prepare(spec)) if source else None
        resources = spec.resources
        hosts: NodeRunner
        if address := cluster_for(resources):
            stack.enter_context(logs.captured(resources.storage))
            stack.enter_context(cluster.joined(address))
            machine, hosts = nodes.whole_cluster(address), ClusterNodes()
        else:
            machine = machines.this_machine(resources)
            hosts = LocalNodes(*machine.nodes)

        overall, layout = [CheckResult("machines", _machines(machine, hosts))], None
        try:
            layout = (
                machines.fit(plan, machine, folder_for(spec, out))
                if plan
                else machines.smallest_layout(resources, machine)
            )
            overall += [CheckResult("resources", str(layout))] if plan else []
        except BadSpec as error:
            overall.append(failure("resources", error, "Change the spec's resources."))
        finding, note = _leave_note(resources.storage, stack)
        yield CheckGroup("Overall", [*overall, finding])

        found = _on_nodes(hosts, layout.device if layout else "cpu", resources, note)
        yield from (CheckGroup(host.name, findings) for host, findings in found.items())
        if plan and layout:
            sound = [host for host, findings in found.items() if not any(finding.remedy for finding in findings)]
            yield _estimate(plan, layout, hosts, sound)


def _machines(machine: Machine, hosts: NodeRunner) -> str:
    absent = len(machine.nodes) - len(hosts.all)
    return f"{machine} at most. Nodes that are not up, and not checked: {absent}" if absent > 0 else str(machine)


def _leave_note(location: str | None, stack: ExitStack) -> tuple[CheckResult, tuple[FileStore, str] | None]:
    """A file in the storage, for the nodes to find."""
    if location is None:
        return CheckResult("storage", "resources.storage is not set, so results are kept on this machine alone"), None
    name = f".raybench-doctor-{uuid.uuid4().hex}"
    try:
        with (store := open_store(location)).writing(name) as path:
            path.write_text(name)
    except (OSError, ValueError) as error:
        text = redact(f"can't use {location}: {error}", location)
        return CheckResult("storage", text, "Check its name, and this machine's right to write there."), None

    @stack.callback
    def remove() -> None:
        with suppress(OSError):
            store.delete(name)

    return CheckResult("storage", without_secrets(location)), (store, name)


def _on_nodes(
    hosts: NodeRunner, device: Device, resources: Resources, note: tuple[FileStore, str] | None
) -> dict[Host, list[CheckResult]]:
    ours = node_checks.versions()
    answers = hosts.visit({host: NodeTask(node_checks.versions) for host in hosts.all})
    found = {host: [_compared(answer, ours)] for host, answer in answers.items()}
    errands = {}
    for host, answer in answers.items():
        count = {"cpu": 0, "cuda": host.node.gpus, "tpu": min(host.node.tpus, resources.workers)}[device]
        if count and host.busy:
            found[host].append(CheckResult("devices", "they are in use", "Run doctor when no experiment is running."))
            count = 0
        if not isinstance(answer, Exception):
            # A node without the experiment's kind of device, such as a head, shows that it can train on its CPU.
            kind, own = (device, resources) if count else ("cpu", Resources(storage=resources.storage))
            errands[host] = NodeTask(partial(node_checks.everything, kind, count, own, note), kind, count)
    for host, findings in hosts.visit(errands).items():
        lost = "Look at this node's memory, and at Ray's logs on it."
        found[host] += [failure("node", findings, lost)] if isinstance(findings, Exception) else findings
    return found


def _compared(found: dict[str, str] | Exception, ours: dict[str, str]) -> CheckResult:
    if isinstance(found, Exception):
        return failure("versions", found, _REINSTALL)
    if others := [f"{name} {found.get(name)} (driver: {own})" for name, own in ours.items() if found.get(name) != own]:
        return CheckResult("versions", ", ".join(others), _REINSTALL)
    return CheckResult("versions", ", ".join(map(" ".join, found.items())))


def _estimate(plan: Plan, layout: SlotLayout, hosts: NodeRunner, sound: Sequence[Host]) -> CheckGroup | Estimate:
    host = next((host for host in sound if layout.by_devices(host.node) and host.node.cpus >= layout.threads), None)
    if host is None:
        remedy = "Mend what failed above, or start a node that can."
        return CheckGroup("Estimate", [CheckResult("timing", "no sound node that is up can hold a trial", remedy)])
    if isinstance(found := estimate(plan, layout, hosts, host), Exception):
        return CheckGroup("Estimate", [failure("timing", found, "`raybench train` with this spec shows more.")])
    return found
