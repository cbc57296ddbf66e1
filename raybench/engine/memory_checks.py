"""Refuses a model that can't fit in memory, even with one example at a time and gradient checkpointing."""

from collections.abc import Callable

from raybench.errors import BadSpec
from raybench.executors.layout import Machine, SlotLayout
from raybench.report.text import listed
from raybench.training.footprint import LIBRARY_BYTES, Footprint, ModelSize, machine_memory


def check(footprint: Footprint, layout: SlotLayout, machine: Machine) -> None:
    """Raises BadSpec, with what to lower, if the slots of this layout can't hold the footprint."""
    if machine.open_ended:
        return
    if layout.device == "cuda":
        _check_cards(footprint, layout, machine)
    _check_hosts(footprint, layout, machine)


def check_loadable(size: ModelSize) -> None:
    """Refuses weights that this process can't read, as it must for their fingerprint even if it trains nothing."""
    if size.total_bytes > machine_memory():
        problem = (
            f"its weights take {_gigabytes(size.total_bytes)}, and this machine has {_gigabytes(machine_memory())}"
        )
        raise BadSpec("model", f"{problem} of memory to read them into. Use a smaller model, or a larger machine.")


def _check_cards(footprint: Footprint, layout: SlotLayout, machine: Machine) -> None:
    card = max(node.gpu_memory for node in machine.nodes if node.gpus)
    if footprint.on_device * layout.slots_per_gpu <= card:
        return
    need = _need(footprint.on_device, _parts_on_device(footprint))
    if footprint.on_device <= card:
        most = int(card // footprint.on_device)
        raise BadSpec("resources.slots_per_gpu", f"{need} A card has {_gigabytes(card)}. Ask for at most {most}.")
    remedies = _remedies(footprint, lambda other: other.on_device <= card)
    raise BadSpec("model", f"{need} A card has {_gigabytes(card)}. Use {remedies}, or a larger card.")


def _check_hosts(footprint: Footprint, layout: SlotLayout, machine: Machine) -> None:
    on_cpu = layout.device == "cpu"
    nodes = [node._replace(memory=node.memory + node.object_store_memory) for node in machine.nodes]
    bytes_each = LIBRARY_BYTES + footprint.on_host(on_cpu=on_cpu)
    most_slots = layout.room(nodes, bytes_each)
    if most_slots >= layout.slots:
        return
    parts = _parts_on_device(footprint) if on_cpu else {}
    parts |= {"copies of weights on the host": footprint.copies(on_cpu=on_cpu), "the libraries": LIBRARY_BYTES}
    need = _need(bytes_each, parts)
    largest = max(node.memory for node in nodes if layout.by_devices(node))
    has = f"{machine.label} has {_gigabytes(largest)}{' on its largest node' if len(nodes) > 1 else ''}"
    if bytes_each <= largest:
        key, count = ("slots", layout.slots) if most_slots else ("workers", layout.workers)
        remedy = f"Ask for at most {most_slots}." if most_slots else "Ask for fewer."
        raise BadSpec(f"resources.{key}", f"{need} Each of {count} {key} needs that, and {has}. {remedy}")
    remedies = _remedies(footprint, lambda other: LIBRARY_BYTES + other.on_host(on_cpu=on_cpu) <= largest)
    raise BadSpec("model", f"{need} But {has}. Use {remedies}, or a machine with more memory.")


def _parts_on_device(footprint: Footprint) -> dict[str, int]:
    return {
        "the weights": footprint.size.total_bytes,
        "gradients": footprint.size.trainable_bytes,
        f"the state of {footprint.optimizer}": footprint.optimizer_state,
    }


def _need(total: int, parts: dict[str, int]) -> str:
    named = listed([f"{_gigabytes(size)} for {what}" for what, size in parts.items() if size])
    return f"it needs at least {_gigabytes(total)} of memory to train, even with gradient checkpointing: {named}."


def _remedies(footprint: Footprint, fits: Callable[[Footprint], bool]) -> str:
    """Names only what would be enough."""
    size = footprint.size
    remedies = []
    if size.restored and fits(footprint._replace(size=size._replace(trainable=0, restored=0, merged=size.total))):
        remedies.append("model.lora")
    if size.merged and fits(footprint._replace(size=size._replace(trainable=0, merged=0))):
        remedies.append("fewer model.lora.modules or a lower model.lora.rank")
    if footprint.optimizer_state and fits(footprint._replace(state_per_weight=0)):
        remedies.append(f"adafactor or sgd in place of {footprint.optimizer}")
    return ", ".join([*remedies, "a smaller model"])


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.0f} GB" if size >= 1e11 else f"{size / 1e9:.3g} GB"
