"""A prompt without a session matches to the block, and its conversation leaves no tails behind."""

import dataclasses
import random

import pytest

from kvtier.client.connection.misses import Spared
from kvtier.core.prompt import Prompt
from kvtier.memory.tokens import pack_tokens
from tests.support import state
from tests.support.daemon import wait_until
from tests.support.kv import SPEC, kv_for, poisoned, prefill_from, restore, save, tokens_for

TOKENS, OTHER = tokens_for(1, 3000), tokens_for(2, 3000)


def hit(cache, tokens, **options):
    got = restore(cache, None, tokens, tokens=tokens, **options)
    if not options:
        assert cache.lookup(tokens) == got.ready
    return got.ready


def parting_at(count):
    return TOKENS[:count] + OTHER[:300]


@pytest.mark.parametrize("length", [16, 17, 200, 255, 256, 257, 272, 700])
def test_a_prompt_that_extends_a_bare_prefix_gets_all_of_it(cache, length):
    assert save(cache, None, TOKENS[:length]).stored == length
    assert hit(cache, TOKENS[:length]) == hit(cache, TOKENS) == length


def test_a_prompt_that_leaves_it_gets_each_16_tokens_before_that(cache, session):
    save(cache, None, TOKENS[:700])
    for shared in (0, 15, 16, 100, 255, 256, 300, 527, 528, 687, 699):
        assert hit(cache, parting_at(shared)) == shared - shared % 16
    assert cache.lookup(parting_at(600), session_id=session) == 592


def test_a_restore_may_begin_and_end_within_the_tail(cache):
    save(cache, None, TOKENS[:700])
    for start, limit in [(513, 514), (530, 690), (689, 699), (695, 800)]:
        assert hit(cache, TOKENS, start=start, limit=limit) == min(limit, 700)
    assert hit(cache, parting_at(100), start=20, limit=90) == 90
    kv, into = kv_for(TOKENS, cache.spec), poisoned(len(TOKENS), cache.spec)
    got = cache.restore(None, into, TOKENS, prefill_from(kv, into))
    assert (got.loaded, got.ready) == (700, len(TOKENS))


def test_another_image_or_salt_misses_within_a_tail_and_a_chunk(cache):
    salt = (0, 1, b"salt")
    save(cache, None, TOKENS[:400], media=[salt, (100, 110, b"cat"), (300, 310, b"cat")])
    asked = {
        0: [(0, 1, b"pepper"), (100, 110, b"cat")],
        96: [salt, (100, 110, b"dog")],
        288: [salt, (100, 110, b"cat"), (300, 310, b"dog")],
    }
    assert {cache.lookup(TOKENS, media=media): media for media in asked.values()} == asked
    assert cache.lookup(TOKENS) == 0


def test_the_filter_rules_out_no_hit(cache):
    rng, is_sure = random.Random(1), []
    for length in (100, 700):
        save(cache, None, TOKENS[:length])
    for _ in range(150):
        tokens = parting_at(rng.choice([0, 600, 800, rng.randrange(800)]))
        start = rng.choice([0, 512, 690, rng.randrange(len(tokens))]) % len(tokens)
        prompt = Prompt(pack_tokens(tokens))
        is_sure.append(cache._binding.is_sure_miss(Spared.PREFETCH, None, prompt, start))
        assert not is_sure[-1] or cache.plan(None, tokens, start=start).stored == start
    assert 10 < sum(is_sure) < 140


def test_turns_leave_one_tail_which_outlives_a_restart(make_daemon):
    daemon = make_daemon().start()
    cache = daemon.cache(SPEC)
    for length, more in [(40, 3), (43, 5), (48, 100), (148, 300), (448, 64), (512, 7), (519, 181)]:
        save(cache, None, TOKENS[:length])
        daemon.flush()
        save(cache, None, TOKENS[: length + more])
        tail = (length + more) % 256
        assert daemon.status()["chunks"] == (length + more) // 256 + -(-tail // 16)
        assert hit(cache, parting_at(length)) >= length - length % 16
    daemon.restart()
    wait_until(lambda: cache._binding.is_sure_miss(Spared.PREFETCH, None, Prompt(b"\0" * 2000)))
    assert restore(cache, None, TOKENS, tokens=TOKENS).by_tier == {"disk": 700}
    assert hit(cache, parting_at(600)) == 592
    save(cache, None, TOKENS[:768])
    assert daemon.status()["chunks"] == 3
    daemon.assert_sound()

    # What another conversation goes on from, or a session ends in, is not outgrown.
    save(cache, None, OTHER[:100] + TOKENS[:50])
    save(cache, "chat", TOKENS[:775])
    for tokens in (OTHER[:200], OTHER[:300], TOKENS[:775], TOKENS[:1100]):
        save(cache, None, tokens)
    daemon.restart()
    assert hit(cache, OTHER[:100] + TOKENS) == 150
    assert restore(cache, "chat", TOKENS[:775]).loaded == 775

    # Snapshots in mid-chunk are thinned out as well.
    hybrid = daemon.cache(state.HYBRID)
    ends = [100, 300, 410, 520, 700]
    state.save(hybrid, None, twin := TOKENS[:256] + OTHER[:44])
    for end in ends:
        assert state.save(hybrid, None, TOKENS[:end]).stored == end
    assert state.restore(hybrid, None, twin, tokens=twin).ready == 300
    daemon.restart()
    hits = [state.restore(hybrid, None, TOKENS, tokens=TOKENS, limit=end).ready for end in ends]
    assert hits == [100, 100, 100, 520, 700]
    daemon.assert_sound()


@pytest.mark.parametrize("model", [state.HYBRID, state.RECURRENT], ids=["hybrid", "recurrent"])
def test_a_bare_prefix_keeps_a_snapshot_at_any_token(daemon, spec, session, model):
    cache = daemon.cache(dataclasses.replace(model, name=spec.name))
    assert state.save(cache, None, TOKENS[:700], [592, 700]).stored == 700
    for name, tokens, ready in [(None, TOKENS, 700), (session, parting_at(650), 592)]:
        assert state.restore(cache, name, tokens, tokens=tokens).ready == ready
    assert cache.lookup(parting_at(591)) == 0
