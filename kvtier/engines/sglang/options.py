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
    revision: str = ""
    salt: str = ""
    timeout: float = 10.0
    interface_v1: bool = False
    """SGLang's own switch for the zero-copy calls."""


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
