"""A worker's process ends cleanly, whatever its client was doing."""

import sys

import pytest

import kvtier
from kvtier.threads.primitives import cancellable, shielded
from tests.support.kv import SPEC, kv_for, tokens_for
from tests.support.workers import run

TOKENS = tokens_for(1, 600)
_open_clients = []


def connect_and_leave(address, session, closes):
    client = kvtier.Client(address)
    _open_clients.append(client)
    client.cache(SPEC, timeout=20).submit_save(session, TOKENS, kv_for(TOKENS))
    if closes:
        client.close()


@pytest.mark.parametrize("closes", [True, False])
def test_an_exit_right_after_connecting_finishes_pending_saves(make_daemon, closes):
    daemon = make_daemon().start()
    run(connect_and_leave, daemon.address, "chat", closes)
    assert daemon.cache(SPEC).lookup(TOKENS, session_id="chat") == 600


class Late:
    def __del__(self):
        print(shielded(sys.is_finalizing, "close"), cancellable(int, int, "call"), flush=True)


def leave_to_a_global():
    sys.modules["__main__"].late = Late()


def test_a_global_s_finalizer_waits_for_no_thread_that_would_never_run():
    assert run(leave_to_a_global) == "True 0"
