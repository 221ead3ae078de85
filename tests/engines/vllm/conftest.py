import pytest

import kvtier
from tests.engines.vllm import stubs
from tests.engines.vllm.engine import Clock, Engine
from tests.support.daemon import Daemon


@pytest.fixture(autouse=True)
def _clock(monkeypatch):
    monkeypatch.setattr(stubs.package.worker.timing, "perf_counter", lambda: Clock.now)
    monkeypatch.setattr(stubs.package.log, "_warned_at", {})


@pytest.fixture(scope="module")
def _frail():
    daemon = Daemon(host_memory="16MiB", disk_size="64MiB").start()
    yield daemon
    daemon.close()


@pytest.fixture
def frail(_frail):
    """A daemon that a test may pause or kill."""
    if _frail.process.poll() is not None:
        _frail.start()
    yield _frail
    if _frail.process.poll() is None:
        _frail.resume()


@pytest.fixture
def start(request, caplog):
    """Starts engines of a model that no other test uses. A second one stands for a restart."""
    daemon = request.getfixturevalue("frail" if "frail" in request.fixturenames else "daemon")
    engines = []

    def start(settings=None, **options):
        # Generous, so that a loaded machine turns no hit into a miss.
        patient = {"address": daemon.address, "lookup_timeout": 30, "timeout": 30}
        engines.append(Engine(request.node.nodeid, patient | (settings or {}), **options))
        return engines[-1]

    yield start
    for engine in engines:
        engine.close()
    assert not [record for record in caplog.get_records("call") if record.exc_info]


@pytest.fixture
def histories(request, daemon):
    with kvtier.Client(daemon.address) as client:
        yield client.cache(kvtier.ModelSpec(request.node.nodeid, 1, 1, 1, "uint8"), timeout=20)
