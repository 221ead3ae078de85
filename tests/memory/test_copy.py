import os
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier import _native
from kvtier.core.chunks import Run, Slot
from kvtier.core.errors import InvalidArgument
from kvtier.core.spec import DTYPE_BYTES, ModelSpec
from kvtier.memory.copy import gather, scatter
from kvtier.memory.host_copy import copy_threads
from kvtier.memory.pool import BufferPool
from kvtier.memory.views.view import view_of
from tests.memory import reference

SPEC = ModelSpec("m", 2, 2, 4, "float32")
TOKEN_BYTES = 2 * 2 * 2 * 4 * 4


@pytest.mark.parametrize("make_case", [reference.dense_case, reference.paged_case])
@pytest.mark.parametrize("to_pool", [True, False])
@settings(deadline=None, max_examples=80, database=None)
@given(st.integers(0, 2**32), st.integers(1, 3), st.booleans(), st.booleans())
def test_copies_match_numpy(make_case, to_pool, seed, threads, stream, portable):
    rng = np.random.default_rng(seed)
    case = make_case(rng)
    slots, pool_bytes = reference.random_slots(rng, case)
    pool, layers = reference.plain(pool_bytes), reference.random_layers(rng, case)
    view = view_of(case.kv, case.spec, name="kv", writable=True)
    assert view.tokens == case.tokens

    def copy():
        options = {"to_pool": to_pool, "threads": threads, "stream": stream, "portable": portable}
        _native.copy(view.layout, pool.data, slots, layers.start, layers.stop, **options)

    reference.check_copy(rng, case, pool, slots, layers, to_pool, copy)


@pytest.mark.parametrize("dtype", DTYPE_BYTES)
def test_every_dtype_goes_from_torch_to_numpy_bit_for_bit(dtype):
    spec = ModelSpec("m", 2, 2, 8, dtype)
    bits = reference.random_bytes(np.random.default_rng(0), 2 * 2 * 2 * 5 * 8 * DTYPE_BYTES[dtype])
    source = torch.from_numpy(bits).view(getattr(torch, dtype)).reshape(2, 2, 2, 5, 8)
    pool, slots = BufferPool(bytearray(bits.size)), [Slot(0, 5, 0, 5, (Run(0, bits.size),))]
    gather(view_of(source, spec, name="kv", writable=False), pool, slots)
    assert pool.buffer == bits.tobytes()
    into = (~bits).view(getattr(ml_dtypes, dtype, dtype)).reshape(source.shape)
    scatter(view_of(into, spec, name="into", writable=True), pool, slots)
    assert into.tobytes() == bits.tobytes()


@pytest.mark.parametrize(
    "bad",
    [
        Slot(0, 4, 0, 5, (Run(0, 4 * TOKEN_BYTES),)),
        Slot(2, 4, 1, 4, (Run(0, 4 * TOKEN_BYTES),)),
        Slot(0, 4, 3, 2, (Run(0, 4 * TOKEN_BYTES),)),
        Slot(-4, 4, -4, 0, (Run(0, 4 * TOKEN_BYTES),)),
        Slot(6, 4, 6, 9, (Run(0, 4 * TOKEN_BYTES),)),
        Slot(0, 4, 0, 4, (Run(0, 4 * TOKEN_BYTES - 1),)),
        Slot(0, 4, 0, 4, (Run(0, 4 * TOKEN_BYTES + 1),)),
        Slot(0, 4, 0, 4, (Run(4 * TOKEN_BYTES + 1, 4 * TOKEN_BYTES),)),
        Slot(0, 4, 0, 4, (Run(-1, 4 * TOKEN_BYTES),)),
        Slot(0, 4, 0, 4, (Run(2**63 - 1, 4 * TOKEN_BYTES),)),
        Slot(0, 4, 0, 4, (Run(9, -1), Run(0, 4 * TOKEN_BYTES + 1))),
        Slot(0, 2**57 + 4, 0, 4, (Run(0, 4 * TOKEN_BYTES),)),
    ],
)
@pytest.mark.parametrize("copy", [gather, scatter])
def test_one_bad_slot_stops_the_whole_copy(copy, bad):
    kv, pool = np.ones((2, 2, 2, 8, 4), np.float32), BufferPool(bytearray(8 * TOKEN_BYTES))
    good = Slot(0, 4, 0, 4, (Run(0, 4 * TOKEN_BYTES),))
    with pytest.raises(ValueError, match=r"slot|run"):
        copy(view_of(kv, SPEC, name="kv", writable=True), pool, [good, bad])
    assert kv.all() and not any(pool.buffer)


@pytest.mark.parametrize("layers", [range(3), range(-1, 1), range(0, 2, 2)])
def test_layers_must_be_consecutive_and_in_the_view(layers):
    view = view_of(np.ones((2, 2, 2, 8, 4), np.float32), SPEC, name="kv", writable=False)
    with pytest.raises(ValueError, match="layers"):
        gather(view, BufferPool(bytearray(1)), [], layers)


def test_nothing_read_only_is_written():
    view = view_of(np.ones((2, 2, 2, 1, 4), np.float32), SPEC, name="kv", writable=False)
    slots = [Slot(0, 1, 0, 1, (Run(0, TOKEN_BYTES),))]
    with pytest.raises(ValueError, match="destination"):
        scatter(view, BufferPool(bytearray(TOKEN_BYTES)), slots)
    with pytest.raises(BufferError):
        gather(view, BufferPool(bytes(TOKEN_BYTES)), slots)


def large_round_trip(seed):
    spec = ModelSpec("m", 4, 4, 128, "bfloat16")
    kv = reference.random_bytes(np.random.default_rng(seed), 8 * 2**20).view(np.uint16)
    kv = kv.reshape(4, 2, 4, 1024, 128)
    size = 2 * 2**20
    slots = [Slot(i * 256, 256, i * 256, i * 256 + 256, (Run(i * size, size),)) for i in range(4)]
    pool, into = BufferPool(bytearray(4 * size)), ~kv
    gather(view_of(kv, spec, name="kv", writable=False), pool, slots)
    scatter(view_of(into, spec, name="into", writable=True), pool, slots)
    return np.array_equal(into, kv)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_large_copies_work_from_many_threads_and_in_a_child_forked_among_them(monkeypatch):
    monkeypatch.setenv("KVTIER_COPY_THREADS", "4")
    assert large_round_trip(0)
    with ThreadPoolExecutor(3) as threads:
        results = threads.map(large_round_trip, range(9))
        if (child := os.fork()) == 0:
            try:
                os._exit(0 if large_round_trip(9) else 1)
            finally:
                os._exit(2)
        assert all(results)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("setting", ["0", "-1", "many", "1000"])
def test_a_bad_thread_count_is_named(monkeypatch, setting):
    monkeypatch.setenv("KVTIER_COPY_THREADS", setting)
    with pytest.raises(InvalidArgument, match="KVTIER_COPY_THREADS"):
        copy_threads()
