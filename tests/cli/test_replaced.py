"""An admin recovers a history that a save has replaced, until the session is deleted."""

import base64
import dataclasses
import json
import re
import time

import pytest

import kvtier
from kvtier.cli.backup.jsonl import write_backup
from kvtier.wire.v1.backup_pb2 import StoredHistory
from tests.support.kv import SPEC, restore, save, tokens_for

MINE, THEIRS = tokens_for(1, 600), tokens_for(1, 10) + tokens_for(2, 290)
EXTRAS = {"metadata": b"mine", "media": [(20, 30, b"cat")]}


def versions(admin, session):
    return [one["version"] for one in admin.json("replaced", session)["histories"]]


def test_a_stranger_replaces_my_session_and_an_admin_recovers_it(daemon, admin_of, cache, session):
    admin, stranger = admin_of(daemon), daemon.cache(cache.spec)
    save(cache, session, MINE[:300], **EXTRAS)
    save(cache, session, MINE, **EXTRAS)
    mine = cache.session(session)
    assert "keeps no replaced history" in admin.text("replaced", session)
    save(stranger, session, THEIRS, replace=True, metadata=b"theirs")
    stranger.save(session, [*THEIRS, 1])

    assert admin.json("show", session)["replaced"] == 1
    assert "replaced 1; `replaced ID` lists them" in admin.text("show", session)
    (kept,) = admin.json("replaced", session)["histories"]
    assert (kept["version"], kept["tokens"], kept["lost_tokens"]) == (2, 600, 590)
    assert kept["expires_at"] == pytest.approx(time.time() + 7 * 86400, abs=600)
    assert re.search(r"\n 2 600 590 .* ago ", admin.text("replaced", session))
    row = json.loads(admin.text("replaced", session, "2"))
    assert (row["tokens"], base64.b64decode(row["metadata"])) == (MINE, b"mine")

    done = admin.text("recover", session, "2")
    assert done.endswith("as version 5.\nTo undo that, recover version 4.\n")
    assert cache.session(session) == dataclasses.replace(mine, version=5)
    assert "already has that history" in admin.text("recover", session, "2")
    # The stranger's KV holds the ten tokens that both began with, and `restore` checks each byte.
    assert restore(cache, session, MINE).ready == 10

    assert admin.json("recover", session, "4")["previous_version"] == 5
    info = cache.session(session)
    assert (info.tokens, info.metadata, info.media) == ([*THEIRS, 1], b"theirs", [])
    assert versions(admin, session) == [5, 4, 2]


@pytest.mark.parametrize("how", ["the owner", "an id", "a prefix"])
def test_after_a_delete_nobody_can(daemon, admin_of, cache, session, how):
    admin = admin_of(daemon)
    cache.save(session, MINE)
    cache.save(session, THEIRS, replace=True)
    assert versions(admin, session) == [1]
    if how == "the owner":
        cache.delete(session)
    else:
        admin.text("delete", *["--yes", "--prefix"] * (how == "a prefix"), session)
    for command in (["replaced"], ["replaced", "1"], ["recover", "1"]):
        assert "no history is stored" in admin(command[0], session, *command[1:]).code
    with pytest.raises(kvtier.SessionNotFound):
        cache.history(session)

    cache.save(session, [1])
    assert versions(admin, session) == []
    assert "version 1" in admin("recover", session, "1").code
    assert cache.history(session) == [1]


def test_it_outlasts_a_crash_and_stays_in_its_tenant(make_daemon, admin_of):
    daemon = make_daemon().start()
    admin, cache = admin_of(daemon), daemon.cache(SPEC)
    cache.save("chat", MINE)
    cache.save("chat", THEIRS, replace=True)
    daemon.kill()
    daemon.start()
    assert "no history is stored" in admin("--tenant", "other", "recover", "chat", "1").code
    admin.text("recover", "chat", "1")
    assert daemon.cache(SPEC).history("chat") == MINE
    daemon.assert_sound()


@pytest.mark.parametrize("length", [3, 5, 7])
def test_what_an_import_overwrites_can_be_recovered(
    daemon, admin_of, cache, session, tmp_path, length
):
    admin, row = admin_of(daemon), {"tenant": "default", "tokenizer": cache.spec.name, "version": 1}
    write_backup(tmp_path / "backup", [StoredHistory(id=session, ids=bytes(4 * length), **row)])
    cache.save(session, [0] * 5, metadata=b"newer")
    before = cache.session(session)
    admin.text("import", tmp_path / "backup", "--replace")
    assert cache.history(session) == [0] * length
    admin.text("recover", session, "1")
    assert cache.session(session) == dataclasses.replace(before, version=3)


def test_a_recovery_that_only_extends_can_be_undone_too(daemon, admin_of, cache, session):
    admin = admin_of(daemon)
    cache.save(session, MINE, metadata=b"mine")
    cache.save(session, MINE[:5], metadata=b"theirs", replace=True)
    assert "To undo that, recover version 2" in admin.text("recover", session, "1")
    admin.text("recover", session, "2")
    info = cache.session(session)
    assert (info.tokens, info.metadata) == (MINE[:5], b"theirs")
