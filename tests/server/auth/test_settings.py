"""Token files, addresses, and the guard on listening beyond loopback. Nothing here binds there."""

import contextlib
import hashlib
import socket

import pytest
from typer.testing import CliRunner

import kvtier
from kvtier.cli.serve import app
from kvtier.core.errors import StartupError
from kvtier.server.auth.tokens import ANYONE, Caller, Role, Tokens
from kvtier.server.config.security import (
    SecuritySettings,
    check_exposure,
    load_security,
    parse_addresses,
)
from kvtier.server.config.settings import load_settings
from kvtier.wire.address import parse_address
from tests.support.tls import NetworkDaemon
from tests.support.tokens import read_tokens

SECRET = "s3cret-0123456789abcdef"
HASH = hashlib.sha256(SECRET.encode()).hexdigest()


def read(tmp_path, data):
    path = tmp_path / "tokens"
    path.write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_tokens(str(path))


@pytest.mark.parametrize(
    "data",
    [
        f"zoë trusted {SECRET}",
        f"# Who may call\n\n  zoë\tTrusted   {SECRET}  # since May\n",
        f"zoë trusted sha256:{HASH}\n",
        f"zoë trusted SHA256:{HASH.upper()}\r",
        f'\ufefftenant,role,token\r\n"zoë","trusted","{SECRET}"\r\n,,\r\n',
        f"zoë;trusted;{SECRET}\n",
        f"zoë trusted {SECRET}\r\n".encode("utf-16"),
        f"zoë trusted {SECRET}\r\n".encode("utf-16-le"),
        f"zoë trusted {SECRET}\r\n".encode("utf-32"),
    ],
)
def test_a_token_file_is_read_however_it_was_saved(tmp_path, data):
    tokens = read(tmp_path, data)
    assert tokens.authenticate(f"bearer {SECRET}") == Caller("zoë", Role.TRUSTED)
    for wrong in ("", SECRET[:-1], SECRET.upper(), HASH, f"sha256:{HASH}"):
        assert tokens.find(wrong.encode()) is None


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("# nothing yet\n", "has no tokens"),
        (f"\n{SECRET}", "line 2: expected the 3 fields .* found 1"),
        (f"two words worker {SECRET}", "found 4"),
        (f"acme {SECRET} worker", "second field must be the role"),
        (f"{SECRET} worker acme", "third field must be the token: at least 16"),
        (f"acme worker {SECRET}é", "third field"),
        (f"acme worker {SECRET * 30}", "at most 512"),
        (f"{'é' * 33} worker {SECRET}", "1 to 64 bytes"),
        (f"ab\0c worker {SECRET}", "all printable"),
        (f'"" worker {SECRET}', "1 to 64 bytes"),
        (f"acme worker sha256:{HASH[1:]}", "64 hex digits"),
        (f"acme admin sha256:{hashlib.sha256().hexdigest()}", "an empty token"),
        (f"a worker {SECRET}\nb admin sha256:{HASH}", "line 2: its token is also on line 1"),
        (f"zoë worker {SECRET}".encode("latin-1"), "not UTF-8"),
        (f"zoë worker {SECRET}".encode("utf-16")[:-1], "not UTF-8"),
    ],
)
def test_a_bad_token_file_is_explained_and_not_quoted(tmp_path, data, message):
    with pytest.raises(StartupError, match=message) as caught:
        read(tmp_path, data)
    assert SECRET not in str(caught.value) and HASH[1:] not in str(caught.value)


def test_a_token_in_the_wrong_place_is_not_echoed(tmp_path):
    with pytest.raises(StartupError, match=r"tokens_file \(.*absent\): No such file"):
        read_tokens(str(tmp_path / "absent"))
    for misplaced in (SECRET, f"acme worker {SECRET}.x"):
        with pytest.raises(StartupError, match="expected the path") as caught:
            read_tokens(misplaced)
        assert SECRET not in str(caught.value)
    for token in (f"Bearer {SECRET}", f"{SECRET}\nx", SECRET.encode()):
        with pytest.raises(kvtier.InvalidArgument, match="token must be") as caught:
            kvtier.Client(token=token)
        assert SECRET not in str(caught.value)


def test_without_tokens_everyone_is_the_default_admin():
    assert Tokens(None).authenticate("") == Tokens(None).authenticate("Bearer x") == ANYONE
    assert Caller("default", Role.ADMIN) == ANYONE


TLS = {"tls_cert": "c", "tls_key": "k"}


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "0", "192.0.2.1", "[::ffff:192.0.2.1]"])
@pytest.mark.parametrize(
    ("keys", "flag"),
    [
        ({}, "--allow-unauthenticated"),
        (TLS, "--allow-unauthenticated"),
        ({"allow_plaintext_tokens": True}, "--allow-unauthenticated"),
        ({"tokens_file": "t"}, "--allow-plaintext-tokens"),
        ({"tokens_file": "t", "allow_unauthenticated": True}, "--allow-plaintext-tokens"),
        ({"allow_unauthenticated": True}, None),
        ({"tokens_file": "t", "allow_plaintext_tokens": True}, None),
        (TLS | {"tokens_file": "t"}, None),
        (TLS | {"tls_client_ca": "a"}, None),
    ],
)
def test_beyond_loopback_takes_auth_or_a_flag(host, keys, flag):
    with pytest.raises(StartupError, match=flag) if flag else contextlib.nullcontext():
        check_exposure(SecuritySettings(**keys), parse_address(f"{host}:7000"), "listen")


def test_the_guard_covers_each_address_and_http():
    near = parse_addresses("unix:///run/kv,127.0.0.1:1,127.8.8.8:1,[::1]:1,localhost:1")
    assert not load_security(SecuritySettings(http="127.0.0.1:2"), near).tokens.are_required
    with pytest.raises(StartupError, match=r"listen is 0\.0\.0\.0:1,"):
        load_security(SecuritySettings(), [*near, parse_address("0.0.0.0:1")])
    with pytest.raises(StartupError, match=r"http is 0\.0\.0\.0:2,"):
        load_security(SecuritySettings(http="0.0.0.0:2"), near)


def test_the_daemon_refuses_before_it_touches_anything():
    # An address set aside for documentation: no host has it, so not even a broken guard binds it.
    with contextlib.closing(NetworkDaemon(listen="192.0.2.1:7000")) as daemon:
        assert daemon.spawn().process.wait(60) == 1
        assert "--allow-unauthenticated" in daemon.log
        assert not daemon.data_dir.exists()


@pytest.mark.parametrize("setting", ["http", "bulk_port"])
def test_a_port_that_is_taken_names_its_setting(setting):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        value = f"127.0.0.1:{port}" if setting == "http" else port
        with contextlib.closing(NetworkDaemon(**{setting: value}, disk_size=0)) as daemon:
            assert daemon.spawn().process.wait(60) == 1
            assert f"change {setting}" in daemon.log


def test_a_flag_that_is_not_given_leaves_the_setting_alone(monkeypatch):
    served = []

    async def serve(settings, _):
        served.append((settings.allow_unauthenticated, settings.allow_plaintext_tokens))

    monkeypatch.setattr("kvtier.server.app.serve", serve)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    for flags, env in (
        ([], {}),
        (["--allow-unauthenticated"], {}),
        ([], {"KVTIER_ALLOW_PLAINTEXT_TOKENS": "true"}),
    ):
        assert CliRunner().invoke(app, ["serve", *flags], env=env).exit_code == 0
    assert served == [(False, False), (True, False), (False, True)]


def test_listen_takes_a_list(tmp_path):
    assert list(map(str, parse_addresses("unix:///a,b/sock, [::1]:7,unix:///c,[::1]:7"))) == [
        "unix:///a,b/sock",
        "[::1]:7",
        "unix:///c",
    ]
    (config := tmp_path / "c.toml").write_text('listen = ["unix:///a", "h:1"]\nbulk-port = "off"')
    settings = load_settings(config, {})
    assert (settings.listen, settings.bulk_port) == ("unix:///a,h:1", None)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("listen", "127.0.0.1:1,"),
        ("listen", "127.0.0.1:1,7000"),
        ("http", "9090"),
        ("http", "unix:///a"),
        ("bulk_port", "65536"),
        ("lease_timeout", "0"),
    ],
)
def test_a_bad_setting_is_named(key, value):
    with pytest.raises(StartupError, match=f"^{key}"):
        load_settings(None, {key: value})
