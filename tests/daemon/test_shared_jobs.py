"""Ranks.Step, one call at a time, with ranks that die, stall, come late or break its rules."""

import contextlib
import dataclasses

import numpy as np
import pytest

import kvtier
from kvtier.core.stripes import stripe_of, striped
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1 import cache_pb2
from kvtier.wire.v1 import ranks_pb2 as pb
from tests.support.daemon import Daemon
from tests.support.kv import CHUNK, tokens_for
from tests.support.raw import RawWorker, starts_of

BLOCK = 16
BLOCK_BYTES = (1024, 3072)
"""Of the two ranks. So a chunk is 64 KiB, and a window has four."""
SHORT, LONG = tokens_for(1, 2 * CHUNK), tokens_for(2, 6 * CHUNK)


def shard_of(name, rank):
    layers = BLOCK_BYTES[rank] // 1024
    group = kvtier.LayerGroup(layers, 1, 1, block_bytes=1024)
    return kvtier.ModelSpec(
        name, layers, 1, 1, "uint8", groups=[group], block_tokens=BLOCK, rank=rank, ranks=2
    )


class Rank(RawWorker):
    def __init__(self, daemon, spec, stripe):
        super().__init__(daemon.address, spec)
        self.stripe, self.engine = stripe, abs(hash(spec.name))

    def kv(self, window):
        size_bytes = CHUNK // BLOCK * BLOCK_BYTES[self.stripe]
        return b"".join(
            np.random.default_rng([self.stripe, start]).bytes(size_bytes)
            for start in starts_of(window)
        )

    def step(self, seconds=30, **fields):
        """The window, or None if it was not ready in time."""
        request = pb.StepRequest(lease=self.lease, engine=self.engine, **fields)
        answers = self.channel.call(request, pb.StepResponse, Deadline.after(seconds)).answers
        return pb.JobAnswer.FromString(answers[0]).window if answers else None

    def join(self, name, seconds=30, **fields):
        self.lease = self.new_lease()
        join = pb.JoinJob(lease=self.lease.number, name=name, stripe=self.stripe, **fields)
        return self.step(seconds, joins=[join])

    def save(self, tokens, name="save", seconds=30):
        request = cache_pb2.SaveRequest(
            binding=self.binding, prompt=prompt_of(tokens), kv_tokens=len(tokens)
        )
        return self.join(name, seconds, save=request)

    def restore(self, tokens, readers=2, seconds=30):
        request = cache_pb2.RestoreRequest(
            binding=self.binding, prompt=prompt_of(tokens), limit=len(tokens)
        )
        return self.join("restore", seconds, readers=readers, restore=request)

    def ask(self, number, seconds=30):
        return self.step(seconds, awaits=[pb.AwaitWindow(lease=self.lease.number, window=number)])

    def fill(self, window):
        self.write(self.lease, starts_of(window), self.kv(window))

    def check(self, window):
        assert window.slots and self.read(self.lease, starts_of(window)) == self.kv(window)


def prompt_of(tokens):
    return cache_pb2.Prompt(ids=np.array(tokens, "<u4").tobytes())


@pytest.fixture(scope="module")
def _small():
    with contextlib.closing(Daemon(host_memory="1MiB", disk_size=0)) as daemon:
        yield daemon.start()


@pytest.fixture
def daemon(_small):
    yield _small
    _small.assert_sound()


@pytest.fixture
def spec(session):
    return striped([shard_of(session, rank) for rank in range(2)])


@pytest.fixture
def ranks(daemon, spec):
    with Rank(daemon, spec, 0) as first, Rank(daemon, spec, 1) as second:
        yield first, second
        first.disconnect()
        second.disconnect()


def store(ranks, tokens):
    first, second = ranks
    window = first.save(tokens)
    assert second.save(tokens) == window
    while window.slots:
        first.fill(window)
        second.fill(window)
        # It leaves at once if it is sure that no other window follows.
        has_left = first.ask(window.number + 1, seconds=0.3) is not None
        window = second.ask(window.number + 1)
        assert has_left != bool(window.slots)
        assert has_left or first.ask(window.number) == window


def test_a_chunk_is_stored_only_with_its_last_stripe(ranks, cache):
    first, second = ranks
    first.fill(first.save(SHORT))
    assert first.ask(2).last
    second.fill(second.save(SHORT))
    assert cache.lookup(SHORT) == 0
    assert second.ask(2).stored_tokens == len(SHORT)
    for rank in ranks:
        rank.check(rank.restore(SHORT))


def test_the_last_rank_to_join_hears_of_the_end(ranks, cache):
    first, second = ranks
    window = first.save(SHORT)
    second.fill(second.save(SHORT))
    assert second.ask(2, seconds=0.3) is None
    first.fill(window)
    assert first.ask(2) == cache_pb2.Window(last=True)
    assert second.ask(2).stored_tokens == cache.lookup(SHORT) == len(SHORT)


def test_a_chunk_holds_the_stripes_as_its_spec_s_layers(ranks, cache):
    store(ranks, SHORT)
    pools = np.zeros((4, 2 * CHUNK // BLOCK, 1024), np.uint8)
    assert cache.restore(None, kvtier.Paged(list(pools), range(32)), SHORT).ready == len(SHORT)
    window = cache_pb2.Window(slots=[cache_pb2.Slot(start=0)])
    assert pools[:, :16].tobytes() == b"".join(rank.kv(window) for rank in ranks)


@pytest.mark.parametrize("fault", ["leaves", "dies", "writes nothing", "writes half"])
def test_a_save_that_loses_a_rank_stores_nothing_more(daemon, ranks, cache, fault):
    first, second = ranks
    window = first.save(LONG)
    second.save(LONG)
    if fault == "writes half":
        head = cache_pb2.Window(slots=window.slots[:2])
        second.fill(head)
    if fault == "leaves":
        second.release(second.lease)
    elif fault == "dies":
        second.disconnect()
    else:
        assert second.ask(2).last
    # The first rank may be in mid-copy.
    assert daemon.status()["leased_bytes"] == 4 * 2**16
    first.fill(window)
    assert first.ask(2) == cache_pb2.Window(last=True)
    daemon.assert_idle()
    assert cache.lookup(LONG) == 0


def test_a_rank_that_asks_again_after_its_fault_leaves_only_once(daemon, ranks):
    first, second = ranks
    first.save(LONG)
    second.save(LONG)
    assert second.step(awaits=[pb.AwaitWindow(lease=second.lease.number, window=2)] * 2).last
    assert daemon.status()["leased_bytes"] == 4 * 2**16
    first.release(first.lease)
    daemon.assert_idle()


def test_a_rank_that_never_comes_is_waited_for_until_the_deadline(daemon, ranks, cache):
    first, second = ranks
    first.fill(first.save(SHORT, seconds=1))
    assert first.ask(2).last
    daemon.assert_idle()
    # Its stripe would meet pages that the other's is no longer in.
    second.fill(second.save(SHORT, seconds=1))
    assert second.ask(2).last
    daemon.assert_idle()
    assert cache.lookup(SHORT) == 0


def test_a_restore_keeps_a_window_until_all_are_done_with_it(daemon, ranks):
    store(ranks, LONG)
    first, second = ranks
    first.check(window := first.restore(LONG))
    assert first.ask(2, seconds=0.3) is None
    assert second.restore(LONG) == window
    assert first.ask(2, seconds=0.3) is None
    second.check(window)
    second.check(last := second.ask(2))
    second.release(second.lease)
    assert first.ask(2) == last and last.last
    first.check(last)


@pytest.mark.parametrize("fault", ["dies", "never comes"])
def test_a_restore_goes_on_without_a_rank(ranks, fault):
    store(ranks, LONG)
    first, second = ranks
    first.check(first.restore(LONG, seconds=1))
    if fault == "dies":
        second.restore(LONG)
        second.disconnect()
    first.check(first.ask(2))


def test_a_remote_rank_that_stalls_loses_its_lease(make_daemon, spec):
    daemon = make_daemon(host_memory="1MiB", disk_size=0, lease_timeout=1).start()
    with Rank(daemon, spec, 0) as first, Rank(daemon, spec, 1) as second:
        window = second.save(LONG)
        first.fill(first.save(LONG))
        assert first.ask(2) == cache_pb2.Window(last=True)
        with pytest.raises(kvtier.Unavailable, match="has ended"):
            second.fill(window)
    daemon.assert_sound()


def test_calls_that_break_the_rules_are_refused(daemon, ranks, spec):
    first, second = ranks
    window = first.save(SHORT, seconds=3)
    with Rank(daemon, spec, 0) as twin, pytest.raises(kvtier.InvalidArgument, match="one stripe"):
        twin.save(SHORT)
    with Rank(daemon, spec, 2) as third, pytest.raises(kvtier.InvalidArgument, match="spec has 2"):
        third.save(SHORT)
    with (
        Rank(daemon, dataclasses.replace(spec, salt="other"), 1) as stranger,
        pytest.raises(kvtier.InvalidArgument, match="differ in its spec"),
    ):
        stranger.save(SHORT)
    with pytest.raises(kvtier.InvalidArgument, match="done with window 2"):
        first.ask(3)
    with pytest.raises(kvtier.InvalidArgument, match="a save or a restore"):
        second.join("nothing")
    with pytest.raises(kvtier.InvalidArgument, match="readers"):
        second.restore(SHORT, readers=0)
    first.fill(window)
    with pytest.raises(kvtier.InvalidArgument, match="only once"):
        first.fill(window)
    with pytest.raises(kvtier.InvalidArgument, match=r"Ranks\.Step"):
        first.advance(first.lease, window)


def test_stripes_must_fit_the_spec(spec):
    assert [stripe_of(spec, at).within(32) for at in range(2)] == [(0, 2048), (2048, 8192)]
    for change in ({"stripes": [1, 2]}, {"stripes": [4]}, {"stripes": [0, 4]}, {"rank": 1}):
        with pytest.raises(kvtier.InvalidArgument, match="stripe"):
            dataclasses.replace(spec, **change)
    other = striped([shard_of(spec.name, 0), dataclasses.replace(shard_of(spec.name, 1), salt="a")])
    assert other != spec
