"""Replaced histories through `Sessions`: exact, bounded, expired, and erased."""

import random
import time
from unittest import mock

import pytest

from kvtier.core.errors import Damaged, Overloaded, SessionNotFound, Unavailable
from kvtier.core.media import Media
from tests.history.rig import ids


def test_each_replaced_history_reads_back_whatever_follows_it(run):
    @run
    async def _(rig):
        rng, expected, old = random.Random(0), {}, await rig.save(ids(0, 500))
        for step in range(1, 120):
            kept = rng.choice([len(old.prompt)] * 2 + [rng.randrange(len(old.prompt))])
            new = await rig.save(
                old.prompt.ids[: 4 * kept] + ids(step, 40),
                rng.choice([None, None, b"", b"small", ids(step, 100)]),
                (Media(0, 1, rng.choice([b"cat"] * 9 + [b"dog"])),),
                rng.choice(["t"] * 19 + ["u"]),
            )
            is_same_kind = (old.prompt.media, old.tokenizer) == (new.prompt.media, new.tokenizer)
            if kept < len(old.prompt) or not is_same_kind:
                expected[old.version] = old
            if step % 50 == 0:
                before = rig.room.tenant_bytes
                rig.open()
                assert rig.room.tenant_bytes == before
            old = new
        assert await rig.versions() == sorted(expected, reverse=True)
        for version, history in expected.items():
            assert await rig.read(version) == history

        assert await rig.sessions.delete("ann", "chat", None)
        assert rig.rows("replaced") == rig.rows("replaced_totals") == []
        assert rig.room.used_bytes == 0
        with pytest.raises(SessionNotFound):
            await rig.read(min(expected))


def test_a_thousand_replacements_neither_flush_the_original_nor_pass_the_share(run):
    @run
    async def _(rig):
        rig.open(100_000)
        rig.room.expect(["ann", "bob"])
        original, refused = await rig.save(ids(0, 2000)), 0
        for step in range(1, 1001):
            try:
                last = await rig.save(ids(step, 1000))
            except Overloaded as error:
                assert "replaced_ttl" in str(error)
                refused += 1
        assert refused > 900 and 75_000 <= rig.room.used_bytes < 80_000
        # Before and after each commit, and never for a refusal, which would lose the session's KV.
        assert rig.observer.rewriting.call_count == 2 * (1000 - refused)
        assert await rig.read(1) == original
        assert (await rig.save(last.prompt.ids + ids(0, 1))).version == last.version + 1
        for step in range(3):
            assert (await rig.save(ids(step, 1000), tenant="bob")).version == step + 1


def test_the_oldest_expire_and_the_rest_still_read(run):
    @run
    async def _(rig):
        histories = [await rig.save(ids(0, 900) + ids(step, 3)) for step in range(1, 4)]
        between = time.time()
        histories += [await rig.save(ids(0, 900) + ids(step, 3)) for step in range(4, 6)]
        assert rig.room.used_bytes < 4 * 160
        rig.replaced.ttl_seconds, each_bytes = 1000, rig.room.used_bytes // 4
        with mock.patch("time.time", return_value=between + 1000):
            assert await rig.versions() == [4, 3]
            await rig.replaced.expire()
        rig.open()
        assert (len(rig.rows("replaced")), rig.room.used_bytes) == (2, 2 * each_bytes)
        assert [await rig.read(version) for version in (3, 4)] == histories[2:4]

        rig.replaced.ttl_seconds = 0
        await rig.replaced.expire()
        await rig.save(ids(9, 5))
        assert rig.rows("replaced") == rig.rows("replaced_totals") == []
        assert rig.room.used_bytes == 0 and not rig.replaced.holds(b"ann\0chat")


def test_a_replacement_that_fails_keeps_nothing(run):
    @run
    async def _(rig):
        original = await rig.save(ids(0, 900))
        failing = mock.patch.object(rig.journal.database, "apply", side_effect=Unavailable("full"))
        with failing, pytest.raises(Unavailable):
            await rig.save(ids(1, 900))
        assert rig.room.used_bytes == 0
        await rig.save(ids(2, 900))
        assert await rig.read(1) == original


def test_damage_costs_the_versions_that_build_on_it(run):
    @run
    async def _(rig):
        first = await rig.save(ids(9, 50))
        for tokens in (ids(0, 900) + ids(1, 3), ids(0, 900) + ids(2, 3), ids(3, 5)):
            await rig.save(tokens)
        counted = rig.room.used_bytes
        rig.damage("replaced_totals", 0)
        rig.open()
        assert rig.room.used_bytes == counted
        rig.damage("replaced", 2)
        assert await rig.versions() == [2, 1]
        with pytest.raises(Damaged, match="version 2"):
            await rig.read(2)
        assert await rig.read(1) == first
