"""What a node fetches from a peer before S3 has given it the session."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvtier
from tests.support.daemon import wait_until
from tests.support.kv import CHUNK, SPEC, restore, save, tokens_for

TOKENS = tokens_for(1, 3 * 1024 + 9)
WHOLE_BYTES = 3 * 1024 * 256


@pytest.fixture
def nodes(fleet, proxy):
    """The second reads a head in S3 only once the event is set."""
    (a,), (b,) = fleet.start(), fleet.start(s3_endpoint=proxy.endpoint)
    save(a.cache(SPEC), "chat", TOKENS)
    may_answer = threading.Event()

    def hold(method, path, _):
        if path.endswith("/head"):
            may_answer.wait(30)

    proxy.stand_in = hold
    yield a, b, may_answer
    may_answer.set()
    wait_until(lambda: b.verify()["problems"] == [])
    b.assert_sound()


def restore_late(b, may_answer, tokens, fetched_bytes=WHOLE_BYTES, **options):
    with ThreadPoolExecutor(1) as thread:
        restoring = thread.submit(restore, b.cache(SPEC), "chat", tokens, **options)
        try:
            wait_until(lambda: b.counter("fetched_bytes") == fetched_bytes)
            assert not restoring.done()
        finally:
            may_answer.set()
        return restoring.result()


def test_chunks_and_parts_come_from_the_peer_while_s3_gives_the_head(nodes, proxy):
    _, b, may_answer = nodes
    assert restore_late(b, may_answer, TOKENS).by_tier == {"peer": len(TOKENS)}
    read = [path for _, path in proxy.requests if "/sessions/" in path]
    assert [path.rpartition("/")[2] for path in read] == ["head"]
    assert b.cache(SPEC).history("chat") == TOKENS


def test_the_only_holder_is_sought_once(nodes, directory):
    _, b, may_answer = nodes

    def searches():
        return directory.client.info("commandstats").get("cmdstat_zrange", {}).get("calls", 0)

    before = searches()
    assert restore_late(b, may_answer, TOKENS).ready == len(TOKENS)
    assert searches() == before + 1


def test_only_the_wanted_chunks_are_fetched(nodes):
    _, b, may_answer = nodes
    got = restore_late(b, may_answer, TOKENS, 2 * CHUNK * 256, start=CHUNK, limit=3 * CHUNK)
    assert got.by_tier == {"peer": 2 * CHUNK}
    assert b.counter("fetched_bytes") == 2 * CHUNK * 256


def test_a_prompt_fetches_only_what_it_shares_with_the_history(nodes):
    _, b, may_answer = nodes
    may_answer.set()
    prompt = TOKENS[: 2 * CHUNK] + tokens_for(2, 2000)
    assert restore(b.cache(SPEC), "chat", prompt, tokens=prompt).by_tier == {"peer": 2 * CHUNK}
    assert b.counter("fetched_bytes") == 2 * CHUNK * 256


def test_s3_decides_when_the_peer_is_behind(fleet, nodes):
    _, b, may_answer = nodes
    outsider = fleet.make(directory="").start()
    edited = TOKENS[: 2 * CHUNK] + tokens_for(2, 2000)
    outsider.cache(SPEC).save("chat", edited, replace=True, wait_for_s3=True)
    assert (
        restore_late(b, may_answer, edited, len(edited) // CHUNK * CHUNK * 256).ready <= 2 * CHUNK
    )
    assert b.cache(SPEC).history("chat") == edited


def test_a_deleted_session_leaves_nothing(fleet, nodes):
    _, b, may_answer = nodes
    outsider = fleet.make(directory="").start()
    assert outsider.cache(SPEC).delete("chat")
    with pytest.raises(kvtier.SessionNotFound):
        restore_late(b, may_answer, TOKENS)
    used = b.status()["tiers"]
    assert [used[tier].get("chunks", 0) for tier in ("host", "disk")] == [0, 0]
    wait_until(lambda: not b.status().get("chunks"))
