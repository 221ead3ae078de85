"""Sessions in real vLLM, as their owners, a stranger and an admin meet them."""

import hashlib
import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

import kvtier
from tests.real_engines.vllm.server import Server
from tests.real_engines.vllm.test_models import FLAGS, SIZES, assert_same, build, prompt_of
from tests.support.daemon import wait_until
from tests.support.kv import tokens_for

pytestmark = pytest.mark.timeout(900)


def test_salts_strangers_deletes_and_a_full_quota(make_daemon, tmp_path):
    """One test, since an engine takes a minute to start."""
    daemon = make_daemon(host_memory="256MiB", disk_size=0, history_size="1MiB").start()
    build(transformers.LlamaConfig(**SIZES), tmp_path)
    with Server(daemon, *FLAGS, model=tmp_path) as server:
        for check in (check_salts, check_a_stranger, check_a_delete, check_a_full_quota):
            check(server, daemon)
        daemon.assert_sound()


def turn(server, prompt, session, **more):
    """A reset waits for the saves, and leaves the next hit to kvtier."""
    reply = server.complete(prompt, 8, session, **more)
    server.forget()
    return reply


def history(daemon, session):
    found = daemon.admin("export", "-").stdout.splitlines()
    rows = [row for row in map(json.loads, found) if row.get("id") == session]
    return rows[0]["tokens"] if rows else None


def check_salts(server, daemon):
    prefix = f"salt-{hashlib.sha256(b'acme').hexdigest()[:32]}/"
    prompt = prompt_of(1, 400)
    mine = turn(server, prompt, "chat", cache_salt="acme")
    for session, more in (("chat", {"cache_salt": "guest"}), (prefix + "chat", {})):
        assert turn(server, [*prompt, 1], session, **more).cached == 0
    assert history(daemon, prefix + "chat") == prompt + mine.tokens
    again = turn(server, prompt, "chat", cache_salt="acme")
    assert again.cached == 384
    assert_same(again, mine)


def check_a_stranger(server, daemon):
    prompt, theirs = prompt_of(2, 400), prompt_of(3, 300)
    mine = turn(server, prompt, "shared")
    theirs += turn(server, theirs, "shared").tokens
    assert history(daemon, "shared") == theirs
    (kept,) = daemon.admin_json("replaced", "shared")["histories"]
    daemon.admin_json("recover", "shared", str(kept["version"]))
    assert history(daemon, "shared") == prompt + mine.tokens
    assert_same(turn(server, prompt, "shared"), mine)
    assert turn(server, prompt, "shared").cached == 384


def check_a_delete(server, daemon):
    prompt = prompt_of(4, 300)
    turn(server, prompt, "deleted")
    with ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.complete, prompt, 700, "deleted")
        wait_until(lambda: server.metric("num_requests_running"), 60)
        assert "Deleted" in daemon.admin("delete", "deleted").stdout
        assert not reply.done()
        prompt += reply.result().tokens
    server.forget()
    assert history(daemon, "deleted") is None
    again = turn(server, prompt, "deleted")
    assert again.cached == 0
    assert history(daemon, "deleted") == prompt + again.tokens


def check_a_full_quota(server, daemon):
    filler = daemon.cache(kvtier.ModelSpec("filler", 1, 1, 1, "uint8"))
    numbers = itertools.count()
    for count in (20_000, 2_000, 200):
        with pytest.raises(kvtier.Overloaded):
            while True:
                filler.save(f"filler-{next(numbers)}", tokens_for(next(numbers), count))
    prompt = prompt_of(5, 600)
    first, second = (turn(server, prompt, "late") for _ in "12")
    assert history(daemon, "late") is None
    assert second.cached == 576
    assert_same(second, first)
    assert "without its history" in server.log
