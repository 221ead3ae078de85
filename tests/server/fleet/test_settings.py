"""Settings are checked in this process, so nothing here connects to anything."""

import subprocess
import sys

import pytest

from kvtier.core.errors import StartupError
from kvtier.remote.fleet.directory import Directory
from kvtier.remote.fleet.url import parse_url
from kvtier.server.config.settings import load_settings
from kvtier.server.fleet.joining import advertised, check_fleet

FLEET = {"directory": "redis://:sesame@127.0.0.1:1", "s3": "s3://bucket", "listen": "127.0.0.1:0"}


def settings(**flags):
    return load_settings(None, FLEET | flags)


def test_a_url_gives_its_parts_and_shows_no_credentials():
    url = parse_url("valkeys://ann:open%2Fsesame@[::1]/3?ssl_ca_certs=/a%20b.crt")
    assert (url.user, url.password, url.files) == (
        "ann",
        "open/sesame",
        {"ssl_ca_certs": "/a b.crt"},
    )
    assert (str(url), url.is_tls) == ("valkeys://[::1]:6379/3", True)
    assert "sesame" not in f"{url!r} {settings()!r} {settings().model_dump_json()}"


@pytest.mark.parametrize(
    "url",
    [
        "sesame",
        "host.invalid:6379",
        "http://:sesame@host.invalid",
        "redis://",
        "redis://sesame@host.invalid",
        "redis://ann:sesame/x@host.invalid",
        "redis://ann:12#sesame@host.invalid",
        "redis://ann:12?sesame@host.invalid",
        "redis://ann:[sesame@host.invalid",
        "redis://host.invalid:sesame",
        "redis://host.invalid:0",
        "redis://host.invalid/-1",
        "redis://sesame..invalid",
        "redis://host.invalid?password=sesame",
        "redis://host.invalid?ssl_ca_certs=sesame",
        "rediss://host.invalid?ssl_keyfile=sesame",
    ],
)
def test_a_malformed_url_is_refused_without_being_quoted(url):
    with pytest.raises(StartupError, match="--directory") as caught:
        settings(directory=url)
    assert "sesame" not in str(caught.value)


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ({"s3": None}, "needs s3"),
        ({"bulk_port": "off"}, "bulk_port"),
        (
            {"listen": "unix:///sock", "directory": "redis://host.invalid"},
            "add HOST:PORT to listen",
        ),
        ({"advertise": "0.0.0.0"}, "names no machine"),
        ({"advertise": "7000"}, "neither HOST nor"),
        ({"advertise": "http://host.invalid"}, "neither HOST nor"),
        ({"node_timeout": "0"}, "node_timeout"),
    ],
)
def test_a_node_that_could_not_work_says_what_to_change(flags, advice):
    with pytest.raises(StartupError, match=advice):
        check_fleet(settings(**flags))


def test_a_missing_tls_file_is_named(tmp_path):
    with pytest.raises(StartupError, match="ssl_ca_certs"):
        Directory(parse_url(f"rediss://host.invalid?ssl_ca_certs={tmp_path}/none"))


@pytest.mark.parametrize(
    ("advertise", "expected"),
    [
        (None, ("node.invalid:7000", "node.invalid")),
        ("pod.invalid", ("pod.invalid:7000", "pod.invalid")),
        ("pod.invalid:80", ("pod.invalid:80", "pod.invalid")),
        ("fd00::1", ("[fd00::1]:7000", "fd00::1")),
    ],
)
def test_a_node_gives_the_address_that_others_reach(advertise, expected):
    bound = ["unix:///sock", "127.0.0.1:6000", "node.invalid:7000"]
    assert advertised(settings(advertise=advertise), bound) == expected


def test_a_single_daemon_loads_neither_valkey_nor_boto3():
    code = "import sys, kvtier.server.app; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert not {"valkey", "boto3"} & set(done.stdout.split())
