"""A Valkey server on loopback, and daemons that form a fleet."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import valkey
from kvtier_bench.network.switch import HERE

from kvtier.wire.v1 import cluster_pb2 as pb
from tests.support import s3
from tests.support.clocks import skew
from tests.support.daemon import wait_until
from tests.support.tls import NetworkDaemon, free_port

PASSWORD = "open/sesame@5309"
QUOTED_PASSWORD = "open%2Fsesame%405309"
SKEWS = (0, 240, -240)


class Valkey:
    """It keeps nothing across a restart. `options` are the server's, and `client` its client's."""

    def __init__(self, *options, port_option="--port", **client):
        self.port = free_port()
        self.url = f"redis://:{QUOTED_PASSWORD}@127.0.0.1:{self.port}"
        self.client = valkey.Valkey("127.0.0.1", self.port, password=PASSWORD, **client)
        self._options = ["--port", "0", port_option, str(self.port), *map(str, options)]
        self._folder = tempfile.TemporaryDirectory(prefix="valkey-")
        self._process = None

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()
        self.client.close()
        self._folder.cleanup()

    def start(self):
        places = os.pathsep.join([str(Path(sys.prefix, "services", "bin")), os.environ["PATH"]])
        server = shutil.which("valkey-server", path=places)
        assert server, "Valkey is missing; run scripts/install-services.sh"
        command = [server, "--bind", "127.0.0.1", "--save", "", "--requirepass", PASSWORD]
        self._process = subprocess.Popen(
            [*command, *self._options], cwd=self._folder.name, stdout=subprocess.DEVNULL
        )
        wait_until(self._answers)
        return self

    def _answers(self):
        assert self._process.poll() is None, "Valkey has exited"
        with suppress(valkey.ConnectionError):
            return self.client.ping()
        return False

    def stop(self):
        self._process.kill()
        self._process.wait()

    def pause(self):
        self._process.send_signal(signal.SIGSTOP)

    def resume(self):
        self._process.send_signal(signal.SIGCONT)


class Node(NetworkDaemon):
    """Its clients use shared memory, as a worker on its machine would."""

    def client(self, **options):
        return super().client(**{"address": self.unix} | options)

    def move_to(self, host, ahead_seconds):
        self.tcp, self.http = (one.replace(HERE, host.address) for one in (self.tcp, self.http))
        self.settings |= {"listen": f"{self.unix},{self.tcp}", "http": self.http}
        skew(self, ahead_seconds, host.address)

    def fleet(self):
        return self.call(pb.ListNodesRequest(), pb.ListNodesResponse)

    def drain(self, cancel=False):
        return self.call(pb.DrainRequest(cancel=cancel), pb.DrainResponse)

    def wait_to_join(self):
        wait_until(lambda: not self.fleet()["note"])
        return self


class Fleet:
    """Nodes on a fresh prefix of a bucket. They poll it seldom, and upload no KV unless told to."""

    network = None
    """While there is one, each node gets a host on it, and a wrong clock."""

    def __init__(self, endpoint, directory):
        self.settings = {"s3": s3.fresh_url(), "s3_endpoint": endpoint, "directory": directory}
        self.settings |= {"s3_poll": "1h", "write_delay": "1h", "log_level": "debug"}
        self.nodes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        logs = "".join(node.log for node in self.nodes if node.process)
        try:
            while self.nodes:
                self.nodes.pop().close()
        finally:
            if self.nodes:
                self.__exit__()
        assert "sesame" not in logs

    def make(self, options=None, **settings):
        self.nodes.append(Node(options, **self.settings | settings))
        if Fleet.network is not None:
            self.nodes[-1].move_to(Fleet.network.add_host(), SKEWS[len(self.nodes) % len(SKEWS)])
        return self.nodes[-1]

    def start(self, count=1, options=None, **settings):
        return [self.make(options, **settings).start().wait_to_join() for _ in range(count)]
