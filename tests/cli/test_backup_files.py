"""Backups through links, pipes and devices, and what a failed export leaves."""

import fcntl
import gzip
import json
import os
import signal
import stat
import subprocess
import sys
import termios
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import kvtier
from kvtier.cli.backup.jsonl import read_backup
from tests.support.daemon import BIN, Daemon, wait_until
from tests.support.damage import flip_row
from tests.support.kv import SPEC
from tests.support.launcher import launch


@pytest.fixture(scope="module")
def source():
    with closing(Daemon()) as daemon:
        daemon.start().cache(SPEC).save("chat", [1, 2])
        yield daemon


def ids_in(path):
    return [stored.id for stored in read_backup(path)]


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def backup_of(*ids, count=None):
    rows = [{"tenant": "default", "id": one, "tokenizer": "t", "tokens": [1, 2]} for one in ids]
    end = {"histories": len(ids) if count is None else count}
    lines = [{"format": "kvtier-histories", "version": 1}, *rows, end]
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


@pytest.mark.parametrize("mode", [None, 0o640, 0o400])
@pytest.mark.parametrize("is_linked", [False, True])
def test_an_export_keeps_a_link_and_a_mode(source, admin_of, tmp_path, is_linked, mode):
    (folder := tmp_path / "backups").mkdir()
    name = target = folder / ("b" * 255)
    if is_linked:
        (name := tmp_path / "latest").symlink_to(target.relative_to(tmp_path))
    if mode:
        target.write_text("old")
        target.chmod(mode)
    assert admin_of(source).json("export", name)["exported"] == 1
    assert (ids_in(target), mode_of(target)) == (["chat"], mode or 0o600)
    assert (name.is_symlink(), os.listdir(folder)) == (is_linked, [target.name])


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
def test_an_export_by_root_keeps_the_owner(source, admin_of, tmp_path):
    (path := tmp_path / "backup").touch()
    os.chown(path, 1234, 5678)
    admin_of(source).text("export", path)
    assert (ids_in(path), path.stat().st_uid, path.stat().st_gid) == (["chat"], 1234, 5678)


@pytest.mark.parametrize("name", ["fifo", "fifo.gz"])
def test_an_export_goes_into_a_fifo(source, admin_of, tmp_path, name):
    os.mkfifo(fifo := tmp_path / name)
    with ThreadPoolExecutor(1) as thread:
        read = thread.submit(ids_in, fifo)
        admin_of(source).text("export", fifo)
    assert (read.result(), fifo.is_fifo()) == (["chat"], True)


def test_an_export_goes_into_a_device(source, admin_of):
    ours, terminal = os.openpty()
    with open(ours, "rb") as screen, open(terminal):
        admin_of(source).text("export", os.ttyname(terminal))
        assert [b'"chat"' in screen.readline() for _ in range(3)] == [False, True, False]


@pytest.mark.parametrize("name", ["-", "/dev/stdout"])
def test_standard_output_gets_the_backup_alone(source, tmp_path, name):
    done = source.admin("export", name, "--json")
    (tmp_path / "file").write_text(done.stdout)
    assert (ids_in(tmp_path / "file"), json.loads(done.stderr)["exported"]) == (["chat"], 1)


@pytest.mark.parametrize("name", ["", "folder", "folder/absent/", "absent/file", "loop"])
def test_a_name_that_can_not_be_written_is_refused(source, admin_of, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    os.mkdir("folder")
    os.symlink("loop", "loop")
    code = admin_of(source)("export", name).code
    assert (f"can't write {name}" if name else "must not be empty") in code
    assert (sorted(os.listdir()), os.listdir("folder")) == (["folder", "loop"], [])


def test_an_export_that_fails_or_is_stopped_leaves_the_old_file(source, admin_of, tmp_path):
    (folder := tmp_path / "backups").mkdir()
    (path := folder / "backup").write_text("old")
    source.pause()
    try:
        assert source.address in admin_of(source, "--timeout", "0.1s")("export", path).code
        command = [BIN / "kvtier-admin", "--address", source.address, "export", path]
        process = launch(command, os.environ, tmp_path / "out", tmp_path / "out")
        wait_until(lambda: len(os.listdir(folder)) == 2)
        process.terminate()
        assert process.wait() == 128 + signal.SIGTERM
    finally:
        source.resume()
    assert (path.read_text(), os.listdir(folder)) == ("old", ["backup"])


def test_the_last_sound_copy_of_a_damaged_history_is_kept(make_daemon, admin_of, tmp_path):
    daemon, path = make_daemon().start(), tmp_path / "backup.gz"
    admin, cache = admin_of(daemon), daemon.cache(SPEC)
    for name in ("broken", "sound"):
        cache.save(name, [1, 2])
    admin.text("export", path)
    assert daemon.stop() == 0
    flip_row(daemon, "tokens", "default", "broken")
    daemon.start()
    code, output = admin("export", path)
    assert code == 1 and f"{path}.partial" in output
    assert (ids_in(path), ids_in(f"{path}.partial")) == (["broken", "sound"], ["sound"])


@pytest.mark.parametrize(
    "pack", [bytes, gzip.compress, lambda data: data.decode().encode("utf-16")]
)
@pytest.mark.parametrize("is_whole", [True, False])
def test_an_import_from_a_fifo_is_all_or_nothing(
    daemon, admin_of, session, tmp_path, pack, is_whole
):
    # More than one batch comes before the closing line.
    ids = [f"{session}/{number:03}" for number in range(130)]
    data = pack(backup_of(*ids, count=len(ids) + (not is_whole)))
    os.mkfifo(fifo := tmp_path / "fifo")

    def write():
        with fifo.open("wb", buffering=0) as pipe:
            pipe.write(data[:1])
            wait_until(lambda: not unread_bytes(pipe))
            pipe.write(data[1:])

    admin = admin_of(daemon)
    with ThreadPoolExecutor(1) as thread:
        written = thread.submit(write)
        code = admin("import", fifo).code
    written.result()
    assert code == 0 if is_whole else "counts 131 histories, but 130 come before it" in code
    assert admin.ids("--prefix", session, "--limit=200") == ids * is_whole


def unread_bytes(pipe):
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


def test_an_import_reads_standard_input(daemon, session):
    command = [BIN / "kvtier-admin", "--address", daemon.address, "import", "-"]
    subprocess.run(command, input=gzip.compress(backup_of(session)), check=True)
    assert daemon.show(session)["session"]["tokens"] == 2


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (backup_of("ID", count=0), "line 3: the closing line counts 0 histories, but 1"),
        (backup_of("ID", count="1"), "line 3: the count of histories must be an integer"),
        (backup_of("ID", count=True), "line 3: the count of histories must be an integer"),
        (backup_of("ID") + backup_of("ID2", count=2), "line 6: the closing line counts 2"),
        (backup_of("ID").rpartition(b'{"hist')[0] + backup_of(), "line 3: a backup starts here"),
        (backup_of("ID") + backup_of("ID2").partition(b"\n")[2], "line 4: only another whole"),
        (backup_of("ID").replace(b'"tokens"', b'"used_at":1.7e12,"tokens"'), "line 2: used_at"),
        (b"", "is empty"),
    ],
    ids=["low", "text", "bool", "second", "cut first", "no header", "milliseconds", "empty"],
)
def test_a_backup_that_does_not_add_up_imports_nothing(daemon, admin_of, tmp_path, data, message):
    (tmp_path / "file").write_bytes(data)
    assert message in admin_of(daemon)("import", tmp_path / "file").code
    with pytest.raises(kvtier.SessionNotFound):
        daemon.show("ID")
