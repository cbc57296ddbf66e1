"""The nodes that the joined cluster has, and those that its autoscaler may add."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray
from ruamel.yaml import YAML

from raybench.executors.layout import Machine, Node

CLUSTER_FILE = "~/ray_bootstrap_config.yaml"  # `ray up` leaves it on the head. Ray has no call that gives its limits

_HEAD = "node:__internal_head__"


def node_of(resources: Mapping[str, float]) -> Node:
    node = Node(*(int(resources.get(name, 0)) for name in ("CPU", "GPU", "TPU")))
    return node._replace(memory=resources.get("memory", node.memory))


def present() -> list[Node]:
    return [node_of(node["Resources"]) for node in ray.nodes() if node["Alive"]]


def whole_cluster(address: str) -> Machine:
    alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    head = [node_of(resources) for resources in alive if _HEAD in resources]
    workers = [node_of(resources) for resources in alive if _HEAD not in resources]
    file = Path(CLUSTER_FILE).expanduser()
    config = (YAML(typ="safe").load(file) if file.is_file() else None) or {}
    allowed, open_ended = _allowed(config, workers)
    return Machine(f"the cluster at {address}", head + allowed, open_ended)


def _allowed(config: Mapping[str, Any], present: list[Node]) -> tuple[list[Node], bool]:
    """The workers that are there and those that may come, and whether some that may come are of unknown size."""
    most = config.get("max_workers", 0)
    unmatched, coming, unknown = list(present), [], 0
    kinds = config.get("available_node_types", {})
    # Accelerators first, since the cluster's limit may be lower than the sum of its kinds'.
    for name, kind in sorted(
        kinds.items(), key=lambda item: node_of(item[1].get("resources", {}))[2::-1], reverse=True
    ):
        node = node_of(kind.get("resources", {}))
        for _ in range(min(most, kind.get("max_workers", 0 if name == config.get("head_node_type") else most))):
            if not node.cpus:
                unknown += 1
            elif same := next((other for other in unmatched if other[:3] == node[:3]), None):
                unmatched.remove(same)
            else:
                coming.append(node)
    vacant = max(0, most - len(present))
    return present + coming[:vacant], vacant > 0 and unknown > len(unmatched)
