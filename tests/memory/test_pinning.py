"""An arena is pinned as it comes into use, and copies are right at every stage of that."""

import subprocess
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from kvtier.memory.copy import gather, scatter
from kvtier.memory.gpu import pinning
from kvtier.memory.gpu.devices import device_at
from kvtier.memory.layerwise import LayerGather
from kvtier.memory.views.view import view_of
from tests.memory.late_device import LateDevice, installed
from tests.memory.test_gpu_copy import (
    LAYERS,
    POOL_BYTES,
    SLOTS,
    SPEC,
    chunks_of,
    make_pool,
    on_device,
    random_kv,
)
from tests.support.daemon import wait_until
from tests.support.workers import ROOT

SEGMENTS = 4
# Not a whole number of chunks, so that some lie in two segments.
SEGMENT_BYTES = POOL_BYTES // SEGMENTS


@pytest.fixture
def platform(monkeypatch):
    monkeypatch.setattr(pinning, "SEGMENT_BYTES", SEGMENT_BYTES)
    monkeypatch.setattr(pinning, "REST_RATIO", 0)
    with installed() as platform:
        yield platform


def view(kv):
    return view_of(kv, SPEC, name="kv", writable=True)


def settle(platform, arena):
    wait_until(lambda: pinning.pinning_of(arena, platform.device(0)).is_settled)


def pinned_bytes_of_a_round_trip(platform, arena, seed):
    values = random_kv(seed)
    into = on_device(platform, ~values)
    platform.copies.clear()
    gather(view(on_device(platform, values)), arena, SLOTS)
    scatter(view(into), arena, SLOTS)
    assert np.array_equal(into, values)
    assert np.array_equal(arena.buffer[:POOL_BYTES], chunks_of(values))
    return sum(size for *ends, size in platform.copies if "registered" in ends) // 2


def test_no_copy_waits_for_pinning_and_each_stage_gives_exact_bytes(platform, monkeypatch):
    permits, real = threading.Semaphore(0), LateDevice.register

    def with_a_permit(*arguments):
        assert permits.acquire(timeout=20)
        return real(*arguments)

    monkeypatch.setattr(LateDevice, "register", with_a_permit)
    arena, _ = make_pool("new arena", POOL_BYTES)
    for done in range(SEGMENTS + 1):
        wait_until(lambda done=done: platform.stalls.count("take registered") == done)
        assert pinned_bytes_of_a_round_trip(platform, arena, done) == done * SEGMENT_BYTES
        permits.release()


def test_only_what_is_used_and_what_comes_next_gets_pinned(platform):
    arena, _ = make_pool("new arena", 100 * POOL_BYTES)
    gather(view(on_device(platform, random_kv())), arena, SLOTS[4:])
    settle(platform, arena)
    base = pinning.pinning_of(arena, platform.device(0)).address
    pinned = [
        known.address - base for known, kind in platform.ranges.items() if kind == "registered"
    ]
    assert pinned == [segment * SEGMENT_BYTES for segment in range(2, 4 + pinning.SEGMENTS_AHEAD)]


def test_the_thread_rests_in_proportion_to_each_stall(platform, monkeypatch):
    clock, rests, real = [0.0], [], LateDevice.register
    stalls = [0.005, 0.02, 60.0, 0.0]

    def slowly(*arguments):
        clock[0] += stalls[len(rests)]
        return real(*arguments)

    monkeypatch.setattr(LateDevice, "register", slowly)
    monkeypatch.setattr(pinning, "REST_RATIO", 9)
    monkeypatch.setattr(
        pinning, "time", SimpleNamespace(monotonic=lambda: clock[0], sleep=rests.append)
    )
    arena, _ = make_pool("new arena", POOL_BYTES)
    pinned_bytes_of_a_round_trip(platform, arena, 0)
    wait_until(lambda: len(rests) == SEGMENTS)
    assert rests == pytest.approx([0.045, 0.18, 1.0, 0.0])


def test_a_layer_wise_save_to_new_pages_does_not_block_the_models_thread(platform, monkeypatch):
    monkeypatch.setattr(pinning.Pinning, "start", lambda *_: None)
    values, (arena, data), passes = random_kv(), make_pool("new arena", POOL_BYTES), []
    with LayerGather(view(on_device(platform, values)), arena, SLOTS) as transfer:
        for layer in range(LAYERS):
            platform.device(0).compute_stream().enqueue(lambda: passes.append("ran"))
            transfer.layer_computed(layer)
        assert not passes
        transfer.wait()
    assert np.array_equal(data, chunks_of(values))


@pytest.mark.parametrize("segments", [0, 1, SEGMENTS])
def test_pinning_that_fails_is_said_once_and_the_copies_go_on(platform, segments, caplog):
    arena, _ = make_pool("new arena", POOL_BYTES)
    platform.fail_after["register"] = segments
    pinned_bytes_of_a_round_trip(platform, arena, 0)
    settle(platform, arena)
    assert pinned_bytes_of_a_round_trip(platform, arena, 1) == segments * SEGMENT_BYTES
    reason = pinning.pinning_failure(arena)
    assert caplog.messages == ([] if segments == SEGMENTS else [reason])
    assert reason is None if segments == SEGMENTS else "register was refused" in reason


def test_with_no_thread_to_pin_on_the_copies_go_on(platform, monkeypatch):
    monkeypatch.setattr(pinning, "start_thread", lambda thread: False)
    arena, _ = make_pool("new arena", POOL_BYTES)
    assert pinned_bytes_of_a_round_trip(platform, arena, 0) == 0
    assert "limit on threads" in pinning.pinning_failure(arena)


def test_the_pinning_thread_unpins_an_arena_that_is_garbage(platform):
    arena, threads = make_pool("arena", POOL_BYTES)[0], []
    ours = pinning.pinning_of(arena, platform.device(0))
    for known in platform.ranges:
        weakref.finalize(known, lambda: threads.append(threading.current_thread().name))
    del known, arena
    wait_until(lambda: ours not in pinning.pinnings())
    assert threads == ["kvtier-pin"] * SEGMENTS


def exit_while_pinning():
    began, real = threading.Event(), LateDevice.register

    def slowly(*arguments):
        began.set()
        time.sleep(0.2)
        print("pinned one", flush=True)
        return real(*arguments)

    type(device_at(0)).register = slowly
    pinning.SEGMENT_BYTES, pinning.REST_RATIO = SEGMENT_BYTES, 0
    sys.arena, _ = make_pool("new arena", 100 * POOL_BYTES)
    list(pinning.pinning_of(sys.arena, device_at(0)).cut(0, 100 * POOL_BYTES))
    began.wait()


def test_an_exit_waits_for_the_call_under_way_and_no_more():
    command = [sys.executable, "-m", "tests.memory.late_device", f"{__name__}:exit_while_pinning"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    assert 1 <= done.stdout.count("pinned one") < 20
