"""Sessions' keys: destroyed after a delete and no sooner, and damaged one at a time."""

import contextlib
import os
import random
import resource
import shutil

import psutil
import pytest

from kvtier.core.errors import Damaged, StartupError, Unavailable
from kvtier.core.prompt import Prompt
from kvtier.history import records
from kvtier.history.database import Database, Put
from kvtier.history.session import History, Session
from tests.support.format_1 import found_in


def history(name):
    return History(1, "tokenizer", Prompt(random.Random(name).randbytes(6000)), name.encode())


def creation(name):
    session = Session("default", name)
    return records.changes(session, history(name), session.replica)


def deletion(name):
    return records.deletion(Session("default", name).key)


def readable(database, names):
    found = []
    for name in names:
        with contextlib.suppress(Damaged):
            if (stored := records.read_session(database, "default", name).history).version:
                assert stored == history(name)
                found.append(name)
    return found


def keys_in(folder):
    data = (folder / "keys").read_bytes()
    return {data[at : at + 32] for at in range(0, len(data), 32)}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "sessions"


@pytest.fixture
def reopen(folder):
    opened = []

    def reopen():
        if opened:
            opened.pop().close()
        opened.append(Database(folder))
        return opened[0]

    yield reopen
    for database in opened:
        database.close()


def test_a_delete_overwrites_one_key_and_a_save_none(folder, reopen):
    database = reopen()
    database.destroy_keys()
    before = keys_in(folder)
    for name in "abc":
        database.apply(creation(name))
    assert keys_in(folder) == before
    database.apply(deletion("b"))
    database.destroy_keys()
    (destroyed,) = before - keys_in(folder)
    assert found_in(folder, destroyed) == []
    assert readable(reopen(), "abc") == ["a", "c"]


def test_a_key_outlasts_the_snapshots_that_may_need_it(reopen):
    database = reopen()
    database.apply(creation("a"))
    with database.snapshot() as snapshot:
        database.apply(deletion("a"))
        database.destroy_keys()
        assert records.session_in(snapshot, "default", "a").history == history("a")
    assert database.has_spent_keys
    database.destroy_keys()
    assert not database.has_spent_keys


def test_a_commit_that_fails_changes_nothing_and_gives_up_its_keys(folder, reopen):
    database = reopen()
    database.apply(creation("a"))
    before = keys_in(folder)
    with pytest.raises(Unavailable):
        database.apply([*deletion("a"), *creation("b"), Put("state", bytes(1000), b"")])
    database.destroy_keys()
    assert len(before - keys_in(folder)) == 1
    assert database.names(b"", 9) == [b"default\0a"]
    assert readable(reopen(), "ab") == ["a"]


def test_sessions_come_and_go_in_order_and_reuse_their_slots(folder, reopen):
    rng, database, stored = random.Random(0), reopen(), set()
    names = [f"{rng.random()}" for _ in range(1500)]
    for step in range(12):
        changes = []
        for name in rng.choices(names, k=700):
            is_deleted = rng.random() < 0.2
            changes += deletion(name) if is_deleted else creation(name)
            stored.discard(name) if is_deleted else stored.add(name)
        database.apply(changes)
        database = reopen() if step % 5 == 4 else database
        first = rng.choice(names) if step % 2 else ""
        listed = records.scan_records(database, b"default\0" + first.encode())
        assert [record.id for _, record in listed] == sorted(n for n in stored if n >= first)
    assert len(stored) > 1024 and len(keys_in(folder)) == 2048
    assert set(readable(reopen(), names)) == stored


@pytest.mark.parametrize("damage", ["flip", "truncate"])
def test_damage_to_the_key_file_costs_the_sessions_that_it_touches(folder, reopen, damage):
    names = list("abcde")
    reopen().apply([change for name in names for change in creation(name)])
    reopen().close()
    whole = (folder / "keys").read_bytes()
    cut = 3 * 32 + 5
    flipped = whole[:cut] + bytes([whole[cut] ^ 1]) + whole[cut + 1 :]
    (folder / "keys").write_bytes(flipped if damage == "flip" else whole[:cut])
    lost = ["d"] if damage == "flip" else ["d", "e"]

    database = reopen()
    database.apply(creation("new"))
    assert readable(database, names) == [name for name in names if name not in lost]
    with pytest.raises(Damaged, match=r"'d' is damaged.*lost its key"):
        records.read_session(database, "default", "d")
    assert sum(row is None for _, row in database.scan("sessions")) == len(lost)

    for name in lost:
        database.apply(creation(name))
    assert all(row for _, row in database.scan("sessions"))
    assert readable(reopen(), [*names, "new"]) == [*names, "new"]


def test_keys_that_are_damaged_while_in_use_are_written_again(folder, reopen):
    database = reopen()
    database.apply(creation("a"))
    assert not database.mend_keys()
    for damage in (os.unlink, lambda path: os.truncate(path, 7)):
        damage(folder / "keys")
        assert readable(database, "a") == ["a"]
        assert database.mend_keys()
        database = reopen()
        assert readable(database, "a") == ["a"]


@pytest.mark.parametrize("limit", [resource.RLIMIT_AS, resource.RLIMIT_NOFILE])
def test_a_limit_of_the_process_is_not_taken_for_damage(folder, reopen, limit):
    reopen().apply(creation("a"))
    reopen().close()
    soft, hard = resource.getrlimit(limit)
    low = psutil.Process().memory_info().vms + 2**29 if limit == resource.RLIMIT_AS else 0
    with pytest.raises(StartupError, match=r"can't be opened.*ulimit"):
        resource.setrlimit(limit, (low, hard))
        try:
            Database(folder)
        finally:
            resource.setrlimit(limit, (soft, hard))
    assert readable(reopen(), "a") == ["a"]


def test_without_its_key_file_the_database_is_left_alone(folder, reopen, tmp_path):
    reopen().apply(creation("a"))
    reopen().close()
    before = (folder / "data.mdb").read_bytes()
    shutil.move(folder / "keys", tmp_path)
    with pytest.raises(StartupError, match="'keys' is missing"):
        Database(folder)
    assert (folder / "data.mdb").read_bytes() == before
    shutil.move(tmp_path / "keys", folder)
    assert readable(reopen(), "a") == ["a"]
