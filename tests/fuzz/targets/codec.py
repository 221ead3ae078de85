"""The codec and its native loops. No checksum stands between the damage and the decoder."""

import struct

import ml_dtypes
import numpy as np
import zstandard

from kvtier import _planes
from kvtier.core.spec import ModelSpec
from kvtier.tiers import codec_blocks
from kvtier.tiers.base import ChunkLost
from kvtier.tiers.buffers import scatter
from tests.fuzz.dice import target

_FLOATS = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float32": np.float32}
_GUARD = bytes(range(16))


def decoded(dice, coded, size):
    """By way of pages with guard bytes between them. None if the chunk is lost."""
    memories = [bytearray(_GUARD + bytes(high - low) + _GUARD) for low, high in dice.cuts(size)]
    pages = [memoryview(memory)[len(_GUARD) : -len(_GUARD)] for memory in memories]
    scatter(memoryview(coded.ljust(size)), pages)
    try:
        codec_blocks.decode(pages, len(coded))
    except ChunkLost:
        return None
    finally:
        assert all(memory.startswith(_GUARD) and memory.endswith(_GUARD) for memory in memories)
    return b"".join(pages)


@target(600, "raw", "lost", "decoded")
def codec(dice):
    """Sound blocks give their bytes back. Damaged ones are lost, or stay within the chunk."""
    if dice.one_in(3):
        spec = ModelSpec("m", 1, 1, dice.pick(8, 64, 100), dice.pick(*_FLOATS), lossy="int8")
        tokens = dice.between(1, 6)
        raw = (dice.noise(2 * tokens * spec.head_dim) / 255).astype(_FLOATS[spec.dtype])
        coded = b"".join(codec_blocks.encode_int8([raw.view("u1").data], spec, tokens) or ())
        if coded:
            back = np.frombuffer(decoded(dice, coded, raw.nbytes), raw.dtype)
            assert abs(back.astype("f4") - raw.astype("f4")).max() < 0.01
    else:
        raw = dice.noise(dice.between(1, 5000), dice.pick(1, 3, 30, 256))
        pieces = [raw.data[low:high] for low, high in dice.cuts(len(raw))]
        coded = b"".join(codec_blocks.encode_planes(pieces, dice.pick(1, 2, 4)) or ())
        assert not coded or decoded(dice, coded, len(raw)) == raw.tobytes()
    if not coded:
        return "raw"
    return "lost" if decoded(dice, dice.damage(coded), raw.nbytes) is None else "decoded"


@target(1000, "lost", "decoded")
def codec_trailers(dice):
    """Blocks made as docs/internals/formats.md says, with any numbers and any zstd frame."""
    coded, raw, is_bent = b"", b"", False
    for _ in dice.some(3, 1):
        width, count = dice.pick(1, 2, 4), dice.between(60, 400)
        elements = dice.noise(width * count, 2).reshape(count, width)
        plane, is_odd = elements[:, -1].tobytes(), dice.one_in(5)
        zstd = zstandard.ZstdCompressor(write_content_size=not (is_odd and dice.one_in(4)))
        frame = zstd.compress(dice.pick(plane, bytes(2**20), b"") if is_odd else plane)
        frame = dice.pick(frame, dice.damage(frame), frame * 2) if is_odd else frame
        body = elements[:, :-1].tobytes() + frame
        numbers = [len(body), elements.size, width, 0]
        if dice.one_in(5):
            numbers[dice.below(3)], numbers[3], is_odd = dice.unsigned(32), dice.below(5), True
        coded, raw = coded + body + struct.pack("<IIIB", *numbers), raw + elements.tobytes()
        is_bent |= is_odd or len(coded) > len(raw)
    back = decoded(dice, coded, len(raw))
    assert is_bent or back == raw
    return "lost" if back is None else "decoded"


@target(600, "refused", "split", "rounded", "not finite")
def planes(dice):
    """Each buffer is an allocation of its own and no larger, so that ASan sees an overrun."""
    count, error = dice.pick(dice.below(40), dice.below(5000)), dice.pick(0, 0, 0, 1, 7)
    try:
        return (_split if dice.one_in(2) else _round)(dice, count, error)
    except ValueError:
        assert error
        return "refused"


def _split(dice, count, error):
    width = dice.pick(1, 2, 4)
    whole, low = dice.noise(count * width), np.empty(count * (width - 1) + error, np.uint8)
    _planes.split(whole, low, high := np.empty(count, np.uint8))
    elements = whole.reshape(count, width)
    assert (low.tobytes(), high.tobytes()) == (
        elements[:, :-1].tobytes(),
        elements[:, -1].tobytes(),
    )
    into = np.concatenate([low, high])
    _planes.merge(into[: len(low)], high, into)
    assert np.array_equal(into, whole)
    return "split"


def _round(dice, count, error):
    name, group = dice.pick(*_FLOATS), dice.pick(1, 3, 64, 2**32 - 1)
    kind = np.dtype(_FLOATS[name])
    bits = dice.noise(count * kind.itemsize, dice.pick(256, 120, 2))
    coded, back = dice.noise(count + 2 * -(-count // group) + error), np.empty_like(bits)
    # Whatever the scales are, NaN among them, the values come out finite.
    _planes.dequantize(coded, name, group, back)
    with np.errstate(invalid="ignore"):
        values = bits.view(kind).astype("f8")
    assert np.isfinite(back.view(kind).astype("f8")).all()
    assert _planes.quantize(bits, name, group, coded) == np.isfinite(values).all()
    if not np.isfinite(values).all():
        return "not finite"
    _planes.dequantize(coded, name, group, back)
    if count:
        peaks = np.maximum.reduceat(abs(values), np.arange(0, count, group))
        allowed = peaks[np.arange(count) // group] / 100 + 2.0 ** (
            -24 if name == "float16" else -126
        )
        assert (abs(back.view(kind).astype("f8") - values) <= allowed).all()
    return "rounded"
