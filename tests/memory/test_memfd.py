import errno
import fcntl
import os
import re

import pytest

from kvtier import memfd
from tests.support.workers import ROOT


def test_a_sealed_file_keeps_its_size_and_its_seals():
    with open(memfd.create_sealed("test", 4096), "r+b") as file:
        fd = file.fileno()
        assert os.fstat(fd).st_size == 4096 and not os.get_inheritable(fd)
        for size_bytes in (0, 8192):
            with pytest.raises(PermissionError):
                os.ftruncate(fd, size_bytes)
        with pytest.raises(PermissionError):
            memfd.add_seals(fd, memfd.SEAL_FUTURE_WRITE)


def test_a_refusal_has_the_kernels_reason():
    with pytest.raises(OSError, match=os.strerror(errno.EINVAL)):
        memfd.create("x" * 300)


@pytest.mark.skipif(not hasattr(os, "MFD_HUGE_2MB"), reason="this Python does not name them")
def test_the_numbers_are_the_kernels():
    for name in ("CLOEXEC", "ALLOW_SEALING", "HUGETLB", "HUGE_2MB"):
        assert getattr(memfd, f"_{name}") == getattr(os, f"MFD_{name}")
    for name in ("ADD_SEALS", "GET_SEALS", "SEAL_SHRINK", "SEAL_GROW"):
        assert getattr(memfd, f"_{name}") == getattr(fcntl, f"F_{name}")


def test_no_code_uses_the_names_that_condas_python_lacks():
    lacking = re.compile(r"os\.(memfd_create|MFD_)|fcntl\.F_\w*SEAL")
    assert [
        file for file in (ROOT / "kvtier").rglob("*.py") if lacking.search(file.read_text())
    ] == []
