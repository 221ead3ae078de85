import json
import random
import tracemalloc
import zlib
from itertools import count, product

import pytest

from kvtier.core.chunks import ChunkInfo
from kvtier.core.errors import InvalidArgument
from kvtier.core.spec import ModelSpec
from kvtier.planning.inputs.trace import read_trace
from kvtier.policy.costs.model import Costs
from kvtier.policy.costs.profiles import Prefill
from kvtier.policy.eviction.ages import OCTAVES, WIDTHS
from kvtier.policy.eviction.base import Use
from kvtier.policy.eviction.factory import (
    POLICIES,
    dump_learning,
    expires_at,
    idle_seconds,
    load_learning,
    make_policy,
)
from kvtier.policy.eviction.learned import cohort
from kvtier.policy.eviction.learned.features import NAMES
from kvtier.policy.eviction.settings import PolicySettings
from kvtier.policy.explain import explain
from kvtier.policy.index import make_tier_states
from kvtier.policy.placement import PlacementIndex
from kvtier.policy.record import trace_line
from kvtier.policy.state import DamagedState, NewerState

LLAMA = ModelSpec("llama-3.1-8b", 32, 8, 128, "bfloat16")
SIZE = 32 * 2**20


class Store:
    """As much of a store as a policy sees. Capacities are in chunks."""

    def __init__(self, name="learned", settings=None, **capacities):
        tiers = capacities or {"host": 10**6}
        tier_states = make_tier_states([(tier, chunks * SIZE) for tier, chunks in tiers.items()])
        self.state = {tier_state.name: tier_state for tier_state in tier_states}
        self.costs = Costs()
        self.costs.bind(b"ns", LLAMA)
        self.policy = make_policy(name, tier_states, self.costs, settings)
        self.placement = PlacementIndex(tier_states, self.policy)

    def chain(self, path, now, namespace=b"ns"):
        chain, parent = [], namespace
        for at, name in enumerate(path):
            key = b"%s/%s" % (parent, str(name).encode())
            info = ChunkInfo(key, parent, namespace, 256 * at, 256, SIZE)
            chain.append(self.placement.index.insert(info, now))
            parent = key
        return chain

    def save(self, path, now, session=None, tiers=("host",), namespace=b"ns", **hints):
        chain = self.chain(path, now, namespace)
        self.placement.use(chain, Use(now, True, 256 * len(path), session, **hints))
        for tier_state in map(self.state.get, tiers):
            for chunk in chain:
                if not tier_state.holds(chunk):
                    self.placement.add(chunk, tier_state, SIZE)
        return chain

    def restore(self, path, now, session=None):
        self.placement.use(self.chain(path, now), Use(now, False, 256 * len(path), session))

    def victim(self, now, tier="host"):
        return self.policy.victim(self.state[tier], now, lambda _: True)

    def evict(self, now, keep=0):
        while self.state["host"].chunks > keep:
            self.placement.remove(self.victim(now), self.state["host"], SIZE)

    def chance(self, chain, now, within=60):
        got = explain(self.placement, self.costs, b"ns", chain, 256 * len(chain), now)
        return got.return_chance[within]


def train(store, keep=10**6):
    """Tool calls come back after 17 s, and the rest never. Returns the time at the end."""
    for at in range(600):
        store.save([at, "a"], at, stop="tool_call" if at % 2 else "end")
        if at >= 17 and (at - 17) % 2:
            store.save([at - 17, "a", "b"], at, stop="end")
        store.evict(at, keep)
    return 600


@pytest.mark.parametrize("keep", [10**6, 0], ids=["resident", "evicted"])
def test_it_learns_who_returns_and_when(keep):
    store = Store()
    now = train(store, keep)
    tool, end = store.save("t", now, stop="tool_call"), store.save("e", now, stop="end")
    assert store.chance(tool, now) > 0.8 > 0.2 > store.chance(end, now)
    assert store.chance(tool, now + 100) < 0.5


def test_what_was_learned_survives_a_restart():
    store, again = Store(), Store()
    now = train(store)
    load_learning(again.policy, json.loads(json.dumps(dump_learning(store.policy))))
    tool, end = again.save("t", now, stop="tool_call"), again.save("e", now + 1, stop="end")
    assert again.victim(now + 2) is end[0]
    assert again.chance(tool, now + 2) > 0.8
    saved = dump_learning(again.policy)
    for state, error in [
        (saved | {"version": 3}, NewerState),
        (saved | {"base": [[1.0]]}, DamagedState),
        (saved | {"factors": [[0, 1, [-1.0]]]}, DamagedState),
        (saved | {"mixture": {"steps": 1, "weights": "AAAAAA=="}}, DamagedState),
        (saved | {"mixture": saved["mixture"] | {"steps": -1}}, DamagedState),
    ]:
        with pytest.raises(error):
            load_learning(again.policy, state)
    assert dump_learning(again.policy) == saved


def test_what_the_first_version_learned_is_still_believed():
    base = [[0.02 / width for width in WIDTHS.tolist()]] * 2
    stop = NAMES.index("stop")
    rare = [stop, 1 + zlib.crc32(b"end") % 31, [0.01] * OCTAVES]
    store = Store()
    load_learning(store.policy, {"version": 1, "base": base, "factors": [rare]})
    tool, end = store.save("t", 0, stop="tool_call"), store.save("e", 0, stop="end")
    assert store.chance(tool, 1) > 20 * store.chance(end, 1) > 0
    assert store.policy.reuse.hazard.mixture.steps


def test_each_apis_word_for_a_tool_call_is_one_reason_and_no_other_is():
    store = Store()

    def values(*stops):
        at = 1 + NAMES.index("stop")
        return {store.save([it], 0, stop=it)[0].state.features[at] for it in stops}

    assert len(values("tool_call", "tool_calls", "tool_use")) == 1
    assert len(values("tool_calls", "stop", "length", "abort", "repetition", None)) == 6


def test_it_learns_what_only_two_signals_together_tell():
    """A reply is followed up if it is short and its prompt is too, or if both are long."""
    store, rng, due = Store(), random.Random(1), {}

    def save(name, at, is_long, says_much):
        path = [name, *range(30 * is_long)]
        store.save(path, at, output_tokens=900 if says_much else 20, stop="end")
        return path

    for at in range(900):
        is_long, says_much = rng.random() < 0.5, rng.random() < 0.5
        path = save(at, at, is_long, says_much)
        if is_long == says_much:
            due[at + 20] = path
        if at in due:
            store.save([*due.pop(at), "more"], at, stop="length")
    chances = {
        pair: store.chance(store.chain(save(pair, 900, *pair), 900), 900)
        for pair in product((False, True), repeat=2)
    }
    alike, mixed = (chances[0, 0], chances[1, 1]), (chances[0, 1], chances[1, 0])
    assert min(alike) > 3 * max(mixed)


def test_a_context_that_was_summarised_leaves_before_older_ones_that_go_on():
    store = Store()
    for at in range(400):
        store.save([at, 1, 2, 3], at)
        if at >= 30:
            # One in three is replaced by a summary, soon. The rest go on, later.
            store.save([at - 30, 1, 2, 3, 4] if at % 3 else [at - 3, 1, "summary"], at)
    older, replaced = store.save("abcd", 400), store.save("efgh", 405)
    store.save("efx", 408)
    ends = {older[-1], replaced[-1]}
    assert store.policy.victim(store.state["host"], 410, ends.__contains__) is replaced[-1]
    assert store.chance(replaced, 410) < 0.1 < store.chance(older, 410)


@pytest.mark.parametrize("has_reply", [False, True])
def test_the_last_addition_leaves_out_both_replies(has_reply):
    def added(tokens):
        store = Store()
        for at, (prompt, output) in enumerate([(2000, 700), (2700 + tokens, 90)]):
            length = prompt + output * has_reply
            chain = store.chain(range(length // 256), at)
            use = Use(at, True, length, output_tokens=output, has_reply=has_reply)
            store.placement.use(chain, use)
        return chain[-1].state.features[1 + NAMES.index("added")]

    assert [added(it) for it in (-100, 0, 31, 32, 500)] == [1, 3, 3, 4, 7]


@pytest.mark.parametrize("session", [b"chat", None])
def test_a_restore_and_its_save_are_one_request(session):
    store = Store()
    store.save("ab", 0, session)
    store.restore("ab", 30, session)
    tail = store.save("abc", 38, session)[-1]
    reuse = store.policy.reuse
    assert (reuse.requests, tail.state.turn) == (2, 2)
    intervals = reuse.sample.intervals(40)
    lived = intervals.ages_seconds > 0
    assert intervals.ages_seconds[lived].tolist() == [30, 2]
    assert intervals.reused[lived].tolist() == [1, 0]


def test_untrained_it_evicts_the_oldest_tail_first_also_after_a_restart():
    store = Store()
    for at, name in enumerate("cab"):
        for chunk in store.chain([name, 1], 100.0 * at):
            store.placement.add(chunk, store.state["host"], SIZE)
    store.save("d", 300)
    order = []
    while victim := store.victim(400):
        order.append(victim.info.key)
        store.placement.remove(victim, store.state["host"], SIZE)
    assert order == [b"ns/c/1", b"ns/c", b"ns/a/1", b"ns/a", b"ns/b/1", b"ns/b", b"ns/d"]


@pytest.mark.parametrize("hint", [{"priority": 10}, {"expected_return_seconds": 30}])
def test_a_hint_outweighs_recency_from_a_cold_start(hint):
    store = Store()
    store.save("a", 0, **hint)
    plain = store.save("b", 10)
    assert store.victim(20) is plain[0]


def test_the_chunk_that_is_cheaper_to_get_back_leaves_first():
    store = Store(host=10, disk=10)
    store.costs.bind(b"dear", ModelSpec("dear", 32, 8, 128, "bf16"), Prefill(1e-3, 1e-9, "test"))
    store.save("a", 0, namespace=b"dear")
    lone, copied = store.save("b", 1), store.save("c", 2, tiers=("host", "disk"))
    assert store.victim(50) is copied[0]
    store.placement.remove(copied[0], store.state["host"], SIZE)
    assert store.victim(50) is lone[0]


def test_free_disk_is_used_and_a_full_one_leans_with_the_bottleneck():
    store = Store(host=10, disk=1)
    disk = store.state["disk"]
    store.costs.observe_queue("disk", 0, 10**12)
    assert store.policy.wants(store.save("a", -1e6)[0], disk, -1e6)
    store.save("a", -1e6, tiers=["disk"])
    chunk = store.save("b", 1)[0]
    assert not store.policy.wants(chunk, disk, 1)
    store.costs.observe_load(b"ns", "worker", 0.9, 2)
    assert store.policy.wants(chunk, disk, 2)
    store.costs.observe_queue("disk", 0, 0)
    assert store.policy.wants(chunk, disk, 100)


@pytest.mark.parametrize("tier", ["host", "disk", "s3"])
@pytest.mark.parametrize("is_restored", [False, True])
def test_with_no_timings_a_new_context_takes_the_place_of_an_idle_one(tier, is_restored):
    store = Store(**{"host": 100, tier: 2})
    store.costs.bind(b"tiny", ModelSpec("tiny", 2, 2, 8, "float32"))
    store.costs.observe_queue(tier, 0, 10**12)
    tier_state = store.state[tier]
    store.save("ab", 0, tiers=[tier], namespace=b"unknown")
    store.victim(0.01, tier)
    chain = store.chain("c", 0, b"tiny")
    store.placement.use(chain, Use(30, not is_restored, 256))
    assert store.policy.wants(chain[0], tier_state, 30.5)
    assert store.policy.displaces(chain[0], store.victim(30.5, tier), tier_state, 30.5)


@pytest.mark.parametrize(("put", "wanted"), [(0, True), (1, False)])
def test_s3_is_written_when_it_pays_or_when_prefill_is_only_a_guess(put, wanted):
    store = Store(settings=PolicySettings(s3_dollars_per_put=put), host=10, s3=10)
    assert store.policy.wants(store.save("a", 0)[0], store.state["s3"], 0) == wanted
    assert store.policy.wants(store.save("a", 0, namespace=b"unknown")[0], store.state["s3"], 0)


@pytest.mark.parametrize(("gap", "low", "high"), [(0.1, 5, 5), (20, 25, 60), (5000, 600, 600)])
def test_the_idle_time_out_follows_a_sessions_rhythm_within_bounds(gap, low, high):
    store = Store()
    for turn in range(8):
        tail = store.save(range(turn + 1), turn * gap, b"chat")[-1]
    assert low <= idle_seconds(store.policy, tail) <= high


def test_the_threshold_rule():
    store = Store("threshold", PolicySettings(large_tokens=512, cheap_seconds=0.02), host=9, disk=9)
    small, cheap, dear = (store.save(path, 0)[-1] for path in ("a", "bcd", "efghi"))
    disk = store.state["disk"]
    assert [store.policy.wants(it, disk, 1) for it in (small, cheap, dear)] == [True, False, True]
    assert [expires_at(store.policy, it) for it in (small, cheap)] == [3600, 60]
    assert not store.policy.wants(dear, disk, 3601)


def test_explain_tells_where_a_chain_is_and_what_comes_next():
    store = Store(gpu=4, host=4, disk=100)
    chain = store.save("ab", 0, tiers=("gpu", "host"), expected_return_seconds=30)
    store.save("cd", 5)
    store.victim(10)
    got = explain(store.placement, store.costs, b"ns", chain, 512, now=10)
    assert (got.tokens_by_tier, got.idle_seconds) == ({"gpu": 512, "host": 512}, 10)
    costs = got.restore_seconds
    assert costs["load"] == pytest.approx(costs["gpu"])
    assert costs["gpu"] < costs["host"] < costs["recompute"] < costs["disk"]
    steps = [(step.tier, step.action) for step in got.steps]
    assert steps == [("gpu", "leave"), ("host", "drop"), ("disk", "write")]
    assert got.steps[0].in_seconds == idle_seconds(store.policy, chain[-1]) - 10
    assert 20 < got.steps[1].in_seconds < 200


def test_a_recorded_trace_reads_back_and_hides_the_keys(tmp_path):
    store, use = Store(), Use(1.5, True, 512, b"secret", stop="end", priority=2)
    first, second = store.chain("ab", 0), store.chain("ac", 0)
    path = tmp_path / "trace.jsonl"
    path.write_text(trace_line(first, use, 256, 1) + trace_line(second, use, 256, 1))
    got = [(it.at, it.blocks, it.stop, it.priority) for it in read_trace(path, 256)]
    assert got == [(1.5, [0, 1], "end", 2), (1.5, [0, 2], "end", 2)]
    assert trace_line(first, use, 256, 1) != trace_line(first, use, 256, 2)
    with pytest.raises(InvalidArgument, match="--block-tokens 256"):
        read_trace(path, 512)


@pytest.mark.parametrize("name", POLICIES)
def test_under_random_use_a_victim_is_always_a_leaf_that_may_leave(name):
    store, rng, now = Store(name, host=10**6, disk=10**6), random.Random(3), 1e9
    placement, tier_states = store.placement, list(store.state.values())
    for _ in range(500):
        now += rng.choice([0, 0.01, 5, -3, 300])
        path = [rng.randrange(3) for _ in range(rng.randint(1, 8))]
        session = rng.choice([None, b"a", b"b"])
        if rng.random() < 0.5:
            store.restore(path[: rng.randint(0, len(path))], now, session)
        chain = store.save(path, now, session, tiers=[rng.choice(list(store.state))])
        tier_state = rng.choice(tier_states)
        for above in chain[:-1]:
            assert not store.policy.displaces(chain[-1], above, tier_state, now)
        if tier_state.holds(hole := rng.choice(chain)):
            placement.remove(hole, tier_state, SIZE)
        leaves = [chunk for chunk in placement.index if tier_state.is_leaf(chunk)]
        free = set(rng.sample(leaves, min(len(leaves), rng.choice([0, 1, 1000]))))
        victim = store.policy.victim(tier_state, now, free.__contains__)
        assert victim in free if free else victim is None
        if victim:
            placement.remove(victim, tier_state, SIZE)


def test_memory_stays_bounded_however_many_chunks_pass_through(monkeypatch):
    monkeypatch.setattr(cohort, "_MIN_GHOSTS", 100)
    store, names = Store(), count()

    def churn(sessions):
        for _ in range(sessions):
            at = next(names)
            store.save([at, 0], at, b"%d" % at)
            store.evict(at, keep=40)
        return tracemalloc.take_snapshot().filter_traces([tracemalloc.DomainFilter(True, 0)])

    tracemalloc.start()
    try:
        before, after = churn(400), churn(1200)
    finally:
        tracemalloc.stop()
    # NumPy's arrays are in another domain, and are of a fixed greatest size.
    assert sum(stat.size_diff for stat in after.compare_to(before, "filename")) < 1200 * 60
    assert len(store.policy.reuse.ghosts) <= 100


def test_bad_settings_are_named():
    with pytest.raises(InvalidArgument, match="learned, lru, threshold"):
        make_policy("fifo", [])
    with pytest.raises(InvalidArgument, match="min_idle_seconds"):
        PolicySettings(min_idle_seconds=1000)
    with pytest.raises(InvalidArgument, match="s3_dollars_per_put"):
        PolicySettings(s3_dollars_per_put=float("nan"))


@pytest.mark.parametrize("name", POLICIES)
def test_a_search_for_a_victim_asks_about_no_chunk_that_has_left(name):
    store = Store(name)
    host, (stays,) = store.state["host"], store.save("a", 0)
    assert store.victim(100) is stays
    (gone,) = store.save("b", 100)
    store.placement.remove(gone, host, SIZE)
    # As a pool does, which looks up the chunk's pages.
    assert store.policy.victim(host, 100, {stays: True}.__getitem__) is stays
