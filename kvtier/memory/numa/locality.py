"""Which NUMA node a worker is on."""

import os
from functools import cache

from kvtier.memory.gpu.device import Device
from kvtier.memory.kernel_files import MACHINE, KernelFiles, read_number
from kvtier.memory.numa.nodes import allowed_nodes, policy_nodes, read_nodes


class Locality:
    """Reads the machine once. A thread's binding is asked anew, since engines bind theirs late."""

    def __init__(self, files: KernelFiles) -> None:
        self._devices = files.sys / "bus/pci/devices"
        self._cpus = {node.number: node.cpus for node in read_nodes(files)}
        self._allowed = frozenset(node.number for node in allowed_nodes(files))
        self._device_nodes: dict[str, int | None] = {}

    def node(self, pci_address: str | None = None) -> int | None:
        """That of the GPU, or else the one that this thread is bound to.

        None if there is no such node, or the machine has no other.
        """
        if len(self._cpus) < 2:
            return None
        if pci_address and (node := self._device_node(pci_address)) is not None:
            return node
        cpus = os.sched_getaffinity(0)
        for number, own in self._cpus.items():
            if cpus <= own:
                return number
        memories = policy_nodes() or self._allowed
        return next(iter(memories)) if len(memories) == 1 else None

    def copy_cpus(self) -> list[int]:
        """This thread's CPUs on its node, if it may also run elsewhere. Otherwise none."""
        if (node := self.node()) is None:
            return []
        cpus, own = os.sched_getaffinity(0), self._cpus.get(node, frozenset())
        return [] if cpus <= own else sorted(cpus & own)

    def _device_node(self, pci_address: str) -> int | None:
        if pci_address not in self._device_nodes:
            self._device_nodes[pci_address] = read_number(self._devices / pci_address / "numa_node")
        return self._device_nodes[pci_address]


@cache
def locality() -> Locality:
    return Locality(MACHINE)


def worker_nodes(device: Device | None) -> list[int]:
    """As a request names them, for KV on this GPU or on the host."""
    node = locality().node(device.pci_address if device else None)
    return [] if node is None else [node]
