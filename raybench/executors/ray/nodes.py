"""Lists the nodes that the joined cluster has, and those that its autoscaler may add."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import ray
from ruamel.yaml import YAML

from raybench.executors.layout import Machine, Node

CLUSTER_FILE = "~/ray_bootstrap_config.yaml"  # `ray up` leaves it on the head. Ray has no call that gives its limits

_HEAD = "node:__internal_head__"


def node_of(resources: Mapping[str, float]) -> Node:
    """Returns the node that a dict of Ray's resources describes."""
    node = Node(*(int(resources.get(name, 0)) for name in ("CPU", "GPU", "TPU")))
    return node._replace(
        memory=resources.get("memory", node.memory), object_store_memory=resources.get("object_store_memory", 0)
    )


def present() -> list[Node]:
    """Returns the nodes that are alive now."""
    return [node_of(node["Resources"]) for node in ray.nodes() if node["Alive"]]


def whole_cluster(address: str) -> Machine:
    """Returns the cluster at the largest size that its autoscaler allows."""
    alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    head = [node_of(resources) for resources in alive if _HEAD in resources]
    workers = [node_of(resources) for resources in alive if _HEAD not in resources]
    file = Path(CLUSTER_FILE).expanduser()
    config = (YAML(typ="safe").load(file) if file.is_file() else None) or {}
    allowed, open_ended = _allowed(config, workers)
    return Machine(f"the cluster at {address}", head + allowed, open_ended)


def _allowed(config: Mapping[str, Any], present: list[Node]) -> tuple[list[Node], bool]:
    """Returns the worker nodes that are up or may be added, and whether nodes of unknown size may be added too."""
    max_workers = config.get("max_workers", 0)
    unmatched = list(present)
    coming = []
    unknown = 0  # nodes whose type doesn't state its size
    node_types = config.get("available_node_types", {})

    def size(name: str) -> tuple[int, int, int]:
        node = node_of(node_types[name].get("resources", {}))
        return node.tpus, node.gpus, node.cpus

    # Accelerators come first, since the cluster's limit may be lower than the sum of its node types' limits.
    for name in sorted(node_types, key=size, reverse=True):
        node = node_of(node_types[name].get("resources", {}))
        default_limit = 0 if name == config.get("head_node_type") else max_workers
        for _ in range(min(max_workers, node_types[name].get("max_workers", default_limit))):
            same = next((other for other in unmatched if other[:3] == node[:3]), None)  # memory is not compared
            if not node.cpus:
                unknown += 1
            elif same:
                unmatched.remove(same)
            else:
                coming.append(node)
    vacant = max(0, max_workers - len(present))
    return present + coming[:vacant], vacant > 0 and unknown > len(unmatched)
