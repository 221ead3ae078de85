"""KV that the connectors store. They make their own specs and keys, which must not drift."""

import contextlib
from unittest import mock

from kvtier.client.connectors.ranks import shortest_hit
from tests.engines.sglang import engine as sglang
from tests.engines.vllm import engine as vllm
from tests.engines.vllm import stubs

PAGES = sglang.page_hashes("release", 2)
PROMPT = list(range(300))
_REVISION = "b854eac0316a833436c5bb9485252f5d80e3d7b8164dea347fcdc4d59cd5fe62"


@contextlib.contextmanager
def sglang_engine(daemon):
    with mock.patch.dict("os.environ", KVTIER_TOKEN=daemon.options["token"]):
        engine = sglang.Engine(daemon.address, "org/sglang", sglang.HostPool(sides=1, pages=4))
    with contextlib.closing(engine.storage):
        yield engine


def _load_all(*arguments):
    """On a loaded machine, the cost model would rather recompute."""
    found = shortest_hit(*arguments)
    return found._replace(prefix=found.stored)


def _unsalted(daemon, _, tenant="", caches=stubs.package.daemon.Caches.of):
    return caches(daemon, "", tenant)


def run_vllm(daemon):
    """How many of the prompt's tokens were loaded. The engine checks their bytes."""
    settings = {"address": daemon.address, "lookup_timeout": 30, "timeout": 30}
    with (
        mock.patch.dict("os.environ", KVTIER_TOKEN=daemon.options["token"]),
        mock.patch.object(stubs.package.scheduler.lookups, "shortest_hit", _load_all),
        # The processor is part of the key.
        mock.patch.object(stubs.package.worker.shards, "_hardware", lambda _: "any"),
        # So is the name of the weights, which 0.1.0 took from the config, and gave no salt.
        mock.patch.object(stubs.package.worker.shards, "model_revision", lambda *_: _REVISION),
        mock.patch.object(stubs.package.daemon.Caches, "of", _unsalted),
        contextlib.closing(vllm.Engine("org/vllm", settings, blocks=32)) as engine,
    ):
        return engine.run(PROMPT, 1).promised
