"""Checks this machine's memory, limits and drives."""

import errno
import fcntl
import mmap
import os
import resource
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from kvtier.cli.doctor.finding import Outcomes
from kvtier.core.chunks import Run
from kvtier.core.units import format_size
from kvtier.memory.arena import Arena, HugePages
from kvtier.memory.kernel_files import KernelFiles, read_text
from kvtier.memory.numa.nodes import HUGE_PAGE_BYTES
from kvtier.server.config.settings import Settings
from kvtier.server.locks import check_open_files
from kvtier.tiers.disk.folder import Folder
from kvtier.tiers.disk.opening import check_mounted, refuse_repeats
from kvtier.tiers.disk.roster import Roster
from kvtier.tiers.disk.tier import check_size

# Each rank of an 8-GPU server keeps some tens of sockets open.
_AMPLE_FILES = 4096
_IN_MEMORY = ("tmpfs", "ramfs")


def check_memory(size_bytes: int, huge_pages: HugePages, files: KernelFiles) -> Outcomes:
    if not size_bytes:
        yield "skip", "the host tier is off"
        return
    is_reserved = Arena.reserve(size_bytes, huge_pages, files).is_hugetlb
    yield "ok", f"there is room for a host tier of {format_size(size_bytes)}"
    if huge_pages != "off" and not is_reserved:
        trial = Run(0, 2 * HUGE_PAGE_BYTES)
        if not Arena.reserve(trial.size_bytes, "transparent", files).back(trial, "transparent"):
            setting = files.sys / "kernel/mm/transparent_hugepage/shmem_enabled"
            yield "warn", f"it gets no huge pages, so copies are slower; write advise to {setting}"


def check_limits(host_bytes: int, files: KernelFiles) -> Outcomes:
    most_files = check_open_files()
    if most_files < _AMPLE_FILES:
        advice = f"raise `ulimit -Hn`, or LimitNOFILE, to {_AMPLE_FILES} or more"
        yield "warn", f"{most_files} open files may not do for many workers; {advice}"
    else:
        yield "ok", f"a process may open {most_files:,} files"
    locked_bytes, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if locked_bytes == resource.RLIM_INFINITY or locked_bytes >= host_bytes:
        yield "ok", "a process may lock all of the host tier"
        return
    limit = f"a process may lock {format_size(locked_bytes)}, less than the host tier"
    if has_nvidia_driver(files) or any((files.sys / "class/infiniband").glob("*")):
        advice = "set `ulimit -l unlimited`, LimitMEMLOCK=infinity or Docker's --ulimit memlock=-1"
        yield "warn", f"{limit}, so pinning it for a GPU or RDMA may fail; {advice}"
    else:
        yield "ok", f"{limit}, which matters only with a GPU or RDMA"


def has_nvidia_driver(files: KernelFiles) -> bool:
    return (files.proc / "driver/nvidia").exists()


def check_histories(folder: Path, files: KernelFiles) -> Outcomes:
    there = _writable(folder, "data_dir")
    if (kind := _file_system(there, files)) in (*_IN_MEMORY, "overlay"):
        advice = "put data_dir on a drive, or on a container's volume"
        yield "warn", f"{folder} is on {kind}, which a restart may empty; {advice}"
    else:
        yield "ok", f"{folder} has {format_size(shutil.disk_usage(there).free)} free"


def check_trace_file(path: Path) -> Outcomes:
    there = path if os.path.exists(path) else path.parent
    if path.is_dir() or not os.access(there, os.W_OK):
        yield "fail", f"this user can't write {path}; make its folder, or change trace_file"


def check_idle_drives(settings: Settings, files: KernelFiles) -> Outcomes:
    """For a daemon that has yet to start."""
    if folders := settings.drives:
        check_size(settings.disk_size)
        refuse_repeats(folders)
        roster = Roster(settings.data_dir / "drives.json")
        for folder in folders:
            check_mounted(folder, roster)
            if os.path.isdir(folder):
                with closing(Folder(folder)) as drive:  # Another daemon would hold its lock.
                    drive.check_format()
    yield from check_drives(folders, settings.disk_size, files)


def check_drives(folders: Sequence[Path], size_bytes: int, files: KernelFiles) -> Outcomes:
    """`size_bytes` is the quota of each."""
    if not folders:
        yield "skip", "the disk tier is off"
    devices: dict[int, Path] = {}
    for folder in folders:
        there = _writable(folder, "disk_dirs")
        held_bytes = sum(file.stat().st_blocks * 512 for file in folder.glob("*"))
        room_bytes = shutil.disk_usage(there).free + held_bytes
        if (kind := _file_system(there, files)) in _IN_MEMORY:
            yield "warn", f"{folder} is on {kind}, so it takes memory; set disk_dirs to a drive"
        elif not _takes_direct_writes(there):
            advice = "use a local file system such as XFS or ext4"
            yield "warn", f"{folder} refuses O_DIRECT, so KV goes through the page cache; {advice}"
        else:
            yield "ok", f"{folder} takes O_DIRECT, and has room for {format_size(room_bytes)}"
        if room_bytes < size_bytes:
            room = f"{format_size(room_bytes)} of disk_size's {format_size(size_bytes)}"
            yield "warn", f"{folder} has room for only {room}; free some, or lower disk_size"
        if (first := devices.setdefault(there.stat().st_dev, folder)) != folder:
            yield "warn", f"{first} and {folder} are on one file system; is each drive mounted?"


def _writable(folder: Path, setting: str) -> Path:
    """The folder, or the one in which the daemon would make it."""
    there = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    try:
        tempfile.TemporaryFile(dir=there).close()
    except OSError as error:
        problem = f"this user can't write to {there} ({error.strerror})"
        raise OSError(f"{problem}; run as the daemon's user, or change {setting}") from None
    return there


def _takes_direct_writes(folder: Path) -> bool:
    with tempfile.TemporaryFile(dir=folder) as file, mmap.mmap(-1, mmap.PAGESIZE) as page:
        try:
            fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
            os.pwrite(file.fileno(), page, 0)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            return False
    return True


def _file_system(path: Path, files: KernelFiles) -> str:
    device = path.stat().st_dev
    for line in read_text(files.proc / "self/mountinfo").splitlines():
        if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
            return line.partition(" - ")[2].split()[0]
    return ""
