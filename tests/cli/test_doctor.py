"""`kvtier doctor` finds each fault that would stop or slow a daemon or a worker, and no other."""

import errno
import json
import os
import resource
import socket
import sys
from contextlib import closing

import lmdb
import pytest
from typer.testing import CliRunner

from kvtier.cli import serve
from kvtier.cli.doctor import checks, engines, machine
from kvtier.cli.doctor.finding import run_check
from kvtier.cli.doctor.gpus import check_gpus
from kvtier.core.errors import StartupError
from kvtier.history.database import Database, PutOwned
from kvtier.history.database.inspection import inspect
from kvtier.memory.gpu.device import DeviceError
from kvtier.tiers.disk.folder import format_line
from tests.memory import late_device
from tests.support import format_1
from tests.support.damage import contents
from tests.support.machine import GIB, Node
from tests.support.machine import machine as made_up


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "TESTED", {})
    monkeypatch.chdir(tmp_path)

    def run(*flags):
        usual = ["--data-dir", "data", "--listen", "unix:sock", "--host-memory", "8MiB"]
        ended = CliRunner().invoke(serve.app, ["doctor", "--json", *usual, *flags])
        findings = json.loads(ended.stdout)["findings"]
        assert ended.exit_code == any(one["result"] == "fail" for one in findings)
        return "\n".join(" ".join(one.values()) for one in findings)

    return run


def found(outcomes):
    return "\n".join(f"{one.result} {one.text}" for one in run_check("", outcomes))


def test_a_sound_machine_passes_and_is_left_as_it_was(doctor, tmp_path):
    text = doctor()
    assert " fail " not in text and "memory ok there is room for a host tier of 8 MiB" in text
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "finding"),
    [
        ("--host-memory 900TiB", "memory fail the host tier needs 900 TiB"),
        ("--host-memory lots", "settings fail host_memory (--host-memory)"),
        ("--data-dir /proc/kvtier", "histories fail this user can't write to /proc"),
        ("--disk-dirs /dev/shm/kv", "drives warn /dev/shm/kv is on tmpfs"),
        ("--disk-dirs a,b", "are on one file system"),
        ("--disk-size 900TiB", "of disk_size's 900 TiB"),
        ("--disk-size 1MiB", "drives fail disk_size is 1 MiB"),
        ("--disk-dirs a,b/../a", "drives fail disk_dirs names the same folder twice"),
        ("--trace-file absent/trace", "trace fail"),
        ("--listen unix:.", "exists and is not a socket"),
        ("--listen 0.0.0.0:1", "socket fail"),
        ("--directory redis://127.0.0.1:1", "Valkey fail directory needs s3"),
        ("--address unix:elsewhere", "daemon fail no kvtier daemon answers"),
        ("--address nowhere", "settings fail address 'nowhere'"),
    ],
)
def test_a_fault_is_named(doctor, flags, finding):
    assert finding in doctor(*flags.split())


def test_a_running_daemon_is_met_as_a_worker_meets_it(doctor, make_daemon):
    with socket.create_server(("127.0.0.1", 0)) as free:
        tcp = f"127.0.0.1:{free.getsockname()[1]}"
    daemon = make_daemon().start()
    text = doctor("--address", daemon.address)
    assert "daemon ok workers get shared memory" in text and "host 32 MiB" in text
    assert f"{daemon.data_dir / 'kv'} " in text and " fail " not in text
    assert "daemon warn" not in text
    daemon.restart(listen=tcp, bulk_port="off")
    text = doctor("--data-dir", str(daemon.data_dir), "--http", tcp)
    assert "histories fail another kvtier daemon" in text and "drives fail another daemon" in text
    assert "socket fail can't listen" in text and "change http" in text
    assert f"daemon warn workers reach {tcp}, but KV goes the slow way" in doctor("--listen", tcp)


@pytest.fixture
def sessions(tmp_path):
    (path := tmp_path / "data/sessions").parent.mkdir()
    with closing(Database(path)) as database:
        database.apply([PutOwned("sessions", name, b"record") for name in (b"a", b"b")])
    return path


def put(path, table, key, value):
    with lmdb.open(str(path), max_dbs=32, lib_version=0) as env:
        rows = env.open_db(table) if table else None
        with env.begin(write=True) as transaction:
            transaction.put(key, value, db=rows)


@pytest.mark.parametrize(
    ("harm", "reason"),
    [
        (lambda path: os.truncate(path / "data.mdb", 3 * 4096), "truncated"),
        (lambda path: os.truncate(path / "data.mdb", 0), "empty"),
        (lambda path: (path / "data.mdb").write_bytes(bytes(2**16)), "damaged"),
        (lambda path: (path / "data.mdb").unlink(), "damaged"),
        (lambda path: (path / "keys").unlink(), "'keys' is missing"),
        (lambda path: put(path, None, b"format", b"99"), "format 99.*upgrade kvtier"),
    ],
)
def test_a_session_database_is_refused_in_the_words_of_a_start(sessions, harm, reason):
    harm(sessions)
    with pytest.raises(StartupError, match=reason) as inspected:
        inspect(sessions)
    with pytest.raises(StartupError) as started:
        Database(sessions)
    assert str(inspected.value) == str(started.value)


def test_damaged_rows_and_an_older_format_are_found(sessions, tmp_path):
    put(sessions, b"sessions", b"c", b"flipped")
    assert inspect(sessions) == (3, 1, 0, 0)
    put(sessions, b"epochs", b"model", b"flipped")
    with pytest.raises(StartupError, match="epochs fails its checksum"):
        inspect(sessions)
    format_1.write(old := tmp_path / "old", [("sessions", b"a", b"record")])
    before = contents(old)
    assert inspect(old)[:3] == (1, 0, 0) and inspect(old).upgrade_bytes > 2**24
    assert contents(old) == before


def test_the_data_folder_is_opened_and_left_as_it_was(doctor, sessions):
    data = sessions.parent
    (data / "daemon.lock").write_text("7")
    (sessions / "lock.mdb").unlink()
    before = contents(sessions)
    assert "histories ok data/sessions opens, with 2 sessions" in doctor().replace(
        f"{data.parent}/", ""
    )
    assert (contents(sessions), (data / "daemon.lock").read_text()) == (before, "7")
    (sessions / "keys").write_bytes(bytes(range(256)) * 128)
    (data / "kv").mkdir()
    (data / "kv/format").write_bytes(format_line(99))
    text = doctor()
    assert "histories fail the keys don't decrypt 2 of the 2" in text and "disk format 99" in text


def test_a_file_system_without_direct_writes(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(machine.fcntl, "fcntl", refuse)
    assert "refuses O_DIRECT" in found(machine.check_drives([tmp_path], 0, made_up(tmp_path, {})))


def test_low_limits_matter_where_there_is_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 1024))
    plain = made_up(tmp_path / "plain", {0: Node("0", 8)})
    with_gpu = made_up(tmp_path / "gpu", {0: Node("0", 8)}, more={"proc/driver/nvidia/version": 1})
    assert "warn 1024 open files" in (text := found(machine.check_limits(GIB, plain)))
    assert "ok a process may lock 1 KiB" in text
    assert "warn a process may lock 1 KiB" in found(machine.check_limits(GIB, with_gpu))


def test_too_few_files_for_the_daemon(tmp_path, monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda _: (100, 100))
    assert found(machine.check_limits(GIB, made_up(tmp_path, {}))).startswith("fail")


def test_a_gpu_is_tried(monkeypatch):
    def refuse(*_):
        raise DeviceError("hostRegister failed")

    with late_device.installed() as platform:
        assert found(check_gpus(True, True)).startswith("ok CUDA finds")
        monkeypatch.setattr(platform.device(0), "register", refuse)
        assert found(check_gpus(True, True)) == "fail hostRegister failed"
        monkeypatch.setattr(platform, "uuids", refuse)
        assert found(check_gpus(has_driver=True, is_needed=True)).startswith("fail")
        assert found(check_gpus(has_driver=True, is_needed=False)).startswith("warn")
        assert found(check_gpus(has_driver=False, is_needed=False)).startswith("skip")


def test_an_engine_that_does_not_fit(tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    assert found(engines.check_engine("vllm")).startswith("skip")
    (tmp_path / "vllm.py").write_text("__version__ = '0.9.1'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "does not fit vLLM 0.9.1" in found(engines.check_engine("vllm"))
