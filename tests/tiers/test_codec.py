import random
from contextlib import closing, suppress
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvtier.core.errors import InvalidArgument
from kvtier.core.namespace import Namespace
from kvtier.core.spec import LayerGroup, ModelSpec, block_bytes
from kvtier.tiers import codec_blocks
from kvtier.tiers.base import ChunkLost
from kvtier.tiers.buffers import scatter, total_bytes, window
from kvtier.tiers.codec import BLOCKS, RAW, Codec, Meter, Sample, decode, no_specs
from kvtier.tiers.disk import DiskTier
from tests.tiers.contract import KIB, MIB, chunk, content, kv_bytes, read, split

DTYPES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float32": np.float32}
LOSSY = ModelSpec("m", 4, 3, 64, "bfloat16", lossy="int8")
KV = kv_bytes(3 * MIB)


def decoded(coded, size_bytes, cuts=()):
    memory = bytearray(b"\xa5" * size_bytes)
    pieces, data = split(memoryview(memory), cuts), b"".join(coded)
    scatter(memoryview(data), window(pieces, 0, len(data)))
    codec_blocks.decode(pieces, len(data))
    return bytes(memory)


@settings(deadline=None, max_examples=40)
@given(
    st.integers(5000, 3 * MIB) | st.sampled_from([MIB, MIB + 1, MIB + 4, 2 * MIB]),
    st.sampled_from([1, 2, 4]),
    st.lists(st.floats(0, 1), max_size=4).map(sorted),
)
def test_planes_are_lossless_wherever_the_pieces_end(size_bytes, width, shares):
    data, cuts = KV[:size_bytes], [int(share * size_bytes) for share in shares]
    coded = codec_blocks.encode_planes(split(memoryview(data), cuts), width)
    assert total_bytes(coded) < size_bytes
    assert decoded(coded, size_bytes, cuts) == decoded(coded, size_bytes) == data


def test_every_bit_pattern_survives_planes():
    data = KV[:MIB] + np.arange(2**16, dtype=np.uint16).tobytes()
    assert decoded(codec_blocks.encode_planes([memoryview(data)], 2), len(data)) == data


@pytest.mark.parametrize("size_bytes", [1, 20, 2 * MIB])
def test_bytes_that_do_not_shrink_stay_raw(size_bytes):
    info = chunk("a", size_bytes)
    buffers = [memoryview(content(info))]
    assert Codec("on", no_specs).encode(info, buffers) == (RAW, buffers)


def through_int8(values, spec, tokens):
    coded = codec_blocks.encode_int8([memoryview(values.tobytes())], spec, tokens)
    back = np.frombuffer(decoded(coded, values.nbytes, (values.nbytes // 3,)), values.dtype)
    return back.reshape(values.shape), values.nbytes / total_bytes(coded)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("dim", [64, 80, 128])
def test_int8_errs_by_half_a_step_of_each_row(dtype, dim):
    dice, spec = np.random.default_rng(0), replace(LOSSY, dtype=dtype, head_dim=dim, layers=12)
    rows = 12 * 2 * 3 * 251
    values = dice.standard_normal((rows, dim)) * 10 ** dice.uniform(-3, 3, (rows, 1))
    values = values.astype(DTYPES[dtype])
    back, ratio = through_int8(values, spec, 251)
    exact, rounding = values.astype(np.float64), float(ml_dtypes.finfo(DTYPES[dtype]).eps) / 2
    step = np.abs(exact).max(axis=1, keepdims=True) / 127
    error = np.abs(back.astype(np.float64) - exact)
    assert (error <= 0.51 * step + (np.abs(exact) + step) * rounding + 2**-25).all()
    assert ratio >= 1.9 * values.itemsize / 2


def test_int8_never_shares_a_scale_between_tensors():
    groups = [LayerGroup(2, 1, 24, value_dim=40), LayerGroup(1, 1, 576, value_dim=0)]
    spec, tokens = replace(LOSSY, layers=3, dtype="float32", groups=groups), 7
    dims, sizes = [24, 40, 24, 40, 576], [1e4, 1e-4, 1e4, 1e-4, 1]
    values = np.repeat(np.float32(sizes), np.multiply(dims, tokens))
    assert np.allclose(through_int8(values, spec, tokens)[0], values, rtol=0.01, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_int8_keeps_extremes_finite_and_zeros_zero(dtype):
    spec, limits = replace(LOSSY, dtype=dtype), ml_dtypes.finfo(DTYPES[dtype])
    values = np.zeros((24, 64), DTYPES[dtype])
    values[0], values[1], values[2] = limits.max, limits.min, limits.smallest_subnormal
    back, exact = through_int8(values, spec, 1)[0].astype(np.float64), values.astype(np.float64)
    assert np.allclose(back, exact, rtol=0.01, atol=float(limits.smallest_subnormal))
    assert not back[3:].any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf])
def test_int8_keeps_a_block_exact_if_a_value_is_not_finite(dtype, odd):
    values = np.random.default_rng(0).standard_normal((24 * 16, 64)).astype(DTYPES[dtype])
    values[100, 5] = odd
    assert through_int8(values, replace(LOSSY, dtype=dtype), 16)[0].tobytes() == values.tobytes()


def test_damaged_coded_bytes_are_refused_or_stay_within_the_chunk():
    raw, dice, refused = [memoryview(KV[: block_bytes(LOSSY)])], random.Random(0), 0
    size_bytes = len(raw[0])
    sound = [codec_blocks.encode_planes(raw, 2), codec_blocks.encode_int8(raw, LOSSY, 1)]
    for _ in range(5000):
        coded = bytearray(b"".join(dice.choice(sound)))
        for _ in range(dice.randint(1, 3)):
            at = dice.choice([-dice.randint(1, 13), size_bytes // 2 + dice.randrange(12), None])
            coded[dice.randrange(len(coded)) if at is None else at] = dice.randrange(256)
        memory = bytearray(64) + coded.ljust(size_bytes + 64, b"\0")
        refused += 1
        with suppress(ChunkLost):
            length = dice.choice([len(coded)] * 4 + [dice.randrange(2 * size_bytes)])
            decode(BLOCKS, [memoryview(memory)[64:-64]], length)
            refused -= 1
        assert memory[:64] == memory[-64:] == bytes(64)
    assert 2500 < refused < 5000


def test_an_unknown_coding_is_lost():
    with pytest.raises(ChunkLost):
        decode(9, [memoryview(bytearray(8))], 8)


def timed_meter(bytes_per_second):
    meter = Meter(iter([0.0, MIB / bytes_per_second]).__next__)
    with meter.transfer(MIB):
        pass
    return meter


@pytest.mark.parametrize(
    ("compression", "bytes_per_second", "coding"),
    [("auto", 1e3, BLOCKS), ("auto", 1e12, RAW), ("on", 1e12, BLOCKS), ("off", 1e3, RAW)],
)
def test_the_choice_follows_the_setting_and_the_bandwidth(compression, bytes_per_second, coding):
    codec = Codec(compression, no_specs)
    codec.writes = timed_meter(bytes_per_second)
    assert codec.encode(chunk("a", len(KV)), [memoryview(KV)])[0] == coding


def test_compression_must_not_slow_a_restore_nor_a_round_trip():
    sample = Sample(saved_share=0.3, encode_seconds=1.5e-9, decode_seconds=0.7e-9)
    assert sample.pays(1 / 100e6, 1 / 100e6)
    assert not sample.pays(1 / 1e6, 1 / 2e9)
    assert not sample.pays(1 / 2e9, 1 / 300e6)


def test_a_meter_counts_parallel_transfers_once():
    meter = Meter(iter([0.0, 1.0, 2.0]).__next__)
    with meter.transfer(MIB), meter.transfer(MIB):
        pass
    assert meter.seconds_per_byte == pytest.approx(1 / MIB)


@pytest.mark.parametrize("compression", ["on", "off"])
def test_the_disk_rounds_lossy_kv_alone_and_reads_it_with_no_spec(tmp_path, compression):
    specs = {b"l" * 32: LOSSY, b"e" * 32: replace(LOSSY, lossy="")}
    data = KV[: 256 * block_bytes(LOSSY)]
    lossy, exact = (chunk(key, len(data), namespace=key) for key in specs)
    with closing(DiskTier([tmp_path], 8 * MIB, compression=compression, specs=specs.get)) as tier:
        tier.write([(info, [memoryview(data)]) for info in (lossy, exact)], 1.0)
    assert (data[-64:] in (tmp_path / "extents.0").read_bytes()) == (compression == "off")
    with closing(DiskTier([tmp_path], 8 * MIB)) as tier:
        assert read(tier, exact, (16 * KIB,)) == data
        values = np.frombuffer(data + read(tier, lossy), DTYPES["bfloat16"]).astype(np.float32)
    assert 0 < np.abs(np.subtract(*values.reshape(2, -1))).max() < 0.05


def test_lossy_kv_has_a_namespace_of_its_own():
    assert Namespace("t", LOSSY, 0).key != Namespace("t", replace(LOSSY, lossy=""), 0).key


@pytest.mark.parametrize(
    "change",
    [{"lossy": "int4"}, {"lossy": True}, {"dtype": "fp8"}, {"layout": "x"}, {"block_tokens": 16}],
)
def test_lossy_is_refused_where_it_can_not_work(change):
    with pytest.raises(InvalidArgument, match="lossy"):
        replace(LOSSY, **change)


def test_a_snapshot_is_coded_by_the_width_of_its_own_tensors():
    values = np.random.default_rng(1).normal(size=2**18).astype(np.float32)
    state = [((8,), "int64"), ((2**18 - 16,), "float32")]
    spec, raw = ModelSpec("m", 0, 0, 0, "bfloat16", state=state), [memoryview(values.tobytes())]
    coding, coded = Codec("on", lambda _: spec).encode(chunk(1, MIB), raw)
    assert coding == BLOCKS and decoded(coded, MIB) == values.tobytes()
    assert total_bytes(coded) < 0.95 * total_bytes(codec_blocks.encode_planes(raw, 2))
