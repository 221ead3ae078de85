"""The directory fails over or talks nonsense, and it never learns what is in a session."""

import base64
import hashlib
import shutil
import socketserver
import threading
from contextlib import closing

import pytest
from kvtier_bench.s3_relay import Relay

from kvtier.memory.tokens import pack_tokens
from tests.support import state
from tests.support.daemon import wait_until
from tests.support.fleet import PASSWORD, QUOTED_PASSWORD, Fleet, Valkey
from tests.support.kv import SPEC, restore, save, tokens_for

TOKENS = tokens_for(1, 1500)


def url_of(relay):
    return relay.endpoint.replace("http://", f"redis://:{QUOTED_PASSWORD}@")


def test_nodes_leave_a_demoted_server_for_the_one_that_its_name_leads_to(endpoint):
    with (
        Valkey("--masterauth", PASSWORD) as old,
        Valkey() as new,
        closing(Relay(f"tcp://127.0.0.1:{old.port}")) as name,
        Fleet(endpoint, url_of(name)) as fleet,
    ):
        a, b = fleet.start(2, node_timeout="4s")
        save(a.cache(SPEC), "before", TOKENS)
        old.client.replicaof("127.0.0.1", new.port)
        wait_until(lambda: all("read only replica" in node.fleet()["note"] for node in (a, b)))
        name.lead_to(f"tcp://127.0.0.1:{new.port}")
        wait_until(
            lambda: all(len(n.fleet()["nodes"]) == 2 and not n.fleet()["note"] for n in (a, b))
        )
        wait_until(lambda: new.client.keys("kvtier1:*:s:*"))
        assert restore(b.cache(SPEC), "before", TOKENS).by_tier == {"peer": 1500}


def test_a_node_starts_while_the_directory_is_busy_with_a_script(fleet, directory):
    directory.client.config_set("busy-reply-threshold", 1)
    other, caller = (directory.client.connection_pool.get_connection("") for _ in range(2))
    caller.send_command("EVAL", "while true do end", 0)
    node = fleet.make().start()
    assert "BUSY" in node.fleet()["note"]
    other.send_command("SCRIPT", "KILL")
    node.wait_to_join()


@pytest.mark.parametrize(
    "answer", [b"+OK\r\n", b":1\r\n", b"$-1\r\n", b"*2\r\n:1\r\n*0\r\n", b"HTTP/1.1 400\r\n"]
)
def test_any_answer_of_the_directory_leaves_the_node_serving(endpoint, directory, answer):
    class Nonsense(socketserver.StreamRequestHandler):
        def handle(self):
            while line := self.rfile.readline():
                words = [
                    self.rfile.read(int(self.rfile.readline()[1:]) + 2)
                    for _ in range(int(line[1:]))
                ]
                is_greeting = words[0].strip() in (b"AUTH", b"CLIENT")
                self.wfile.write(b"+OK\r\n" if is_greeting else answer)

    with (
        socketserver.ThreadingTCPServer(("127.0.0.1", 0), Nonsense) as server,
        closing(Relay(f"tcp://127.0.0.1:{server.server_address[1]}")) as name,
        Fleet(endpoint, url_of(name)) as fleet,
    ):
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        node = fleet.make().start()
        save(node.cache(SPEC), "chat", TOKENS)
        assert "fails" in node.fleet()["note"]
        name.lead_to(f"tcp://127.0.0.1:{directory.port}")
        node.wait_to_join()
        server.shutdown()


def test_nodes_that_start_from_copies_of_one_data_folder_are_two_nodes(fleet):
    (a,) = fleet.start(node_timeout="4s")
    assert a.stop() == 0
    b = fleet.make(node_timeout="4s")
    shutil.copytree(a.data_dir, b.data_dir)
    for node in (a, b):
        node.start().wait_to_join()
    wait_until(lambda: [one["address"] for one in a.fleet()["nodes"]] == sorted([a.tcp, b.tcp]))
    assert a.fleet()["this_node"] != b.fleet()["this_node"]
    for number, (saver, other) in enumerate([(a, b), (b, a)]):
        session, tokens = str(number), tokens_for(number, 600)
        save(saver.cache(SPEC), session, tokens)
        assert restore(other.cache(SPEC), session, tokens).by_tier == {"peer": 600}


def test_the_directory_is_never_told_an_id_a_token_or_metadata(fleet, directory):
    session, metadata, told = "ann@example.com", b"her address", b""
    with directory.client.monitor() as monitor:
        a, b = fleet.start(2)
        save(a.cache(SPEC), session, TOKENS, metadata=metadata)
        assert restore(b.cache(SPEC), session, TOKENS).by_tier == {"peer": 1500}
        wait_until(
            lambda: [directory.client.zcard(k) for k in directory.client.keys("*:s:*")] == [2]
        )
        assert b.cache(SPEC).delete(session)
        assert not directory.client.keys("*:s:*")
        directory.client.echo("the end")
        while b"the end" not in told:
            told += monitor.connection.read_response()
    # MONITOR escapes what is not printable.
    told = told.decode("unicode_escape").encode("latin-1")
    assert b":s:" in told and b":p:" in told and a.tcp.encode() in told
    digest = hashlib.sha256(session.encode())
    forms = [session.encode(), base64.b64encode(session.encode()), digest.hexdigest()[:16].encode()]
    assert not [form for form in (*forms, metadata, pack_tokens(TOKENS[:4])) if form in told]


@pytest.mark.parametrize("model", [SPEC, state.RECURRENT], ids=["attention", "recurrent"])
def test_a_prompt_that_is_saved_again_after_its_delete_is_announced_again(fleet, directory, model):
    """Or a decoder whose load had taken over the hints would wait for it in vain."""
    [node] = fleet.start(1)
    cache, client, prompt = node.cache(model), directory.client, TOKENS[:256]
    for _ in range(2):
        (save if model is SPEC else state.save)(cache, None, prompt, stop="stop")
        wait_until(lambda: any(client.get(key) != b"b" for key in client.keys("kvtier1:*:p:*")))
        client.mset(dict.fromkeys(client.keys("kvtier1:*:p:*"), "b"))
        cache.save("chat", prompt)
        assert cache.delete("chat")
