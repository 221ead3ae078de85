"""Deaths, refusals and absences: a slower path or a shorter hit, and never a wrong byte."""

import contextlib
import logging
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest

import kvtier
from kvtier.memory import copy
from kvtier.memory.gpu import devices, pinning, pipelines
from kvtier.memory.gpu.device import DeviceError
from kvtier.memory.layerwise import LayerScatter
from tests.device.models import PAGED, Kv, named, restore, save
from tests.device.rigs import HostRig, open_rig
from tests.support.daemon import wait_until
from tests.support.kv import CHUNK, tokens_for
from tests.support.workers import at_step, spawned

COUNT = 4 * CHUNK
TOKENS = tokens_for(1, COUNT)


def refused(owner, method):
    return mock.patch.object(owner, method, side_effect=DeviceError(f"{method} was refused"))


def warnings_of(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def stop_in(address, session, call, step):
    with (
        open_rig() as rig,
        kvtier.Client(address, timeout=120) as client,
        at_step(step, lambda: signal.raise_signal(signal.SIGSTOP)),
    ):
        {"save": save, "restore": restore}[call](
            rig, client.cache(named(PAGED, session), timeout=60), session, TOKENS
        )


@pytest.mark.parametrize(("call", "step"), [("save", "copied"), ("restore", "granted")])
def test_a_killed_worker_strands_nothing(daemon, connect, rig, session, call, step):
    cache = connect(PAGED)
    if call == "restore":
        save(rig, cache, session, TOKENS)
    with spawned(stop_in, daemon.address, session, call, step) as worker:
        event = os.waitid(os.P_PID, worker.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        assert event.si_code == os.CLD_STOPPED, "the worker never reached that step"
        assert daemon.status()["leases"] == 1
    daemon.assert_sound()
    if call == "save":
        assert cache.lookup(TOKENS, session_id=session) == 0
        assert save(rig, cache, session, TOKENS) == COUNT
    assert restore(rig, cache, session, TOKENS) == {"gpu": COUNT}


def test_a_killed_daemons_pool_is_unmapped_and_the_next_ones_is_used(start_daemon, rig):
    pool_bytes = 2 * 2**30  # More than a CUDA context, which the daemon's death frees too.
    daemon = start_daemon(gpu_memory=pool_bytes)
    cache = daemon.cache(PAGED)
    save(rig, cache, "s", TOKENS)
    daemon.flush()
    before_bytes = rig.used_bytes()
    daemon.kill()
    wait_until(lambda: before_bytes - rig.used_bytes() >= pool_bytes)
    daemon.start()
    assert restore(rig, cache, "s", TOKENS) == {"disk": COUNT}
    other = tokens_for(2, COUNT)
    save(rig, cache, "other", other)
    assert restore(rig, cache, "other", other) == {"gpu": COUNT}


@contextlib.contextmanager
def killing(daemon, cache, owner, function):
    """The daemon dies, and the worker learns of it, just before this function runs."""
    real, transport = getattr(owner, function), cache._link._transports.current

    def after_a_kill(*arguments):
        daemon.kill()
        wait_until(lambda: not transport.alive)
        return real(*arguments)

    with mock.patch.object(owner, function, after_a_kill):
        yield


def test_what_is_read_from_a_dying_daemons_pool_does_not_count(start_daemon, rig):
    daemon = start_daemon()
    cache = daemon.cache(PAGED)
    save(rig, cache, "s", TOKENS)
    into = Kv(rig, PAGED, TOKENS)
    with killing(daemon, cache, copy, "scatter"):
        assert cache.restore("s", into.arg).ready == 0

    daemon.start()
    tokens = tokens_for(2, COUNT)
    save(rig, cache, "layers", tokens)
    into = Kv(rig, PAGED, tokens)
    with (
        killing(daemon, cache, LayerScatter, "wait"),
        pytest.raises(kvtier.Unavailable, match=f"only 0 of the {COUNT}"),
        cache.restore_layers("layers", into.arg) as handle,
    ):
        handle.wait_layer(0)


def test_a_layer_wise_save_outlives_its_daemon(start_daemon, rig):
    daemon = start_daemon()
    cache, kv = daemon.cache(PAGED), Kv(rig, PAGED, TOKENS).filled()
    with cache.save_layers("s", TOKENS, kv.arg) as handle:
        handle.layer_computed(0)
        daemon.kill()
        for layer in range(1, 4):
            handle.layer_computed(layer)
        saved = handle.wait()
    assert (saved.version, saved.stored) == (1, 0)


def test_without_ipc_the_host_tier_serves(daemon, connect, rig, session, caplog):
    cache, device = connect(PAGED), devices.device_at(0)
    with refused(type(device), "open") as attempts:
        assert save(rig, cache, session, TOKENS) == COUNT
        assert restore(rig, cache, session, TOKENS) == {"host": COUNT}
    (line,) = warnings_of(caplog)
    assert "CUDA IPC failed" in line and device.uuid in line and attempts.call_count == 1
    assert line in daemon.status()["fallbacks"]


def test_without_pinning_copies_still_work(daemon, connect, rig, session, caplog):
    cache = connect(PAGED)
    save(HostRig(), cache, session, TOKENS)
    with refused(type(devices.device_at(0)), "register"):
        assert restore(rig, cache, session, TOKENS) == {"host": COUNT}
        wait_until(lambda: all(one.is_settled for one in pinning.pinnings()))
        assert restore(rig, cache, session, TOKENS) == {"host": COUNT}
    (line,) = warnings_of(caplog)
    assert "could be pinned" in line and line in daemon.status()["fallbacks"]


def test_a_gpu_that_fails_its_copies_causes_misses(daemon, connect, rig, session, caplog):
    cache, other = connect(PAGED), tokens_for(2, COUNT)
    save(rig, cache, session, TOKENS)
    with refused(pipelines.CopyPipeline, "submit"):
        assert restore(rig, cache, session, TOKENS) == {}
        with cache.restore_layers(session, Kv(rig, cache.spec, TOKENS).arg) as loading:
            assert loading.ready == 0
        kv = Kv(rig, cache.spec, other).filled()
        assert cache.save(None, other, kv.arg).stored == 0
        with cache.save_layers(None, other, kv.arg) as saving:
            for layer in range(4):
                saving.layer_computed(layer)
            assert saving.wait().stored == 0
    assert cache.lookup(other) == 0
    (line,) = warnings_of(caplog)
    assert "submit was refused" in line and line in daemon.status()["fallbacks"]


def test_a_gpu_that_the_daemon_does_not_see_is_served_by_the_host(make_daemon, rig, caplog):
    if len(uuids := devices.device_uuids()) < 2:
        pytest.skip("this needs two GPUs")
    daemon = make_daemon(gpu_memory="16MiB")
    daemon.command = rig.daemon_command(uuids[1:2])
    cache = daemon.start().cache(PAGED)
    save(rig, cache, "s", TOKENS)
    assert restore(rig, cache, "s", TOKENS) == {"host": COUNT}
    (line,) = warnings_of(caplog)
    assert "CUDA_VISIBLE_DEVICES" in line and daemon.status()["fallbacks"] == [line]


def test_a_daemon_with_the_tier_off_loads_no_cuda(make_daemon, rig, caplog):
    daemon = make_daemon()
    daemon.command = [sys.executable, "-m", "kvtier", "serve"]
    cache = daemon.start().cache(PAGED)
    save(rig, cache, "s", TOKENS)
    assert restore(rig, cache, "s", TOKENS) == {"host": COUNT}
    maps = Path(f"/proc/{daemon.process.pid}/maps").read_text()
    assert "cupy" not in maps and "libcuda" not in maps
    status = daemon.status()
    assert "gpu_memory is 0" in status["tiers"]["gpu"]["note"]
    assert status["fallbacks"] == warnings_of(caplog) == []


def test_with_no_gpu_the_tier_is_off_and_status_says_why(make_daemon):
    daemon = make_daemon()
    serve = [sys.executable, "-m", "kvtier", "serve", "--gpu-memory", "16MiB"]
    daemon.command = ["env", "CUDA_VISIBLE_DEVICES=", *serve]
    cache = daemon.start().cache(PAGED)
    gpu = daemon.status()["tiers"]["gpu"]
    assert gpu["capacity_bytes"] == 0 and "CUDA finds no GPU" in gpu["note"]
    assert daemon.log.count("CUDA finds no GPU") == 1
    save(HostRig(), cache, "s", TOKENS)
    assert restore(HostRig(), cache, "s", TOKENS) == {"host": COUNT}
