"""The copy engine on a real GPU."""

import gc
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from kvtier.core.chunks import Run, Slot
from kvtier.core.spec import ModelSpec
from kvtier.memory.arena import Arena
from kvtier.memory.copy import gather, scatter
from kvtier.memory.gpu.devices import device_at, device_uuids
from kvtier.memory.gpu.pinning import pinning_failure, pinning_of, pinnings
from kvtier.memory.gpu.pool import DevicePool
from kvtier.memory.layerwise import LayerGather, LayerScatter
from kvtier.memory.pool import BufferPool
from kvtier.memory.views.paged import Paged
from kvtier.memory.views.view import view_of
from tests.memory import reference
from tests.support.daemon import wait_until

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

SPEC = ModelSpec("m", 32, 8, 128, "uint8", block_tokens=16, layout="test")
CHUNK_BYTES, BLOCKS = 16 * 2**20, 320
# The offset makes one chunk span two pinned segments.
SLOTS = [
    Slot(i * 256, 256, i * 256, i * 256 + 256, (Run(4096 + i * CHUNK_BYTES, CHUNK_BYTES),))
    for i in range(BLOCKS // 16)
]
POOL_BYTES = 4096 + len(SLOTS) * CHUNK_BYTES
TABLE = np.random.default_rng(0).permutation(BLOCKS).tolist()
SLOW_CYCLES = 200_000_000


@pytest.fixture
def nothing_left_to_free():
    """To give an earlier test's memory back can wait for the device."""
    gc.collect()
    wait_until(lambda: not any(one._is_closed for one in pinnings()))


def make_pool(kind, size_bytes=POOL_BYTES):
    if kind == "gpu":
        return DevicePool.create(device_uuids()[0], size_bytes)
    if kind == "buffer":
        return BufferPool(bytearray(size_bytes))
    arena = Arena.create(size_bytes)
    if kind == "arena":
        pinning_of(arena, device_at(0)).pin_now([Run(0, size_bytes)])
    return arena


def random_blocks():
    return torch.randint(256, (32, 2, BLOCKS, 16, 8, 128), dtype=torch.uint8, device="cuda")


def view(blocks, idle=False):
    return view_of(Paged(blocks, TABLE, block_axis=1, idle=idle), SPEC, name="kv", writable=True)


def mirrored(value, pairs, cupy):
    """The same arrays over the GPU's copy of the memory behind them."""
    if isinstance(value, Paged):
        layers = mirrored(value._layers, pairs, cupy)
        return Paged(layers, value._tables, block_axis=value._block_axis)
    if not isinstance(value, np.ndarray):
        return [mirrored(item, pairs, cupy) for item in value]
    host, device = next(pair for pair in pairs if np.may_share_memory(pair[0], value))
    pointer = device.data + (value.ctypes.data - host.ctypes.data)
    return cupy.ndarray(value.shape, value.dtype, pointer, value.strides)


@pytest.mark.parametrize("kind", ["arena", "buffer", "gpu"])
@pytest.mark.parametrize("seed", range(40))
def test_copies_of_cupy_arrays_match_numpy(kind, seed):
    import cupy

    rng, to_pool = np.random.default_rng(seed), seed % 2 == 0
    case = (reference.paged_case if seed % 4 < 2 else reference.dense_case)(rng)
    slots, size_bytes = reference.random_slots(rng, case)
    pool, layers = make_pool(kind, size_bytes), reference.random_layers(rng, case)
    data = reference.plain(size_bytes) if kind == "gpu" else np.frombuffer(pool.buffer, np.uint8)

    def copy():
        pairs = [(host, cupy.asarray(host)) for host in case.backing]
        if kind == "gpu":
            pool.fill([Run(0, size_bytes)], [data.data])
        ours = view_of(mirrored(case.kv, pairs, cupy), case.spec, name="kv", writable=True)
        (gather if to_pool else scatter)(ours, pool, slots, layers)
        if kind == "gpu":
            pool.drain([Run(0, size_bytes)], [data.data])
        for host, device in pairs:
            host[:] = device.get()

    reference.check_copy(rng, case, data, slots, layers, to_pool, copy)


def test_the_device_is_the_one_that_torch_names():
    device, properties = device_at(0), torch.cuda.get_device_properties(0)
    assert device.uuid == f"GPU-{properties.uuid}"
    assert f":{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}." in device.pci_address


def test_an_arena_holds_what_the_host_would_have_written_at_every_stage_of_pinning():
    arena, expected = make_pool("new arena"), make_pool("buffer")
    for is_last in (False, False, False, True):
        if is_last:
            wait_until(lambda: pinning_of(arena, device_at(0)).is_settled)
        blocks, into = random_blocks(), random_blocks()
        gather(view(blocks), arena, SLOTS)
        scatter(view(into), arena, SLOTS)
        gather(view(blocks.cpu()), expected, SLOTS)
        assert np.array_equal(arena.buffer, expected.buffer) and torch.equal(into, blocks)
    assert pinning_failure(arena) is None


def round_trip_of_idle_blocks(blocks, into, pool):
    gather(view(blocks, idle=True), pool, SLOTS)
    scatter(view(into, idle=True), pool, SLOTS)


@pytest.mark.parametrize("kind", ["arena", "new arena", "gpu"])
def test_copies_of_idle_blocks_end_while_the_default_stream_is_busy(kind, nothing_left_to_free):
    blocks, into, pool = random_blocks(), random_blocks(), make_pool(kind)
    # A device's first copy loads the kernel, which waits for the device.
    gather(view(blocks), make_pool("buffer"), SLOTS[:1])
    torch.cuda._sleep(30 * SLOW_CYCLES)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(round_trip_of_idle_blocks, blocks, into, pool).result()
    assert not torch.cuda.default_stream().query()
    assert torch.equal(into, blocks)


def test_copies_and_pinning_leave_another_threads_graph_capture_whole(nothing_left_to_free):
    blocks, into, arena = random_blocks(), random_blocks(), make_pool("new arena")
    gather(view(blocks), make_pool("buffer"), SLOTS[:1])
    counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    counter += 1
    with ThreadPoolExecutor(1) as thread, torch.cuda.graph(graph):
        counter += 1
        thread.submit(round_trip_of_idle_blocks, blocks, into, arena).result()
        wait_until(lambda: pinning_of(arena, device_at(0)).is_settled)
        counter += 1
    graph.replay()
    assert counter.item() == 3 and torch.equal(into, blocks)
    assert pinning_failure(arena) is None


@pytest.mark.parametrize("kind", ["arena", "gpu"])
@pytest.mark.parametrize("own_stream", [False, True])
def test_copies_wait_for_a_slow_kernel(kind, own_stream):
    pool = make_pool(kind)
    with torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        # The first round takes the one-time costs, which would hide a race.
        for _ in range(2):
            values = random_blocks()
            blocks, into, read = ~values, ~values, values.clone()
            torch.cuda._sleep(SLOW_CYCLES)
            blocks.copy_(values)
            gather(view(blocks), pool, SLOTS)
            torch.cuda._sleep(SLOW_CYCLES)
            read.copy_(into)
            scatter(view(into), pool, SLOTS)
            assert torch.equal(into, values) and torch.equal(read, ~values)


@pytest.mark.parametrize("kind", ["arena", "gpu"])
def test_layers_overlap_with_compute(kind):
    pool = make_pool(kind)
    for _ in range(2):
        values = random_blocks()
        blocks, into, read = ~values, ~values, ~values
        with LayerGather(view(blocks), pool, SLOTS) as save:
            for layer in range(32):
                torch.cuda._sleep(SLOW_CYCLES // 32)
                blocks[layer].copy_(values[layer])
                save.layer_computed(layer)
            save.wait()
        torch.cuda._sleep(SLOW_CYCLES)
        with LayerScatter(view(into), pool, SLOTS) as restore:
            for layer in range(32):
                restore.wait_layer(layer)
                read[layer].copy_(into[layer])
        assert torch.equal(read, values)


def invert_pool(handle):
    pool, blocks = DevicePool.attach(handle), random_blocks()
    scatter(view(blocks), pool, SLOTS)
    gather(view(~blocks), pool, SLOTS)


def test_another_process_reads_and_writes_the_pool():
    arena, runs = make_pool("new arena"), [Run(4096, POOL_BYTES - 4096)]
    pool = DevicePool.create(device_uuids()[0], POOL_BYTES, arena)
    data = reference.random_bytes(np.random.default_rng(0), POOL_BYTES - 4096)
    pool.fill(runs, [data.data])
    worker = multiprocessing.get_context("spawn").Process(target=invert_pool, args=(pool.export(),))
    worker.start()
    worker.join()
    assert worker.exitcode == 0
    pool.drain(runs, arena.views(runs))
    assert np.array_equal(arena.views(runs)[0], ~data)
