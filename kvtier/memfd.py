"""Files in memory. A Python that was built for an old C library, as conda's is, names none of this.

The numbers are Linux's, and the same on every processor.
"""

import ctypes
import fcntl
import os

_CLOEXEC, _ALLOW_SEALING, _HUGETLB, _HUGE_2MB = 1, 2, 4, 21 << 26
_ADD_SEALS, _GET_SEALS = 1033, 1034
_SEAL_SHRINK, _SEAL_GROW = 2, 4
SEAL_SEAL = 1
SEAL_FUTURE_WRITE = 0x10
"""It leaves the mappings that exist writable."""

_libc = ctypes.CDLL(None, use_errno=True)


def create(name: str, *, is_hugetlb: bool = False) -> int:
    flags = _CLOEXEC | _ALLOW_SEALING | (_HUGETLB | _HUGE_2MB if is_hugetlb else 0)
    fd: int = _libc.memfd_create(name.encode(), flags)
    if fd < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number))
    return fd


def create_sealed(
    name: str, size_bytes: int, seals: int = SEAL_SEAL, *, is_hugetlb: bool = False
) -> int:
    """One whose size nobody can change, so that no mapping of it can fault past its end."""
    fd = create(name, is_hugetlb=is_hugetlb)
    try:
        os.ftruncate(fd, size_bytes)
        add_seals(fd, _SEAL_SHRINK | _SEAL_GROW | seals)
    except BaseException:
        os.close(fd)
        raise
    return fd


def add_seals(fd: int, seals: int) -> None:
    fcntl.fcntl(fd, _ADD_SEALS, seals)


def seals_of(fd: int) -> int:
    return fcntl.fcntl(fd, _GET_SEALS)
