"""/proc and /sys of a made-up machine."""

from typing import NamedTuple

from kvtier.memory.kernel_files import KernelFiles

MIB, GIB = 2**20, 2**30
_POOL = "hugepages/hugepages-2048kB"


class Node(NamedTuple):
    cpus: str
    total_gib: int
    free_gib: int | None = None
    cache_gib: int = 0
    hugetlb_gib: int = 0
    distance: str = ""


def machine(root, nodes, allowed="0-63", more=None):
    texts = {
        "proc/self/status": f"Name:\tkvtier\nMems_allowed_list:\t{allowed}",
        "sys/devices/system/node/online": ",".join(map(str, nodes)),
        f"sys/kernel/mm/{_POOL}/free_hugepages": sum(n.hugetlb_gib for n in nodes.values()) * 512,
    }
    for number, node in nodes.items():
        folder = f"sys/devices/system/node/node{number}"
        free_gib = node.total_gib if node.free_gib is None else node.free_gib
        gib = {"MemTotal": node.total_gib, "MemFree": free_gib, "Inactive(file)": node.cache_gib}
        lines = (f"Node {number} {name}:  {size * 2**20} kB" for name, size in gib.items())
        texts[f"{folder}/meminfo"] = "\n".join(lines)
        texts[f"{folder}/cpulist"] = node.cpus
        texts[f"{folder}/distance"] = node.distance
        texts[f"{folder}/{_POOL}/free_hugepages"] = node.hugetlb_gib * 512
    for name, text in (texts | (more or {})).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return KernelFiles(root / "proc", root / "sys")
