"""kvtier's part of --hicache-storage-backend-extra-config."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from kvtier.core.limits import check_name, check_number

log = logging.getLogger(__name__)

_SGLANGS_OWN = ("backend_name", "module_path", "class_name", "hicache_", "prefetch_", "tp_lcm_size")


@dataclass(frozen=True)
class StorageOptions:
    address: str | None = None
    """The daemon. Without it, `KVTIER_ADDRESS` or the daemon's default."""
    revision: str = ""
    """Goes into the key beside the weights. It is needed only where kvtier can't read them: with
    `--kt-weight-path`, `--enable-paged-experts`, `--enable-hi-engram`, MegaMoE's localised shared
    experts, or offloading to the meta device. Change it whenever those weights change. Such a
    server shares KV until its first update, and an `invalidate` lasts until it restarts."""
    salt: str = ""
    """Keeps otherwise equal engines apart."""
    timeout: float = 10.0
    """Seconds for one call. SGLang reads and writes up to 128 pages in each."""
    interface_v1: bool = False
    """SGLang's own switch for the zero-copy calls. Without it, SGLang copies each page through a
    tensor of its own, and passes no prefix. The backend name `kvtier` turns it on. It also turns on
    SGLang's `hicache_storage_pass_prefix_keys`, which tells kvtier the pages that a write follows,
    so that a conversation's tail is evicted before its head."""


def read_options(extra_config: Mapping[str, Any] | None) -> StorageOptions:
    config, names = extra_config or {}, [field.name for field in fields(StorageOptions)]
    for key in config:
        if key not in names and not key.startswith(_SGLANGS_OWN):
            log.warning("kvtier ignores %r in the extra config; it knows %s", key, ", ".join(names))
    address = config.get("address")
    return StorageOptions(
        address=None if address is None else check_name("address", address),
        revision=check_name("revision", config.get("revision", ""), may_be_empty=True),
        salt=check_name("salt", config.get("salt", ""), may_be_empty=True),
        timeout=check_number(
            "timeout", config.get("timeout", StorageOptions.timeout), may_be_zero=False
        ),
        interface_v1=bool(config.get("interface_v1")),
    )
