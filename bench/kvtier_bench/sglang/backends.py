"""The backends that are compared."""

from pathlib import Path
from typing import Any

from kvtier_bench.daemon import TIMEOUT_SECONDS

KVTIER = "kvtier"
PAGE_TOKENS = 64
_READ_THREADS = 4


def extra_configs(address: str, folder: Path) -> dict[str, dict[str, Any]]:
    """By the name that --hicache-storage-backend takes."""
    return {
        KVTIER: {"address": address, "timeout": TIMEOUT_SECONDS},
        "file": {"file_storage_path": str(folder / "file")},
        "fast_file": {
            "file_storage_path": str(folder / "fast_file"),
            "read_workers": _READ_THREADS,
        },
    }
