"""A folder's files: their size, and their pages in the page cache."""

import contextlib
import ctypes
import mmap
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kvtier.core.units import format_size
from kvtier_bench.errors import require

_STAT_BLOCK_BYTES = 512
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mincore.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p


class Usage(NamedTuple):
    apparent_bytes: int
    allocated_bytes: int


def usage(folder: Path) -> Usage:
    """As `du` counts, with the folder itself."""
    found = []
    for path in (folder, *folder.rglob("*")):
        with contextlib.suppress(FileNotFoundError):
            found.append(path.stat())
    blocks = sum(status.st_blocks for status in found)
    return Usage(sum(status.st_size for status in found), blocks * _STAT_BLOCK_BYTES)


def cached_bytes(folder: Path) -> int:
    return sum(map(_cached_pages, _files(folder))) * mmap.PAGESIZE


def sync(folder: Path) -> None:
    for path in _files(folder):
        with path.open("rb") as file:
            os.fdatasync(file)


def drop_cached(folder: Path) -> None:
    """Pages that a process has mapped stay."""
    for path in _files(folder):
        with path.open("rb") as file:
            os.fdatasync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def make_cold(folder: Path, allowed_bytes: int) -> int:
    """Drop the files from the page cache. Returns the bytes that stay."""
    drop_cached(folder)
    left_bytes = cached_bytes(folder)
    require(
        left_bytes <= allowed_bytes,
        f"{format_size(left_bytes)} of {folder} stays in the page cache, so a read would not be "
        "cold; if that file system is in memory, choose a folder on a disk with --folder",
    )
    return left_bytes


def _files(folder: Path) -> list[Path]:
    return [path for path in folder.rglob("*") if path.is_file() and path.stat().st_size]


def _cached_pages(path: Path) -> int:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as mapped:
        pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
        address = np.frombuffer(mapped, np.uint8).ctypes.data
        if _libc.mincore(address, len(mapped), pages.ctypes.data):
            raise OSError(ctypes.get_errno(), "mincore failed", str(path))
    return int(np.count_nonzero(pages & 1))
