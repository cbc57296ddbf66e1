"""Runs the checks on every node, and compares each node with the driver."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from raybench.engine import machine as machines
from raybench.engine import sharing
from raybench.engine.doctor import gains, node_checks
from raybench.engine.doctor.estimate import Estimate, estimate
from raybench.engine.doctor.gains import Gains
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
    """One section of the doctor's output."""

    title: str
    results: list[CheckResult]


def examine(
    source: loading.SpecSource | None, overrides: Mapping[str, Any], out: Path | None = None
) -> Iterator[CheckGroup | Gains | Estimate]:
    """Yields the overall checks, each node's, the fast paths, and, given a spec, its estimate. It changes nothing."""
    with ExitStack() as stack:
        with loading.opened(source or "quickstart", overrides) as spec:
            plan = make_plan(prepare(spec)) if source else None
        resources = spec.resources
        runner: NodeRunner
        address = cluster_for(resources)
        if address:
            stack.enter_context(logs.captured(resources.storage))
            stack.enter_context(cluster.joined(address))
            machine = nodes.whole_cluster(address)
            runner = ClusterNodes()
        else:
            machine = machines.this_machine(resources)
            runner = LocalNodes(*machine.nodes)

        overall = [CheckResult("machines", _describe_machines(machine, runner))]
        layout = None
        try:
            if plan:
                layout = machines.fit(plan, machine, folder_for(spec, out))
                most = sharing.limit_before_measuring(plan, plan.searches, machine, layout, folder_for(spec, out))
                if most and any(host.node.gpus and not host.busy for host in runner.hosts):
                    chosen = sharing.choose(plan, machine, most, on_cluster=bool(address))
                    layout = sharing.layout_with(chosen.trials, plan, machine)
                    overall.append(CheckResult("sharing", sharing.describe(chosen)))
                overall.append(CheckResult("resources", str(layout)))
            else:
                layout = machines.smallest_layout(resources, machine)
        except BadSpec as error:
            overall.append(failure("resources", error, "Change the spec's resources."))
        storage_result, test_file = _write_test_file(resources.storage, stack)
        yield CheckGroup("Overall", [*overall, storage_result])

        results = _check_nodes(runner, layout.device if layout else "cpu", resources, test_file)
        yield from (CheckGroup(host.name, checks) for host, checks in results.items())
        if not layout:
            return
        healthy = [host for host, checks in results.items() if not any(result.remedy for result in checks)]
        fitting = [host for host in healthy if layout.by_devices(host.node) and host.node.cpus >= layout.threads]
        if plan:
            estimated = _estimate(plan, layout, runner, fitting)
            yield from estimated.timings.gains if isinstance(estimated, Estimate) else []
            yield estimated
        elif fitting:
            yield _gains_of_stand_in(layout, resources, runner, fitting[0])


def _describe_machines(machine: Machine, runner: NodeRunner) -> str:
    absent = len(machine.nodes) - len(runner.hosts)
    return f"{machine} at most. Nodes that are not up, and not checked: {absent}" if absent > 0 else str(machine)


def _write_test_file(location: str | None, stack: ExitStack) -> tuple[CheckResult, tuple[FileStore, str] | None]:
    """Writes a file to the storage for the nodes to find, until `stack` closes.

    Returns the check's result, and the store with the file's name if it was written.
    """
    if location is None:
        return CheckResult("storage", "resources.storage is not set, so results are kept on this machine alone"), None
    name = f".raybench-doctor-{uuid.uuid4().hex}"
    try:
        store = open_store(location)
        with store.writing(name) as path:
            path.write_text(name)
    except (OSError, ValueError) as error:
        text = redact(f"can't use {location}: {error}", location)
        return CheckResult("storage", text, "Check its name, and this machine's right to write there."), None

    @stack.callback
    def remove() -> None:
        with suppress(OSError):
            store.delete(name)

    return CheckResult("storage", without_secrets(location)), (store, name)


def _check_nodes(
    runner: NodeRunner, device: Device, resources: Resources, test_file: tuple[FileStore, str] | None
) -> dict[Host, list[CheckResult]]:
    """Compares each node's versions with the driver's, and runs the other checks on the nodes that answered."""
    driver_versions = node_checks.versions()
    answers = runner.run({host: NodeTask(node_checks.versions) for host in runner.hosts})
    results = {host: [_compare_versions(answer, driver_versions)] for host, answer in answers.items()}
    tasks = {}
    for host, answer in answers.items():
        count = {"cpu": 0, "cuda": host.node.gpus, "tpu": min(host.node.tpus, resources.workers)}[device]
        if count and host.busy:
            results[host].append(CheckResult("devices", "they are in use", "Run doctor when no experiment is running."))
            count = 0
        if not isinstance(answer, Exception):
            # A node without the experiment's kind of device, such as a head, shows that it can train on its CPU.
            kind: Device = device if count else "cpu"
            node_resources = resources if count else Resources(storage=resources.storage)
            tasks[host] = NodeTask(partial(node_checks.check_node, kind, count, node_resources, test_file), kind, count)
    for host, checks in runner.run(tasks).items():
        if isinstance(checks, Exception):
            results[host].append(failure("node", checks, "Look at this node's memory, and at Ray's logs on it."))
        else:
            results[host] += checks
    return results


def _compare_versions(on_node: dict[str, str] | Exception, on_driver: dict[str, str]) -> CheckResult:
    if isinstance(on_node, Exception):
        return failure("versions", on_node, _REINSTALL)
    differences = [
        f"{name} {on_node.get(name)} (driver: {expected})"
        for name, expected in on_driver.items()
        if on_node.get(name) != expected
    ]
    if differences:
        return CheckResult("versions", ", ".join(differences), _REINSTALL)
    return CheckResult("versions", ", ".join(f"{name} {version}" for name, version in on_node.items()))


def _gains_of_stand_in(layout: SlotLayout, resources: Resources, runner: NodeRunner, host: Host) -> CheckGroup | Gains:
    function = partial(gains.of_stand_in, layout.device, resources, layout.threads)
    count = {"cpu": 0, "cuda": 1, "tpu": layout.workers}[layout.device]
    result = runner.run({host: NodeTask(function, layout.device, count)})[host]
    if isinstance(result, Exception):
        return CheckGroup("Fast paths", [failure("timing", result, "`raybench train quickstart` shows more.")])
    return result


def _estimate(plan: Plan, layout: SlotLayout, runner: NodeRunner, hosts: Sequence[Host]) -> CheckGroup | Estimate:
    """Returns an estimate timed on the first of the healthy nodes that are large enough, or why there is none."""
    if not hosts:
        text = "no healthy node that is up has the devices and CPUs that a trial needs"
        remedy = "Fix what failed above, or start a node that has them."
        return CheckGroup("Estimate", [CheckResult("timing", text, remedy)])
    result = estimate(plan, layout, runner, hosts[0])
    if isinstance(result, Exception):
        return CheckGroup("Estimate", [failure("timing", result, "`raybench train` with this spec shows more.")])
    return result
