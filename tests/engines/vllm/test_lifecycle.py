"""Starts, resets, sleeps and exits go as they do without kvtier, also where no step follows."""

import threading
from types import SimpleNamespace

import pytest
import torch

import kvtier
from kvtier.memory.gpu import devices
from tests.device.rigs import LateRig
from tests.engines.vllm import stubs
from tests.engines.vllm.configs import engine_config, full, sliding
from tests.memory import late_device
from tests.support.kv import tokens_for

PROMPT = tokens_for(1, 600)
GIB = 2**30

ENDS = {
    "reset": lambda engine: engine.reset_prefix_cache() or pytest.fail("the reset was refused"),
    "sleep": lambda engine: engine.sleep(),
    "a worker's own sleep": lambda engine: engine.executor.collective_rpc("sleep"),
    "exit": lambda engine: engine.close(),
}


@pytest.mark.parametrize("end", ENDS.values(), ids=ENDS)
def test_the_last_saves_need_no_further_step(start, session, histories, end):
    engine = start(tensor=2, stages=2)
    request = engine.add(PROMPT, 20, session)
    engine.step_until(lambda: request.stop)
    assert engine.connector.has_pending_block_frees()
    end(engine)
    assert histories.history(session) == request.all_token_ids
    assert start(tensor=2, stages=2).run(request.all_token_ids, 1, session).promised == 608


def test_saves_end_also_after_python_has_shut_its_pools_down(start, session):
    engine = start()
    request = engine.add(PROMPT, 2, session)
    engine.step_until(lambda: request.stop)
    engine.ranks[0].connector._worker._saving.shutdown()
    engine.close()
    assert start().run(PROMPT, 1, session).promised == 592


def test_in_the_caller_s_process_the_last_step_saves(start, session, histories, monkeypatch):
    monkeypatch.setattr(stubs.envs, "VLLM_ENABLE_V1_MULTIPROCESSING", False)
    engine = start()
    request = engine.add(PROMPT, 20, session)
    engine.step_until(lambda: request.stop)
    assert histories.history(session) == request.all_token_ids


@pytest.mark.parametrize("specs", [[full()], [full(), sliding(300)]], ids=["full", "hybrid"])
@pytest.mark.parametrize("is_aborted", [False, True])
def test_a_reset_takes_the_blocks_of_a_load(start, frail, specs, is_aborted):
    engine = start(specs=specs, tensor=2)
    engine.run(PROMPT, 1)
    request = engine.add(PROMPT, 2)
    engine.await_lookups()
    frail.pause()
    engine.step()
    assert request.is_loading
    if is_aborted:
        engine.finish(request, "abort")
    frail.resume()
    engine.update("second")
    assert engine.reset_prefix_cache(True)
    engine.drain()
    assert request.computed == (0 if is_aborted else 601)


def test_a_daemon_that_hangs_does_not_fail_a_reset(start, frail, session):
    engine = start({"lookup_timeout": 0.1, "timeout": 0.2})
    frail.pause()
    request = engine.add(PROMPT, 20, session)
    engine.step_until(lambda: request.stop)
    assert engine.reset_prefix_cache()
    engine.drain()


def worker_on(pool, daemon):
    spec = kvtier.ModelSpec("gpu", 1, 1, 1, "uint8", block_tokens=16)
    return stubs.package.worker.worker.ConnectorWorker(
        engine_config("gpu", {}, {}),
        stubs.package.settings.ConnectorSettings(daemon.address),
        None,
        [stubs.package.worker.shards.Shard(0, spec, [pool], [0], stubs.FULL_PART)],
    )


@pytest.fixture
def on_gpu(monkeypatch):
    """A KV pool on the stand-in's second device."""
    monkeypatch.setattr(late_device.DeviceArray, "is_cuda", True, raising=False)
    monkeypatch.setattr(late_device.DeviceArray, "device", "cuda:1", raising=False)
    with late_device.installed() as platform:
        pool = platform.device(1).empty((4, 32))
        pool[:] = 7
        yield platform, pool


def test_every_thread_is_on_the_rank_s_gpu(on_gpu, daemon, monkeypatch):
    thread = threading.local()
    monkeypatch.setattr(torch.cuda, "set_device", lambda gpu: setattr(thread, "gpu", gpu))
    worker = worker_on(on_gpu[1], daemon)
    for threads in (worker._loading, worker._saving):
        assert threads.submit(lambda: thread.gpu).result() == "cuda:1"
    worker.close()
    assert (on_gpu[1] == 7).all()


@pytest.mark.parametrize("fault", ["launch", "copy", "no CuPy"])
def test_an_engine_that_cannot_copy_does_not_start(on_gpu, daemon, monkeypatch, fault):
    platform, pool = on_gpu
    platform.fail_after[fault] = 0

    def lack():
        raise late_device.DeviceError(f"{fault} was refused")

    with monkeypatch.context() as patch:
        if fault == "no CuPy":
            patch.setattr(devices, "platform", lack)
        with pytest.raises(kvtier.InvalidArgument, match=rf"{fault} was refused.*kvtier\[cuda12"):
            worker_on(pool, daemon)


def test_vllm_s_share_of_a_gpu_makes_room_for_the_gpu_tier(daemon, make_daemon, monkeypatch):
    def request_memory(snapshot, cache_config, external_weight_memory):
        wanted = snapshot.total_memory * cache_config.gpu_memory_utilization
        if snapshot.free_memory < wanted:
            raise ValueError("less than desired")
        return wanted

    def budget(daemon, free_gib):
        snapshot = SimpleNamespace(total_memory=8 * GIB, free_memory=free_gib * GIB)
        config = SimpleNamespace(gpu_memory_utilization=0.875)
        with stubs.package.worker.gpu_share.sharing_the_gpu({"address": daemon.address}):
            return stubs.gpu_worker.request_memory(snapshot, config, 0) / GIB

    monkeypatch.setattr(stubs.gpu_worker, "request_memory", request_memory)
    with_tier = make_daemon(gpu_memory="16MiB", disk_size=0)
    with_tier.command = LateRig(None).daemon_command(late_device.UUIDS)
    with_tier.start()
    assert budget(with_tier, 7.5) == 7
    assert budget(with_tier, 6.5) == 7 - 1 - 16 / 1024
    # What another program has taken is still an error.
    for other, free_gib in ((with_tier, 5), (daemon, 6.5)):
        with pytest.raises(ValueError, match="less than desired"):
            budget(other, free_gib)
