"""Workers copy to and from a GPU's pool for themselves. This does so for the tiers' contract."""

from kvtier.core.chunks import Run
from kvtier.memory.pages import PageRef
from kvtier.tiers.base import ChunkLost, TierFull
from kvtier.tiers.gpu import GpuTier


class CopyingGpuTier(GpuTier):
    def scan(self):
        return ()

    def write(self, chunks, used_at):
        for chunk, source in chunks:
            self.delete([chunk.key])
            if (pages := self.allocator.allocate(chunk.size_bytes)) is None:
                raise TierFull("no pages are free")
            with pages:
                self.stored.put([chunk.key], pages)
                self.fill([Run(*run) for run in pages.runs], source)

    def read(self, chunk, into):
        with self.stored.pin([chunk.key]) or PageRef() as pages:
            if sum(size_bytes for _, size_bytes in pages.runs) != chunk.size_bytes:
                raise ChunkLost(chunk.key.hex())
            self.drain([Run(*run) for run in pages.runs], into)

    def touch(self, keys, used_at):
        """A pool does not outlive the daemon, so there is nothing to record."""

    def close(self):
        self.delete(self.keys())
