"""A callback of `submit_save` may use the client in any way."""

import os
import queue
import threading

import pytest

import kvtier
from tests.support.kv import SPEC, kv_for, restore, tokens_for
from tests.support.workers import Hold, run

TOKENS = tokens_for(1, 600)


def from_a_callback(cache, session, work):
    """What `work(later)` gives there. `later` is a save of the session that is queued behind."""
    results = queue.SimpleQueue()

    def callback(_):
        try:
            results.put(work(later))
        except kvtier.Error as error:
            results.put(error)

    with Hold() as hold:
        first = cache.submit_save(session, TOKENS[:300], kv_for(TOKENS[:300], cache.spec))
        later = cache.submit_save(session, TOKENS, kv_for(TOKENS, cache.spec), timeout=120)
        hold.wait_until_reached()
        first.add_done_callback(callback)
    return results.get(timeout=20)


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (lambda cache, session, _: restore(cache, session, TOKENS).loaded, 600),
        (lambda cache, session, _: cache.submit_save(session, [*TOKENS, 1]).result(), 3),
        (lambda cache, session, _: cache.delete(session), True),
        (lambda cache, session, later: later.result().stored, 600),
    ],
    ids=["restores", "saves", "deletes", "waits"],
)
def test_a_callback_uses_its_own_session(cache, session, work, expected):
    assert from_a_callback(cache, session, lambda later: work(cache, session, later)) == expected


def test_a_callback_closes_the_client(daemon, spec, session):
    client = daemon.client()

    def close(later):
        client.close()
        return later.result(0).stored

    assert from_a_callback(client.cache(spec, timeout=20), session, close) == 600


def test_callbacks_that_block_hold_up_no_save(cache, session):
    together = threading.Barrier(9, timeout=20)
    with Hold() as hold:
        cache.submit_save(session, TOKENS, kv_for(TOKENS, cache.spec))
        hold.wait_until_reached()
        for _ in range(8):
            cache.submit_save(session, TOKENS).add_done_callback(lambda _: together.wait())
    assert cache.history(session) == TOKENS
    together.wait()


def fork_in_a_callback(address, session):
    cache = kvtier.Client(address).cache(SPEC, timeout=20)

    def fork(later):
        if not (child := os.fork()):
            os._exit(cache.submit_save(session + "child", [1]).result())
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), later.result().version

    print(from_a_callback(cache, session, fork))


def test_a_callback_forks(daemon, session):
    assert run(fork_in_a_callback, daemon.address, session) == "(1, 2)"
