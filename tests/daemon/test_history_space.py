"""Histories grow into the disk, stop short of its end, and leave room for each tenant."""

import contextlib
import itertools
import os
import shutil
from pathlib import Path

import pytest

import kvtier
from tests.support.daemon import wait_until
from tests.support.damage import mount_tmpfs
from tests.support.kv import SPEC, restore, save, tokens_for
from tests.support.tenants import TenantsDaemon

MIB = 2**20


def fill(cache, size_bytes, error=kvtier.Overloaded):
    """Gives the names that were saved, and the refusal."""
    names = []
    with pytest.raises(error) as refused:
        for name in (os.urandom(8).hex() for _ in itertools.count()):
            cache.save(name, [1], metadata=bytes(size_bytes))
            names.append(name)
    return names, str(refused.value)


def on_a_small_disk(daemon, size):
    """Starts it, and gives the path at which this process sees its data folder."""
    daemon.data_dir.mkdir()
    mount_tmpfs(daemon, daemon.data_dir, size)
    return Path(f"/proc/{daemon.start().process.pid}/root{daemon.data_dir}")


def test_by_default_histories_take_what_the_disk_can_spare(make_daemon):
    daemon = make_daemon(disk_size="16MiB")
    folder, cache = on_a_small_disk(daemon, "96m"), daemon.cache(SPEC)
    assert daemon.status()["history"]["note"] == ""
    names = []

    def is_full():
        saved, refusal = fill(cache, MIB // 4)
        names.extend(saved)
        assert "free space under data_dir" in refusal
        return len(names) > 150 and "100%" in daemon.status()["history"]["note"]

    wait_until(is_full)
    assert "of their room" in daemon.log
    assert shutil.disk_usage(folder).free > 24 * MIB
    save(cache, None, tokens := tokens_for(1, 600))
    daemon.flush()
    assert restore(cache, None, tokens, tokens=tokens).ready >= 512

    for name in names[:20]:
        assert cache.delete(name)
    assert cache.save("new", tokens) == 1
    daemon.assert_sound()


def test_the_room_follows_the_free_space(make_daemon):
    daemon = make_daemon(disk_size=0)
    folder = on_a_small_disk(daemon, "64m")
    whole = daemon.status()["history"]["capacity_bytes"]
    (folder / "ballast").write_bytes(bytes(40 * MIB))
    wait_until(lambda: daemon.status()["history"]["capacity_bytes"] < whole / 2)
    (folder / "ballast").unlink()
    wait_until(lambda: daemon.status()["history"]["capacity_bytes"] > whole * 0.9)


def test_deletes_work_when_no_byte_is_free(make_daemon):
    daemon = make_daemon(disk_size=0, history_size="1GiB")
    folder, cache, names = on_a_small_disk(daemon, "16m"), daemon.cache(SPEC), []
    for size_bytes in (MIB, 2**16, 3000):
        names += fill(cache, size_bytes, kvtier.Unavailable)[0]
        with contextlib.suppress(OSError), (folder / "ballast").open("ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))
    assert shutil.disk_usage(folder).free == 0
    wait_until(lambda: "free space under data_dir" in daemon.status()["history"]["note"])
    assert len(daemon.admin_json("sessions", "--limit=1000")["sessions"]) == len(names)
    keys = (folder / "sessions/keys").read_bytes()
    for name in names:
        assert cache.delete(name)
    wait_until(lambda: (folder / "sessions/keys").read_bytes()[:32] != keys[:32])
    assert cache.save("new", [1], metadata=bytes(2**16)) == 1
    daemon.assert_sound()


@pytest.mark.parametrize(("tenants", "share"), [(["ann"], 1.0), (["ann", "bob"], 0.75)])
def test_one_tenant_cannot_keep_another_out(tenants, share):
    with contextlib.closing(TenantsDaemon(*tenants, history_size="100KB")) as daemon:
        names, _ = fill(daemon.start().of("ann"), 4690)
        assert len(names) == 20 * share
        wait_until(lambda: "histories fill" in daemon.status()["history"]["note"])
        # The admin's own tenant was not expected, and so may have to overdraw.
        assert len(fill(daemon.of("bob" if "bob" in tenants else "default"), 4690)[0]) == 5
        daemon.assert_sound()
