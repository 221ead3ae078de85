"""The connector's settings, which vLLM carries in `kv_connector_extra_config`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from kvtier import InvalidArgument
from kvtier.core.limits import MAX_WAIT_SECONDS, check_name, check_number

CONNECTOR_NAME = "KvtierConnector"


@dataclass(frozen=True)
class ConnectorSettings:
    address: str | None = None
    """The daemon. Without it, `KVTIER_ADDRESS` or the daemon's default. The scheduler looks up for
    all ranks, so they need one daemon, or one fleet."""
    revision: str = ""
    """Engines share KV only if this is equal. The weights are in the key without it."""
    lookup_timeout: float = 1.0
    """Seconds that a request waits for its lookup, and before that for its session's last save."""
    timeout: float = 10.0
    """Seconds for a load or a save, with its time in the queue."""
    events: bool = True
    """Where vLLM publishes KV events, whether they also tell of what kvtier holds."""
    event_repeat: float = 30.0
    """Those events are all sent again for routers that came late: at most once in so many seconds,
    and 32,768 tokens a second. With 0 they are not."""
    handoff_timeout: float = 5.0
    """Seconds that a decoder waits for KV that its prefiller is still saving. After that it loads
    what is there, and computes the rest."""

    def __post_init__(self) -> None:
        if self.address is not None:
            check_name("address", self.address)
        check_name("revision", self.revision, may_be_empty=True)
        for name in ("lookup_timeout", "timeout"):
            check_number(name, getattr(self, name), may_be_zero=False)
        check_number("event_repeat", self.event_repeat)
        if not isinstance(self.events, bool):
            raise InvalidArgument(f"events must be true or false, not {self.events!r}")
        check_number("handoff_timeout", self.handoff_timeout, high=MAX_WAIT_SECONDS)


def extra_config_in(transfer: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """kvtier's, from the fields of a `KVTransferConfig`, which may be a `MultiConnector`'s."""
    extra: Mapping[str, Any] = transfer.get("kv_connector_extra_config") or {}
    if transfer.get("kv_connector") == CONNECTOR_NAME:
        return extra
    found = map(extra_config_in, extra.get("connectors", ()))
    return next((one for one in found if one is not None), None)


def read_settings(extra: Mapping[str, Any]) -> ConnectorSettings:
    known = [field.name for field in fields(ConnectorSettings)]
    if unknown := extra.keys() - set(known):
        raise InvalidArgument(
            f"kv_connector_extra_config has {min(unknown)!r}; kvtier knows {', '.join(known)}"
        )
    return ConnectorSettings(**extra)
