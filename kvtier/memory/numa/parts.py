"""Splits an arena into a part for each NUMA node. No I/O."""

from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

from kvtier.memory.numa.nodes import Node

# A node that is filled to the last page starves the processes that are bound to it.
_SPARED_SHARE = 1 / 32


class Part(NamedTuple):
    node: int
    offset: int
    size_bytes: int


def choose_nodes(allowed: Sequence[Node], policy: Set[int] | None, cpus: Set[int]) -> list[Node]:
    """The nodes that get a part, for a process with this memory policy and these CPUs."""
    if policy is None:
        # Without policies, only a thread that runs on a node can take its memory.
        chosen = [node for node in allowed if node.cpus & cpus]
    elif policy:
        chosen = [node for node in allowed if node.number in policy]
    else:
        # A node without CPUs is a GPU's own memory, or a slow expander.
        chosen = [node for node in allowed if node.cpus]
    return chosen or list(allowed)


def split(size_bytes: int, nodes: Sequence[Node], unit_bytes: int, is_hugetlb: bool) -> list[Part]:
    """In proportion to the nodes' sizes, as far as each has room. Parts start at whole units."""
    rooms = {
        node.number: node.hugetlb_bytes
        if is_hugetlb
        else max(node.room_bytes - node.total_bytes * _SPARED_SHARE, 1)
        for node in nodes
    }
    shares = _fill(size_bytes, {node.number: node.total_bytes for node in nodes}, rooms)
    parts, offset, sum_bytes = [], 0, 0.0
    for node in nodes:
        sum_bytes += shares[node.number]
        end = min(round(sum_bytes / unit_bytes) * unit_bytes, size_bytes)
        end = size_bytes if sum_bytes > size_bytes - 1 else end
        if end > offset:
            parts.append(Part(node.number, offset, end - offset))
            offset = end
    return parts or [Part(nodes[0].number if nodes else 0, 0, size_bytes)]


def _fill(
    size_bytes: float, weights: Mapping[int, int], rooms: Mapping[int, float]
) -> dict[int, float]:
    if 0 < (room_bytes := sum(rooms.values())) <= size_bytes:
        return {node: size_bytes * room / room_bytes for node, room in rooms.items()}
    shares, weight = {}, sum(weights.values())
    # The fullest come first, so that the others take over what those can't hold.
    for node in sorted(weights, key=lambda node: rooms[node] / weights[node]):
        shares[node] = min(size_bytes * weights[node] / weight, rooms[node])
        size_bytes -= shares[node]
        weight -= weights[node]
    return shares


def nearest_parts(nodes: Sequence[Node], parts: Sequence[Part]) -> dict[int, int]:
    """For each node, the node of the part that serves its workers."""
    homes = [part.node for part in parts]
    return {
        node.number: min(homes, key=lambda home: (home != node.number, node.distances.get(home, 0)))
        for node in nodes
    }
