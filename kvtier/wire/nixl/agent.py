"""A NIXL agent on UCX. Its methods block, are safe across threads, and raise `NixlError`."""

import contextlib
import ctypes
import importlib
import importlib.util
import os
import secrets
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

INSTALL = "NIXL is not installed; install kvtier[nixl]"
# UCX's TCP transport lets whoever reaches its port read and write the process's memory. So it is
# used only if UCX_TLS, which overrides this, asks for it.
_UCX = {"engine_config": "TLS=^tcp"}
# NIXL's own Python API has its progress thread spin. With this it sleeps until there is an event.
_PROGRESS_MICROSECONDS = 100_000

_loaded_in: list[int] = []
"""The process that has loaded UCX, if one has."""


class NixlError(Exception):
    pass


def find_build() -> str | None:
    """Either build moves host memory. An engine that has NIXL too takes that of torch's CUDA.

    The package `nixl` would load torch in order to choose.
    """
    cuda = getattr(sys.modules.get("torch.version"), "cuda", None) or ""
    names = ("nixl_cu12", "nixl_cu13")[:: 1 if cuda.startswith("12.") else -1]
    return next(filter(importlib.util.find_spec, names), None)


def address_of(buffer: memoryview) -> int:
    return int(np.frombuffer(buffer, np.uint8).ctypes.data)


@contextlib.contextmanager
def _calling(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001 - NIXL's errors have no base of their own
        raise NixlError(f"{what}: {error}") from None


class Agent:
    """NIXL's threads and sockets end with the last reference to it."""

    def __init__(self) -> None:
        _loaded_in[:] = _loaded_in or [os.getpid()]
        if _loaded_in != [os.getpid()]:
            raise NixlError("UCX does not work in a process that was forked after its first use")
        # When it is loaded, UCX would take SIGHUP for its debug mode.
        os.environ.setdefault("UCX_DEBUG_SIGNO", "0")
        # NIXL's wheel has its own libnl, and the machine's RDMA drivers bring in another. Loaded
        # second, that would share the first one's tables, and crash the process as it exits.
        with contextlib.suppress(OSError):
            ctypes.CDLL("libnl-route-3.so.200")
        with _calling("NIXL can't be loaded"):
            nixl = self._nixl = importlib.import_module(f"{find_build()}._bindings")
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _PROGRESS_MICROSECONDS
        config.syncMode = nixl.NIXL_THREAD_SYNC_RW
        with _calling("UCX finds no RDMA device, nor any transport that UCX_TLS names"):
            self._agent = nixl.nixlAgent(f"kvtier-{secrets.token_hex(16)}", config)
            self._agent.createBackend("UCX", _UCX)
        self._lock = threading.Lock()
        """For the calls that would keep the GIL while they wait for a registration."""

    def register(self, address: int, size_bytes: int) -> None:
        """The memory must outlive the agent."""
        regions = self._nixl.nixlRegDList(self._nixl.DRAM_SEG, [(address, size_bytes, 0, "")])
        with self._lock, _calling("memory can't be registered; check `ulimit -l`"):
            self._agent.registerMem(regions, [])

    def metadata(self) -> bytes:
        """Whoever has it can read and write all that is registered."""
        with _calling("NIXL gives no metadata"):
            return bytes(self._agent.getLocalMD())

    def add_remote(self, metadata: bytes) -> bytes:
        """Returns the other agent's name. Harmless if repeated."""
        with self._lock, _calling("NIXL can't reach the other end"):
            return bytes(self._agent.loadRemoteMD(metadata))

    def remove_remote(self, name: bytes) -> None:
        """Only once its transfers have ended. NIXL itself removes one that has failed."""
        with self._lock, contextlib.suppress(self._nixl.nixlNotFoundError):
            self._agent.invalidateRemoteMD(name)

    def start(
        self, spans: Sequence[tuple[int, int]], remote: bytes, address: int, *, is_read: bool
    ) -> Any:
        """A transfer between `spans`, each an address and a size, and one span of the other's."""
        nixl = self._nixl
        ours = np.zeros((len(spans), 3), np.uint64)
        ours[:, :2] = spans
        theirs = ours.copy()
        theirs[:, 0] = np.uint64(address) + np.cumsum(ours[:, 1]) - ours[:, 1]
        lists = (nixl.nixlXferDList(nixl.DRAM_SEG, side) for side in (ours, theirs))
        operation = nixl.NIXL_READ if is_read else nixl.NIXL_WRITE
        with _calling("a transfer can't be started"):
            transfer = self._agent.createXferReq(operation, *lists, remote, b"", [])
        with self._releasing_on_error(transfer):
            self._agent.postXferReq(transfer, b"")
        return transfer

    def has_ended(self, transfer: Any) -> bool:
        """Once it has said so, or has raised, the transfer is gone."""
        with self._releasing_on_error(transfer):
            if self._agent.getXferStatus(transfer) == self._nixl.NIXL_IN_PROG:
                return False
        self._release(transfer)
        return True

    @contextlib.contextmanager
    def _releasing_on_error(self, transfer: Any) -> Iterator[None]:
        try:
            with _calling("a transfer has failed"):
                yield
        except NixlError:
            self._release(transfer)
            raise

    def _release(self, transfer: Any) -> None:
        with self._lock, contextlib.suppress(NixlError), _calling("a transfer can't be released"):
            self._agent.releaseXferReq(transfer)
