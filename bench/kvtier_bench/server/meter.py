"""A daemon's processor time."""

import time
from pathlib import Path
from typing import NamedTuple, Self

from kvtier.server.config.settings import Settings
from kvtier_bench.daemon import TIMEOUT_SECONDS, Daemon, family
from kvtier_bench.errors import require
from kvtier_bench.peers.processor import used_seconds

_WRITE_DELAY_SECONDS: float = Settings.model_fields["write_delay"].default
_QUIET_SECONDS = 0.05
_IDLE_SHARE = 0.05


class Cpu(NamedTuple):
    seconds: float
    """Of all the daemon's threads and child processes, in the kernel too."""
    loop_seconds: float
    """Of those, the event loop's thread."""
    children_seconds: float
    """Of those, the processes that hold the drives' indexes."""

    def since(self, earlier: Self) -> "Cpu":
        return Cpu(*(now - then for now, then in zip(self, earlier, strict=True)))

    def per(self, count: int) -> "Cpu":
        return Cpu(*(seconds / count for seconds in self))


class Meter:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon = daemon

    def read(self) -> Cpu:
        pid, *children = family(self._daemon.pid)
        loop_seconds = int(Path(f"/proc/{pid}/task/{pid}/schedstat").read_text().split()[0]) / 1e9
        children_seconds = used_seconds(children)
        return Cpu(used_seconds([pid]) + children_seconds, loop_seconds, children_seconds)

    def when_idle(self) -> Cpu:
        """Waits out what runs in the background, such as the first touch of the arena."""
        given_up_at, last = time.monotonic() + TIMEOUT_SECONDS, self.read()
        while True:
            time.sleep(_QUIET_SECONDS)
            before, last = last, self.read()
            if last.since(before).seconds < _IDLE_SHARE * _QUIET_SECONDS:
                return last
            require(time.monotonic() < given_up_at, "the daemon stays busy with nothing to do")

    def when_flushed(self) -> Cpu:
        self._daemon.flush()
        return self.when_idle()

    def when_drained(self) -> Cpu:
        """Write-behind ends at its own pace, since a flush would make its batches larger."""
        time.sleep(_WRITE_DELAY_SECONDS)
        return self.when_flushed()
