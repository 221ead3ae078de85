"""Recurrent state through the public API, against a real daemon."""

import asyncio
import contextlib
import dataclasses
import shutil
import time
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

import kvtier
from kvtier.client.connection.queries import ask_plan
from kvtier.client.transfer.save import SaveCall
from kvtier.history import records
from kvtier.history.database import Database
from kvtier.wire.deadline import Deadline
from kvtier.wire.messages import encode_spec
from kvtier.wire.v1 import cache_pb2 as pb
from tests.support.daemon import wait_until
from tests.support.kv import CHUNK, kv_for, poisoned, tokens_for
from tests.support.state import (
    HYBRID,
    RECURRENT,
    assert_state,
    poisoned_state,
    restore,
    save,
    state_for,
)

TOKENS = tokens_for(1, 9000)
OTHER = tokens_for(2, 2000)


@pytest.fixture(params=[HYBRID, RECURRENT], ids=["hybrid", "recurrent"])
def spec(request):
    return dataclasses.replace(request.param, name=request.node.nodeid)


def only(spec):
    return pytest.mark.parametrize("spec", [spec], indirect=True, ids=[spec.name])


def stored_bytes(daemon):
    return sum(tier["used_bytes"] for tier in daemon.status()["tiers"].values())


def slow_prefill(cache):
    """So that snapshots pay, however slow the drive of a busy machine is measured to be."""
    cache.plan(None, [1])
    cache.report(prefills=[(0, 100, 1.0)] * 4)


@pytest.mark.parametrize("position", [1, CHUNK - 1, CHUNK, CHUNK + 1, 2 * CHUNK, 700])
def test_a_turn_is_restored_to_its_snapshot(cache, session, position):
    assert save(cache, session, TOKENS[:position]).stored == position
    got = restore(cache, session, TOKENS[:position])
    assert (got.ready, got.by_tier, got.version) == (position, {"host": position}, 1)
    longer = TOKENS[: position + 300]
    assert restore(cache, session, longer, tokens=longer).ready == position
    assert cache.lookup(longer, session_id=session) == position
    assert cache.plan(session, longer).stored == cache.prefetch(session, longer) == position


def test_a_hit_ends_at_the_last_snapshot_that_fits(cache, session):
    save(cache, session, TOKENS[:900], [600, 880])
    assert restore(cache, session, TOKENS[:900]).ready == 880
    assert restore(cache, session, TOKENS[:900], limit=879).ready == 600
    assert restore(cache, session, TOKENS[:900], limit=599).loaded == 0
    for edit_at, expected in ((880, 880), (879, 600), (600, 600), (599, 0)):
        edited = TOKENS[:edit_at] + OTHER[:400]
        assert restore(cache, session, edited, tokens=edited).ready == expected
    assert restore(cache, session, TOKENS[:900], start=512).loaded == 880 - 512
    assert restore(cache, session, TOKENS[:900], start=880).loaded == 0


def test_a_save_of_an_earlier_turn_leaves_the_longer_history(cache, session):
    save(cache, session, TOKENS[:900])
    saved = save(cache, session, TOKENS[:600])
    assert (saved, saved.stored, cache.history(session)) == (1, 600, TOKENS[:900])


def test_another_image_is_another_state(cache, session):
    save(cache, session, TOKENS[:900], [400, 900], media=[(500, 520, "cat")])
    for name, expected in (("cat", 900), ("dog", 400)):
        media = [(500, 520, name)]
        assert (
            restore(cache, session, TOKENS[:900], tokens=TOKENS[:900], media=media).ready
            == expected
        )
    assert restore(cache, session, TOKENS[:900]).ready == 900


@only(HYBRID)
def test_a_snapshot_is_of_no_use_without_its_attention_kv(cache, session):
    snapshots = {at: state_for(TOKENS[:at], cache.spec) for at in (500, 900)}
    saved = cache.save(session, TOKENS[:900], kv_for(TOKENS[:800], cache.spec), snapshots=snapshots)
    assert saved.stored == restore(cache, session, TOKENS[:900]).ready == 500


@only(HYBRID)
def test_attention_kv_is_of_no_use_without_a_snapshot(cache, session):
    assert save(cache, session, TOKENS[:900], []).stored == 0
    assert restore(cache, session, TOKENS[:900]).ready == 0


def test_others_hit_the_snapshots_at_whole_chunks(cache, session):
    assert save(cache, None, TOKENS[:600], [512]).stored == 512
    save(cache, session, OTHER[:900], [768, 900])
    assert restore(cache, session + "2", TOKENS[:700], tokens=TOKENS[:700]).ready == 512
    assert restore(cache, None, OTHER[:1000], tokens=OTHER[:1000]).ready == 768


@pytest.mark.parametrize(
    "change",
    [{"revision": "2"}, {"salt": "2"}, {"state": [((3, 24), "float16"), ((4, 64, 64), "float32")]}],
)
def test_another_spec_misses(daemon, cache, session, change):
    save(cache, session, TOKENS[:512])
    assert daemon.cache(dataclasses.replace(cache.spec, **change)).lookup(TOKENS[:512]) == 0
    assert cache.lookup(TOKENS[:512]) == 512


def test_a_second_conversation_is_told_where_it_branches(cache, session):
    slow_prefill(cache)
    save(cache, session, TOKENS[:1500])
    second = TOKENS[:1100] + OTHER[:300]
    got = restore(cache, session + "2", second, tokens=second)
    assert (got.ready, got.snapshot_at) == (0, (1024, len(second) - 16))
    save(cache, session + "2", second, got.snapshot_at)
    third = TOKENS[:1100] + OTHER[500:900]
    assert restore(cache, None, third, tokens=third).ready == 1024
    assert cache.plan(None, third).snapshot_at == (1484,)


def test_a_long_prompt_is_told_of_intervals_and_prefill_pauses_there(cache, session):
    slow_prefill(cache)
    into, calls = poisoned(9000, cache.spec) if cache.spec.layers else None, []
    state = poisoned_state(cache.spec)
    got = cache.restore(session, into, TOKENS, lambda *span: calls.append(span), state=state)
    *intervals, last = got.snapshot_at
    assert intervals and not any(at % CHUNK for at in intervals) and last == 9000 - 16
    assert calls == list(zip((0, *got.snapshot_at), (*got.snapshot_at, 9000), strict=True))
    assert (got.ready, got.recomputed) == (9000, 9000)


def test_older_snapshots_are_thinned_out(cache, session):
    slow_prefill(cache)
    for end in range(300, 9001, 300):
        save(cache, session, TOKENS[:end])
    hits = {cache.lookup(TOKENS[:end], session_id=session) for end in range(300, 9001, 300)}
    assert {8700, 9000} <= hits and 5 <= len(hits) <= 10
    for edit_at in range(1000, 9000, 500):
        hit = cache.lookup(TOKENS[:edit_at], session_id=session)
        assert edit_at - hit <= max(9000 - edit_at, 300)
    assert save(cache, session, TOKENS[:10]).stored == 10
    assert cache.lookup(TOKENS[:10], session_id=session) == 10


def test_a_shared_snapshot_outlives_thinning_and_goes_with_its_last_session(make_daemon, spec):
    daemon = make_daemon().start()
    cache = daemon.cache(spec)
    save(cache, "a", TOKENS[:600], [512, 600])
    save(cache, "b", TOKENS[:512] + OTHER[:100])
    for end in range(1000, 9001, 1000):
        save(cache, "a", TOKENS[:end])
    assert not daemon.verify()["problems"]
    cache.delete("a")
    assert cache.lookup(TOKENS) == 512
    cache.delete("b")
    assert stored_bytes(daemon) == 0
    daemon.assert_idle()


def test_a_snapshot_is_read_while_the_attention_kv_loads(make_daemon):
    daemon = make_daemon().start()
    cache = daemon.cache(HYBRID)
    save(cache, "chat", TOKENS[:1400], [1400])
    daemon.move("chat", "disk")
    assert not daemon.status()["tiers"]["host"]["used_bytes"]
    ask_plan(cache._binding, "chat", None, Deadline.after(20), loads_next=True)
    host = wait_until(lambda: (it := daemon.status()["tiers"]["host"])["snapshot_bytes"] and it)
    assert host["used_bytes"] == host["snapshot_bytes"]
    assert restore(cache, "chat", TOKENS[:1400]).by_tier == {"disk": 1400}


def test_snapshots_outlast_a_restart_and_an_edit_erases_the_later_ones(make_daemon, spec):
    daemon = make_daemon().start()
    cache = daemon.cache(spec)
    save(cache, "chat", TOKENS[:1400], [1024, 1300, 1400])
    daemon.restart()
    got = restore(cache, "chat", TOKENS[:1400])
    assert got.by_tier == {"disk": 1400} and not daemon.verify()["problems"]
    cache.save("chat", TOKENS[:1350] + OTHER[:10], replace=True)
    cache.save("chat", TOKENS[:1400], replace=True)
    assert restore(cache, "chat", TOKENS[:1400]).ready == 1300
    cache.drop("chat")
    daemon.restart()
    assert stored_bytes(daemon) == 0


def test_a_damaged_snapshot_falls_back_to_the_one_before(make_daemon, spec):
    daemon = make_daemon(disk_size="16MiB").start()
    cache = daemon.cache(spec)
    save(cache, "chat", TOKENS[:900], [600, 900])
    assert daemon.stop() == 0
    mark, damaged = state_for(TOKENS[:900], spec)[1].tobytes()[:64], 0
    for path in filter(lambda path: path.is_file(), daemon.data_dir.glob("kv/**/*")):
        if (at := path.read_bytes().find(mark)) >= 0:
            with path.open("r+b") as file:
                file.seek(at)
                damaged += file.write(bytes(64))
    daemon.start()
    assert damaged and restore(cache, "chat", TOKENS[:900]).ready == 600


@pytest.mark.parametrize("transport", ["sockets", "streams"])
@pytest.mark.parametrize("rows", [4, 4096])
def test_every_transport_moves_snapshots(daemon, spec, session, transport, rows):
    spec = dataclasses.replace(spec, state=[((5,), "int64"), ((rows, 256), "float32")])
    cache = daemon.cache(spec, transport=transport)
    assert save(cache, session, TOKENS[:700], [300, 700]).stored == 700
    assert restore(cache, session, TOKENS[:700]).ready == 700
    assert restore(daemon.cache(spec), session, TOKENS[:700], limit=699).ready == 300


@only(RECURRENT)
def test_strides_and_libraries_do_not_change_a_snapshot(daemon, spec, session):
    spec = dataclasses.replace(spec, state=[((3, 4, 5), torch.bfloat16), ((), torch.int64)])
    cache, values = daemon.cache(spec), torch.randn(5, 6, 3).bfloat16()
    strided = values.permute(2, 1, 0)[:, 1:5]
    cache.save(session, [1, 2], snapshots={2: [strided[None], torch.tensor(7)]})
    state = [np.zeros((3, 4, 5), np.uint16), np.zeros((), np.int64)]
    assert cache.restore(session, None, state=state).ready == 2
    assert state[0].tobytes() == strided.contiguous().view(torch.uint8).numpy().tobytes()
    state = [torch.zeros(5, 4, 3).bfloat16().permute(2, 1, 0), torch.tensor(0)]
    cache.restore(session, None, state=state)
    assert torch.equal(state[0], strided) and state[1] == 7


@only(HYBRID)
def test_layer_wise_and_async_calls_take_state(daemon, cache, spec, session):
    tokens, state = TOKENS[:700], poisoned_state(spec)
    with cache.save_layers(session, tokens, kv_for(tokens, spec), snapshots={700: state}) as saving:
        for ours, theirs in zip(state, state_for(tokens, spec), strict=True):
            ours[...] = theirs
        for layer in range(spec.layers):
            saving.layer_computed(layer)
    state = poisoned_state(spec)
    with cache.restore_layers(session, poisoned(800, spec), state=state) as restoring:
        restoring.wait_layer(0)
        assert restoring.ready == 700
        assert_state(state, tokens, spec)

    async def next_turn():
        async with kvtier.AsyncClient(daemon.address) as client:
            await save(other := client.cache(spec), session, TOKENS[:800])
            return await other.restore(session, poisoned(800, spec), state=state)

    assert asyncio.run(next_turn()).ready == 800
    assert_state(state, TOKENS[:800], spec)


def test_with_the_daemon_down_prefill_computes_it_all(tmp_path, spec):
    with kvtier.Client(f"unix://{tmp_path}/none", timeout=0.05) as client:
        into, calls = poisoned(700, spec) if spec.layers else None, []
        prefill, state = lambda *span: calls.append(span), poisoned_state(spec)
        got = client.cache(spec).restore("chat", into, TOKENS[:700], prefill, state=state)
    assert (got.ready, got.loaded, calls) == (700, 0, [(0, 700)])


def test_invalidation_ends_snapshots_too(daemon, cache, session):
    save(cache, session, TOKENS[:512])
    daemon.invalidate(cache.spec.name)
    with pytest.warns(RuntimeWarning, match="invalidated"):
        assert save(cache, session, TOKENS[:768]).stored == 0
    assert daemon.cache(cache.spec).lookup(TOKENS, session_id=session) == 0


@only(HYBRID)
@pytest.mark.parametrize(
    ("snapshots", "message"),
    [
        ([poisoned_state()], "expected a dict from a position"),
        ({0: poisoned_state()}, "a snapshot's position"),
        ({11: poisoned_state()}, "a snapshot's position"),
        ({5: poisoned_state()[:1]}, "has 1 tensors; expected 2"),
        ({5: poisoned_state()[::-1]}, r"snapshots\[5\] tensor 0 has dtype float32"),
        ({5: [one.T for one in poisoned_state()]}, r"tensor 0 has shape \[3, 24\]"),
    ],
)
def test_a_wrong_snapshot_is_named_and_nothing_is_stored(cache, session, snapshots, message):
    with pytest.raises(kvtier.InvalidArgument, match=message):
        cache.save(session, TOKENS[:10], snapshots=snapshots)
    with pytest.raises(kvtier.SessionNotFound):
        cache.history(session)


@only(HYBRID)
def test_state_and_spec_must_agree(daemon, cache, spec, session):
    with pytest.raises(kvtier.InvalidArgument, match="pass the tensors to fill as state="):
        cache.restore(session, poisoned(10, spec), TOKENS[:10])
    plain = daemon.cache(dataclasses.replace(spec, state=()))
    with pytest.raises(kvtier.InvalidArgument, match="the spec lists none"):
        plain.save(session, TOKENS[:10], snapshots={10: poisoned_state()})
    with pytest.raises(kvtier.InvalidArgument, match="kv must be None"):
        daemon.cache(RECURRENT).save(session, TOKENS[:10], kv_for(TOKENS[:10]))


@only(RECURRENT)
def test_a_snapshot_whose_session_lost_its_note_of_it_is_dropped_at_start(make_daemon, spec):
    """The list is written after the history, so a crash can lose it. An old copy does the same."""
    daemon = make_daemon().start()
    cache, sessions = daemon.cache(spec), daemon.data_dir / "sessions"
    save(cache, "chat", TOKENS[:900], [300])
    assert daemon.stop() == 0
    shutil.copytree(sessions, daemon.folder / "earlier")
    daemon.start()
    save(cache, "chat", TOKENS[:900], [768, 900])
    assert daemon.stop() == 0
    shutil.copytree(daemon.folder / "earlier", sessions, dirs_exist_ok=True)
    daemon.start()
    assert restore(cache, "chat", TOKENS[:900]).ready == 768
    cache.delete("chat")
    assert stored_bytes(daemon) == 0


@only(RECURRENT)
def test_a_full_tier_keeps_the_snapshots_that_save_the_most(make_daemon, spec):
    daemon = make_daemon(host_memory="4MiB", disk_size=0).start()
    cache = daemon.cache(dataclasses.replace(spec, state=[((100, 1024), "float32")]))
    save(cache, "long", TOKENS)
    for number in range(30):
        save(cache, f"short {number}", tokens_for(10 + number, 100))
    assert restore(cache, "long", TOKENS).ready == len(TOKENS)
    assert cache.lookup(tokens_for(10, 100), session_id="short 0") == 0


@only(HYBRID)
def test_a_snapshot_does_not_evict_its_own_attention_kv(make_daemon, spec):
    daemon = make_daemon(host_memory="4MiB", disk_size=0, policy="lru").start()
    sizes = {"layers": 2, "kv_heads": 2, "head_dim": 64, "dtype": "float16"}  # 1 KiB a token
    cache = daemon.cache(dataclasses.replace(spec, **sizes, state=[((1200, 256), "float32")]))
    for session in ("chat", None):
        tokens = tokens_for(3 + bool(session), 2048)
        assert save(cache, session, tokens, [1024, 1792, 2048]).stored == 2048
        assert restore(cache, session, tokens, tokens=tokens).ready == 2048
    assert save(cache, "long", TOKENS[:3500]).stored == 0
    assert cache.lookup(TOKENS[:3500], session_id="long") == 0
    daemon.assert_sound()


@only(RECURRENT)
def test_a_snapshot_that_outsizes_the_host_tier_is_named(make_daemon, spec):
    daemon = make_daemon(host_memory="4MiB", disk_size=0).start()
    cache = daemon.cache(dataclasses.replace(spec, state=[((5, 2**20), "uint8")]))
    assert save(cache, "chat", TOKENS[:10]).stored == 0
    assert "a snapshot of 5 MiB does not fit" in daemon.log and "chunk_tokens" not in daemon.log


def test_a_worker_whose_clock_lags_saves_snapshots_after_a_delete(cache, session, monkeypatch):
    clock = SimpleNamespace(time=lambda: time.time() - 2, monotonic=time.monotonic)
    monkeypatch.setattr("kvtier.client.transfer.save.time", clock)
    cache.delete(session)
    assert save(cache, session, TOKENS[:300]).stored == 300


def test_a_restore_gives_the_version_that_it_loaded(daemon, cache, session, monkeypatch):
    save(cache, session, TOKENS[:300])

    def ask_after_another_save(*arguments, **options):
        daemon.cache(cache.spec).save(session, TOKENS[:400])
        return ask_plan(*arguments, **options)

    monkeypatch.setattr("kvtier.client.transfer.hybrid.ask_plan", ask_after_another_save)
    got = restore(cache, session, TOKENS[:400])
    assert (got.ready, got.version) == (300, 1)


@only(HYBRID)
def test_the_first_commit_of_a_turn_also_records_where_its_snapshots_go(make_daemon, spec):
    daemon = make_daemon().start()
    with mock.patch.object(SaveCall, "_store_snapshots", return_value=0):
        save(daemon.cache(spec), "chat", TOKENS[:300])
    daemon.kill()
    with contextlib.closing(Database(daemon.data_dir / "sessions")) as database:
        (record,) = records.first_records(database)
    assert len({chain.namespace for chain in record.chains}) == 2


@only(HYBRID)
def test_a_save_names_no_state_but_its_own_models(daemon, cache, spec, session):
    deadline = Deadline.after(20)
    ours, other = cache._binding, daemon.cache(dataclasses.replace(spec, name="other"))._binding
    for state in (other.state_message(deadline), ours.message(deadline)):
        request = pb.SaveRequest(binding=ours.message(deadline), session=session, state=state)
        with pytest.raises(kvtier.InvalidArgument, match="of the same model"):
            daemon.call(request, pb.SaveResponse)


@only(HYBRID)
def test_a_daemon_that_knows_no_state_stores_no_half_of_a_save(daemon, cache, session, monkeypatch):
    def with_unknown_field(spec):
        message = encode_spec(spec)
        message.MergeFromString(b"\xf8\x07\x01" if spec.state else b"")
        return message

    monkeypatch.setattr("kvtier.client.connection.binding.encode_spec", with_unknown_field)
    with pytest.raises(kvtier.InvalidArgument, match="upgrade it"):
        save(daemon.cache(cache.spec), session, TOKENS[:300])
    with pytest.raises(kvtier.SessionNotFound):
        cache.history(session)


@only(RECURRENT)
def test_the_limit_on_chunks_holds_before_any_work(daemon, spec, session):
    cache, tokens = daemon.cache(dataclasses.replace(spec, chunk_tokens=1)), np.arange(70_000)
    with pytest.raises(kvtier.InvalidArgument, match="raise chunk_tokens"):
        cache.save(session, tokens, snapshots={len(tokens): poisoned_state()})
    with pytest.raises(kvtier.SessionNotFound):
        cache.history(session)
    assert cache.restore(None, None, tokens, limit=10, state=poisoned_state()).ready == 0


@only(RECURRENT)
def test_a_branch_is_found_far_into_a_prompt(daemon, spec, session):
    cache = daemon.cache(dataclasses.replace(spec, chunk_tokens=4))
    slow_prefill(cache)
    save(cache, session, TOKENS[:1500])
    assert 1100 in cache.plan(None, TOKENS[:1101] + OTHER[:300]).snapshot_at


def test_a_retry_counts_as_no_eviction_and_a_turn_as_one_save(daemon, cache, session):
    names = "saves", "lookup_tokens.evicted", "lookup_tokens.unsaved"
    before = [daemon.counter(name) for name in names]
    save(cache, session, TOKENS[:900], [600, 900])
    assert restore(cache, session, TOKENS[:900], limit=899).ready == 600
    assert np.subtract([daemon.counter(name) for name in names], before).tolist() == [1, 0, 299]
