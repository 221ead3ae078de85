"""The write budget holds, and goes to the best writes of each tenant, under every policy."""

from collections import Counter

import pytest

from kvtier.policy.budget import WriteBudget
from kvtier.policy.eviction.factory import POLICIES
from kvtier.policy.explain import explain
from tests.policy.test_learned import LLAMA, SIZE, Store

BURST_CHUNKS = 60


class Budgeted(Store):
    """It may write a chunk in ten seconds."""

    def __init__(self, policy):
        super().__init__(policy, host=10**6, disk=10**6)
        self.disk = self.state["disk"]
        self.budget = WriteBudget(86400 * SIZE / 10, 10 * BURST_CHUNKS)
        self.placement.budgets[self.disk] = self.budget
        self.placement.tenant_of = lambda chunk: chunk.info.namespace.decode()
        self.costs.bind(b"other", LLAMA)

    def write(self, path, now, **options):
        """Says whether the last chunk was written."""
        chunk = self.save(path, now, **options)[-1]
        if self.placement.earns_write(chunk, self.disk, now) and self.budget.left_bytes(now) > 0:
            self.placement.add(chunk, self.disk, SIZE)
            self.budget.spend(SIZE, now)
        return self.disk.holds(chunk)


@pytest.mark.parametrize("policy", POLICIES)
def test_the_budget_holds_and_goes_to_the_best_writes(policy):
    store = Budgeted(policy)
    written = [at for at in range(2000) if store.write([at], at, priority=1 if at % 20 else 5)]
    assert 200 <= len(written) <= 200 + BURST_CHUNKS + 1
    assert sum(at % 20 == 0 for at in written) >= 90


@pytest.mark.parametrize("policy", ["lru", "threshold"])
def test_without_learning_a_conversation_that_has_returned_goes_first(policy):
    store, written = Budgeted(policy), Counter()
    for at in range(2000):
        if at % 20 == 0:
            store.save([at, 1], at)
        written[at % 20 == 0] += store.write([at, 1, 2], at)
    assert written[True] >= 90 and written.total() <= 200 + BURST_CHUNKS + 1


@pytest.mark.parametrize("policy", POLICIES)
def test_a_flood_of_high_priority_leaves_another_tenant_its_share(policy):
    store, written = Budgeted(policy), Counter()
    for at in range(2000):
        written["flood"] += store.write([at], at, priority=100)
        if at % 25 == 0:
            written["modest"] += store.write([at], at + 0.5, namespace=b"other")
    assert written["modest"] >= 72 and written["flood"] >= 140


def test_a_light_load_is_written_whole_soon_after_a_burst():
    store = Budgeted("lru")
    store.budget = store.placement.budgets[store.disk] = WriteBudget(86400 * SIZE / 10)
    store.budget.spend(store.budget.burst_bytes, 0)
    assert all(store.write([at], at) for at in range(20, 2000, 20))
    assert store.budget.is_short(2000)


def test_the_budget_fills_only_to_its_burst_and_not_from_a_clock_that_goes_back():
    budget = WriteBudget(86400, 100)
    budget.spend(130, 1000)
    assert [budget.left_bytes(at) for at in (1000, 0, 50, 9999)] == [-30, -30, 20, 100]


def test_explain_promises_no_write_that_the_budget_would_decline():
    store = Budgeted("learned")
    chain = store.save("ab", 0)

    def actions():
        return [
            step.action
            for step in explain(store.placement, store.costs, b"ns", chain, 512, 0).steps
        ]

    assert "write" in actions()
    store.budget.spend(store.budget.burst_bytes, 0)
    assert "write" not in actions()
