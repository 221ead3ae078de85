"""Faults that last for a few calls. Each is a context manager that ends by healing it."""

import contextlib
import resource
from typing import NamedTuple

from kvtier_bench import s3_faults

import kvtier
from tests.model.faulty import DISK_FAULTS
from tests.support.daemon import wait_until
from tests.support.kv import SPEC, tokens_for
from tests.support.raw import RawWorker

_READS = frozenset({"read", "restore", "ask"})
_TRANSFERS = _READS | {"save", "save_bare", "turn", "pages"}


class Fault(NamedTuple):
    spared: frozenset | None = None
    """The calls that must not fail. None is all."""
    hides_kv: bool = True
    loses_kv: bool = True
    is_in_s3: bool = False

    def excuses(self, call, history, error):
        if self.is_in_s3:
            # Only the bucket can say that a session does not exist. A flipped byte is damage.
            is_plain = isinstance(error, kvtier.Unavailable) or "damaged" in str(error)
            return is_plain and (call not in _TRANSFERS or not history.version)
        is_spared = self.spared is None or call in self.spared
        return isinstance(error, kvtier.Unavailable) and not is_spared


@contextlib.contextmanager
def failing_disk(world, rng):
    kind = rng.choice(list(DISK_FAULTS))
    switch = world.daemon.folder / kind
    switch.touch()
    yield kind, Fault(None if kind == "read error" else _TRANSFERS)
    switch.unlink()


@contextlib.contextmanager
def unwritable_files(world, rng):
    """Histories can't be written either."""
    pid = world.daemon.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (4096, limits[1]))
    yield "unwritable files", Fault(_READS)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)


@contextlib.contextmanager
def flipped_bytes(world, rng):
    """Anywhere in the disk tier's index or extents."""
    path = world.daemon.data_dir / "kv" / rng.choice(["index.mdb", "extents.0"])
    with path.open("r+b", buffering=0) as file:
        size_bytes = file.seek(0, 2)
        for at in rng.sample(range(size_bytes), min(size_bytes, 12)):
            file.seek(at)
            byte = file.read(1)[0]
            file.seek(at)
            file.write(bytes([byte ^ 1 << rng.randrange(8)]))
    yield "flipped bytes", Fault(_TRANSFERS)


@contextlib.contextmanager
def failing_s3(world, rng):
    kind, times = rng.choice(sorted(s3_faults.FAULTS)), rng.choice([1, 4, float("inf")])
    methods = rng.choice([(), (), ("PUT",), ("GET",), ("POST", "HEAD")])
    world.proxy.fail(kind, times=times, methods=methods)
    yield f"{kind} from S3, {times} times, for {methods}", Fault(loses_kv=False, is_in_s3=True)
    world.proxy.heal()


@contextlib.contextmanager
def full_pool(world, rng):
    """Workers stall with leases on all host pages, and then go away."""
    with contextlib.ExitStack() as stalled:
        for _ in range(4):
            worker = RawWorker(world.daemon.tcp, SPEC, world.tokens["default"])
            stalled.enter_context(worker)
            stalled.callback(worker.disconnect)
            worker.begin_save(None, tokens_for(rng.getrandbits(32), 4096))
        yield "a full pool", Fault(loses_kv=False)
    wait_until(lambda: not world.status().leases)
