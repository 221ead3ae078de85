"""Requests are reported by SGLang's own account. tests/real_engines checks that on its server."""

from types import SimpleNamespace

import pytest

from tests.engines.sglang.engine import page_hashes
from tests.engines.sglang.scheduler import Scheduler
from tests.support.requests import accounts

KEYS = page_hashes(0, 3)


def prefill(engine, name, *, loads=True, before_load=lambda: None):
    """A request of three pages and a token, which two chunks of prefill compute."""
    scheduler, page = engine.scheduler, engine.pools["kv"].page_size
    cache = scheduler.tree_cache
    cache.cache_controller = controller = SimpleNamespace(
        _storage_hit_query=lambda _: (KEYS, engine.lookup(KEYS) * page),
        _page_transfer=lambda _: engine.load(KEYS) * page,
    )
    scheduler.get_new_batch_prefill(None)
    operation = SimpleNamespace(request_id=name, token_ids=range(3 * page))
    is_found = controller._storage_hit_query(operation)[1] > 0
    before_load()
    request = SimpleNamespace(rid=name, origin_input_ids=range(3 * page + 1))
    request.cache_salt = request.extra_key = None
    request.cached_tokens_device = request.cached_tokens_host = 0
    request.cached_tokens_storage = controller._page_transfer(operation) if is_found * loads else 0
    for _ in range(2):
        scheduler.get_new_batch_prefill(SimpleNamespace(reqs=[request]))


@pytest.mark.parametrize("kind", ["tp", "pp"])
def test_the_first_rank_reports_each_request_once(start, daemon, model, kind):
    ranks = [
        start(scheduler=Scheduler(), config={f"{kind}_rank": rank, f"{kind}_size": 2})
        for rank in (1, 0)
    ]
    for engine in ranks:
        prefill(engine, "miss")
        engine.backup(KEYS)
        prefill(engine, "hit")
        prefill(engine, "too short to prefetch", loads=False)
    ranks[0].storage.close()
    prefill(ranks[1], "lost", before_load=lambda: daemon.invalidate(model))
    pages = 3 * ranks[1].pools["kv"].page_size
    assert accounts(daemon, model, 4) == [
        {"new": pages + 1},
        {"host": pages, "new": 1},
        {"declined": pages, "new": 1},
        {"failed": pages, "new": 1},
    ]
