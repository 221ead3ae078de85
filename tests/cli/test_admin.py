"""kvtier-admin's commands that look at the store, and those for one session."""

import dataclasses
import json
import re
import time

import pytest

import kvtier
from tests.support.admin import Admin
from tests.support.damage import flip_chunk
from tests.support.kv import SPEC, restore, save, tokens_for

TOKENS = tokens_for(1, 600)


@pytest.fixture
def admin(daemon, monkeypatch, capsys):
    return Admin(daemon.address, monkeypatch, capsys)


def test_the_installed_command_exits_0_only_while_a_daemon_serves(daemon, make_daemon):
    assert daemon.admin_json("status")["pid"] == daemon.process.pid
    absent = make_daemon()
    done = absent.admin("status", "--json")
    assert (done.returncode, done.stdout) == (1, "")
    assert absent.address in done.stderr and "kvtier serve" in done.stderr
    assert "Traceback" not in done.stderr


def test_status(admin, cache, session):
    save(cache, session, TOKENS)
    status = admin.json("status")
    assert status["leases"] == 0
    assert status["tiers"]["host"]["capacity_bytes"] == 128 * 2**20
    assert status["tiers"]["host"]["used_bytes"] >= 600 * 256
    assert 0 <= status["tiers"]["disk"]["used_bytes"] < status["tiers"]["disk"]["capacity_bytes"]
    assert json.loads(admin("--json", "status").output).keys() == status.keys()
    assert re.search(r"host .* 128 MiB.*\n disk .*history", admin.text("status"), re.DOTALL)


def test_sessions_are_paged_in_the_order_of_their_ids(admin, cache, session):
    names = [f"{session}/{number:02}" for number in range(7)]
    names += [f"{session}/{'x' * 500}{number}" for number in range(3)]
    for name in (*reversed(names), session + "0", session):
        cache.save(name, [1, 2, 3])
    pages, token = [], ""
    for _ in range(5):
        page = admin.json("sessions", "--prefix", session + "/", "--limit=2", "--page-token", token)
        pages += [one["id"] for one in page["sessions"]]
        token = page["next_page_token"]
    assert (pages[:7], sorted(pages), token) == (names[:7], names, "")
    assert admin.ids("--prefix", names[-1]) == [names[-1]]

    table = admin.text("sessions", "--prefix", session + "/", "--limit=2")
    assert f"{names[1]} 1 3 " in table and names[2] not in table
    assert names[2] in admin.text("sessions", "--limit=1", *table.split()[-2:])


def test_sessions_are_filtered_by_model_and_idleness(admin, daemon, cache, session):
    other = daemon.cache(dataclasses.replace(cache.spec, name=session + "model"))
    save(cache, session + "a", TOKENS)
    save(other, session + "b", TOKENS)
    assert admin.ids("--model", cache.spec.name) == [session + "a"]
    assert admin.ids("--model", other.spec.name) == [session + "b"]
    assert admin.ids("--model", "no such model") == []
    assert admin.ids("--prefix", session, "--idle", "1h") == []
    time.sleep(0.05)
    assert admin.ids("--prefix", session, "--idle", "20ms") == [session + "a", session + "b"]


def test_show_and_move(admin, cache, session):
    save(cache, session, TOKENS, metadata=b"12345", media=[(1, 2, "cat")])
    shown = admin.json("show", session)
    assert (shown["session"]["version"], shown["session"]["tokens"]) == (1, 600)
    assert (shown["media"], shown["metadata_bytes"]) == (1, 5)
    assert (shown["kv"][0]["tokens"], shown["kv"][0]["size_bytes"]) == (600, 600 * 256)

    assert admin.json("move", session, "disk")["kv"][0]["tiers"] == {"disk": 600}
    assert "0 600 150 KiB disk 600" in admin.text("show", session)
    assert "host 600" in admin.text("move", session, "host")
    assert restore(cache, session, TOKENS).by_tier == {"host": 600}
    assert re.search("'tape'.*host, disk", admin("move", session, "tape").code)


def test_drop_and_delete(admin, cache, session):
    for run in (admin.text, admin.json):
        save(cache, session, TOKENS)
        assert run("drop", session)
        assert restore(cache, session, TOKENS).ready == 0
        assert "No KV is stored" in admin.text("show", session)
        assert run("delete", session)
        with pytest.raises(kvtier.SessionNotFound):
            cache.history(session)


def test_invalidate(admin, daemon, spec, session):
    assert "spelled right" in admin.text("invalidate", spec.name)
    save(daemon.cache(spec), session, TOKENS)
    assert admin.json("invalidate", spec.name).items() >= {"chunks": 3, "known": True}.items()
    cache = daemon.cache(spec)
    assert restore(cache, session, TOKENS).ready == 0
    save(cache, session, TOKENS)
    assert admin.text("invalidate", spec.name).endswith("dropped 3 chunks.\n")


def test_flush_verify_and_a_move_that_does_not_fit(make_daemon, monkeypatch, capsys):
    daemon = make_daemon(host_memory="1MiB", write_delay="1h").start()
    admin, cache = Admin(daemon.address, monkeypatch, capsys), daemon.cache(SPEC)
    save(cache, "chat", TOKENS)
    assert admin.json("status")["tiers"]["disk"]["pending_writes"] == 3
    assert admin.json("flush") == {}
    assert admin.json("show", "chat")["kv"][0]["tiers"] == {"host": 600, "disk": 600}
    assert "done" in admin.text("flush")
    assert "1 histories and 3 chunks: no problems" in admin.text("verify")

    flip_chunk(daemon, TOKENS, 2)
    code, output = admin("verify", "--json")
    assert (code, json.loads(output)["problem_count"]) == (1, 1)
    flip_chunk(daemon, TOKENS, 1)
    code, output = admin("verify")
    assert code == 1 and "in the disk tier is damaged" in output
    assert admin.json("verify")["problems"] == []

    long = tokens_for(2, 10_000)
    save(cache, "long", long)
    assert "no room" in admin("move", "long", "host").code
    assert restore(cache, "long", long).ready == len(long)


@pytest.mark.parametrize("command", [["show"], ["drop"], ["delete"], ["move", "disk"]])
def test_an_unknown_session_is_a_failure_that_names_it(admin, command):
    code, output = admin(command[0], "nobody", *command[1:], "--json")
    assert "no history is stored for session 'nobody'" in code
    assert output == ""


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["sessions", "--page-token", "zz"], "page token"),
        (["show", ""], "session id"),
        (["show", "\udcff"], "session id"),
        (["invalidate", ""], "model"),
    ],
)
def test_a_bad_value_is_named(admin, arguments, named):
    assert named in admin(*arguments).code


@pytest.mark.parametrize(
    "arguments",
    [
        ["explode"],
        ["show"],
        ["sessions", "--limit", "0"],
        ["sessions", "--idle", "soon"],
        ["--timeout", "-1", "status"],
        ["simulate", "trace", "--disk-size", "lots"],
    ],
)
def test_wrong_usage_exits_2(admin, arguments):
    assert admin(*arguments).code == 2


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("-x", "-x"),
        ("[bold]x[/]:smile:", "[bold]x[/]:smile:"),
        ("\x1b[2Jx\ny\0", r"\x1b[2Jx\ny\x00"),
        ("\u202ex", r"\u202ex"),
        ("../\u4f1a\u8bdd\U0001f600", "../\u4f1a\u8bdd\U0001f600"),
        pytest.param("y" * 1024, "y" * 1024, id="long"),
    ],
)
def test_an_odd_id_is_shown_whole_and_can_not_steer_the_terminal(admin, cache, name, shown):
    save(cache, name, TOKENS)
    assert admin.ids("--model", cache.spec.name) == [name]
    for table in (
        admin.text("sessions", "--model", cache.spec.name),
        admin.text("show", "--", name),
    ):
        assert shown in table
        assert table.replace("\n", "").isprintable()
    assert admin.text("delete", "--", name).rstrip().isprintable()
