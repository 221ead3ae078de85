"""The first start on a data folder of 0.1.0, whose disk tier has another format."""

import socket
import sys

import pytest

from tests.compat.stored import FOLDER
from tests.compat.test_stored import check, check_log, entries
from tests.support.daemon import wait_until


@pytest.fixture
def release():
    return FOLDER / "0.1.0"


def test_systemd_is_asked_for_more_time_while_the_kv_migrates(site, monkeypatch):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        daemon = site.daemon(has_folder=True, has_bucket=False)
        systemd.bind(str(daemon.folder / "notify"))
        systemd.settimeout(60)
        monkeypatch.setenv("NOTIFY_SOCKET", str(daemon.folder / "notify"))
        daemon.spawn()
        assert systemd.recv(100) == b"EXTEND_TIMEOUT_USEC=600000000"
        while systemd.recv(100) != b"READY=1":
            pass
    assert not (site.data_dir / "kv/data.mdb").exists()


STUCK_DAEMON = """
import sys, time
from kvtier.cli.serve import main
from kvtier.tiers.disk.migration import copier

def store_then_hang(self, batch, store=copier._Copier._store):
    store(self, batch)
    print("one batch is through", file=sys.stderr, flush=True)
    time.sleep(600)

copier._BATCH_CHUNKS, copier._Copier._store = 20, store_then_hang
main()
"""


def test_a_daemon_stops_in_mid_migration_and_the_next_goes_on_with_more_drives(site, tmp_path):
    daemon = site.daemon(has_folder=True, has_bucket=False, disk_dirs=tmp_path / "a")
    usual, daemon.command = daemon.command, [sys.executable, "-c", STUCK_DAEMON, "serve"]
    daemon.spawn()
    wait_until(lambda: "one batch is through" in daemon.log, 60)
    assert daemon.stop() == 0
    daemon.command = usual
    daemon.start(disk_dirs=f"{tmp_path}/b,{tmp_path}/a")
    assert all(drive["chunks"] for drive in daemon.status()["tiers"]["disk"]["drives"])
    for entry in entries(site, "folder"):
        check(daemon, entry, "disk")
    daemon.assert_sound()
    check_log(daemon)
    assert not (site.data_dir / "kv/data.mdb").exists()
