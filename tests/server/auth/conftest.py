import hashlib
import secrets

import pytest

from tests.support.tls import Authority, NetworkDaemon


@pytest.fixture(scope="session")
def tokens():
    """By tenant and role. One tenant's name starts with the other's."""
    names = ("default admin", "ann worker", "ann trusted", "anna worker")
    return {name: secrets.token_urlsafe(24) for name in names}


@pytest.fixture(scope="session")
def tokens_file(tokens, tmp_path_factory):
    path = tmp_path_factory.mktemp("tokens") / "tokens"
    hashed = {"anna worker": "sha256:" + hashlib.sha256(tokens["anna worker"].encode()).hexdigest()}
    path.write_text("".join(f"{name} {token}\n" for name, token in (tokens | hashed).items()))
    return path


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls"))


def _serve(tokens, daemon):
    try:
        yield daemon.start()
        assert daemon.stop() == 0
        assert not [name for name, token in tokens.items() if token in daemon.log]
        assert "PRIVATE KEY" not in daemon.log
    finally:
        daemon.close()


@pytest.fixture(scope="module")
def guarded(tokens, tokens_file):
    """Tokens, without TLS."""
    options = {"token": tokens["default admin"]}
    yield from _serve(tokens, NetworkDaemon(options, tokens_file=tokens_file, log_level="debug"))


@pytest.fixture(scope="module")
def mutual(tokens, tokens_file, authority):
    """Tokens, and mutual TLS."""
    server, client = authority.issue("daemon", ["127.0.0.1"]), authority.issue("worker", [])
    options = {
        "token": tokens["default admin"],
        "tls_ca": authority.cert,
        "tls_client_cert": client.cert,
        "tls_client_key": client.key,
    }
    daemon = NetworkDaemon(
        options,
        tokens_file=tokens_file,
        tls_cert=server.cert,
        tls_key=server.key,
        tls_client_ca=authority.cert,
        log_level="debug",
    )
    yield from _serve(tokens, daemon)
