"""A database of format 1 is upgraded whole or not at all, and without what was deleted."""

import contextlib
import random
import shutil
import subprocess
import sys

import pytest

from kvtier.core.errors import Damaged
from kvtier.core.prompt import Prompt
from kvtier.history import records
from kvtier.history.database import Database, digest_of, versions
from kvtier.history.session import History, session_key
from kvtier.wire.v1.records_pb2 import DeletionRecord
from tests.support import format_1
from tests.support.damage import on_tmpfs
from tests.support.format_1 import found_in, rows_of


def history(tokens):
    rng = random.Random(tokens)
    return History(3, "tokenizer", Prompt(rng.randbytes(4 * tokens)), rng.randbytes(40))


KEPT = {f"kept-{n}": history(n) for n in (0, 1, 1008, 1009, 1016, 1017, 2016, 5000)}
KEPT["long" * 200] = history(7)
GONE = history(3000)
NEEDLES = [b"gone@example.com", GONE.prompt.ids[:32], GONE.metadata]


def all_rows(histories):
    return [row for name, one in histories.items() for row in rows_of(name, one)]


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "data/sessions"
    format_1.write(folder, all_rows(KEPT), deleted=list(rows_of("gone@example.com", GONE)))
    assert found_in(folder, *NEEDLES) == NEEDLES
    return folder


def assert_whole(folder):
    with contextlib.closing(Database(folder)) as database:
        assert [record.id for _, record in records.scan_records(database, b"")] == sorted(KEPT)
        for name, expected in KEPT.items():
            assert records.read_session(database, "default", name).history == expected
    assert {file.name for file in folder.iterdir()} == {"data.mdb", "keys", "lock.mdb"}
    assert found_in(folder.parent, *NEEDLES, b"kept-", KEPT["kept-5000"].prompt.ids[:32]) == []


@pytest.mark.parametrize("batch_bytes", [5000, 2**25])
def test_all_is_kept_but_what_was_deleted(folder, monkeypatch, batch_bytes):
    monkeypatch.setattr(versions, "_BATCH_BYTES", batch_bytes)
    assert_whole(folder)
    assert_whole(folder)


def test_a_delete_on_its_way_to_s3_is_kept_without_its_id(tmp_path):
    queued = DeletionRecord(tenant="default", id="gone@example.com", life=7, deleted_at=5.0)
    row = "deletions", b"default\0gone@example.com", queued.SerializeToString()
    format_1.write(tmp_path / "sessions", [row])
    with contextlib.closing(Database(tmp_path / "sessions")) as database:
        ((key, value),) = database.scan("deletions")
    assert key == digest_of(session_key("default", "gone@example.com"))
    assert DeletionRecord.FromString(value) == DeletionRecord(digest=key, life=7, deleted_at=5.0)
    assert found_in(tmp_path, b"gone@example.com") == []


@pytest.mark.parametrize("is_missing", [False, True])
@pytest.mark.parametrize("number", range(5), ids=["record", "attachments", *"012"])
def test_a_damaged_session_stays_damaged_and_alone(tmp_path, number, is_missing):
    rows = list(rows_of("broken", history(2040)))
    damaged = [rows.pop(number) if is_missing else rows[number]]
    format_1.write(tmp_path / "sessions", all_rows(KEPT) + rows, damaged=damaged)
    with contextlib.closing(Database(tmp_path / "sessions")) as database:
        with pytest.raises(Damaged, match="'broken' is damaged"):
            records.read_session(database, "default", "broken")
        assert database.names(b"", 1) == [b"default\0broken"]
        database.apply(records.deletion(b"default\0broken"))
    assert_whole(tmp_path / "sessions")


KILLER = """
import os, shutil, signal, sys
from collections import Counter
from itertools import count
from pathlib import Path
from kvtier.history.database import Database, versions

versions._BATCH_BYTES = 20_000
STEPS = {"upgrade", "_building", "_copy", "_write", "remove_draft"}

def die_at(step):
    seen = Counter()
    def trace(frame, event, _):
        nonlocal step
        if frame.f_code.co_name not in STEPS:
            return None
        seen[line := (frame.f_code, frame.f_lineno)] += event == "line"
        # The second time round matters where a loop commits or renames.
        again = frame.f_code.co_name in ("upgrade", "_copy")
        if event == "line" and seen[line] <= 1 + again and (step := step - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace
    sys.settrace(trace)

for step in count():
    copy = shutil.copytree(sys.argv[1], f"{sys.argv[2]}/{step}/sessions")
    if not os.fork():
        die_at(step)
        Database(Path(copy))
        os._exit(0)
    if os.waitstatus_to_exitcode(os.wait()[1]) != -signal.SIGKILL:
        break
"""


def test_a_kill_at_any_line_loses_nothing(folder, tmp_path):
    subprocess.run([sys.executable, "-c", KILLER, folder, tmp_path / "killed"], check=True)
    states = set()
    for killed in (tmp_path / "killed").glob("*/sessions"):
        names = ("upgrade/data.mdb", "upgrade/keys", "keys")
        states.add(tuple((killed / name).exists() for name in names))
        assert_whole(killed)
        shutil.rmtree(killed)
    assert states == {(0, 0, 0), (1, 0, 0), (1, 1, 0), (1, 0, 1), (0, 0, 1)}


SMALL_DISK = """
import os, shutil, sys
from pathlib import Path
from kvtier.core.errors import StartupError
from kvtier.history.database import Database

source, disk = map(Path, sys.argv[1:])
folder = shutil.copytree(source, disk / "sessions")
before = (folder / "data.mdb").read_bytes()
ballast = disk / "ballast"
ballast.write_bytes(bytes(shutil.disk_usage(disk).free))
while True:
    try:
        Database(folder).close()
        break
    except StartupError as error:
        assert "could not be upgraded" in str(error), error
        assert (folder / "data.mdb").read_bytes() == before
        assert sorted(os.listdir(folder)) == ["data.mdb", "lock.mdb"]
        print("refused")
    os.truncate(ballast, ballast.stat().st_size - 8192)
shutil.rmtree(source)
shutil.copytree(folder, source)
"""


def test_a_full_disk_leaves_it_as_it_was(folder, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    command = [*on_tmpfs(disk, "4m"), sys.executable, "-c", SMALL_DISK, folder, disk]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("refused") > 10
    assert_whole(folder)
