"""Each native part that runs without the GIL, from several threads at once. Meant for TSan."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from kvtier import _native
from kvtier.core.chunks import Run, Slot
from kvtier.core.spec import ModelSpec
from kvtier.memory.arena import Arena
from kvtier.memory.views.view import view_of
from kvtier.tiers.disk import DiskTier
from kvtier.wire.deadline import Deadline
from kvtier.wire.sockets.base import IoVector
from kvtier.wire.sockets.blocking import BlockingSocket
from tests.tiers.contract import chunk, kv_bytes, read

SPEC = ModelSpec("m", 4, 2, 64, "uint8")
CHUNK_BYTES = 4 * 2 * 2 * 64 * 64
CALLERS = 4


def together(work):
    barrier = threading.Barrier(CALLERS)

    def start(number):
        barrier.wait()
        return work(number)

    with ThreadPoolExecutor(CALLERS) as threads:
        return list(threads.map(start, range(CALLERS)))


@pytest.mark.parametrize("stream", [False, True])
def test_callers_share_a_layout_an_arena_and_the_copy_threads(stream):
    kv = np.random.default_rng(0).integers(0, 256, (4, 2, 2, 64 * CALLERS, 64), np.uint8)
    into, arena = ~kv, Arena.attach(os.dup((owner := Arena.create(2**22)).fd))
    source, target = (view_of(it, SPEC, name="kv", writable=True).layout for it in (kv, into))
    options = {"threads": 3 * CALLERS, "stream": stream, "portable": False}

    def work(number):
        start, offset = 64 * number, number * CHUNK_BYTES
        slots = [Slot(start, 64, start, start + 64, (Run(offset, CHUNK_BYTES),))]
        pieces = set()
        for _ in range(10):
            _native.copy(source, arena.buffer, slots, 0, 4, to_pool=True, **options)
            _native.copy(target, owner.buffer, slots, 0, 4, to_pool=False, **options)
            pieces.add(_native.cut_direct(source, slots, 0, 2**22, 0, 4))
        return len(pieces)

    assert together(work) == [1] * CALLERS
    assert np.array_equal(into, kv)


def test_sockets_send_from_one_buffer_and_receive_into_parts_of_another():
    data, half = memoryview(kv_bytes(2**21)), 2**20
    into, pairs = memoryview(bytearray(len(data))), [socket.socketpair() for _ in range(2)]

    def work(number):
        pair, receive = divmod(number, 2)
        part = (into if receive else data)[pair * half :][:half]
        with pairs[pair][receive] as end:
            pieces = [part[at : at + 500] for at in range(0, half, 500)]
            vector = IoVector.over(pieces, receive=bool(receive))
            BlockingSocket(end).transfer(vector, Deadline.after(60))

    together(work)
    assert into == data


def test_readers_walk_the_tree_and_decode_while_others_encode_and_write(tmp_path):
    data = kv_bytes(100_000)

    def work(number):
        for turn in range(4):
            info = chunk((number, turn), len(data))
            tier.write([(info, [memoryview(data)])], 1.0)
            assert read(tier, info) == read(tier, shared) == data
            tier.delete([info.key])

    with closing(DiskTier([tmp_path], 2**23, compression="on")) as tier:
        tier.write([(shared := chunk("shared", len(data)), [memoryview(data)])], 1.0)
        together(work)
        assert [info for info, _ in tier.scan()] == [shared]
