"""Certificates, keys, authorities and tokens follow their files, at both ends."""

import asyncio
import contextlib
import errno
import itertools
import os
import socket
import ssl
import threading

import pytest

import kvtier
from kvtier import memfd
from kvtier.server.config.security import SecuritySettings, load_security
from kvtier.wire.address import parse_address
from kvtier.wire.security.credentials import find_credentials
from kvtier.wire.security.watched import Watched
from kvtier.wire.transports.bulk_frames import HELLO, MAGIC, OK
from tests.support.daemon import wait_until
from tests.support.kv import restore, save, tokens_for
from tests.support.raw import RawWorker, read_exactly
from tests.support.tls import Authority, NetworkDaemon, SecretVolume, context_for, free_port
from tests.support.watching import get

TOKENS = tokens_for(1, 600)
ADMIN, OLD, NEW = (f"{name}-token-0123456789abcdef" for name in ("admin", "old", "new"))
KEPT = "keeping what was last read without a mistake"


def secret_of(identity, *authorities):
    bundle = "".join(one.cert.read_text() for one in authorities)
    return {"tls.crt": identity.cert, "tls.key": identity.key, "ca.crt": bundle}


def daemon_files(volume):
    names = {"tls_cert": "tls.crt", "tls_key": "tls.key", "tls_client_ca": "ca.crt"}
    return {setting: str(volume / name) for setting, name in names.items()}


def client_files(volume):
    names = {"tls_client_cert": "tls.crt", "tls_client_key": "tls.key", "tls_ca": "ca.crt"}
    return {setting: volume / name for setting, name in names.items()}


def shown(port, context):
    context.set_alpn_protocols(["h2"])
    with (
        socket.create_connection(("127.0.0.1", port), 30) as plain,
        context.wrap_socket(plain, server_hostname="127.0.0.1") as secured,
    ):
        return secured.getpeercert()["subject"][0][0][1]


def test_every_port_takes_a_new_certificate_and_a_new_authority(tmp_path, spec):
    old, new = Authority(tmp_path, "old"), Authority(tmp_path, "new")
    volume = SecretVolume(tmp_path / "daemon", secret_of(old.issue("first"), old))
    ours = SecretVolume(tmp_path / "worker", secret_of(old.issue("worker"), old, new))
    leaver = old.issue("leaver")
    stuck = client_files(SecretVolume(tmp_path / "stuck", secret_of(leaver, old, new)))
    daemon = NetworkDaemon(disk_size=0, bulk_port=free_port(), **daemon_files(volume))
    daemon.settings["listen"] += f",127.0.0.1:{(second := free_port())}"
    ports = [parse_address(one).port for one in (daemon.tcp, daemon.http)]
    ports += [second, daemon.settings["bulk_port"]]

    def rotate(files):
        before = daemon.log.count("TLS files have changed")
        volume.update(files)
        wait_until(lambda: daemon.log.count("TLS files have changed") > before)

    with contextlib.closing(daemon), RawWorker(daemon.start().tcp, spec, **stuck) as raw:
        caches = [
            daemon.cache(spec, transport=it, **client_files(ours)) for it in ("auto", "streams")
        ]
        for cache in caches:
            save(cache, "chat", TOKENS)
        assert {shown(port, context_for(old, leaver)) for port in ports} == {"first"}
        lease, _ = raw.begin_restore("chat")
        plain = socket.create_connection(("127.0.0.1", ports[-1]), 30)
        bulk = context_for(old, leaver).wrap_socket(plain, server_hostname="127.0.0.1")
        raw.enter_context(bulk).sendall(HELLO.pack(MAGIC, lease.connection, raw.grant.bulk_key))
        assert read_exactly(bulk, 9) == MAGIC + OK

        # A renewal, and one more authority, disturb nobody.
        rotate(secret_of(new.issue("second"), old, new))
        for identity in (leaver, new.issue("newcomer")):
            assert {shown(port, context_for(new, identity)) for port in ports} == {"second"}
        assert len(raw.read(lease, [0])) == 256 * 256
        raw.release(lease)

        ours.update(secret_of(new.issue("worker"), new))
        rotate({"ca.crt": new.cert})
        assert read_exactly(bulk, 1) == b""
        with pytest.raises(kvtier.Unavailable, match="tls_client_ca sign this"):
            raw.begin_restore("chat")
        with pytest.raises((ssl.SSLError, ConnectionError)):
            get(daemon.http, "/metrics", context=context_for(new, leaver))
        before = daemon.counter("bulk_bytes")
        assert [restore(cache, "chat", TOKENS).loaded for cache in caches] == [600, 600]
        assert daemon.counter("bulk_bytes") - before == 256 * 600
        daemon.close_clients()
        assert daemon.stop() == 0


def test_a_token_is_replaced_with_no_command_and_no_restart(tmp_path, spec, monkeypatch):
    def lines(*tokens):
        return f"default admin {ADMIN}\n" + "".join(f"ann trusted {one}\n" for one in tokens)

    volume = SecretVolume(tmp_path / "secret", {"tokens": lines(OLD, NEW), "token": OLD})
    daemon = NetworkDaemon({"token": ADMIN}, disk_size=0, tokens_file=volume / "tokens")
    with contextlib.closing(daemon.start()):
        monkeypatch.setenv("KVTIER_TOKEN_PATH", str(volume / "token"))
        cache = daemon.cache(spec, address=daemon.unix, token=None)
        cache.report(slots=1)
        with cache.admit("chat", 1) as ticket:
            volume.update({"token": NEW})
            wait_until(lambda: cache._binding.link.channel.credentials.token == NEW)
            save(cache, "chat", TOKENS)
            ticket.grow(1)
            volume.update({"tokens": lines(NEW)})
            wait_until(lambda: get(daemon.http, "/status", OLD).status == 401)
            with pytest.raises(kvtier.PermissionDenied):
                daemon.cache(spec, token=OLD).lookup(TOKENS)
            with pytest.raises(kvtier.Overloaded):
                daemon.cache(spec, token=NEW).admit("other", 1, timeout=0)
        assert restore(cache, "chat", TOKENS).loaded == 600
        assert "has lost its connection" not in daemon.log


def poll(access, times=2):
    async def polls():
        for _ in range(times):
            await access._poll()

    asyncio.run(polls())


@pytest.fixture
def no_settling(monkeypatch):
    monkeypatch.setattr("kvtier.server.auth.access._SETTLE_SECONDS", 0)


def test_a_bad_tokens_file_keeps_the_last_good_one_and_says_so_once(tmp_path, caplog, no_settling):
    whole = f"default admin {ADMIN}\nann worker {OLD}\n"
    (path := tmp_path / "tokens").write_text(whole)
    access = load_security(SecuritySettings(tokens_file=str(path)), [])
    caller = access.tokens.find(OLD.encode())
    cuts = [whole[:at] for at in range(len(whole) - 1) if whole[:at].split()[-1:] != [ADMIN]]
    for text in (*cuts, "\0" * len(whole), None):
        path.unlink()
        if text is not None:
            path.write_text(text)
        poll(access)
        assert access.tokens.find(OLD.encode()) is caller and not caller.is_revoked, text
    said = [record.message for record in caplog.records if KEPT in record.message]
    assert all(one != next_one for one, next_one in itertools.pairwise(said))
    for words in ("has no tokens", "found 2", "seems cut short", "No such file"):
        assert any(words in one for one in said)
    assert OLD[:16] not in caplog.text
    path.write_text(f"default admin {ADMIN}\nann worker {NEW} # an")
    poll(access)
    assert caller.is_revoked and access.tokens.find(NEW.encode()) == caller


@pytest.mark.parametrize("end", ["daemon", "client"])
def test_bad_tls_files_keep_the_last_good_ones(authority, tmp_path, caplog, no_settling, end):
    first, second = authority.issue("first"), authority.issue("second")
    volume = SecretVolume(tmp_path / "secret", good := secret_of(first, authority))
    if end == "daemon":
        access = load_security(SecuritySettings(**daemon_files(volume)), [])

    credentials = find_credentials(**client_files(volume))

    def current():
        if end == "client":
            return credentials.tls_to_connect()
        poll(access)
        return access.tls.value

    before, pem = current(), authority.cert.read_text()
    for files, message in (
        ({"tls.key": second.key}, "is not the key of"),
        ({"tls.crt": ""}, "no readable certificate"),
        ({"tls.key": first.key.read_text()[:99]}, "no readable private key"),
        ({"tls.crt": first.cert.read_text() + pem[:300]}, "no readable certificate"),
        ({"ca.crt": pem + pem[:300]}, "no readable certificate"),
        ({"ca.crt": ""}, "no readable certificate"),
        (secret_of(authority.issue("expired", days=(-9, -1)), authority), "has expired"),
        ({"tls.crt": second.cert}, "is not the key of"),
    ):
        caplog.clear()
        volume.update(good)
        before = current()
        volume.update(files)
        assert current() is before and current() is before
        [said] = caplog.messages
        assert KEPT in said and message in said
    volume.update({"tls.key": second.key})
    assert current() is not before


def test_a_lack_of_file_descriptors_only_delays_a_change(tmp_path, monkeypatch, no_settling):
    def fail(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    old, new = Authority(tmp_path, "old"), Authority(tmp_path, "new")
    volume = SecretVolume(tmp_path / "secret", secret_of(old.issue("daemon"), old))
    access, closed = load_security(SecuritySettings(**daemon_files(volume)), []), []
    before, access.on_distrust = access.tls.value, [fail]
    volume.update({"ca.crt": new.cert})
    with monkeypatch.context() as patched:
        patched.setattr(memfd, "create", fail)
        poll(access)
    assert access.tls.value is before
    with pytest.raises(kvtier.Unavailable, match="Too many"):
        poll(access)
    access.on_distrust = [lambda: closed.append(True)]
    poll(access)
    assert access.tls.value is not before and closed == [True]


def test_a_file_that_is_still_being_written_is_left_for_later(tmp_path, monkeypatch):
    (path := tmp_path / "file").write_text("a\nb\n")
    watched = Watched([path], path.read_text)
    path.write_text("a\n")
    with monkeypatch.context() as patched:
        patched.setattr("time.sleep", lambda _: path.write_text("a\nc\n"))
        assert not watched.poll(1.0) and watched.value == "a\nb\n"
    assert watched.poll() and watched.value == "a\nc\n"
    assert not watched.poll()


def test_tokens_from_a_pipe_are_read_once(tmp_path, no_settling, caplog):
    os.mkfifo(path := tmp_path / "pipe", 0o600)
    threading.Thread(target=path.write_text, args=(f"ann worker {OLD}\n",), daemon=True).start()
    access = load_security(SecuritySettings(tokens_file=str(path)), [])
    poll(access)
    assert access.tokens.find(OLD.encode()) and not caplog.messages


def test_a_bad_token_path_is_explained_and_not_shown(tmp_path, monkeypatch):
    (tmp_path / "two").write_text(f"ann worker {OLD}\n")
    for path, message in ((OLD, "No such file"), (tmp_path / "two", "must hold one token")):
        monkeypatch.setenv("KVTIER_TOKEN_PATH", str(path))
        with pytest.raises(kvtier.InvalidArgument, match=message) as caught:
            kvtier.Client()
        assert OLD not in str(caught.value)
        assert (find_credentials(NEW).token, find_credentials("").token) == (NEW, "")
