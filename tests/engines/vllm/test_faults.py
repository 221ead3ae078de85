"""A fault is a shorter hit: every request ends, on the right bytes, and its blocks come back."""

import pytest

from tests.engines.vllm.configs import full, sliding
from tests.support.daemon import wait_until
from tests.support.kv import tokens_for

PROMPT = tokens_for(1, 600)
LAYOUTS = {"full": [full()], "sliding": [sliding(300)], "hybrid": [full(), sliding(300)]}


def promised(engine, *arguments):
    """A request whose lookup has hit, and whose load has not begun."""
    request = engine.add(*arguments)
    engine.await_lookups()
    return request


def reachable(engine):
    """What the scheduler and each worker think of the daemon."""
    sides = [engine.connector._scheduler, *(rank.connector._worker for rank in engine.ranks)]
    return [side._daemon.is_up for side in sides]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_kv_that_goes_after_the_lookup_is_recomputed(start, session, histories, layout):
    engine = start(specs=LAYOUTS[layout], tensor=2)
    engine.run(PROMPT[:520], 1, session + " too")
    engine.run(PROMPT, 1, session)
    request = promised(engine, PROMPT, 3, session)
    histories.drop(session)
    engine.drain()
    # Where a window slides, the blocks before a failed one are not enough to go on from.
    expected = (602 - 512, 2 * 5, 0) if layout == "full" else (602, 0, 1)
    assert request.promised == 592
    assert (request.computed, engine.failed_blocks, engine.failed_requests) == expected


def test_the_daemon_dies_and_comes_back(start, frail, session, caplog):
    engines = [start(specs=specs) for specs in LAYOUTS.values()]
    for engine in engines:
        engine.run(PROMPT, 1, session)
    frail.flush()
    requests = [promised(engine, PROMPT, 3, session) for engine in engines]
    frail.kill()
    for engine, request in zip(engines, requests, strict=True):
        engine.drain()
        assert (request.promised, request.computed) == (592, 602)
        assert engine.run(PROMPT, 1, session).promised == 0
    assert caplog.text.count("passed over until it answers") == 1

    late = start()
    assert late.run(PROMPT, 1, session).promised == 0
    engines[1].update("second")
    assert engines[1].reset_prefix_cache(reset_connector=True) is True

    frail.start()
    for engine, hit in zip([*engines, late], [592, 0, 592, 592], strict=True):
        wait_until(lambda engine=engine: all(reachable(engine)))
        assert engine.run(PROMPT, 1, session).promised == hit
    frail.assert_sound()


def test_a_slow_save_keeps_its_blocks_and_stops_no_step(start, frail, session):
    engine = start(blocks=51)
    request = engine.add(PROMPT, 20, session)
    engine.await_lookups()
    frail.pause()
    engine.step_until(lambda: request.num_output_tokens == 10)
    # While it runs, its save frees nothing, and must not keep vLLM from preempting.
    assert engine.connector.has_pending_push_work()
    assert not engine.connector.has_pending_block_frees()
    engine.preempt(request)
    engine.finish(request, "abort")
    # These take, and overwrite, every block that they can get. kvtier passes them by.
    for seed in range(4):
        other = engine.add(tokens_for(seed + 2, 200), 20, resumable=True)
        engine.step_until(lambda other=other: other.stop)
    assert engine.connector.has_pending_block_frees()
    frail.resume()
    engine.drain()
    assert engine.run(PROMPT, 1, session).promised == 512


def test_a_daemon_that_hangs_is_waited_for_once(start, frail, session):
    engine = start({"lookup_timeout": 0.1, "timeout": 0.2})
    frail.pause()
    wait_until(lambda: engine.run(PROMPT, 2, session) and not any(reachable(engine)))
    request = engine.add(PROMPT, 1, session)
    engine.step()
    assert request.stop
    engine.step()
    assert not engine.connector.has_pending_push_work()


def test_an_abort_during_a_load_saves_nothing_from_its_blocks(start, frail, session):
    engine = start()
    engine.run(PROMPT, 1, session)
    request = promised(engine, PROMPT, 5, f"{session}-fork")
    frail.pause()
    engine.step()
    assert request.is_loading
    engine.finish(request, "abort")
    assert not engine.connector.has_pending_push_work()
    frail.resume()
    engine.drain()
    frail.assert_sound()


def test_a_pass_that_fails_saves_nothing(start):
    engine = start()
    engine.add(PROMPT, 1)

    def fail(*_):
        raise MemoryError

    engine.ranks[0].forward = fail
    with pytest.raises(MemoryError):
        engine.drain()
    engine.close()
    assert start().run(PROMPT, 1).promised == 0


def test_kv_that_gave_nans_is_not_saved(start):
    engine = start()
    engine.run(PROMPT, 2, num_nans_in_logits=1)
    assert engine.run(PROMPT, 1).promised == 0
