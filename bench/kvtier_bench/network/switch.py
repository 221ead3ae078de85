"""Hosts in network namespaces, joined by a switch that delays, drops and reorders IP packets.

Each host's only link is a TUN device, whose other end this process has. So it needs no netem in
the kernel, each direction between two hosts has rules of its own, and no packet can get out. The
hosts have addresses in 127/8, so that they reach the servers which listen on 127.0.0.1 here.
"""

import contextlib
import fcntl
import heapq
import ipaddress
import os
import random
import selectors
import socket
import struct
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NoReturn, Self

from kvtier_bench.errors import require

HERE = "127.0.0.1"
"""This process's own host."""
_FIRST_HOST = ipaddress.IPv4Address("127.1.0.1")
_MTU = 9000
_TUNSETIFF, _IFF_TUN_NO_PI = 0x400454CA, 0x1001
_MARK = Path("/run/kvtier-bench-network")


def is_isolated() -> bool:
    return _MARK.exists()


def isolate(command: Sequence[str]) -> NoReturn:
    """Become this command, with no network and a /run of its own. Its namespaces end with it."""
    script = f'mount -t tmpfs tmpfs /run && touch {_MARK} && exec "$@"'
    # Where Debian has ip.
    os.environ["PATH"] += os.pathsep + "/usr/sbin"
    unshare = ["unshare", "--map-root-user", "--net", "--mount"]
    os.execvp(unshare[0], [*unshare, "sh", "-c", script, "sh", *command])


class Host(NamedTuple):
    address: str
    enter: tuple[str, ...]
    """Before a command, this runs it on the host, under the same process id."""


@dataclass(eq=False)
class Impairment:
    """Of the packets from any of some addresses to any of others. All hosts, where None."""

    sources: Collection[str] | None = None
    targets: Collection[str] | None = None
    delay_seconds: float = 0.0
    """The mean. A packet takes from half to one and a half times that, so some overtake."""
    loss: float = 0.0
    packets: int = 0
    """How many it has applied to."""

    def covers(self, source: str, target: str) -> bool:
        return (self.sources is None or source in self.sources) and (
            self.targets is None or target in self.targets
        )


class Network:
    """One for each process that `isolate` has started."""

    def __init__(self, seed: int = 0) -> None:
        require(is_isolated(), "run this under `python -m kvtier_bench.network`")
        self.counts: Counter[str] = Counter()
        self._rng = random.Random(seed)
        self._devices: dict[str, int] = {}
        self._impairments: tuple[Impairment, ...] = ()
        self._lock = threading.Lock()
        self._selector = selectors.EpollSelector()
        self._is_closed = False
        self._thread = threading.Thread(target=self._forward, name="switch", daemon=True)
        device = self._plug(HERE)
        _configure(
            (),
            "addr add 127.0.0.1/24 dev lo",
            f"link set {device} mtu {_MTU} up",
            f"route add 127.1.0.0/16 dev {device} src {HERE}",
        )

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        self._thread.join()
        self._selector.close()
        for descriptor in self._devices.values():
            os.close(descriptor)

    def add_host(self) -> Host:
        address = str(_FIRST_HOST + len(self._devices) - 1)
        host, device = (
            Host(address, ("nsenter", f"--net=/run/netns/{address}")),
            self._plug(address),
        )
        _run(["ip", "-batch", "-"], f"netns add {address}", f"link set {device} netns {address}")
        _configure(
            host.enter,
            f"addr add {address}/32 dev {device} scope global",
            f"link set {device} mtu {_MTU} up",
            f"route add 127.0.0.0/8 dev {device} src {address}",
        )
        return host

    def _plug(self, address: str) -> str:
        name = f"tun{len(self._devices)}"
        descriptor = self._devices[address] = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        fcntl.ioctl(descriptor, _TUNSETIFF, struct.pack("16sH22x", name.encode(), _IFF_TUN_NO_PI))
        self._selector.register(descriptor, selectors.EVENT_READ, address)
        return name

    @contextlib.contextmanager
    def impaired(self, *impairments: Impairment) -> Iterator[None]:
        """Those that overlap add up."""
        with self._lock:
            self._impairments += impairments
        try:
            yield
        finally:
            with self._lock:
                self._impairments = tuple(i for i in self._impairments if i not in impairments)

    def _forward(self) -> None:
        in_flight: list[tuple[float, int, bytes]] = []
        while not self._is_closed:
            seconds = in_flight[0][0] - time.monotonic() if in_flight else 0.1
            for key, _ in self._selector.select(min(seconds, 0.1)):
                with contextlib.suppress(BlockingIOError):
                    while packet := os.read(key.fd, _MTU):
                        self._route(key.data, packet, in_flight)
            while in_flight and in_flight[0][0] <= time.monotonic():
                with contextlib.suppress(OSError):  # Its link is not up yet.
                    os.write(*heapq.heappop(in_flight)[1:])

    def _route(self, source: str, packet: bytes, in_flight: list[tuple[float, int, bytes]]) -> None:
        if packet[0] >> 4 != 4:
            return
        target = socket.inet_ntoa(packet[16:20])
        target, due_at = target if target in self._devices else HERE, time.monotonic()
        self.counts["packets"] += 1
        for one in self._impairments:
            if one.covers(source, target):
                one.packets += 1
                if self._rng.random() < one.loss:
                    self.counts["dropped"] += 1
                    return
                due_at += one.delay_seconds * self._rng.uniform(0.5, 1.5)
        heapq.heappush(in_flight, (due_at, self._devices[target], packet))


def _configure(enter: Sequence[str], *commands: str) -> None:
    _run([*enter, "tee", "/proc/sys/net/ipv4/conf/all/route_localnet"], "1")
    _run([*enter, "ip", "-batch", "-"], "link set lo up", "addr del 127.0.0.1/8 dev lo", *commands)


def _run(command: Sequence[str], *lines: str) -> None:
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    require(done.returncode == 0, f"`{' '.join(command)}` failed: {done.stderr.strip()}")
