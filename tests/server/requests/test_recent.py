"""The log of recent requests stays within its memory, whatever comes."""

import asyncio
import random
import time
import tracemalloc
from types import SimpleNamespace

import pytest

from kvtier.cache.losses import Losses
from kvtier.core.namespace import Namespace
from kvtier.core.prompt import Prompt
from kvtier.history import Session
from kvtier.history.session import History
from kvtier.memory.tokens import pack_tokens
from kvtier.server.requests import recent
from kvtier.server.requests.recent import RecentLog
from kvtier.server.requests.writer import LogWriter
from kvtier.transfer import Target
from tests.support.kv import SPEC, tokens_for

CAPACITY = 2**20


@pytest.fixture
def writer():
    namespaces = SimpleNamespace(on_new_epoch=[], tenant_epoch=lambda _: 0, is_live=lambda _: True)
    return LogWriter(RecentLog(CAPACITY, namespaces), namespaces, Losses())


SPACES = {tenant: Namespace(tenant, SPEC, 0) for tenant in "abc"}


def turn(writer, tenant, name, ids, history=b""):
    session = name and Session(tenant, name, History(1, "", Prompt(history)))
    target = Target(SPACES[tenant], Prompt(ids), session)
    writer.reading(name)
    writer.matched(target, [], 0, len(target.prompt))
    writer.saving(target._replace(prompt=Prompt(ids + bytes(40))), len(target.prompt))


def test_its_accounts_bound_its_real_memory_and_return_to_zero(writer, monkeypatch):
    rng, log, said = random.Random(0), writer.log, {}
    tracemalloc.start()
    try:
        for _ in range(1500):
            key = rng.choice("abc"), rng.choice([None, f"s{rng.randrange(40)}"])
            before = said.get(key, b"")
            kept = before + bytes(40) if rng.random() < 0.8 else before[: len(before) // 8 * 4]
            said[key] = kept[:20_000] + rng.randbytes(4 * rng.choice([1, 30, 500]))
            turn(writer, *key, said[key], before)
            if key[1] and rng.random() < 0.05:
                log.forget_session(Session(*key))
            assert 0 <= log.size_bytes <= CAPACITY
        turn(writer, "a", None, bytes(2**22))
        said.clear()
        assert tracemalloc.get_traced_memory()[0] < CAPACITY
    finally:
        tracemalloc.stop()
    assert log.size_bytes > CAPACITY / 2
    later = time.time() + recent.KEPT_SECONDS + 1
    monkeypatch.setattr(recent.time, "time", lambda: later)
    asyncio.run(log.expire())
    assert (log.size_bytes, log.entries("a")) == (0, [])


@pytest.mark.parametrize("name", ["chat", None])
def test_a_conversation_is_kept_once(writer, name):
    ids = b""
    for number in range(20):
        history, ids = ids, ids + pack_tokens(tokens_for(number, 300))
        turn(writer, "a", name, ids, history)
        ids += bytes(40)
    assert len({entry.text for entry in writer.log.entries("a")}) == 1


def test_a_flood_costs_no_other_tenant_its_share(writer):
    turn(writer, "a", None, pack_tokens(tokens_for(0, 1000)))
    for seed in range(1, 400):
        turn(writer, "b", None, pack_tokens(tokens_for(seed, 1000)))
    assert len(writer.log.entries("a")) == 2
    assert len(writer.log.entries("b")) < 2 * 399
