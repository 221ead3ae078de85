"""Tells systemd that the daemon serves, and then that its loop still turns."""

import asyncio
import logging
import math
import os
import socket

log = logging.getLogger(__name__)


async def notify(path: str) -> None:
    """`path` is NOTIFY_SOCKET's value, in which a leading @ means an abstract socket."""
    address = "\0" + path[1:] if path.startswith("@") else path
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
