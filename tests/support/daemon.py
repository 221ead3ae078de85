"""A real daemon in a process of its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import kvtier
from kvtier.server.monitoring.collector import COUNTERS
from kvtier.wire.address import parse_address
from kvtier.wire.deadline import Deadline
from kvtier.wire.messages import to_json
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.v1 import admin_pb2 as pb
from tests.support.launcher import launch

BIN = Path(sys.executable).parent


def wait_until(condition, seconds=20.0):
    """The condition's first true value. The limit is generous, so that load can't fail a test."""
    end = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < end, "the condition did not come true in time"
        time.sleep(0.01)
    return value


class Daemon:
    """Settings are given by key, and reach the daemon as KVTIER_* variables."""

    def __init__(self, **settings):
        # Not pytest's tmp_path, which can be too long for a socket.
        self.folder = Path(tempfile.mkdtemp(prefix="kvtier-"))
        self.data_dir = self.folder / "data"
        self.settings = {
            "data_dir": self.data_dir,
            "listen": f"unix://{self.folder}/sock",
            "host_memory": "32MiB",
            "disk_size": "128MiB",
        } | settings
        self.command = [str(BIN / "kvtier"), "serve"]
        self.process = None
        self._clients = []

    @property
    def address(self):
        return self.settings["listen"]

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def spawn(self, **settings):
        """Start the process, without waiting for it to serve."""
        self.settings |= settings
        env = {f"KVTIER_{key.upper()}": str(value) for key, value in self.settings.items()}
        log = self.folder / "log"
        log.touch()
        self.process = launch(self.command, os.environ | env, log, log)
        return self

    def start(self, **settings):
        self.spawn(**settings)
        wait_until(self._is_serving, 60)
        return self

    def _is_serving(self):
        assert self.process.poll() is None, f"the daemon exited:\n{self.log}"
        try:
            return self.status()["pid"] == self.process.pid
        except kvtier.Unavailable:
            return False

    def stop(self):
        """SIGTERM. Returns the exit code."""
        self.process.terminate()
        return self.process.wait(60)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self, **settings):
        assert self.stop() == 0, self.log
        return self.start(**settings)

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def client(self, **options):
        """A client that is closed with the daemon."""
        self._clients.append(kvtier.Client(self.address, **options))
        return self._clients[-1]

    def cache(self, spec, **options):
        return self.client(**options).cache(spec, timeout=20)

    def call(self, request, response, seconds=60):
        channel = Channel(parse_address(self.address))
        try:
            return to_json(channel.call(request, response, Deadline.after(seconds)))
        finally:
            channel.close()

    def status(self):
        return self.call(pb.GetStatusRequest(), pb.Status)

    def counter(self, name):
        return self.status()["counters"].get(name, 0)

    def flush(self):
        self.call(pb.FlushRequest(), pb.FlushResponse)

    def show(self, session):
        return self.call(pb.ShowSessionRequest(session=session), pb.SessionDetail)

    def move(self, session, tier):
        return self.call(pb.MoveSessionRequest(session=session, tier=tier), pb.SessionDetail)

    def invalidate(self, model):
        return self.call(pb.InvalidateRequest(model=model), pb.InvalidateResponse)

    def verify(self):
        return self.call(pb.VerifyRequest(), pb.VerifyResponse)

    def admin(self, *arguments):
        """Run kvtier-admin, and return the finished process."""
        command = [BIN / "kvtier-admin", "--address", self.address, *arguments]
        with tempfile.TemporaryDirectory() as folder:
            out, err = Path(folder, "out"), Path(folder, "err")
            code = launch(command, os.environ, out, err).wait()
            return subprocess.CompletedProcess(command, code, out.read_text(), err.read_text())

    def admin_json(self, *arguments):
        done = self.admin(*arguments, "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def assert_idle(self):
        wait_until(lambda: (status := self.status())["leases"] == status["leased_bytes"] == 0)

    def assert_sound(self):
        """No lease is left, the integrity check finds nothing, and each counter is a metric."""
        self.assert_idle()
        assert self.verify()["problems"] == []
        counted = {key.partition(".")[:2] for key in self.status()["counters"]}
        assert counted <= {key.partition(".")[:2] for key in COUNTERS}

    def close(self):
        if self.process is not None and self.process.poll() is None:
            self.kill()
        for client in self._clients:
            client.close()
        log = self.log if self.process else ""
        shutil.rmtree(self.folder, ignore_errors=True)
        assert "Traceback" not in log, log
