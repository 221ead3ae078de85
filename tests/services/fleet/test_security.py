"""TLS and passwords, toward the directory and between nodes."""

import secrets
import socket
from contextlib import closing

import pytest
from kvtier_bench.network.switch import is_isolated

from kvtier.remote.fleet.secret import agree_on_secret
from kvtier.remote.peers import protocol
from kvtier.tiers.bucket import Bucket
from kvtier.wire.transports import bulk_frames
from kvtier.wire.v1.nodes_pb2 import MemberRecord
from tests.support.daemon import wait_until
from tests.support.fleet import PASSWORD, QUOTED_PASSWORD, Fleet, Valkey
from tests.support.kv import SPEC, restore, save, tokens_for
from tests.support.raw import read_exactly
from tests.support.tls import Authority, SecretVolume, context_for

TOKENS = tokens_for(1, 1500)


def refusal(node):
    assert node.spawn().process.wait(60) == 1
    return node.log


def test_a_fleet_with_tls_and_tokens_everywhere(endpoint, tmp_path):
    authority, other = Authority(tmp_path), Authority(tmp_path, "other")
    server, client = authority.issue("valkey", ["127.0.0.1"]), authority.issue("client", [])
    tokens = {name: secrets.token_urlsafe(24) for name in ("default admin", "ann worker")}
    (tmp_path / "tokens").write_text("".join(f"{who} {token}\n" for who, token in tokens.items()))
    files = {"ssl_ca_certs": authority.cert, "ssl_certfile": client.cert, "ssl_keyfile": client.key}
    directory = Valkey(
        *("--tls-cert-file", server.cert, "--tls-key-file", server.key),
        *("--tls-ca-cert-file", authority.cert),
        port_option="--tls-port",
        ssl=True,
        **{name: str(path) for name, path in files.items()},
    )
    query = "&".join(f"{name}={path}" for name, path in files.items())
    url = f"rediss://kvtier:{QUOTED_PASSWORD}@127.0.0.1:{directory.port}/2?{query}"
    with directory, Fleet(endpoint, url) as fleet:
        # The rights that docs/fleet.md names.
        rights = "~kvtier1:* +time +select +set +mget +del +expire +@sortedset"
        directory.client.execute_command(f"ACL SETUSER kvtier on >{PASSWORD} {rights}")
        nodes = []
        for name in ("a", "b"):
            # Nodes know each other's certificates from the directory, so these name no host.
            own = authority.issue(name, [])
            settings = {"tls_cert": own.cert, "tls_key": own.key, "tls_client_ca": authority.cert}
            options = {"token": tokens["default admin"]}
            nodes += fleet.start(options=options, tokens_file=tmp_path / "tokens", **settings)
        ann = [node.client(token=tokens["ann worker"]) for node in nodes]
        save(ann[0].cache(SPEC), "chat", TOKENS)
        assert [one.tokens for one in ann[1].locate("chat")] == [1500, 0]
        assert [one.tokens for one in nodes[1].client().locate("chat")] == [0, 0]
        assert nodes[1].cache(SPEC).lookup(TOKENS, session_id="chat") == 0
        assert restore(ann[1].cache(SPEC), "chat", TOKENS).by_tier == {"peer": 1500}
        assert ann[1].cache(SPEC).delete("chat")
        assert "going on without" not in nodes[0].log + nodes[1].log
        assert nodes[0].stop() == 0
        assert len(nodes[1].fleet()["nodes"]) == 1

        untrusted = url.replace(f"={authority.cert}", f"={other.cert}")
        assert "ssl_ca_certs" in refusal(fleet.make(directory=untrusted))
        misnamed = url.replace("127.0.0.1", "localhost")
        assert "names its host" in refusal(fleet.make(directory=misnamed))


def test_nodes_lend_kv_while_their_certificates_are_replaced(fleet, tmp_path):
    old, new = Authority(tmp_path, "old"), Authority(tmp_path, "new")

    def secret(authority, name):
        own = authority.issue(name, [])
        return {"crt": own.cert, "key": own.key, "ca": authority.cert}

    volumes = [SecretVolume(tmp_path / name, secret(old, name)) for name in "ab"]
    # With so few heartbeats, the directory names the old certificates throughout.
    a, b = (
        fleet.start(
            tls_cert=it / "crt", tls_key=it / "key", tls_client_ca=it / "ca", node_timeout=600
        )[0]
        for it in volumes
    )
    save(a.cache(SPEC), "before", TOKENS)
    assert restore(b.cache(SPEC), "before", TOKENS).by_tier == {"peer": 1500}
    for volume, name in zip(volumes, "ab", strict=True):
        volume.update(secret(new, name))
    wait_until(lambda: all("TLS files have changed" in node.log for node in (a, b)))
    for seed, (lender, borrower) in enumerate([(a, b), (b, a)], start=2):
        save(lender.cache(SPEC), f"after {seed}", tokens := tokens_for(seed, 1500))
        assert restore(borrower.cache(SPEC), f"after {seed}", tokens).by_tier == {"peer": 1500}
    assert "on its bulk socket" not in a.log + b.log


def test_a_proof_holds_only_for_the_certificate_that_the_node_shows(fleet, directory, tmp_path):
    authority = Authority(tmp_path)
    own = authority.issue("node")
    fleet.start(tls_cert=own.cert, tls_key=own.key)
    (key,) = directory.client.keys("*:node:*")
    member = MemberRecord.FromString(directory.client.get(key)[32:])
    with closing(Bucket(fleet.settings["s3"], fleet.settings["s3_endpoint"])) as bucket:
        secret = agree_on_secret(bucket)
    for seen, is_taken in ((member.certificate, True), (bytes(32), False)):
        plain = socket.create_connection((member.bulk_host, member.bulk_port), 20)
        with context_for(authority).wrap_socket(plain, server_hostname="127.0.0.1") as connected:
            hello = bulk_frames.HELLO.pack(
                bulk_frames.NODE_MAGIC, int(member.node.id, 16), bytes(32)
            )
            connected.sendall(hello)
            nonce = read_exactly(connected, len(bulk_frames.MAGIC) + protocol.NONCE_BYTES)[8:]
            ours, its = protocol.proofs(secret, member.node.id, bytes(32), nonce, seen)
            connected.sendall(ours)
            assert read_exactly(connected, len(its)) == (its if is_taken else b"")


@pytest.mark.parametrize("password", [":wrong-sesame@", ""])
def test_a_wrong_password_stops_the_daemon_and_is_not_shown(fleet, directory, password):
    url = f"redis://{password}127.0.0.1:{directory.port}"
    assert "check its user, password" in refusal(fleet.make(directory=url))


def test_a_node_answers_no_question_before_the_proof_of_the_secret(fleet, directory):
    (node,) = fleet.start()
    (key,) = directory.client.keys("*:node:*")
    member = MemberRecord.FromString(directory.client.get(key)[32:])
    with socket.create_connection((member.bulk_host, member.bulk_port), 20) as connected:
        stream = connected.makefile("rb")
        assert stream.read(len(bulk_frames.MAGIC)) == bulk_frames.MAGIC
        connected.sendall(
            bulk_frames.HELLO.pack(bulk_frames.NODE_MAGIC, int(member.node.id, 16), bytes(32))
        )
        assert len(stream.read(protocol.NONCE_BYTES)) == protocol.NONCE_BYTES
        connected.sendall(bytes(32))
        assert stream.read() == b""
    node.assert_sound()


@pytest.mark.skipif(is_isolated(), reason="each node has a host of its own")
def test_daemons_on_unix_sockets_form_a_fleet_on_one_machine(fleet):
    a, b = (fleet.make() for _ in range(2))
    for node in (a, b):
        node.start(listen=node.unix).wait_to_join()
    save(a.cache(SPEC), "chat", TOKENS)
    assert b.client().locate("chat")[0].address == a.unix
    assert restore(b.cache(SPEC), "chat", TOKENS).by_tier == {"peer": 1500}
