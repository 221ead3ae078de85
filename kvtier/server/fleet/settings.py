"""The settings of a node in a fleet."""

import ipaddress
from typing import Annotated

from pydantic import BeforeValidator, Field, SecretStr

from kvtier.core.errors import InvalidArgument
from kvtier.remote.fleet.url import parse_url
from kvtier.server.config.values import Seconds, Section
from kvtier.wire.address import TcpAddress, parse_address


def parse_advertise(text: str) -> TcpAddress:
    """The port is 0 where none is given. Raises `ValueError`."""
    for attempt in (text, f"{text}:0", f"[{text}]:0"):
        try:
            address = parse_address(attempt)
        except InvalidArgument:
            continue
        if isinstance(address, TcpAddress) and is_wildcard(address.host):
            raise ValueError(f"{text!r} names no machine; give the address that others reach")
        if isinstance(address, TcpAddress) and (attempt == text or _is_host(address.host)):
            return address
    raise ValueError(f"{text!r} is neither HOST nor HOST:PORT")


def _is_host(host: str) -> bool:
    return not host.isdecimal() and (":" not in host or _ip(host) is not None)


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_wildcard(host: str) -> bool:
    return (ip := _ip(host)) is not None and ip.is_unspecified


def is_loopback(host: str) -> bool:
    return host == "localhost" or ((ip := _ip(host)) is not None and ip.is_loopback)


def _directory(value: object) -> object:
    text = value.get_secret_value() if isinstance(value, SecretStr) else value
    if text is None or text == "":
        return None
    parse_url(str(text))
    return text


def _advertise(value: object) -> object:
    if value is None or value == "":
        return None
    parse_advertise(str(value))
    return value


class FleetSettings(Section):
    """A fleet"""

    directory: Annotated[SecretStr | None, BeforeValidator(_directory)] = None
    """The Valkey or Redis server through which daemons form a fleet:
    `redis://[[USER]:PASSWORD@]HOST[:PORT][/DB]`, or `rediss://` for TLS; `valkey://` and
    `valkeys://` mean the same. It needs `s3` and the bulk port. Give a password by variable or
    file, since `ps` shows flags, and percent-encode `/ ? # [ ] %` in it. TLS files go in the query,
    as `?ssl_ca_certs=FILE&ssl_certfile=FILE&ssl_keyfile=FILE`."""
    advertise: Annotated[str | None, BeforeValidator(_advertise)] = None
    """`HOST` or `HOST:PORT`, where routers and other nodes reach this one. The default is the TCP
    address in `listen`, or for `0.0.0.0`, this machine's address on its route to the directory."""
    node_timeout: Annotated[Seconds, Field(ge=1, le=3600)] = 10.0
    """A node that is silent this long leaves the fleet's list. It sends five heartbeats in that
    time."""
