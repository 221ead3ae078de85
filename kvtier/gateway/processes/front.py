"""A front. Its standard input is a socket to the main process, whose end tells it to stop."""

import asyncio
import contextlib
import logging
import signal
import socket
import sys

from pydantic import BaseModel

from kvtier.gateway.config import Config
from kvtier.gateway.processes import relay
from kvtier.gateway.processes.shared import SharedMemory
from kvtier.gateway.server import Gateway, serving

LINE_BYTES = 2**30
_MOST_DIGITS = 640


class Orders(BaseModel, hide_input_in_errors=True):
    """A line from the main process. In later ones, only the keys differ."""

    config: Config
    process: int
    processes: int
    memory: int
    listeners: list[int]
    main_address: str


def prepare_process() -> None:
    logging.basicConfig(
        level=logging.INFO, format="%(asctime)s %(levelname)s [%(process)d] %(message)s"
    )
    # The file is read again without it, but operators will send it all the same.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    # A whole number in a body takes time in the square of its length.
    sys.set_int_max_str_digits(_MOST_DIGITS)


async def _run() -> None:
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=0), limit=LINE_BYTES)
    if not (line := await reader.readline()):
        return
    orders = Orders.model_validate_json(line)
    shared = SharedMemory(orders.processes, orders.process, orders.memory)
    async with relay.connect(orders.main_address, writer) as main:
        gateway = Gateway(orders.config, shared, main)
        async with serving(gateway, [socket.socket(fileno=one) for one in orders.listeners]):
            with contextlib.suppress(ConnectionError):
                async for line in reader:
                    gateway.use_keys(Orders.model_validate_json(line).config)


if __name__ == "__main__":
    prepare_process()
    # systemd sends it to all processes, and the main one stops them in order.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    asyncio.run(_run())
