"""From the settings to a node: what it needs, and the address that it gives to the others."""

import logging
import socket
from collections.abc import Sequence
from importlib.util import find_spec

from kvtier.core.errors import StartupError
from kvtier.remote.fleet.url import DirectoryUrl, parse_url
from kvtier.server.config.security import parse_addresses
from kvtier.server.config.settings import Settings
from kvtier.server.fleet.settings import is_loopback, is_wildcard, parse_advertise
from kvtier.wire.address import Address, TcpAddress

log = logging.getLogger(__name__)


def directory_url(settings: Settings) -> DirectoryUrl:
    assert settings.directory is not None
    return parse_url(settings.directory.get_secret_value())


def _on_tcp(addresses: Sequence[Address]) -> list[TcpAddress]:
    """Those that other machines can reach come first."""
    found = (address for address in addresses if isinstance(address, TcpAddress))
    return sorted(found, key=lambda address: is_loopback(address.host))


def check_fleet(settings: Settings) -> None:
    """Raises `StartupError`."""
    if settings.directory is None:
        return
    if not settings.s3:
        raise StartupError(
            "directory needs s3, since the bucket is the authority on histories; "
            "set s3 to the same s3://BUCKET/PREFIX on every node"
        )
    if settings.bulk_port is None:
        raise StartupError("directory needs the bulk socket, but bulk_port is off; give it a port")
    is_on_tcp = bool(_on_tcp(parse_addresses(settings.listen)))
    if not is_on_tcp and (
        settings.advertise or not is_loopback(directory_url(settings).address.host)
    ):
        raise StartupError(
            "other nodes can't reach a daemon that listens only on a Unix socket; add HOST:PORT to "
            "listen, as in unix:///run/kvtier/sock,0.0.0.0:7000"
        )
    if find_spec("valkey") is None:
        raise StartupError("directory needs valkey: `pip install '.[fleet]'` in kvtier's checkout")


def advertised(settings: Settings, bound: Sequence[str]) -> tuple[str, str]:
    """The address for routers, and the host of the bulk socket."""
    if not (candidates := _on_tcp(parse_addresses(list(bound)))):
        return bound[0], "127.0.0.1"
    address, directory = candidates[0], directory_url(settings).address
    if settings.advertise is not None:
        given = parse_advertise(settings.advertise)
        address = TcpAddress(given.host, given.port or address.port)
    elif is_wildcard(address.host):
        address = TcpAddress(_host_facing(directory), address.port)
    if is_loopback(address.host) and not is_loopback(directory.host):
        log.warning("nodes on other machines can't reach %s; set listen and advertise", address)
    return str(address), address.host


def _host_facing(other: TcpAddress) -> str:
    """Connecting a datagram socket picks a route, and sends nothing."""
    try:
        family, kind, _, _, place = socket.getaddrinfo(
            other.host, other.port, type=socket.SOCK_DGRAM
        )[0]
        with socket.socket(family, kind) as probe:
            probe.connect(place)
            return str(probe.getsockname()[0])
    except OSError:
        return socket.gethostname()
