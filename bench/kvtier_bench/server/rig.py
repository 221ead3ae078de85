"""What the parts share."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kvtier_bench.daemon import Daemon, launch
from kvtier_bench.server import actors
from kvtier_bench.server.actors import Actor
from kvtier_bench.server.meter import Meter
from kvtier_bench.server.sizes import Sizes
from kvtier_bench.server.workers import Engine

_LEAST_HOST_BYTES = 128 * 2**20


@dataclass(frozen=True)
class Rig:
    sizes: Sizes
    folder: Path

    @contextlib.contextmanager
    def serve(self, stored_bytes: int) -> Iterator[tuple[Daemon, Meter]]:
        """A daemon with the default policy and disk tier, and room for all in its host tier."""
        host_bytes = max(2 * stored_bytes, _LEAST_HOST_BYTES)
        with launch(self.folder, policy="learned", host_memory=host_bytes) as daemon:
            yield daemon, Meter(daemon)

    def engines(self, daemon: Daemon) -> contextlib.AbstractContextManager[Sequence[Actor]]:
        """They share the conversations."""
        sizes = self.sizes
        shares = (len(range(at, sizes.conversations, sizes.engines)) for at in range(sizes.engines))
        return actors.start(Engine, [(daemon.address, sizes, share) for share in shares if share])
