"""A soak with every fault, and soaks of daemons that are known to be faulty."""

import pytest

from tests.support.soak import assert_caught, assert_clean, soak

pytestmark = pytest.mark.timeout(900)


def test_a_minute_of_every_fault(tmp_path):
    done, report = soak(tmp_path, "--duration", "1m", "--kills", 10, "--seed", 1)
    assert_clean(tmp_path, done, report)
    assert report["transport_tokens"].keys() == {"local", "bulk", "streams"}
    assert report["kills"]["workers"] >= 10
    assert report["snapshots_loaded"] > 0


@pytest.mark.parametrize(
    ("planted", "duration", "only", "kind", "words"),
    [
        ("wrong_byte", "5m", "stop-worker", "wrong byte", "is wrong in"),
        ("lost_history", "1m", "kill-daemon", "lost history", "talk-"),
        ("wrong_answer", "5m", "stop-worker", "wrong answer", "in a drop of .*planted"),
        ("hang", "5m", "stop-worker", "hang", "the daemon's status"),
        ("crash", "5m", "stop-worker", "crash", "exited by itself, with 3"),
        ("missing_tier", "2s", "stop-worker", "untested", "no hit came by disk"),
        ("leaked_memory", "24s", "stop-worker", "leak", "daemon grew in memory_bytes"),
        ("leaked_descriptors", "24s", "stop-worker", "leak", "daemon grew in descriptors"),
    ],
)
def test_a_faulty_daemon_is_caught(tmp_path, planted, duration, only, kind, words):
    arguments = ["--duration", duration, "--only", only, "--workers", 3, "--seed", 1]
    assert_caught(*soak(tmp_path, *arguments, planted=planted), kind, words)
