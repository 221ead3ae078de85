"""With this folder on PYTHONPATH, every daemon has the fault that PLANTED names."""

import functools
import os
import signal
import sys
from pathlib import Path


def wrong_byte():
    from kvtier.tiers.disk.queue import DriveQueue

    read = DriveQueue._read

    def read_wrongly(queue, locations, reads):
        errors = read(queue, locations, reads)
        for _, into in reads:
            into[0][0] ^= 1
        return errors

    DriveQueue._read = read_wrongly


def lost_history():
    """Histories stay in memory."""
    from kvtier.history import UnsentQueue, records

    records.changes = lambda *_: []
    UnsentQueue.add = lambda *_: None


def hang():
    from kvtier.transfer.lifecycle import SessionLifecycle

    SessionLifecycle.drop = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)


def crash():
    from kvtier.transfer.lifecycle import SessionLifecycle

    SessionLifecycle.drop = lambda *_: os._exit(3)


def wrong_answer():
    from kvtier import InvalidArgument
    from kvtier.transfer.lifecycle import SessionLifecycle

    async def refuse(*_):
        raise InvalidArgument("planted")

    SessionLifecycle.drop = refuse


def missing_tier():
    from kvtier.tiers.base import ChunkLost
    from kvtier.tiers.disk.queue import DriveQueue

    DriveQueue._read = lambda _, __, reads: [ChunkLost("planted")] * len(reads)


def _with_each_status(effect):
    from kvtier.server.rpc.admin_service import AdminService

    get_status, kept = AdminService.get_status, []

    @functools.wraps(get_status)
    async def wrapped(*arguments):
        kept.append(effect())
        return await get_status(*arguments)

    AdminService.get_status = wrapped


def leaked_memory():
    _with_each_status(lambda: b"x" * 2**24)


def leaked_descriptors():
    _with_each_status(lambda: [os.dup(1) for _ in range(20)])


def _after_each_flush(effect):
    from kvtier.server.rpc.admin_service import AdminService

    flush = AdminService.flush

    @functools.wraps(flush)
    async def wrapped(service, *arguments):
        answer = await flush(service, *arguments)
        await effect(service, *arguments[1:])
        return answer

    AdminService.flush = wrapped


def changed_arena():
    async def change(*_):
        for link in Path("/proc/self/fd").iterdir():
            if link.exists() and "kvtier-arena" in os.readlink(link):
                for offset in range(0, link.stat().st_size, 2**14):
                    os.pwrite(int(link.name), b"planted", offset)

    _after_each_flush(change)


def lost_kv():
    """Histories stay."""
    from kvtier.wire.v1 import admin_pb2 as pb

    async def lose(service, *context):
        for one in (await service.list_sessions(pb.ListSessionsRequest(), *context)).sessions:
            await service.forget_session(pb.ForgetSessionRequest(session=one.id), *context)

    _after_each_flush(lose)


def _hurry_the_soak():
    """It judges a short run, and waits less for a daemon that has started."""
    from kvtier_bench.soak import leaks, node

    start, patience_seconds = node.Node.start, node.PATIENCE_SECONDS

    def start_patiently(*arguments):
        node.PATIENCE_SECONDS = patience_seconds
        start(*arguments)
        node.PATIENCE_SECONDS = 20.0

    if os.environ["PLANTED"] in ("hang", "missing_tier"):
        node.Node.start = start_patiently
    leaks.LEAST_SECONDS = 10
    # So early on, sound processes are still warming up.
    leaks.ALLOWED_GROWTH = leaks.Use(memory_bytes=2**25, descriptors=24, threads=100)


if sys.orig_argv[-1] == "serve":
    globals()[os.environ["PLANTED"]]()
elif "soak" in sys.orig_argv:
    _hurry_the_soak()
