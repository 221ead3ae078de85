"""A save that equals this daemon's stale copy is still a write."""

import shutil

import pytest

import kvtier
from tests.s3.test_two_daemons import exported
from tests.support.daemon import wait_until
from tests.support.kv import SPEC, poisoned

X = [1, 2, 3]
OTHERS = {"diverges": [1, 9], "extends": [1, 2, 3, 4], "cuts": [1], "deletes": None}


def change(cache, session, tokens):
    if tokens is None:
        assert cache.delete(session)
    else:
        cache.save(session, tokens, replace=True, wait_for_s3=True)


@pytest.mark.parametrize("restores_first", [False, True])
def test_an_undo_stands(node, restores_first):
    daemon = node(s3_poll="0.01s" if restores_first else "1h")
    a, b = daemon.cache(SPEC), node().cache(SPEC)
    for session, other in OTHERS.items():
        a.save(session, X, wait_for_s3=True)
        change(b, session, other)
        if restores_first:
            a.restore(session, poisoned(len(X)), tokens=X)
        a.save(session, X, replace=True, wait_for_s3=restores_first)
        daemon.flush()
        assert a.history(session) == b.history(session) == X, session


@pytest.mark.parametrize("tokens", [X, [*X, 4]])
def test_metadata_that_comes_back_stands(node, tokens):
    a, b = node().cache(SPEC), node().cache(SPEC)
    a.save("chat", X, metadata=b"1", wait_for_s3=True)
    b.save("chat", X, metadata=b"2", wait_for_s3=True)
    a.save("chat", tokens, metadata=b"1", wait_for_s3=True)
    assert [(c.session("chat").metadata, c.history("chat")) for c in (a, b)] == [(b"1", tokens)] * 2


def test_an_undo_that_could_not_ask_the_bucket_is_kept_as_a_branch(node, proxy, tmp_path):
    cut_off, b = node(s3_endpoint=proxy.endpoint), node().cache(SPEC)
    a = cut_off.cache(SPEC)
    for session in (*OTHERS, "metadata"):
        a.save(session, X, metadata=b"1", wait_for_s3=True)
    proxy.fail("403")
    for session, other in OTHERS.items():
        change(b, session, other)
        a.save(session, X, replace=True)
    b.save("metadata", X, metadata=b"2", wait_for_s3=True)
    a.save("metadata", X, metadata=b"1")
    cut_off.kill()
    proxy.heal()
    cut_off.start().flush()
    branches = [
        (name, tokens) for name, is_branch, tokens in exported(cut_off, tmp_path) if is_branch
    ]
    assert branches == sorted((session, X) for session in (*OTHERS, "metadata"))
    assert cut_off.counter("history_conflicts") == 5


def test_a_plain_save_of_the_stale_copy_is_told_of_the_conflict(node):
    a, b = node().cache(SPEC), node().cache(SPEC)
    a.save("chat", X, wait_for_s3=True)
    change(b, "chat", [9])
    with pytest.raises(kvtier.Conflict, match="branch"):
        a.save("chat", X, wait_for_s3=True)


def test_an_undo_is_not_overwritten_by_an_earlier_save_that_arrives_later(node, proxy, tmp_path):
    late, a = node(s3_endpoint=proxy.endpoint), node().cache(SPEC)
    late.cache(SPEC).save("chat", X, wait_for_s3=True)
    proxy.fail("403")
    late.cache(SPEC).save("chat", [*X, 4])
    a.save("chat", X, replace=True, wait_for_s3=True)
    late.kill()
    proxy.heal()
    late.start().flush()
    assert exported(late, tmp_path) == [("chat", False, X), ("chat", True, [*X, 4])]


def test_saves_that_only_repeat_or_lag_make_no_conflict(node):
    daemons = [node(), node()]
    a, b = (daemon.cache(SPEC) for daemon in daemons)
    assert [a.save("chat", X, replace=True, wait_for_s3=True) for _ in range(3)] == [1, 1, 1]
    assert b.save("chat", X, replace=True, wait_for_s3=True) == 1
    a.save("chat", [*X, 4], replace=True, wait_for_s3=True)
    b.save("chat", X, wait_for_s3=True)
    assert a.history("chat") == b.history("chat") == [*X, 4]
    assert [daemon.counter("history_conflicts") for daemon in daemons] == [0, 0]


def test_a_copy_of_a_data_folder_does_not_overwrite_its_twin(node, proxy, tmp_path):
    first = node()
    first.cache(SPEC).save("chat", X, wait_for_s3=True)
    assert first.stop() == 0
    shutil.copytree(first.data_dir / "sessions", tmp_path / "copy/sessions")
    twin = node(data_dir=tmp_path / "copy", s3_endpoint=proxy.endpoint)
    first.start().cache(SPEC).save("chat", [*X, 4], wait_for_s3=True)
    proxy.fail("403")
    for tokens in ([*X, 5], [*X, 5, 6]):
        twin.cache(SPEC).save("chat", tokens, replace=True)
    twin.kill()
    proxy.heal()
    twin.start().flush()
    assert exported(twin, tmp_path) == [("chat", False, [*X, 4]), ("chat", True, [*X, 5, 6])]


def test_a_daemon_knows_its_own_write_whose_answer_a_crash_took(node, proxy, bucket):
    daemon = node(s3_endpoint=proxy.endpoint)
    cache = daemon.cache(SPEC)
    cache.save("chat", X, wait_for_s3=True)
    (head,) = bucket.sizes("sessions/")
    before = bucket.get(head)
    proxy.fail("lost answer")
    cache.save("chat", [*X, 4])
    wait_until(lambda: bucket.get(head) != before)
    cache.save("chat", [9], replace=True)
    daemon.kill()
    proxy.heal()
    daemon.start().flush()
    assert node().cache(SPEC).history("chat") == [9]
    assert daemon.counter("history_conflicts") == 0
