"""The GPU pipelines and the kernel, on the stand-in device."""

import json
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier import _native
from kvtier.core.chunks import Run, Slot
from kvtier.core.errors import InvalidArgument
from kvtier.core.spec import ModelSpec
from kvtier.memory.arena import Arena
from kvtier.memory.copy import gather, scatter
from kvtier.memory.gpu import pinning, pipelines, tables
from kvtier.memory.gpu.device import DeviceError
from kvtier.memory.gpu.devices import device_at
from kvtier.memory.gpu.pool import DevicePool, PoolHandle
from kvtier.memory.layerwise import LayerGather, LayerScatter
from kvtier.memory.pool import BufferPool
from kvtier.memory.views.view import view_of
from tests.memory import reference
from tests.memory.late_device import UUIDS, LatePlatform, LateStream, installed
from tests.support.interrupts import interrupted

LAYERS, CHUNK_BYTES = 4, 4 * 2 * 2 * 8 * 64
SPEC = ModelSpec("m", LAYERS, 2, 64, "uint8")
SLOTS = [Slot(i * 8, 8, i * 8, i * 8 + 8, (Run(i * CHUNK_BYTES, CHUNK_BYTES),)) for i in range(6)]
POOL_BYTES = len(SLOTS) * CHUNK_BYTES


@pytest.fixture(scope="module", autouse=True)
def small_buffers():
    """So that small copies take many batches, tables and segments."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipelines, "STAGING_BYTES", 6000)
        patch.setattr(pipelines, "BUS_COPY_BYTES", 4096)
        patch.setattr(pipelines, "DIRECT_LAUNCH_BYTES", 8192)
        patch.setattr(tables, "TABLE_BYTES", 1024)
        patch.setattr(pinning, "SEGMENT_BYTES", 16384)
        yield


@pytest.fixture(params=range(6))
def platform(request):
    with installed(seed=request.param) as platform:
        yield platform


def make_pool(kind, size_bytes):
    """A pool, and its bytes as an array. Pinned copies run late, so an arena is pinned."""
    if kind in ("arena", "new arena", "buffer"):
        pool = BufferPool(bytearray(size_bytes)) if kind == "buffer" else Arena.create(size_bytes)
        if kind == "arena":
            pinning.pinning_of(pool, device_at(0)).pin_now([Run(0, size_bytes)])
        return pool, np.frombuffer(pool.buffer, np.uint8)
    pool = DevicePool.create(UUIDS[kind == "other gpu"], size_bytes)
    return pool, np.frombuffer(pool._memory.owner, np.uint8)


def chunks_of(kv):
    return np.asarray(kv).reshape(LAYERS, 2, 2, -1, 8, 64).transpose(3, 0, 1, 2, 4, 5).reshape(-1)


def random_kv(seed=0):
    return reference.random_bytes(np.random.default_rng(seed), POOL_BYTES).reshape(4, 2, 2, -1, 64)


def on_device(platform, values):
    kv = platform.device(0).empty(values.shape)
    kv[...] = values
    return kv


@pytest.mark.parametrize(
    ("on_gpu", "kind"),
    [
        *((True, kind) for kind in ("arena", "new arena", "buffer", "gpu", "other gpu")),
        (False, "gpu"),
    ],
)
@settings(deadline=None, max_examples=60, database=None)
@given(st.integers(0, 2**32), st.booleans(), st.booleans())
def test_copies_match_numpy(on_gpu, kind, seed, paged, to_pool):
    rng = np.random.default_rng(seed)
    with installed(seed=seed) as platform:
        make_case = reference.paged_case if paged else reference.dense_case
        case = make_case(rng, platform.device(0).empty if on_gpu else reference.plain)
        slots, pool_bytes = reference.random_slots(rng, case)
        (pool, data), layers = make_pool(kind, pool_bytes), reference.random_layers(rng, case)
        view = view_of(case.kv, case.spec, name="kv", writable=True)
        assert view.device is (platform.device(0) if on_gpu else None)
        copy = gather if to_pool else scatter
        reference.check_copy(
            rng, case, data, slots, layers, to_pool, lambda: copy(view, pool, slots, layers)
        )
        assert not platform.busy


@pytest.mark.parametrize("kind", ["arena", "gpu", "other gpu"])
def test_a_save_from_another_thread_waits_for_the_callers_compute(platform, kind):
    values, (pool, data) = random_kv(), make_pool(kind, POOL_BYTES)
    kv = on_device(platform, ~values)
    platform.device(0).compute_stream().enqueue(lambda: np.copyto(kv, values))
    view = view_of(kv, SPEC, name="kv", writable=False)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(gather, view, pool, SLOTS).result()
    assert np.array_equal(data, chunks_of(values))


@pytest.mark.parametrize("kind", ["arena", "gpu"])
def test_a_restore_waits_for_compute_that_still_reads_its_blocks(platform, kind):
    values, (pool, data), read = random_kv(), make_pool(kind, POOL_BYTES), []
    data[:], kv = chunks_of(values), on_device(platform, ~values)
    compute = platform.device(0).compute_stream()
    compute.enqueue(lambda: read.append(kv.copy()))
    scatter(view_of(kv, SPEC, name="into", writable=True), pool, SLOTS)
    assert np.array_equal(kv, values)
    compute.synchronize()
    assert np.array_equal(read[0], ~values)


@pytest.mark.parametrize("kind", ["new arena", "gpu"])
def test_each_layer_computes_after_its_restore_and_the_host_never_blocks(
    platform, kind, monkeypatch
):
    monkeypatch.setattr(tables, "TABLE_BYTES", 2**20)
    values, (pool, data), read = random_kv(), make_pool(kind, POOL_BYTES), []
    data[:], kv = chunks_of(values), on_device(platform, ~values)
    compute = platform.device(0).compute_stream()
    with LayerScatter(view_of(kv, SPEC, name="into", writable=True), pool, SLOTS) as transfer:
        for layer in range(LAYERS):
            transfer.wait_layer(layer)
            compute.enqueue(lambda layer=layer: read.append(kv[layer].copy()))
        assert np.array_equal(kv, ~values)
        compute.synchronize()
        transfer.wait()
    assert np.array_equal(read, values)


@pytest.mark.parametrize("kind", ["arena", "gpu", "other gpu"])
def test_each_layer_is_saved_after_its_compute(platform, kind):
    values, (pool, data) = random_kv(), make_pool(kind, POOL_BYTES)
    kv = on_device(platform, ~values)
    transfer = LayerGather(view_of(kv, SPEC, name="kv", writable=False), pool, SLOTS)

    def compute(layer):
        platform.device(0).pick_new_stream()
        platform.device(0).compute_stream().enqueue(lambda: np.copyto(kv[layer], values[layer]))
        transfer.layer_computed(layer)

    for layer in (1, 0, 2, 3):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(compute, layer).result()
    transfer.wait()
    assert np.array_equal(data, chunks_of(values))


@pytest.mark.parametrize("ending", ["wait", "close", "drop"])
def test_no_copy_outlives_its_transfer(platform, ending):
    values, (pool, data) = random_kv(), make_pool("arena", POOL_BYTES)
    data[:], kv = chunks_of(values), on_device(platform, ~values)
    transfer = LayerScatter(view_of(kv, SPEC, name="into", writable=True), pool, SLOTS)
    if ending != "drop":
        getattr(transfer, ending)()
    else:
        del transfer
    assert not platform.busy and np.array_equal(kv, values)


def test_layers_are_grouped_until_each_bus_copy_is_large(monkeypatch):
    monkeypatch.setattr(pipelines, "STAGING_BYTES", 2**16)
    with installed() as platform:
        view = view_of(on_device(platform, random_kv()), SPEC, name="into", writable=True)
        LayerScatter(view, Arena.create(POOL_BYTES), SLOTS).wait()
    sizes = [size for source, _, size in platform.copies if source == "registered"]
    assert sizes == [pipelines.BUS_COPY_BYTES] * 12


def test_threads_share_a_lane(platform):
    def round_trip(seed):
        values, pool = random_kv(seed), Arena.create(POOL_BYTES)
        into = on_device(platform, ~values)
        gather(view_of(on_device(platform, values), SPEC, name="kv", writable=False), pool, SLOTS)
        scatter(view_of(into, SPEC, name="into", writable=True), pool, SLOTS)
        return np.array_equal(into, values)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(round_trip, range(8)))


@pytest.mark.parametrize("call", ["copy", "launch"])
@pytest.mark.parametrize("copy", [gather, scatter])
def test_a_failure_leaves_nothing_queued_and_the_next_copy_works(platform, copy, call, monkeypatch):
    monkeypatch.setattr(tables, "TABLE_BYTES", 2**20)
    kv, (pool, data) = on_device(platform, random_kv()), make_pool("arena", POOL_BYTES)
    view = view_of(kv, SPEC, name="kv", writable=True)
    platform.fail_after[call] = 3
    with pytest.raises(DeviceError):
        copy(view, pool, SLOTS)
    assert not platform.busy
    platform.fail_after.clear()
    copy(view, pool, SLOTS)
    assert np.array_equal(data, chunks_of(kv))


def test_only_the_first_copy_on_a_device_takes_memory_and_none_gives_any_back(
    platform, monkeypatch
):
    values, pools = random_kv(), [make_pool(kind, POOL_BYTES) for kind in ("arena", "gpu")]
    monkeypatch.setattr(tables, "TABLE_BYTES", 3 * _native.PIECE_BYTES)
    kv = on_device(platform, values)
    view = view_of(kv, SPEC, name="kv", writable=True)
    gather(view, make_pool("buffer", POOL_BYTES)[0], SLOTS[:1], range(1))
    platform.stalls.clear()
    for pool, data in pools:
        gather(view, pool, SLOTS)
        kv[...] = 0
        scatter(view, pool, SLOTS)
        assert np.array_equal(data, chunks_of(values)) and np.array_equal(kv, values)
    assert platform.stalls == []


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("is_layerwise", [False, True])
def test_no_copy_outlasts_an_interrupt(is_layerwise, monkeypatch):
    # The stand-in is Python, where a GPU is not.
    def shielded(real):
        def call(*arguments):
            profile = sys.getprofile()
            sys.setprofile(None)
            try:
                return real(*arguments)
            finally:
                if profile:
                    sys.setprofile(profile)

        return call

    for name in ("copy", "launch", "record", "wait"):
        monkeypatch.setattr(LateStream, name, shielded(getattr(LateStream, name)))
    monkeypatch.setattr(LatePlatform, "run_until", shielded(LatePlatform.run_until))
    values, (pool, data) = random_kv(), make_pool("buffer", POOL_BYTES)
    data[:] = chunks_of(values)
    with installed() as platform:
        view = view_of(on_device(platform, values), SPEC, name="into", writable=True)
        made = []

        def work():
            if is_layerwise:
                LayerScatter(view, pool, SLOTS, made.append).wait()
            else:
                scatter(view, pool, SLOTS)

        work()
        count, _ = interrupted(work, 0)
        for point in [*random.Random(0).sample(range(1, count), 40), *range(count - 40, count)]:
            interrupted(work, point)
            while made:
                made.pop().close()
            assert not platform.busy


def test_a_nearly_full_gpu_gets_smaller_staging_buffers():
    values, (pool, data) = random_kv(), make_pool("new arena", POOL_BYTES)
    with installed() as platform:
        platform.largest_allocation_bytes = pipelines.BUS_COPY_BYTES
        gather(view_of(on_device(platform, values), SPEC, name="kv", writable=False), pool, SLOTS)
        with pytest.raises(DeviceError, match="gpu_memory"):
            DevicePool.create(UUIDS[0], POOL_BYTES)
    assert np.array_equal(data, chunks_of(values))


def test_a_pool_fills_from_and_drains_to_pinned_and_plain_memory(platform):
    arena, data = make_pool("new arena", POOL_BYTES)
    data[:] = chunks_of(random_kv())
    pinning.pinning_of(arena, device_at(1)).pin_now([Run(0, POOL_BYTES)])
    pool, runs = DevicePool.create(UUIDS[1], 2**16, arena), [Run(40_000, 10_001), Run(0, 19_999)]
    pool.fill(runs, arena.views([Run(10_000, 25_000), Run(0, 5_000)]))
    assert {source for source, _, _ in platform.copies} == {"registered"}
    into = memoryview(bytearray(30_000))
    pool.drain(runs, [into[:7], into[7:]])
    assert into == data[10_000:35_000].tobytes() + data[:5_000].tobytes()
    assert list(platform.contexts) == [1]


@pytest.mark.parametrize(
    ("runs", "buffer"),
    [
        ([Run(1, 8)], memoryview(bytearray(8))),
        ([Run(0, 8)], memoryview(bytearray(7))),
        ([Run(0, 8)], memoryview(bytes(8))),
        ([Run(0, 4)], memoryview(bytearray(8))[::-2]),
    ],
)
def test_a_pool_refuses_a_wrong_copy(runs, buffer):
    with installed() as platform, pytest.raises(ValueError, match=r"run|buffer"):
        DevicePool.create(UUIDS[0], 8).drain(runs, [buffer])
    assert not platform.copies


def export_a_pool():
    """Runs in another process, as a daemon would."""
    pool = DevicePool.create(UUIDS[1], POOL_BYTES)
    pool.fill([Run(0, POOL_BYTES)], [chunks_of(random_kv()).data])
    handle = pool.export()
    print(json.dumps([handle.uuid, handle.ipc_handle.hex(), handle.size_bytes]), flush=True)
    sys.stdin.read()


def test_a_worker_finds_another_processes_pool_by_uuid_and_outlives_it():
    entry = "tests.memory.test_gpu_copy:export_a_pool"
    with subprocess.Popen(
        [sys.executable, "-m", "tests.memory.late_device", entry],
        cwd=Path(__file__).parents[2],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as daemon:
        uuid, ipc_handle, size_bytes = json.loads(daemon.stdout.readline())
        handle = PoolHandle(uuid, bytes.fromhex(ipc_handle), size_bytes)
        with installed(UUIDS[:1]) as platform, pytest.raises(DeviceError, match=UUIDS[1]):
            DevicePool.attach(handle)
        assert not platform.contexts
        with installed(UUIDS[::-1]) as platform:
            pool, kv = DevicePool.attach(handle), on_device(platform, ~random_kv())
            daemon.kill()
            daemon.wait()
            scatter(view_of(kv, SPEC, name="into", writable=True), pool, SLOTS)
    assert np.array_equal(kv, random_kv())
    assert sum(size for *_, size in platform.copies) < POOL_BYTES / 4


def test_tensors_on_two_devices_are_refused():
    with installed() as platform:
        kv = list(on_device(platform, random_kv()))
        for other, where in (
            (platform.device(1).empty(kv[0].shape), "cuda:1"),
            (random_kv()[0], "cpu"),
        ):
            with pytest.raises(InvalidArgument, match=f"kv layer 3 K is on {where}.*cuda:0"):
                view_of([*kv[:3], other], SPEC, name="kv", writable=False)
