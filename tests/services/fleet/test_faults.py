"""A node or the directory fails, lies or goes away. Each costs at most a shorter hit."""

import socket
import threading
import time
from contextlib import suppress

import pytest
from kvtier_bench.network.switch import is_isolated

import kvtier
from tests.support.clocks import skew
from tests.support.daemon import wait_until
from tests.support.damage import flip_chunk
from tests.support.fleet import Fleet
from tests.support.kv import SPEC, kv_for, restore, save, tokens_for
from tests.support.tls import free_port

TOKENS = tokens_for(1, 1500)


def hints(directory, kind):
    return sorted(directory.client.keys(f"kvtier1:*:{kind}:*"))


def test_a_peer_that_dies_after_a_lookup_gives_way_to_the_next_and_then_to_s3(fleet):
    a, b, c = fleet.start(3, node_timeout="2m")
    for session, tokens in (("twice", TOKENS), ("uploaded", tokens_for(2, 1500))):
        save(a.cache(SPEC), session, tokens)
    a.flush()
    save(a.cache(SPEC), "lost", tokens_for(3, 1500))
    restore(b.cache(SPEC), "twice", TOKENS)
    save(a.cache(SPEC), "twice", [*TOKENS, 1], wait_for_s3=True)
    cache = c.cache(SPEC)
    stored = [cache.plan(session).stored for session in ("twice", "uploaded", "lost")]
    assert stored == [1501, 1500, 1500]
    a.kill()
    assert restore(cache, "twice", [*TOKENS, 1]).by_tier == {"peer": 1280}
    assert restore(cache, "uploaded", tokens_for(2, 1500)).by_tier == {"s3": 1500}
    assert restore(cache, "lost", tokens_for(3, 1500)).ready == 0
    assert cache.history("lost") == tokens_for(3, 1500)
    assert c.client().locate("lost")[-1].address == a.tcp
    assert f"the node {a.tcp} fails" in c.log
    c.assert_sound()


def test_a_peer_that_hangs_is_waited_for_once_and_then_expires(fleet):
    (a,), (b,) = fleet.start(node_timeout="4s"), fleet.start()
    sessions = {str(number): tokens_for(number, 600) for number in range(20)}
    for session, tokens in sessions.items():
        save(a.cache(SPEC), session, tokens)
    cache = b.cache(SPEC)
    assert cache.plan("0").stored == 600
    a.pause()
    began_at = time.monotonic()
    assert {restore(cache, *pair).ready for pair in sessions.items()} == {0}
    assert time.monotonic() - began_at < 30, "each restore waited for it"
    log = b.log
    assert log.count(f"the node {a.tcp} fails") <= 1 + log.count(f"{a.tcp} works again"), log
    wait_until(lambda: [node["address"] for node in b.fleet()["nodes"]] == [b.tcp])
    a.resume()
    wait_until(lambda: restore(cache, "7", sessions["7"]).by_tier == {"peer": 600})
    for node in (a, b):
        node.assert_sound()


def test_a_chunk_that_is_damaged_on_the_peer_is_a_shorter_hit(fleet):
    a, b = fleet.start(2, disk_compression="off")
    save(a.cache(SPEC), "chat", TOKENS)
    a.move("chat", "disk")
    flip_chunk(a, TOKENS, 2)
    assert restore(b.cache(SPEC), "chat", TOKENS).by_tier == {"peer": 512}
    assert a.counter("damaged_chunks.disk") == 1


def test_a_byte_that_changes_on_the_way_is_a_shorter_hit(fleet):
    """The node is advertised at a relay, which damages one token's keys."""
    port, needle = free_port(), kv_for(TOKENS)[0][0][0, 1400].tobytes()
    (a,), (b,) = fleet.start(bulk_port=port, advertise="127.0.0.2"), fleet.start()

    def pass_on(source, sink):
        with suppress(OSError), source:
            while data := source.recv(2**20):
                sink.sendall(data.replace(needle, bytes(len(needle))))

    def relay(listener):
        with suppress(OSError):
            while near := listener.accept()[0]:
                far = socket.create_connection((a.tcp.partition(":")[0], port))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=pass_on, args=ends, daemon=True).start()

    with socket.create_server(("127.0.0.2", port)) as listener:
        threading.Thread(target=relay, args=(listener,), daemon=True).start()
        save(a.cache(SPEC), "chat", TOKENS)
        assert restore(b.cache(SPEC), "chat", TOKENS).ready <= 1280
        listener.shutdown(socket.SHUT_RDWR)
    assert "damaged on its way" in b.log


@pytest.mark.parametrize("tiers", [{"host_memory": "1MiB"}, {"host_memory": 0}, {"disk_size": 0}])
def test_a_fetch_works_whatever_tiers_a_node_has(fleet, tiers):
    (a,), (b,) = fleet.start(), fleet.start(write_delay=0, **tiers)
    tokens = tokens_for(1, 12_000)
    save(a.cache(SPEC), "chat", tokens)
    assert restore(b.cache(SPEC), "chat", tokens).by_tier == {"peer": 12_000}
    b.assert_sound()


def test_hints_come_back_after_a_flush_and_after_a_restart_of_either(fleet, directory):
    (a,) = fleet.start(node_timeout="2s")
    save(a.cache(SPEC), "chat", TOKENS)
    save(a.cache(SPEC), None, tokens_for(2, 1800))
    wait_until(lambda: len(hints(directory, "p")) == 3 + 6)
    before = hints(directory, "[sp]")
    assert not [key for key in directory.client.keys("*") if b"chat" in key]
    assert all(directory.client.ttl(key) > 0 for key in directory.client.keys("*"))

    directory.client.flushall()
    wait_until(lambda: hints(directory, "[sp]") == before)
    directory.stop()
    wait_until(lambda: a.fleet()["note"])
    directory.start()
    wait_until(lambda: hints(directory, "[sp]") == before)
    assert a.stop() == 0
    assert hints(directory, "node") == []
    directory.client.flushall()
    a.start()
    wait_until(lambda: hints(directory, "[sp]") == before)
    (b,) = fleet.start()
    assert restore(b.cache(SPEC), "chat", TOKENS).by_tier == {"peer": 1500}


@pytest.mark.parametrize("fault", ["stop", "pause"])
def test_without_the_directory_local_and_s3_restores_go_on(fleet, directory, fault):
    a, b = fleet.start(2)
    ours, theirs = a.cache(SPEC), b.cache(SPEC)
    save(ours, "chat", TOKENS[:600])
    assert len(a.fleet()["nodes"]) == 2
    getattr(directory, fault)()
    assert restore(ours, "chat", TOKENS[:600]).by_tier == {"host": 600}
    wait_until(lambda: a.fleet()["note"])
    save(theirs, "chat", TOKENS)
    b.flush()
    assert restore(ours, "chat", TOKENS, tokens=TOKENS).by_tier == {"host": 512, "s3": 988}
    assert [one.address for one in a.client().locate("chat")] == [a.tcp, b.tcp]
    shown = a.admin("cluster")
    assert (shown.returncode, "as last known" in shown.stdout) == (1, True)
    assert a.log.count("going on without") == 1


def test_only_a_session_that_has_moved_makes_its_node_ask_the_directory(fleet, directory):
    a, b = (node.cache(SPEC) for node in fleet.start(2, node_timeout="8s"))
    save(a, "chat", TOKENS[:600])
    directory.client.config_resetstat()
    # Each node has had a heartbeat, which must not make it start afresh.
    wait_until(
        lambda: directory.client.info("commandstats").get("cmdstat_zcard", {}).get("calls", 0) > 2
    )
    assert restore(a, "chat", TOKENS, tokens=TOKENS).by_tier == {"host": 600}
    assert "cmdstat_zrange" not in directory.client.info("commandstats")
    save(b, "chat", TOKENS)
    wait_until(lambda: restore(a, "chat", TOKENS, tokens=TOKENS).ready == 1500)


def test_a_directory_that_lies_steers_nobody(fleet, directory, endpoint):
    a, b = fleet.start(2)
    with Fleet(endpoint, directory.url) as strangers:
        ours = set(hints(directory, "node"))
        (stranger,) = strangers.start()
        assert len(stranger.fleet()["nodes"]) == 1
        (its,) = set(hints(directory, "node")) - ours
        prefix, its_id = min(ours).rsplit(b":", 2)[0], its[-16:]
        directory.client.set(prefix + b":node:" + its_id, directory.client.get(its))
        directory.client.set(prefix + b":node:" + b"0" * 16, directory.client.get(min(ours)))
        save(a.cache(SPEC), "chat", TOKENS)
        junk = dict.fromkeys([its_id, b"0" * 16, b"\xff junk"], 2e12)
        for key in (prefix + b":nodes", *hints(directory, "s")):
            directory.client.zadd(key, junk)
        assert restore(b.cache(SPEC), "chat", TOKENS).by_tier == {"peer": 1500}
        assert [one.address for one in b.client().locate("chat")][:2] in (
            [a.tcp, b.tcp],
            [b.tcp, a.tcp],
        )
        assert len(b.fleet()["nodes"]) == 2


def test_a_node_that_was_away_hears_of_deletes_and_invalidations(fleet):
    a, away = fleet.start(2)
    other = kvtier.ModelSpec("test/other", 2, 2, 16, "float16")
    save(away.cache(SPEC), "deleted", TOKENS)
    save(away.cache(other), "invalidated", TOKENS)
    assert away.stop() == 0
    assert a.cache(SPEC).delete("deleted")
    a.invalidate(other.name)
    assert away.start().status()["history"]["sessions"] == 1
    for node in (away.wait_to_join(), a):
        assert node.cache(SPEC).lookup(TOKENS) == 0
        assert restore(node.cache(other), "invalidated", TOKENS).ready == 0


def test_a_node_that_starts_without_s3_joins_when_that_is_back(fleet, proxy):
    (a,) = fleet.start()
    save(a.cache(SPEC), "chat", TOKENS)
    proxy.fail("503")
    late = fleet.make(s3_endpoint=proxy.endpoint).start()
    assert "secret" in late.fleet()["note"]
    proxy.heal()
    assert restore(late.wait_to_join().cache(SPEC), "chat", TOKENS).by_tier == {"peer": 1500}


def test_a_queued_delete_hides_a_session_that_is_made_anew_only_while_s3_fails(fleet, proxy):
    (a,), (b,) = fleet.start(s3_endpoint=proxy.endpoint, s3_poll="0.2s"), fleet.start()
    ours, theirs = a.cache(SPEC), b.cache(SPEC)
    ours.save("chat", [1])
    proxy.fail("403")
    with pytest.raises(kvtier.Unavailable):
        ours.delete("chat")
    theirs.delete("chat")
    time.sleep(5 * is_isolated())  # For clocks that differ.
    theirs.save("chat", [2])

    def is_found():
        unchecked = a.counter("unchecked_histories")
        with suppress(kvtier.SessionNotFound, kvtier.Unavailable):
            return ours.history("chat") == [2]
        assert (
            a.counter("unchecked_histories") > unchecked or not a.status()["history"]["s3_pending"]
        )
        return False

    assert not is_found()
    proxy.heal()
    wait_until(is_found)


def test_a_node_places_a_delete_where_it_is_told_of_it_whatever_the_clocks_say(fleet, session):
    fast, slow = nodes = fleet.make(), fleet.make()
    for node, seconds in zip(nodes, (0.9, -0.9), strict=True):
        if Fleet.network is None:
            skew(node, seconds)
        node.start().wait_to_join()
    for saver, deleter in ((fast, slow), (slow, fast)):
        cache, name = saver.cache(SPEC), session + saver.address
        save(cache, name, [1] * 300)
        began_at = time.time()
        assert deleter.cache(SPEC).delete(name)
        with pytest.raises(kvtier.SessionNotFound, match="during this turn"):
            cache.save(name, [1] * 400, began_at=began_at)
