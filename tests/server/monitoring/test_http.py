import contextlib
import json
import re
import socket

import pytest

import kvtier
from kvtier.wire.address import parse_address
from tests.support.tls import NetworkDaemon
from tests.support.watching import get, scrape

TOKENS = {role: f"{role}-0123456789abcdef" for role in ("admin", "monitor", "trusted", "worker")}
FILES = ("/", "/page.css", "/page.js")


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    path = tmp_path_factory.mktemp("watch") / "tokens"
    path.write_text("".join(f"default {role} {token}\n" for role, token in TOKENS.items()))
    with contextlib.closing(NetworkDaemon({"token": TOKENS["admin"]}, tokens_file=path)) as daemon:
        yield daemon.start()


@pytest.mark.parametrize(
    ("path", "allowed"),
    [("/metrics", {"admin", "monitor"}), ("/page.json", {"admin"}), ("/status", {"admin"})],
)
def test_data_needs_its_role(guarded, path, allowed):
    for token in (None, "unknown-0123456789"):
        assert get(guarded.http, path, token).status == 401
    codes = {role: get(guarded.http, path, token).status for role, token in TOKENS.items()}
    assert codes == {role: 200 if role in allowed else 403 for role in TOKENS}


def connect(daemon):
    return socket.create_connection(("127.0.0.1", parse_address(daemon.http).port), 30)


@pytest.mark.parametrize(
    ("sent", "status", "header", "has_body"),
    [
        (b"GET /healthz?a=1 HTTP/1.0\n\n", 200, b"Cache-Control: no-store", True),
        (b"HEAD /healthz HTTP/1.1\r\nHost: a\r\n\r\n", 200, b"Connection: close", False),
        (b"HEAD /status HTTP/1.0\r\n\r\n", 401, b"WWW-Authenticate: Bearer", False),
        (b"PUT / HTTP/1.0\r\nContent-Length: 9\r\n\r\n", 405, b"Allow: GET, HEAD", True),
        (b"CONNECT a:1 HTTP/1.1\r\nHost: a\r\n\r\n", 404, b"nosniff", True),
        (b"GET /\xff HTTP/1.0\r\n\r\n", 400, b"nosniff", True),
        (b"HEAD / HTTP/1.1\r\n\r\n", 400, b"nosniff", True),
    ],
)
def test_each_request_gets_one_answer_and_then_the_end(guarded, sent, status, header, has_body):
    with connect(guarded) as peer, peer.makefile("rb") as answer:
        peer.sendall(sent[:7])
        peer.sendall(sent[7:])
        head, _, body = answer.read().partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 %d " % status) and header in head
    assert bool(body) == has_body


def test_idle_sockets_make_way_for_a_request(guarded):
    with contextlib.ExitStack() as cleanup:
        oldest, *_ = [cleanup.enter_context(connect(guarded)) for _ in range(128)]
        assert get(guarded.http, "/healthz").status == 200
        oldest.settimeout(5)
        assert oldest.recv(1) == b""


def test_a_monitor_can_make_no_call_and_its_refusal_is_counted(guarded, spec):
    with pytest.raises(kvtier.PermissionDenied, match="monitor"):
        guarded.cache(spec, token=TOKENS["monitor"]).history("any")
    done = guarded.admin("--token", TOKENS["monitor"], "top")
    assert (done.returncode, done.stdout) == (1, "")
    assert scrape(guarded)["calls_total PERMISSION_DENIED Watch/GetOverview"] == 1


@pytest.mark.parametrize("path", FILES)
def test_the_page_is_the_same_for_all_and_names_no_other_host(guarded, watched, path):
    answer = get(guarded.http, path)
    assert (answer.status, answer.text) == (200, get(watched.http, path).text)
    assert set(re.findall(r"\w+://[^\"\s]*", answer.text)) <= {"http://www.w3.org/2000/svg"}
    assert answer.headers["Content-Security-Policy"].startswith("default-src 'none'")


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:80", 200),
        ("LOCALHOST", 200),
        ("[::1]:80", 200),
        ("127.0.0.1", 200),
        ("site.example:80", 403),
        ("127.0.0.1.example", 403),
        ("a:b:c", 403),
        ("", 403),
    ],
)
def test_without_tokens_a_foreign_name_gets_no_data(watched, guarded, host, status):
    answer = get(watched.http, "/page.json", Host=host)
    assert answer.status == status
    assert "tokens_file" in answer.text if status == 403 else json.loads(answer.text)["panels"]
    assert get(watched.http, "/healthz", Host=host).status == 200
    assert get(guarded.http, "/page.json", TOKENS["admin"], Host=host).status == 200
