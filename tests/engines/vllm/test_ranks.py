"""The ranks of an engine share their chunks and their calls. The engine checks every byte."""

import contextlib
import threading
from dataclasses import replace
from itertools import cycle

import pytest

import kvtier
from kvtier.client.arguments import check_prompt
from kvtier.client.connectors.ranks import RankSave
from kvtier.wire.rpc.channel import Channel
from tests.engines.vllm import engine as scripted
from tests.engines.vllm.configs import MLA, full, sliding
from tests.engines.vllm.stubs import package
from tests.support.daemon import wait_until
from tests.support.kv import tokens_for
from tests.support.tls import NetworkDaemon

PROMPT = tokens_for(1, 600)
MORE = tokens_for(2, 30)
HASTY = {"timeout": 1.5}


@pytest.fixture
def network_daemon():
    with contextlib.closing(NetworkDaemon(disk_size=0)) as daemon:
        yield daemon.start()


def stored_bytes(daemon, session):
    return [kv["size_bytes"] for kv in daemon.show(session)["kv"]]


def worker_of(engine, rank):
    return engine.ranks[rank].connector._worker


@pytest.mark.parametrize(
    ("layout", "parts", "token_bytes"),
    [
        ({"tensor": 8}, 1, 128),
        ({"stages": 2}, 1, 16),
        ({"tensor": 2, "stages": 2, "specs": [full(), sliding(300)]}, 2, 32),
        ({"tensor": 2, "specs": [MLA]}, 1, 16),
        ({"tensor": 2, "stages": 2, "specs": [MLA]}, 1, 16),
    ],
    ids=["tensor", "pipeline", "both", "mla", "mla in stages"],
)
def test_all_ranks_make_one_save_and_one_restore(
    start, session, daemon, layout, parts, token_bytes
):
    saves, restores = daemon.counter("saves"), daemon.counter("restores")
    first = start(**layout).run(PROMPT[:200], 20, session)
    assert daemon.counter("saves") - saves == parts
    assert stored_bytes(daemon, session) == [208 * token_bytes] * parts
    second = start(**layout).run(first.all_token_ids + MORE, 2, session)
    assert (second.promised, second.computed) == (208, 251 - 208)
    assert daemon.counter("restores") - restores == parts
    # Another split holds other tensors, which nothing shows to be the same weights.
    assert start(specs=layout.get("specs")).run(PROMPT[:200], 1, session).promised == 0
    daemon.assert_sound()


def test_a_history_without_kv_is_saved_by_one_rank(start, session, daemon, histories):
    saves = daemon.counter("saves")
    request = start(tensor=4).run(PROMPT[:5], 2, session)
    assert histories.history(session) == request.all_token_ids
    assert daemon.counter("saves") - saves == 1


def test_stages_may_differ_in_size(start, session, monkeypatch):
    monkeypatch.setattr(scripted, "LAYERS", 3)
    start(tensor=2, stages=2).run(PROMPT, 1, session)
    assert start(tensor=2, stages=2).run(PROMPT, 1, session).computed == 8


def test_a_stage_that_is_never_told_to_save_does_so_a_step_later(start, session):
    engine = start(stages=2)
    engine.ranks[0].connector.wait_for_save = lambda: None
    first = engine.run(PROMPT, 50, session)
    assert start(stages=2).run(first.all_token_ids, 1, session).promised == 640


@pytest.mark.parametrize("transport", ["auto", "streams"])
def test_ranks_that_share_no_memory_move_only_their_stripes(
    start, network_daemon, monkeypatch, transport
):
    daemon = network_daemon
    monkeypatch.setenv("KVTIER_TRANSPORT", transport)
    for computed in (600, 8):
        assert start({"address": daemon.tcp}, tensor=4).run(PROMPT, 1, "a").computed == computed
    counter = "bulk_bytes" if transport == "auto" else "stream_bytes"
    wait_until(lambda: daemon.counter(counter) == 2 * 592 * 64)
    daemon.assert_sound()


def test_many_requests_that_each_outgrow_a_window(start, make_daemon):
    """A quarter of the host tier holds 8 chunks, and each request has 11."""
    daemon = make_daemon(host_memory="1MiB", disk_size="64MiB").start()
    for computed in (3000, 8):
        engine = start({"address": daemon.address}, tensor=8, blocks=2400, budget=7000)
        requests = [engine.add(tokens_for(seed, 3000), 1, f"chat {seed}") for seed in range(6)]
        engine.drain()
        assert [request.computed for request in requests] == [computed] * 6
    daemon.assert_sound()


def test_a_step_with_more_jobs_than_a_call_takes(start, session, monkeypatch):
    monkeypatch.setattr("kvtier.client.connectors.ranks.MAX_STEP_JOBS", 2)
    for computed in (100, 4):
        engine = start(tensor=2)
        requests = [engine.add(tokens_for(at, 100), 1, f"{session} {at}") for at in range(7)]
        engine.await_lookups()
        engine.drain()
        assert [request.computed for request in requests] == [computed] * 7


def test_a_rank_that_skips_a_save_costs_only_that_save(start, session, daemon, histories):
    engine = start(HASTY, tensor=2)
    engine.run(PROMPT[:300], 1)
    worker_of(engine, 1)._is_writer = False
    request = engine.run(PROMPT, 1, session)
    assert histories.history(session) == request.all_token_ids
    again = start(tensor=2)
    assert (again.run(PROMPT, 1).promised, again.failed_blocks) == (288, 0)
    daemon.assert_sound()


def test_a_rank_that_comes_late_completes_the_save(start, session, histories):
    engine, goes_on = start(tensor=2), threading.Event()
    for _ in range(package.worker.worker._SAVE_THREADS):
        worker_of(engine, 1)._saving.submit(goes_on.wait)
    request = engine.add(PROMPT, 1, session)
    engine.step_until(lambda: request.stop)
    engine.step()
    wait_until(lambda: not worker_of(engine, 0)._jobs)
    assert histories.history(session) == request.all_token_ids
    assert start(tensor=2).run(PROMPT[:300], 1).promised == 0
    goes_on.set()
    engine.drain()
    assert start(tensor=2).run(PROMPT, 1, session).computed == 8


@pytest.mark.parametrize("length", [600, 3000], ids=["one window", "two windows"])
def test_a_rank_that_stalls_in_mid_copy_keeps_its_pages(start, make_daemon, monkeypatch, length):
    daemon = make_daemon(host_memory="1MiB", disk_size=0).start()
    settings, prompt = {"address": daemon.address}, tokens_for(3, length)
    engine = start(settings | HASTY, tensor=8, budget=3000)
    goes_on, copy, packed = threading.Event(), RankSave.copy, check_prompt(prompt, None)

    def stalling(job, *arguments):
        if job._share.stripe == 5 and job.prompt.common(packed) > 256:
            goes_on.wait()
        copy(job, *arguments)

    monkeypatch.setattr(RankSave, "copy", stalling)
    request = engine.add(prompt, 1)
    engine.step_until(lambda: request.stop)
    engine.step()
    try:
        wait_until(lambda: not any(worker_of(engine, at)._jobs for at in range(8) if at != 5))
        held_bytes = daemon.status()["leased_bytes"]
        other = start(settings, tensor=8)
        for seed in range(20):
            other.run(tokens_for(100 + seed, 520), 1)
        assert daemon.status()["leased_bytes"] == held_bytes > 0
    finally:
        goes_on.set()
    engine.drain()
    # Its late bytes have reached no other chunk, and its own are whole or not stored.
    assert [other.run(tokens_for(100 + seed, 520), 1).computed for seed in (19, 18)] == [8, 8]
    other.run(prompt, 1)
    daemon.assert_sound()


@pytest.mark.parametrize("stripe", [0, 3])
def test_a_rank_whose_copy_fails_stores_no_chunk(start, daemon, monkeypatch, stripe):
    copy = RankSave.copy

    def failing(job, *arguments):
        if job._share.stripe == stripe:
            raise kvtier.Unavailable("the copy failed")
        copy(job, *arguments)

    monkeypatch.setattr(RankSave, "copy", failing)
    engine = start(tensor=4)
    assert [engine.run(PROMPT, 1).promised for _ in "12"] == [0, 0]
    daemon.assert_sound()


def test_all_ranks_go_on_after_an_invalidate(start, session, daemon, request):
    engine = start(tensor=4)
    engine.run(PROMPT, 1, session)
    daemon.invalidate(request.node.nodeid)
    assert [engine.run(PROMPT, 1, session).computed for _ in "12"] == [600, 8]


def test_all_ranks_send_again_a_history_that_the_daemon_has_forgotten(start, session, histories):
    engine = start(tensor=4)
    engine.run(PROMPT[:300], 1, session)
    histories.save(session, [1, 2, 3], replace=True)
    assert [engine.run(PROMPT, 1, session).computed for _ in "12"] == [600, 8]


def claim(monkeypatch, **fields):
    """Has the workers of the next engines say this in their handshakes, each the next value."""
    kind = package.worker.worker.ConnectorWorker
    values, handshake = {name: cycle(some) for name, some in fields.items()}, kind.handshake

    def changed(*arguments):
        return replace(handshake(*arguments), **{name: next(some) for name, some in values.items()})

    monkeypatch.setattr(kind, "handshake", changed)


@pytest.mark.parametrize(
    ("layout", "machines", "token_bytes"),
    [
        ({"tensor": 4}, "aabb", [32, 32]),
        ({"tensor": 4, "specs": [MLA]}, "aabb", [16]),
        ({"tensor": 2, "stages": 2, "specs": [MLA]}, "abbb", [8, 16]),
    ],
    ids=["tensor", "mla", "a stage on both"],
)
def test_each_machine_has_its_own_chunks(
    start, session, daemon, monkeypatch, layout, machines, token_bytes
):
    claim(monkeypatch, machine=machines)
    assert [start(**layout).run(PROMPT, 1, session).computed for _ in "12"] == [600, 8]
    assert sorted(stored_bytes(daemon, session)) == [592 * size for size in token_bytes]


@pytest.mark.parametrize(("nodes", "named"), [([0, 0, 1, 1], [0, 0, 1, 1]), ([0, None], [])])
def test_a_job_names_the_numa_node_of_each_stripe(start, monkeypatch, nodes, named):
    claim(monkeypatch, numa_node=nodes)
    joins, call = [], Channel.call

    def spy(channel, request, *more):
        joins.extend(getattr(request, "joins", ()))
        return call(channel, request, *more)

    monkeypatch.setattr(Channel, "call", spy)
    start(tensor=4).run(PROMPT, 1)
    assert [join.save.numa_nodes for join in joins] == [named] * 4


@pytest.mark.parametrize(("specs", "copies"), [([full()], 2), ([MLA], 1)], ids=["full", "mla"])
def test_with_a_gpu_tier_each_rank_has_its_own_chunks(
    start, session, daemon, histories, monkeypatch, specs, copies
):
    claim(monkeypatch, has_gpu_tier=[True])
    engine = start(tensor=2, specs=specs)
    engine.run(PROMPT[:300], 1, session)
    assert stored_bytes(daemon, session) == [288 * 16] * copies
    assert histories.session(session).version == 1
    # The hit is the shortest of all ranks.
    worker_of(engine, copies - 1)._is_writer = False
    engine.run(PROMPT, 1)
    again = start(tensor=2, specs=specs)
    assert (again.run(PROMPT, 1).promised, again.failed_blocks) == (256, 0)


def test_remote_ranks_load_the_head_of_a_chunk_that_their_prompt_leaves(start, network_daemon):
    settings = {"address": network_daemon.tcp}
    start(settings, tensor=2).run(PROMPT, 1)
    assert start(settings, tensor=2).run(PROMPT[:300] + MORE, 1).promised == 288


def test_ranks_that_reach_different_daemons_are_told(start, network_daemon, monkeypatch, caplog):
    start(tensor=2)
    assert "different kvtier daemons" not in caplog.text
    kind = package.worker.worker
    changes, client = cycle([{}, {"address": network_daemon.unix}]), kind.DaemonClient
    monkeypatch.setattr(
        kind, "DaemonClient", lambda it, copies: client(replace(it, **next(changes)), copies=copies)
    )
    for specs in ([full()], [MLA]):
        caplog.clear()
        engine = start(tensor=2, specs=specs)
        assert "reach 2 different kvtier daemons, which share no bucket" in caplog.text
        assert [engine.run(PROMPT, 1).computed for _ in "12"] == [600, 600]
    assert "did not come" not in network_daemon.log
