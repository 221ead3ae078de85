"""The gpu tier: one pool on one device, which workers map by CUDA IPC."""

from collections.abc import Callable, Sequence

from kvtier.core.chunks import Run
from kvtier.memory.arena import Arena
from kvtier.memory.gpu.device import DeviceError
from kvtier.memory.gpu.pool import DevicePool
from kvtier.tiers.base import Buffers, TierError
from kvtier.tiers.pooled import PooledTier


class GpuTier(PooledTier):
    """`fill` and `drain` may run on any thread."""

    name = "gpu"

    def __init__(
        self,
        uuid: str,
        size_bytes: int,
        arena: Arena | None = None,
        on_release: Callable[[], None] = lambda: None,
    ) -> None:
        """Raises `DeviceError`. `arena` is the host memory that it will copy to and from."""
        super().__init__(size_bytes, on_release)
        self._pool = DevicePool.create(uuid, self.capacity_bytes, arena)
        self.handle = self._pool.export()

    def fill(self, runs: Sequence[Run], source: Buffers) -> None:
        try:
            self._pool.fill(runs, source)
        except DeviceError as error:
            raise TierError(str(error)) from error

    def drain(self, runs: Sequence[Run], into: Buffers) -> None:
        try:
            self._pool.drain(runs, into)
        except DeviceError as error:
            raise TierError(str(error)) from error
