"""Tells systemd that a long start goes on, that the daemon serves, and that its loop turns."""

import asyncio
import logging
import math
import os
import socket
from contextlib import suppress

log = logging.getLogger(__name__)


def _address(path: str) -> str:
    """`path` is NOTIFY_SOCKET's value, in which a leading @ means an abstract socket."""
    return "\0" + path[1:] if path.startswith("@") else path


def extend_start() -> None:
    """Asks for ten minutes from now, whatever the unit's TimeoutStartSec is."""
    if path := os.environ.get("NOTIFY_SOCKET"):
        kind = socket.SOCK_DGRAM | socket.SOCK_NONBLOCK
        with suppress(OSError), socket.socket(socket.AF_UNIX, kind) as sender:
            sender.sendto(b"EXTEND_TIMEOUT_USEC=600000000", _address(path))


async def notify(path: str) -> None:
    address = _address(path)
    microseconds = os.environ.get("WATCHDOG_USEC", "")
    limit_seconds = int(microseconds) / 1e6 if microseconds.isdecimal() else 0
    message, has_warned = b"READY=1", False
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sender:
        while True:
            try:
                sender.sendto(message, address)
                message = b"WATCHDOG=1"
            except OSError as error:
                if not has_warned:
                    log.warning("can't reach systemd at NOTIFY_SOCKET (%s): %s", path, error)
                has_warned = True
            await asyncio.sleep(limit_seconds / 4 or math.inf)
