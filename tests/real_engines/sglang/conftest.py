import os

import pytest

from tests.real_engines.sglang.server import Server

# Left alone, SGLang and gloo look for an address beyond loopback.
os.environ.update(SGLANG_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def serve(tmp_path):
    """Starts servers, and ends them after the test."""
    servers = []

    def serve(*arguments, waits=True, **options):
        servers.append(Server(tmp_path / f"server-{len(servers)}.log", *arguments, **options))
        return servers[-1].wait() if waits else servers[-1]

    yield serve
    for server in servers:
        server.stop()
