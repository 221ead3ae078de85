"""What runs in the tests' daemons and workers."""

import contextlib
import json
import os
import threading
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np

import kvtier
from kvtier import _native
from kvtier.cli import serve
from kvtier.memory import copy
from tests.numa import kernel

__all__ = ["bind", "serve", "work"]

SIZE_BYTES = 8 * 2**20
TOKENS = 1024
SPEC = kvtier.ModelSpec(name="test/numa", layers=2, kv_heads=8, head_dim=128, dtype="float16")


def bind(cpus=None, memory=None, cgroup=None, is_confined=False):
    if cgroup:
        Path(cgroup, "cgroup.procs").write_text("0")
    if cpus:
        os.sched_setaffinity(0, cpus)
    if memory is not None:
        kernel.prefer_memory(memory)
    if is_confined:
        kernel.forbid_policies()


@contextlib.contextmanager
def _watching_threads(cpus):
    """Adds the CPUs that each thread may use, of those that start meanwhile."""
    is_done, is_ready = threading.Event(), threading.Event()

    def watch():
        known = set(os.listdir("/proc/self/task"))
        is_ready.set()
        while not is_done.is_set():
            for thread in set(os.listdir("/proc/self/task")) - known:
                with contextlib.suppress(ProcessLookupError):
                    cpus.update(os.sched_getaffinity(int(thread)))

    (watcher := threading.Thread(target=watch)).start()
    is_ready.wait()
    try:
        yield
    finally:
        is_done.set()
        watcher.join()


def _on_gpu(stack, values, pci_address):
    """A stand-in for a GPU, at the address of a real PCI device."""
    from tests.memory import late_device

    device = stack.enter_context(late_device.installed()).device(0)
    device.pci_address = pci_address
    # Its kernel needs a compiler, which would take the emulator minutes.
    stack.enter_context(mock.patch.object(copy, "pipeline_for", lambda *_, **__: None))
    tensor = device.empty(values.shape, values.dtype)
    tensor[...] = values
    return tensor


def work(address, call, session, gpu=None, **where):
    """Save or restore, and print where the pages and the copy's threads were."""
    bind(**where)
    before, rng = os.sched_getaffinity(0), np.random.default_rng(list(session.encode()))
    tokens = rng.integers(0, 50_000, TOKENS).tolist()
    expected = np.frombuffer(rng.bytes(SIZE_BYTES), np.float16).reshape(2, 2, 8, TOKENS, 128)
    kv = expected.copy() if call == "save" else np.zeros_like(expected)
    pages, cpus, copy_on_host = Counter(), set(), copy.copy_on_host

    def watched(layout, pool, slots, *arguments, **options):
        # A copy can be over before its threads are seen, and doing it again changes nothing.
        for _ in range(20):
            with _watching_threads(cpus):
                copy_on_host(layout, pool, slots, *arguments, **options)
            if cpus or len(before) == 1:
                break
        for offset, size_bytes in (run for slot in slots for run in slot.runs):
            pages.update(kernel.nodes_of(_native.address_of(pool) + offset, size_bytes))

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(copy, "copy_on_host", watched))
        kv = _on_gpu(stack, kv, gpu) if gpu else kv
        cache = stack.enter_context(kvtier.Client(address, timeout=300)).cache(SPEC, timeout=300)
        if call == "save":
            assert cache.save(session, tokens, kv).stored == TOKENS
            tiers = []
        else:
            tiers = list(cache.restore(session, into=kv).by_tier)
        assert kv.tobytes() == expected.tobytes() and os.sched_getaffinity(0) == before
        assert pages.total() * 4096 == SIZE_BYTES
        found = {"nodes": sorted(pages), "cpus": sorted(cpus), "tiers": tiers}
        print(json.dumps(found | {"huge_bytes": kernel.huge_mapped_bytes()}))
