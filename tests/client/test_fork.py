"""Each scenario runs in an interpreter of its own, so that pytest is never forked."""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import kvtier
from kvtier.wire.security import credentials, tls
from tests.support.daemon import wait_until
from tests.support.kv import SPEC, kv_for, restore, save, tokens_for
from tests.support.tls import Authority
from tests.support.workers import Hold, arenas, run, spawned, within

TOKENS = tokens_for(1, 600)


def connect(address, name):
    cache = kvtier.Client(address).cache(dataclasses.replace(SPEC, name=name), timeout=20)
    save(cache, name, TOKENS)
    return cache


def in_child(work):
    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


def talk(cache, session, seed):
    tokens = tokens_for(seed, 600)
    assert cache.submit_save(session, tokens, kv_for(tokens, cache.spec)).result().stored == 600
    assert restore(cache, session, tokens).by_tier == {"host": 600}


def fork_after_connecting(address, name):
    cache = connect(address, name)
    talk(cache, name + "parent", 2)

    def child():
        assert not arenas()
        assert restore(cache, name, TOKENS).by_tier == {"host": 600}
        talk(cache, name + "child", 3)

    in_child(child)
    # This child goes through the interpreter's whole shutdown, with what it inherited.
    if (pid := os.fork()) == 0:
        signal.alarm(60)
        sys.exit(0)
    assert os.waitpid(pid, 0)[1] == 0
    print(restore(cache, name + "child", tokens_for(3, 600)).by_tier)


def test_parent_and_child_both_use_a_client_from_before_the_fork(daemon, session):
    assert run(fork_after_connecting, daemon.address, session) == "{'host': 600}"


def fork_among_calls(address, name):
    cache, done = connect(address, name), threading.Event()

    def keep_talking(seed):
        while not done.is_set():
            talk(cache, f"{name}{seed}", seed)
            assert cache.delete(f"{name}{seed}")

    with ThreadPoolExecutor() as threads:
        talking = [threads.submit(keep_talking, seed) for seed in range(2, 5)]
        try:
            for seed in range(10, 22):
                in_child(lambda seed=seed: talk(cache, f"{name}{seed}", seed))
        finally:
            done.set()
    print([one.result() for one in talking])


def test_a_fork_while_other_threads_are_in_calls(daemon, session):
    assert run(fork_among_calls, daemon.address, session) == "[None, None, None]"


def fork_in_mid_copy(address, name):
    os.setpgid(0, 0)
    cache, tokens = connect(address, name), tokens_for(2, 600)
    with Hold() as hold:
        cache.submit_save(name + "held", tokens, kv_for(tokens, cache.spec))
        hold.wait_until_reached()
        if os.fork() == 0:
            time.sleep(120)
            os._exit(0)
        print("forked", flush=True)
        time.sleep(120)


def test_a_child_does_not_keep_its_dead_parents_leases_alive(daemon, session):
    with spawned(fork_in_mid_copy, daemon.address, session) as parent:
        assert parent.stdout.readline() == "forked\n"
        try:
            assert daemon.status()["leases"] == 1
            parent.kill()
            wait_until(lambda: daemon.status()["leases"] == 0)
        finally:
            os.killpg(parent.pid, signal.SIGKILL)


def fork_during_a_hang(address, pid):
    cache = connect(address, "chat")
    os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor() as threads:
        threads.submit(cache.history, "chat", timeout=15)
        time.sleep(0.3)
        threads.submit(in_child, lambda: None)
        time.sleep(0.3)
        with within(10), contextlib.suppress(kvtier.Unavailable):
            cache.lookup(TOKENS, timeout=0.2)
        os.kill(pid, signal.SIGCONT)
    print(cache.lookup(TOKENS))


def test_a_fork_that_waits_for_a_hung_call_leaves_other_deadlines_alone(make_daemon):
    daemon = make_daemon().start()
    assert run(fork_during_a_hang, daemon.address, daemon.process.pid) == "512"


def fork_during_an_outage(address):
    cache = kvtier.Client(address).cache(SPEC)

    def look_up():
        with contextlib.suppress(kvtier.Unavailable):
            cache.lookup([])

    # Each call drops its channel. Where that stopped gRPC, about one child in 30 hung.
    for _ in range(40):
        look_up()
        in_child(look_up)


def test_a_fork_right_after_a_failed_call(tmp_path):
    run(fork_during_an_outage, f"unix://{tmp_path}/none")


def fork_while_tls_is_set_up(authority):
    files, entered = credentials.find_credentials(tls_ca=authority).tls, threading.Event()

    def stall(**_):
        entered.set()
        time.sleep(120)

    with mock.patch.object(tls, "socket_context", stall):
        threading.Thread(target=lambda: files.context, daemon=True).start()
        entered.wait()
    in_child(lambda: files.context)


def test_a_fork_while_a_background_thread_sets_tls_up(tmp_path):
    run(fork_while_tls_is_set_up, str(Authority(tmp_path).cert))
