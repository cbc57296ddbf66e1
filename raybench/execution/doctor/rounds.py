"""Goes round the nodes, and compares what each finds."""

import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from raybench.errors import BadSpec
from raybench.execution import machine as machines
from raybench.execution.doctor import checkup
from raybench.execution.doctor.checkup import Finding, failure
from raybench.execution.doctor.estimate import Estimate, estimate
from raybench.execution.plan import Plan, make_plan, prepare
from raybench.execution.run import fit, folder_for
from raybench.redaction import redact, without_secrets
from raybench.runtime import cluster, nodes
from raybench.runtime.logs import logging_aside
from raybench.runtime.shape import Machine, Shape
from raybench.runtime.visits import Errand, Host, Hosts, InCluster, OnThisMachine
from raybench.spec import loading
from raybench.spec.resources import Device, Resources
from raybench.storage.disks import Store, open_store

_REINSTALL = "Install the driver's copy of raybench there, with its constraints file."


class Section(NamedTuple):
    title: str
    findings: list[Finding]


def examine(
    source: loading.Source | None, overrides: Mapping[str, Any], out: Path | None = None
) -> Iterator[Section | Estimate]:
    """The machines as a whole, then each node, and then, given a spec, its estimate. It changes no results."""
    with ExitStack() as stack:
        with loading.opened(source or "quickstart", overrides) as spec:
            plan = make_plan(prepare(spec)) if source else None
        resources = spec.resources
        hosts: Hosts
        if address := cluster.find_cluster():
            stack.enter_context(logging_aside(resources.storage))(Path(os.devnull))
            stack.enter_context(cluster.joined(address))
            machine, hosts = nodes.whole_cluster(address), InCluster()
        else:
            machine = machines.this_machine(resources)
            hosts = OnThisMachine(*machine.nodes)

        overall, shape = [Finding("machines", _machines(machine, hosts))], None
        try:
            shape = fit(plan, machine, folder_for(spec, out)) if plan else machines.least_shape(resources, machine)
            overall += [Finding("resources", str(shape))] if plan else []
        except BadSpec as error:
            overall.append(failure("resources", error, "Change the spec's resources."))
        finding, note = _leave_note(resources.storage, stack)
        yield Section("Overall", [*overall, finding])

        found = _on_nodes(hosts, shape.device if shape else "cpu", resources, note)
        yield from (Section(host.name, findings) for host, findings in found.items())
        if plan and shape:
            sound = [host for host, findings in found.items() if not any(finding.remedy for finding in findings)]
            yield _estimate(plan, shape, hosts, sound)


def _machines(machine: Machine, hosts: Hosts) -> str:
    absent = len(machine.nodes) - len(hosts.all)
    return f"{machine} at most. Nodes that are not up, and not checked: {absent}" if absent > 0 else str(machine)


def _leave_note(location: str | None, stack: ExitStack) -> tuple[Finding, tuple[Store, str] | None]:
    """A file in the storage, for the nodes to find."""
    if location is None:
        return Finding("storage", "resources.storage is not set, so results are kept on this machine alone"), None
    name = f".raybench-doctor-{uuid.uuid4().hex}"
    try:
        with (store := open_store(location)).writing(name) as path:
            path.write_text(name)
    except (OSError, ValueError) as error:
        text = redact(f"can't use {location}: {error}", location)
        return Finding("storage", text, "Check its name, and this machine's right to write there."), None

    @stack.callback
    def remove() -> None:
        with suppress(OSError):
            store.delete(name)

    return Finding("storage", without_secrets(location)), (store, name)


def _on_nodes(
    hosts: Hosts, device: Device, resources: Resources, note: tuple[Store, str] | None
) -> dict[Host, list[Finding]]:
    ours = checkup.versions()
    answers = hosts.visit({host: Errand(checkup.versions) for host in hosts.all})
    found = {host: [_compared(answer, ours)] for host, answer in answers.items()}
    errands = {}
    for host, answer in answers.items():
        count = {"cpu": 0, "cuda": host.node.gpus, "tpu": min(host.node.tpus, resources.workers)}[device]
        if count and host.busy:
            found[host].append(Finding("devices", "they are in use", "Run doctor when no experiment is running."))
            count = 0
        if not isinstance(answer, Exception):
            # A node without the experiment's kind of device, such as a head, shows that it can train on its CPU.
            kind, own = (device, resources) if count else ("cpu", Resources(storage=resources.storage))
            errands[host] = Errand(partial(checkup.everything, kind, count, own, note), kind, count)
    for host, findings in hosts.visit(errands).items():
        lost = "Look at this node's memory, and at Ray's logs on it."
        found[host] += [failure("node", findings, lost)] if isinstance(findings, Exception) else findings
    return found


def _compared(found: dict[str, str] | Exception, ours: dict[str, str]) -> Finding:
    if isinstance(found, Exception):
        return failure("versions", found, _REINSTALL)
    if others := [f"{name} {found.get(name)} (driver: {own})" for name, own in ours.items() if found.get(name) != own]:
        return Finding("versions", ", ".join(others), _REINSTALL)
    return Finding("versions", ", ".join(map(" ".join, found.items())))


def _estimate(plan: Plan, shape: Shape, hosts: Hosts, sound: Sequence[Host]) -> Section | Estimate:
    host = next((host for host in sound if shape.by_devices(host.node) and host.node.cpus >= shape.threads), None)
    if host is None:
        remedy = "Mend what failed above, or start a node that can."
        return Section("Estimate", [Finding("timing", "no sound node that is up can hold a trial", remedy)])
    if isinstance(found := estimate(plan, shape, hosts, host), Exception):
        return Section("Estimate", [failure("timing", found, "`raybench train` with this spec shows more.")])
    return found
