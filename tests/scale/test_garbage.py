"""The collector is kept from what lasts, which is safe only while nothing passing is a cycle."""

import contextlib
import gc
import json
import signal
import sys

import pytest

import kvtier
from kvtier.server.maintenance import garbage
from tests.engines.vllm.engine import Engine
from tests.support.daemon import wait_until
from tests.support.kv import SPEC, restore, save, tokens_for

# Freezes at every millisecond, and at SIGUSR1 writes down what that has kept from being collected.
ALWAYS_FREEZING = """
import asyncio, collections, gc, json, os, signal, sys
from kvtier.cli.serve import main
from kvtier.server.maintenance import garbage

def report(path=sys.argv.pop(1)):
    gc.collect()
    gc.unfreeze()
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    gc.set_debug(0)
    leaked = collections.Counter(type(it).__name__ for it in gc.garbage)
    gc.garbage.clear()
    with open(path + "~", "w") as file:
        json.dump(leaked, file)
    os.rename(path + "~", path)

async def keep_freezing():
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, report)
    while True:
        await asyncio.sleep(0.001)
        gc.collect()
        gc.freeze()

garbage.keep_sweeping = keep_freezing
main()
"""


def test_a_sweep_hides_what_lasts_only_once_there_is_much_of_it(monkeypatch):
    try:
        gc.freeze()
        few = [[] for _ in range(1000)]
        with monkeypatch.context() as patch:
            patch.setattr(garbage, "_MAX_PAUSE_SECONDS", 1.0)
            garbage.sweep()
        assert any(it is few for it in gc.get_objects())
        many = [few] * 5_000_000
        garbage.sweep()
        assert not any(it is many for it in gc.get_objects())
    finally:
        gc.unfreeze()


def test_calls_and_workers_leave_no_cycle_among_frozen_objects(make_daemon, tmp_path):
    report = tmp_path / "leaked"
    daemon = make_daemon(host_memory="1MiB", disk_size="4MiB", write_delay=0)
    daemon.command = [sys.executable, "-c", ALWAYS_FREEZING, report, "serve"]
    daemon.start()

    def leaked_by_a_round(numbers):
        with kvtier.Client(daemon.address) as client:
            cache = client.cache(SPEC, timeout=20)
            cache.report(slots=4)
            for number in numbers:
                name, tokens = str(number), tokens_for(number, 1000)
                with cache.admit(name, tokens=1000):
                    save(cache, name, tokens)
                daemon.move(name, "disk")
                assert restore(cache, name, tokens).by_tier == {"disk": 1000}
                with pytest.raises(kvtier.Conflict):
                    save(cache, name, tokens[::-1])
                with pytest.raises(kvtier.SessionNotFound):
                    restore(cache, "nobody", tokens)
            cache.delete(name)
        with contextlib.closing(Engine("ranks", {"address": daemon.address}, tensor=2)) as engine:
            for _ in "12":
                engine.run(tokens, 1, name)
        daemon.invalidate(SPEC.name)
        daemon.flush()
        daemon.assert_sound()
        wait_until(lambda: daemon.status()["connections"] == 0)
        report.unlink(missing_ok=True)
        daemon.process.send_signal(signal.SIGUSR1)
        wait_until(report.exists)
        return json.loads(report.read_text())

    # The start, and the first call of each kind, leave some for good.
    leaked_by_a_round(range(2))
    assert leaked_by_a_round(range(2, 14)) == {}
