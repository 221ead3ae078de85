"""The faults. Each undoes itself, and says whether it bit: whether kvtier had to deal with it."""

import contextlib
import math
import os
import random
import shutil
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from botocore.exceptions import ClientError

import kvtier
from kvtier.core.namespace import DEFAULT_TENANT
from kvtier.remote.histories.heads import folder
from kvtier.wire.v1 import admin_pb2 as pb
from kvtier_bench.daemon import family
from kvtier_bench.pure_kv import kv_for
from kvtier_bench.soak import checks
from kvtier_bench.soak.disk import filled, flip, flip_copies, kv_files, stored_row
from kvtier_bench.soak.orders import CALL_SECONDS, SPECS
from kvtier_bench.soak.rig import BUCKET, PREFIX, Rig
from kvtier_bench.soak.workers import Worker, wait_for_a_call

_BITE_SECONDS = 10.0
_MENDING = "mending it"
_BALLAST_BYTES = (2**21, 2**19, 2**17, 2**15, 2**13)


@dataclass
class Hand:
    """What one thread deals faults with."""

    rig: Rig
    rng: random.Random
    scale: float
    """Below 1 in a short run, whose faults are shorter too."""

    def hold(self) -> None:
        """Mostly for a moment, and at times for longer than a call's time-out."""
        longest = self.rng.choice([0.3, 3.0, 1.5 * CALL_SECONDS])
        self.rig.record.sleep(0.1 + self.rng.uniform(0.3, 1) * longest * self.scale)

    def aim(self, *workers: Worker) -> None:
        wait_for_a_call(workers, self.rig.record)
        time.sleep(self.rng.choice([0.002, 0.01, 0.04]) * self.rng.random())

    def until(self, has_bitten: Callable[[], object]) -> bool:
        give_up_at = time.monotonic() + _BITE_SECONDS
        while not (is_so := bool(has_bitten())) and time.monotonic() < give_up_at:
            self.rig.record.sleep(0.1)
        return is_so

    @contextlib.contextmanager
    def daemon_dead(self) -> Iterator[None]:
        node = self.rig.node
        with node.turn:
            node.check_alive()
            node.kill()
            yield
            node.start(self.rng)


def _kill_worker(hand: Hand) -> bool:
    worker = hand.rng.choice(hand.rig.mortals)
    hand.aim(worker)
    process = worker.process
    worker.restart()
    hand.rig.record.count("kills.workers")
    return bool(process.calls)


def _stop_worker(hand: Hand) -> bool:
    worker = hand.rng.choice(hand.rig.workers)
    hand.aim(worker)
    process = worker.process
    process.stop()
    try:
        hand.hold()
        return bool(process.calls)
    finally:
        process.resume()


def _kill_daemon(hand: Hand) -> bool:
    rig = hand.rig
    with rig.node.turn:
        hand.aim(*rig.workers)
        is_serving_a_call = any(worker.process.calls for worker in rig.workers)
        with hand.daemon_dead():
            if hand.rng.random() < 0.2:
                rig.node.spawn(hand.rng)
                rig.record.sleep(hand.rng.uniform(0.5, 3))
                rig.node.kill()
    return is_serving_a_call


def _stop_daemon(hand: Hand) -> bool:
    with hand.rig.node.turn:
        hand.aim(*hand.rig.workers)
        with hand.rig.node.stopped():
            hand.hold()
            return any(worker.process.calls for worker in hand.rig.workers)


def _terminate_daemon(hand: Hand) -> bool:
    node = hand.rig.node
    with node.turn:
        hand.aim(*hand.rig.workers)
        is_serving_a_call = any(worker.process.calls for worker in hand.rig.workers)
        node.terminate()
        node.start(hand.rng)
    return is_serving_a_call


def _fail_s3(fault: str, hand: Hand) -> bool:
    proxy, before = hand.rig.proxy, hand.rig.proxy.spoiled[fault]
    is_outage = hand.rng.random() < 0.6 or fault in ("short body", "key errors")
    proxy.fail(fault, times=math.inf if is_outage else hand.rng.randint(1, 5))
    try:
        has_bitten = hand.until(lambda: proxy.spoiled[fault] > before)
        hand.hold()
    finally:
        proxy.heal()
    return has_bitten


def _damage_chunks(tier: str, hand: Hand) -> bool:
    """Damage a new session's chunk, and see that a restore stops there."""
    rig, rng = hand.rig, hand.rng
    model, counter = rng.choice(["small", "large"]), f"damaged_chunks.{tier}"
    probe = checks.Probe(rig, rig.caller(rng), model, rng)
    with contextlib.suppress(kvtier.Unavailable, kvtier.Overloaded), contextlib.closing(probe):
        older = set(_chunk_objects(rig)) if tier == "s3" else set()
        if not probe.place(tier):
            return False
        before = rig.node.status().counters[counter]
        keys = kv_for(probe.tokens, SPECS[model])[0][0]
        needle = keys[0, rng.randrange(len(probe.tokens))].tobytes()[:16]
        if tier == "disk":
            with rig.node.turn:
                for file in chain.from_iterable(map(kv_files, rig.node.drives)):
                    flip_copies(file, needle)
        else:
            # The probe's are among the new ones. The others are for the traffic to find.
            for name in set(_chunk_objects(rig)) - older:
                if probe.namespace in name:
                    _flip_object(rig, name, rng)
        probe.restore()
        return rig.node.status().counters[counter] > before
    return False


def _chunk_objects(rig: Rig) -> Iterator[str]:
    pages = rig.s3.get_paginator("list_objects_v2")
    for page in pages.paginate(Bucket=BUCKET, Prefix=f"{PREFIX}kv/v1/chunks/"):
        yield from (item["Key"] for item in page.get("Contents", ()))


def _flip_object(rig: Rig, name: str, rng: random.Random) -> str:
    """Returns the damaged object's ETag, or nothing if the daemon changed it meanwhile."""
    with contextlib.suppress(ClientError):
        found = rig.s3.get_object(Bucket=BUCKET, Key=name)
        data = bytearray(found["Body"].read())
        # Headers are a small part of an object, and deserve as many tries.
        at = rng.randrange(rng.choice([len(data), min(len(data), 143)]))
        data[at] ^= 1 << rng.randrange(8)
        rig.record.note("flipped", name=name, offset=at)
        put = rig.s3.put_object(Bucket=BUCKET, Key=name, Body=bytes(data), IfMatch=found["ETag"])
        return str(put["ETag"])
    return ""


def _damage_head(hand: Hand) -> bool:
    """The daemon's own copy of the history must mend the bucket's."""
    rig, caller = hand.rig, hand.rig.caller(hand.rng)
    with rig.ledger.borrow(hand.rng) as talk:
        if not caller.read(talk) or not talk.known.version or talk.doubts:
            return False
        name = f"{PREFIX}{folder('default', talk.name)}head"
        if not (etag := _flip_object(rig, name, hand.rng)):
            return False
        rig.node.insist(
            f"the head of {talk.name} to be mended",
            lambda: (
                caller.read(talk) and rig.s3.head_object(Bucket=BUCKET, Key=name)["ETag"] != etag
            ),
        )
    return True


def _damage_history(hand: Hand) -> bool:
    """The bucket's copy of a history must mend the daemon's."""
    rig, caller = hand.rig, hand.rig.caller(hand.rng)
    with rig.ledger.borrow(hand.rng) as talk:
        metadata = hand.rng.randbytes(16).hex()
        if talk.is_doomed or not caller.save(talk, talk.known.tokens, metadata=metadata):
            return False
        with rig.node.turn:
            rig.node.flush()
            with hand.daemon_dead():
                file = rig.node.data_dir / "sessions/data.mdb"
                row = stored_row(rig.node.data_dir, "attachments", DEFAULT_TENANT, talk.name)
                has_bitten = flip_copies(file, row)
        rig.node.insist(f"{talk.name} to be mended", lambda: caller.read(talk, "Error"))
    return has_bitten


def _damage_file(hand: Hand) -> bool:
    """Flip bytes anywhere in one drive's index and extents."""
    node = hand.rig.node
    with node.turn, contextlib.suppress(kvtier.Unavailable):
        with hand.daemon_dead():
            mends = node.log.read_text(errors="replace").count(_MENDING)
            for file in kv_files(hand.rng.choice(node.drives)):
                flip(file, hand.rng.sample(range(file.stat().st_size), hand.rng.choice([10, 300])))
        node.call(pb.VerifyRequest(), pb.VerifyResponse)
        has_mended = node.log.read_text(errors="replace").count(_MENDING) > mends
        return has_mended or node.status().counters["damaged_chunks.disk"] > 0
    return False


def _kill_index(hand: Hand) -> bool:
    """The daemon must replace the process that has a drive's index open."""
    node = hand.rig.node
    with node.turn:
        if not (indexes := family(node.pid)[1:]):
            return False
        with contextlib.suppress(ProcessLookupError):
            os.kill(hand.rng.choice(indexes), signal.SIGKILL)
        return hand.until(lambda: set(family(node.pid)[1:]) - set(indexes))


def _unplug_drive(hand: Hand) -> bool:
    """A drive is missing for one daemon's life, and then comes back with what it held."""
    node = hand.rig.node
    drive, away = hand.rng.choice(node.drives), hand.rig.disk / "unplugged"
    with hand.daemon_dead():
        drive.mkdir(exist_ok=True)
        drive.rename(away)
        drive.touch()  # The daemon would make a folder that is merely absent.
    hand.hold()
    with hand.daemon_dead():
        drive.unlink()
        away.rename(drive)
        return any(file.name.startswith("extents") for file in kv_files(drive))


def _remove(*folders: Path) -> None:
    for path in filter(Path.exists, folders):
        shutil.rmtree(path)


def _fill_disk_for_kv(hand: Hand) -> bool:
    """The tier takes its room early on, so it must start over to meet a full disk."""
    node = hand.rig.node

    def has_run_out() -> bool:
        status = node.status()
        counters, disk = status.counters, status.tiers["disk"]
        losses = counters["evicted_chunks.disk"] + counters["failed_writes.disk"]
        return losses > 0 and disk.used_bytes < disk.capacity_bytes / 2

    with contextlib.ExitStack() as full:
        with node.turn:
            with hand.daemon_dead():
                _remove(*node.drives)
                full.enter_context(filled(hand.rig.disk, 3 * 2**20))
            has_bitten = hand.until(has_run_out)
        hand.hold()
    return has_bitten


def _fill_disk_for_histories(hand: Hand) -> bool:
    """Histories have room in reserve, so ballast uses that up. The bucket may take it instead."""
    rig, names, refusals = hand.rig, [], 0
    address = rig.workers[0].route.address
    with kvtier.Client(address, timeout=CALL_SECONDS) as client:
        cache = client.cache(SPECS["small"])
        with filled(rig.disk):
            with rig.node.turn:
                evicted = rig.node.status().counters["evicted_histories"]
                for size_bytes in _BALLAST_BYTES:
                    give_up_at = time.monotonic() + _BITE_SECONDS / 2
                    try:
                        while time.monotonic() < give_up_at:
                            names.append(f"ballast-{hand.rng.getrandbits(64):x}")
                            cache.save(names[-1], [1], metadata=bytes(size_bytes))
                    except kvtier.Unavailable as error:
                        refusals += "could not be written" in str(error)
                    except kvtier.Overloaded:
                        refusals += 1
                has_evicted = rig.node.status().counters["evicted_histories"] > evicted
            hand.hold()

        def delete(name: str) -> None:
            rig.node.insist(f"a delete of {name}", lambda: cache.delete(name) or True)

        with ThreadPoolExecutor(8) as threads:
            list(threads.map(delete, names))
    return refusals > 0 or has_evicted


def lose_disk(hand: Hand) -> bool:
    """After a flush, the bucket alone must have every history."""
    rig = hand.rig
    with rig.ledger.frozen(), rig.node.turn:
        rig.node.flush()
        with hand.daemon_dead():
            _remove(rig.node.data_dir, *rig.node.drives)
        checks.histories(rig, rig.ledger.talks)
    return any(talk.known.version for talk in rig.ledger.talks)


class Fault(NamedTuple):
    deal: Callable[[Hand], bool]
    thread: str
    """Faults of different threads overlap."""
    spares_daemon: bool = True
    """Whether it leaves one daemon alive, with no cause to grow."""
    weight: int = 1


FAULTS = {
    "kill-worker": Fault(_kill_worker, "kills"),
    "stop-worker": Fault(_stop_worker, "stops"),
    "kill-daemon": Fault(_kill_daemon, "daemon", False, weight=5),
    "terminate-daemon": Fault(_terminate_daemon, "daemon", False),
    "stop-daemon": Fault(_stop_daemon, "daemon"),
    "s3-503": Fault(partial(_fail_s3, "503"), "s3"),
    "s3-403": Fault(partial(_fail_s3, "403"), "s3"),
    "s3-short-body": Fault(partial(_fail_s3, "short body"), "s3"),
    "s3-hang": Fault(partial(_fail_s3, "silence"), "s3"),
    "s3-lost-answer": Fault(partial(_fail_s3, "lost answer"), "s3"),
    "s3-key-errors": Fault(partial(_fail_s3, "key errors"), "s3"),
    "flip-disk-chunk": Fault(partial(_damage_chunks, "disk"), "storage"),
    "flip-s3-chunk": Fault(partial(_damage_chunks, "s3"), "storage"),
    "flip-s3-head": Fault(_damage_head, "storage"),
    "flip-history": Fault(_damage_history, "storage", False),
    "flip-disk-file": Fault(_damage_file, "storage", False),
    "kill-index": Fault(_kill_index, "storage"),
    "unplug-drive": Fault(_unplug_drive, "storage", False),
    "full-disk-kv": Fault(_fill_disk_for_kv, "storage", False),
    "full-disk-history": Fault(_fill_disk_for_histories, "storage", False),
    "lose-disk": Fault(lose_disk, "storage", False),
}
