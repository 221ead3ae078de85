"""`admit` and `report`, through a real daemon."""

import asyncio
import dataclasses
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvtier
from tests.support.daemon import wait_until
from tests.support.kv import SPEC, restore, save, tokens_for

TOKEN_BYTES = 256


def waiting(daemon, spec):
    return sum(daemon.model(spec.name)["waiting"].values())


def test_without_a_report_everyone_is_admitted(daemon, cache, spec):
    with cache.admit("chat-42", tokens=4096, timeout=0) as ticket:
        assert (ticket.model, ticket.tokens, ticket.priority_class) == (spec.name, 4096, "paid")
        assert (ticket.step, ticket.max_output_tokens, ticket.max_context_tokens) == (0, None, None)
        assert not ticket.features_off
        assert not ticket.should_yield
        assert daemon.model(spec.name)["held_bytes"] == 4096 * TOKEN_BYTES
    ticket.release()
    assert daemon.model(spec.name)["held_slots"] == 0
    with pytest.raises(kvtier.InvalidArgument, match="released"):
        ticket.grow(1)
    with pytest.raises(kvtier.InvalidArgument, match="released"), ticket:
        pass


def test_a_daemon_that_hangs_costs_the_clients_timeout_and_not_the_queues(daemon, spec):
    cache = daemon.cache(spec, timeout=0.2)
    daemon.pause()
    try:
        with pytest.raises(kvtier.Unavailable):
            cache.admit("a", 1, timeout=10**6)
    finally:
        daemon.resume()


def test_a_full_worker_refuses_queues_and_grows(daemon, cache, spec):
    cache.report(slots=2)
    cache.report(kv_bytes=1000 * TOKEN_BYTES, busy=0.5)
    notices = []
    with cache.admit("a", 500, output_tokens=100) as first, ThreadPoolExecutor() as pool:
        for timeout in (0, 0.05):
            with pytest.raises(kvtier.Overloaded, match="busy") as refusal:
                cache.admit("b", 401, timeout=timeout)
            assert refusal.value.retry_after > 0
        with pytest.raises(kvtier.InvalidArgument, match="never be admitted"):
            cache.admit("b", 1001)
        with cache.admit("b", 300):
            first.grow(100, timeout=0)
            with pytest.raises(kvtier.Overloaded, match="can't grow"):
                first.grow(1, timeout=0)
            assert first.tokens == 700
            third = pool.submit(cache.admit, "c", 0, on_wait=lambda *it: notices.append(it))
            wait_until(lambda: notices)
            growing = pool.submit(first.grow, 300)
        growing.result()
        with third.result() as ticket:
            assert ticket.waited_seconds > 0
            model = daemon.model(spec.name)
    assert notices[0][0] == 1
    assert (model["held_slots"], model["capacity_slots"]) == (2, 2)
    assert model["held_bytes"] == model["capacity_bytes"] == 1000 * TOKEN_BYTES


def test_the_first_rank_reports_for_all_and_blocks_are_whole(daemon, spec):
    for rank in range(2):
        shard = dataclasses.replace(spec, rank=rank, ranks=2, block_tokens=16)
        daemon.cache(shard).report(slots=4, kv_bytes=100 * TOKEN_BYTES)
    with daemon.cache(spec).admit("a", 17) as ticket:
        model = daemon.model(spec.name)
        assert ticket.tokens == 32
    assert (model["workers"], model["capacity_slots"]) == (1, 4)
    assert (model["held_bytes"], model["capacity_bytes"]) == (64 * TOKEN_BYTES, 192 * TOKEN_BYTES)


def test_each_request_of_a_hybrid_takes_its_state_too(daemon, spec):
    state = [((100 * TOKEN_BYTES,), "uint8")]
    cache = daemon.cache(dataclasses.replace(spec, state=state))
    cache.report(kv_bytes=1000 * TOKEN_BYTES)
    with pytest.raises(kvtier.InvalidArgument, match="memory for 900"):
        cache.admit("a", 901)
    with cache.admit("a", 500) as first:
        with pytest.raises(kvtier.Overloaded):
            cache.admit("b", 301, timeout=0)
        with cache.admit("b", 290):
            first.grow(10, timeout=0)
            with pytest.raises(kvtier.Overloaded, match="can't grow"):
                first.grow(1, timeout=0)
            model = daemon.model(spec.name)
            assert model["held_bytes"] == model["capacity_bytes"] == 1000 * TOKEN_BYTES
    with pytest.raises(kvtier.InvalidArgument, match="holds no token"):
        cache.report(kv_bytes=100 * TOKEN_BYTES)


def test_a_recurrent_request_takes_the_same_at_any_length(daemon, spec):
    cache = daemon.cache(kvtier.ModelSpec(spec.name, 0, 0, 0, "uint8", state=[((1000,), "uint8")]))
    cache.report(slots=8, kv_bytes=2500)
    with cache.admit("a", 1), cache.admit("b", 1_000_000) as long:
        long.grow(1000, timeout=0)
        with pytest.raises(kvtier.Overloaded):
            cache.admit("c", 1, timeout=0)
        model = daemon.model(spec.name)
        assert model["held_bytes"] == model["capacity_bytes"] == 2000


def test_a_lower_class_saves_gives_way_and_resumes(daemon, cache, spec, session):
    cache.report(slots=1)
    tokens, order = tokens_for(1, 300), []

    def paid():
        with cache.admit("paid", 10):
            order.append("paid")

    with cache.admit(session, 300, priority_class="free") as ticket, ThreadPoolExecutor() as pool:
        other = pool.submit(paid)
        wait_until(lambda: ticket.should_yield)
        save(cache, session, tokens)
        ticket.give_way()
        order.append("free")
        assert not ticket.should_yield
        assert restore(cache, session, tokens).ready == 300
        other.result()
    assert order == ["paid", "free"]


def test_an_error_in_on_wait_leaves_the_queue(daemon, cache, spec):
    cache.report(slots=1)
    with cache.admit("a", 1):
        with pytest.raises(ZeroDivisionError):
            cache.admit("b", 1, on_wait=lambda *_: 1 / 0)
        assert waiting(daemon, spec) == 0


def test_closing_a_client_ends_its_tickets_waits_and_capacity(daemon, spec):
    client = daemon.client()
    cache = client.cache(spec)
    cache.report(slots=1)
    cache.admit("a", 1)
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(cache.admit, "b", 1)
        wait_until(lambda: waiting(daemon, spec))
        client.close()
        assert isinstance(waiter.exception(), kvtier.Unavailable)
    wait_until(lambda: daemon.model(spec.name)["held_slots"] == 0)
    assert (waiting(daemon, spec), daemon.model(spec.name)["workers"]) == (0, 0)


@pytest.mark.parametrize(
    "wrong",
    [
        {"session_id": ""},
        {"session_id": None},
        {"tokens": -1},
        {"tokens": 1.5},
        {"tokens": [1, 2]},
        {"tokens": 2**40},
        {"output_tokens": True},
        {"priority_class": "gold"},
        {"priority_class": 1},
        {"tenant": "x" * 65},
        {"on_wait": "print"},
        {"timeout": -1},
    ],
    ids=str,
)
def test_a_wrong_argument_is_named(cache, wrong):
    with pytest.raises(kvtier.InvalidArgument, match=next(iter(wrong)).replace("_id", " id")):
        cache.admit(**{"session_id": "a", "tokens": 1} | wrong)


@pytest.mark.parametrize("wrong", [{"slots": -1}, {"kv_bytes": "8GB"}, {"kv_bytes": 24}], ids=str)
def test_a_wrong_capacity_is_named(cache, wrong):
    with pytest.raises(kvtier.InvalidArgument, match=next(iter(wrong))):
        cache.report(**wrong)


def test_async_waiters_take_no_threads_and_can_be_cancelled(daemon, spec):
    async def scenario():
        async with kvtier.AsyncClient(daemon.address) as client:
            cache, places, running = client.cache(spec), set(), []
            await cache.report(slots=1)

            async def on_wait(place, seconds):
                places.add(place)

            async def work(number):
                async with cache.admit(f"s{number}", 1, on_wait=on_wait, timeout=100) as ticket:
                    running.append(number)
                    await ticket.grow(1)
                    assert running.pop() == number
                    assert not running
                    return ticket.tokens

            first = await asyncio.create_task(cache.admit("first", 1))
            # More than the client has threads, and a call still gets through.
            tasks = [asyncio.create_task(work(number)) for number in range(150)]
            async with asyncio.timeout(60):
                while 150 not in places:
                    await asyncio.sleep(0.01)
            with pytest.raises(kvtier.Overloaded):
                await cache.admit("late", 1, timeout=0.01)
            for task in tasks[20:]:
                task.cancel()
            await asyncio.wait(tasks[20:])
            assert waiting(daemon, spec) == 20
            await first.release()
            assert await asyncio.gather(*tasks[:20]) == [2] * 20
            assert daemon.model(spec.name)["held_slots"] == 0

    asyncio.run(scenario())


HOLDER = """
import os, sys, kvtier
cache = kvtier.Client(sys.argv[1]).cache(kvtier.ModelSpec(sys.argv[2], 2, 2, 16, "float16"))
ticket = cache.admit("holder", 10)
if not (child := os.fork()):
    ticket.release()
    os._exit(0)
os.waitpid(child, 0)
print("held", flush=True)
for _ in sys.stdin:
    print(ticket.should_yield, flush=True)
"""


@pytest.fixture
def start_holder():
    processes = []

    def start(daemon, spec):
        command = [sys.executable, "-c", HOLDER, daemon.address, spec.name]
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        processes.append(subprocess.Popen(command, text=True, bufsize=1, **pipes))
        assert processes[-1].stdout.readline() == "held\n"
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def test_a_killed_holders_slot_comes_back(make_daemon, start_holder):
    daemon = make_daemon(ticket_timeout="20s").start()
    cache = daemon.cache(SPEC)
    cache.report(slots=1)
    holder = start_holder(daemon, SPEC)
    with pytest.raises(kvtier.Overloaded):
        cache.admit("next", 10, timeout=0)
    holder.kill()
    with cache.admit("next", 10, timeout=60):
        assert daemon.model(SPEC.name)["held_bytes"] == 10 * TOKEN_BYTES


def test_a_holder_that_exits_gives_its_slot_back_at_once(daemon, cache, spec, start_holder):
    cache.report(slots=1)
    holder = start_holder(daemon, spec)
    holder.stdin.close()
    assert holder.wait(20) == 0
    holder.stdin = None
    cache.admit("next", 10, timeout=20).release()


def test_a_stopped_holder_loses_its_slot_and_is_told(make_daemon, start_holder):
    daemon = make_daemon(ticket_timeout="2s").start()
    cache = daemon.cache(SPEC)
    cache.report(slots=1)
    holder = start_holder(daemon, SPEC)

    def should_yield():
        print(file=holder.stdin)
        return holder.stdout.readline() == "True\n"

    os.kill(holder.pid, signal.SIGSTOP)
    with cache.admit("next", 10, timeout=60):
        os.kill(holder.pid, signal.SIGCONT)
        wait_until(should_yield)
        assert daemon.model(SPEC.name)["held_slots"] == 1
    wait_until(lambda: not should_yield())


def test_a_restart_keeps_capacity_holders_waiters_and_the_gate(make_daemon):
    daemon = make_daemon().start()
    worker, cache = daemon.cache(SPEC), daemon.cache(SPEC)
    worker.report(slots=1)
    is_waiting = threading.Event()
    with ThreadPoolExecutor() as pool, cache.admit("a", 10) as ticket:
        waiter = pool.submit(worker.admit, "b", 20, on_wait=lambda *_: is_waiting.set(), timeout=90)
        assert is_waiting.wait(20)
        daemon.set_gate("closed")
        daemon.kill()
        with pytest.raises(kvtier.Unavailable):
            cache.admit("a", 10, timeout=0)
        daemon.start()
        wait_until(lambda: waiting(daemon, SPEC) == daemon.model(SPEC.name)["held_slots"] == 1)
        ticket.grow(5)
        assert (ticket.tokens, daemon.capacity()["gate"]) == (15, "closed")
        assert not waiter.done()
        ticket.release()
        assert waiter.result().tokens == 20


def test_the_gate_stops_only_new_sessions(make_daemon):
    daemon = make_daemon().start()
    cache = daemon.cache(SPEC)
    cache.save("saved", [1, 2, 3])
    cache.admit("admitted", 3).release()
    assert "closed" in daemon.admin("gate", "closed").stdout
    with pytest.raises(kvtier.Overloaded, match="no new sessions") as refusal:
        cache.admit("new", 3, timeout=0)
    assert refusal.value.retry_after == 30
    for session in ("saved", "admitted"):
        cache.admit(session, 3, timeout=0).release()
    status = daemon.admin_json("gate")
    assert (status["is_open"], status["refused"]["gate"]) == (False, 1)
    assert daemon.admin("gate", "ajar").returncode == 2
    assert daemon.admin_json("gate", "auto")["is_open"]
    cache.admit("new", 3, timeout=0).release()
