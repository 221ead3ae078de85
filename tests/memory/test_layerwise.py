"""Layer-wise copies of tensors in host memory. test_gpu_copy.py has those on a device."""

import threading
import time

import numpy as np
import pytest

from kvtier.core.chunks import Run, Slot
from kvtier.core.errors import InvalidArgument
from kvtier.core.spec import ModelSpec
from kvtier.memory import copy
from kvtier.memory.layerwise import LayerGather, LayerScatter
from kvtier.memory.pool import BufferPool
from kvtier.memory.views.view import view_of

SPEC = ModelSpec("m", 3, 1, 4, "uint8")
VALUES = np.arange(1, 49, dtype=np.uint8).reshape(3, 2, 1, 2, 4)
SLOTS = [Slot(0, 2, 0, 2, (Run(0, 48),))]


@pytest.fixture(autouse=True)
def permits(monkeypatch):
    """Each layer's copy needs a permit, and is slow. No thread may be left afterwards."""
    permits, real = threading.Semaphore(0), copy.copy_on_host

    def slow(*arguments, **options):
        permits.entered.set()
        assert permits.acquire(timeout=60)
        time.sleep(0.02)
        real(*arguments, **options)

    permits.entered = threading.Event()
    monkeypatch.setattr(copy, "copy_on_host", slow)
    yield permits
    assert not any(thread.name.startswith("kvtier-layers") for thread in threading.enumerate())


def start(kind, kv, data, slots=SLOTS):
    return kind(view_of(kv, SPEC, name="kv", writable=True), BufferPool(data), slots)


def test_an_early_layer_is_ready_while_later_ones_are_not(permits):
    kv = np.zeros_like(VALUES)
    transfer = start(LayerScatter, kv, VALUES)
    permits.release()
    transfer.wait_layer(0)
    assert np.array_equal(kv[0], VALUES[0]) and not kv[1:].any()
    permits.release(2)
    transfer.wait()
    assert np.array_equal(kv, VALUES)


def test_a_layer_is_saved_behind_its_announcement(permits):
    kv, data = np.zeros_like(VALUES), np.zeros_like(VALUES)
    transfer = start(LayerGather, kv, data)
    for layer in (2, 0, 1):
        kv[layer] = VALUES[layer]
        transfer.layer_computed(layer)
        assert permits.entered.wait(60)
    permits.release(3)
    transfer.wait()
    assert np.array_equal(data, VALUES)


def test_a_save_with_a_layer_missing_fails_once_its_copies_are_over(permits):
    data = np.zeros_like(VALUES)
    transfer = start(LayerGather, VALUES, data)
    transfer.layer_computed(0)
    for layer, message in ((0, "already"), (3, "at most 2"), (-1, "at least 0")):
        with pytest.raises(InvalidArgument, match=message):
            transfer.layer_computed(layer)
    assert permits.entered.wait(60)
    permits.release()
    with pytest.raises(InvalidArgument, match="layer 1 was never"):
        transfer.wait()
    assert np.array_equal(data[0], VALUES[0]) and not data[1:].any()


def test_a_closed_transfer_never_passes_for_a_whole_one(permits):
    with start(LayerScatter, np.zeros_like(VALUES), VALUES) as transfer:
        transfer._futures[range(2, 3)].add_done_callback(lambda _: permits.release(3))
    for call in (transfer.wait, lambda: transfer.wait_layer(2)):
        with pytest.raises(InvalidArgument, match="closed"):
            call()


def test_errors_reach_the_caller(permits, monkeypatch):
    with pytest.raises(ValueError, match="outside the pool"):
        start(LayerScatter, VALUES.copy(), VALUES, [SLOTS[0]._replace(runs=(Run(1, 48),))])
    monkeypatch.setenv("KVTIER_COPY_THREADS", "none")
    permits.release(3)
    transfer = start(LayerScatter, VALUES.copy(), VALUES)
    for call in (lambda: transfer.wait_layer(1), transfer.wait):
        with pytest.raises(InvalidArgument, match="KVTIER_COPY_THREADS"):
            call()
