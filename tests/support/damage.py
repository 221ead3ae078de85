"""Damages a daemon's files, and gives it small file systems."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import lmdb
import pytest
from kvtier_bench.soak.disk import stored_row

from kvtier.history.database import digest_of
from kvtier.history.session import session_key
from tests.support.kv import CHUNK, SPEC, kv_for


def flip(file, needle):
    """Flip a bit in every copy of `needle`, since LMDB keeps old pages around."""
    data = file.read_bytes()
    at = data.find(needle)
    assert at >= 0, f"{file} does not hold these bytes"
    with file.open("r+b", buffering=0) as opened:
        while at >= 0:
            os.pwrite(opened.fileno(), bytes([data[at] ^ 1]), at)
            at = data.find(needle, at + 1)
        os.fsync(opened.fileno())


def flip_chunk(daemon, tokens, number, spec=SPEC):
    """Damage the disk tier's copy of one of the prompt's chunks."""
    keys, _ = kv_for(tokens, spec)[0]
    flip(daemon.data_dir / "kv/extents.0", keys[0, number * CHUNK + 1].tobytes())


def flip_row(daemon, table, tenant, session):
    """Damage a session's first row in one table of a daemon that is not running."""
    key = digest_of(session_key(tenant, session)) + (bytes(4) if table == "tokens" else b"")
    folder = str(daemon.data_dir / "sessions")
    with lmdb.open(folder, max_dbs=32, map_size=2**30, lib_version=0) as env:
        rows = env.open_db(table.encode())
        with env.begin(write=True, db=rows) as transaction:
            value = transaction.get(key)
            transaction.put(key, value[:-1] + bytes([value[-1] ^ 1]))


def flip_history(daemon, session, table="tokens", *, segment=0, tenant="default"):
    """Damage one of a session's rows where it lies, whether or not the daemon runs."""
    part = segment.to_bytes(4, "big") if table == "tokens" else b""
    flip(
        daemon.data_dir / "sessions/data.mdb",
        stored_row(daemon.data_dir, table, tenant, session, part),
    )


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != "lock.mdb"}


def on_tmpfs(folder, size):
    """What to put before a command, for it alone to see a small empty file system at `folder`."""
    script = 'mount -t tmpfs -o "size=$1" tmpfs "$2" && shift 2 && exec "$@"'
    prefix = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", size, str(folder)]
    if subprocess.run(["env", *prefix, "true"], capture_output=True).returncode:
        pytest.skip("this user may not mount a tmpfs in a namespace of its own")
    return prefix


@contextmanager
def small_file_system(folder, size):
    """A path to an empty file system, which any process of this user can reach."""
    command = [*on_tmpfs(folder, size), "sh", "-c", "echo; read _"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        yield Path(f"/proc/{holder.pid}/root{folder}")


def mount_tmpfs(daemon, folder, size):
    daemon.command = [*on_tmpfs(folder, size), *daemon.command]
