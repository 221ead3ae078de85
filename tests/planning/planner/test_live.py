import dataclasses

import pytest

from kvtier.client.connectors.outcomes import Contact, Model, Outcome, report_outcome
from kvtier.planning.planner.recorded import SessionRecord, from_sessions
from tests.support.daemon import wait_until
from tests.support.kv import SPEC, kv_for, tokens_for
from tests.support.requests import split_after

GEOMETRY = ["--layers", "2", "--kv-heads", "2", "--head-dim", "16", "--gpu", "h100"]


def test_a_daemons_sessions_and_timings_are_the_workload(make_daemon):
    daemon = make_daemon().start()
    assert "no sessions" in daemon.admin("plan", "--live", *GEOMETRY).stderr
    cache = daemon.cache(SPEC)
    for number, length in enumerate((300, 600, 900)):
        for count in (length // 3, length // 2, length):
            tokens = tokens_for(number, count)
            cache.save(f"chat-{number}", tokens, kv_for(tokens))
    outcome = Outcome(Model(SPEC), "chat-0", 300, lambda: None, Contact.ANSWERED, 75, {"host": 150})
    report_outcome(daemon.client(), outcome)
    split_after(daemon, 1)
    cache.report(prefills=[(0, tokens, tokens / 1000) for tokens in (300, 600, 900, 1200) * 4])
    cache.report(slots=7)
    with cache.admit("chat-0", 300):
        pass
    wait_until(lambda: daemon.admin_json("gate")["models"][0]["service_seconds"])

    answer = daemon.admin_json("plan", "--live", *GEOMETRY)
    assert [one["tokens"] for one in answer["sessions"].values()] == [600, 900, 900]
    assert answer["kv_bytes_per_session"] == daemon.show("chat-1")["kv"][0]["size_bytes"]
    notes = " ".join(answer["assumptions"])
    assert "There are 9 requests" in notes and "3 turns a session" in notes
    assert "scaled to 900 tokens in 0.9" in notes
    assert "25% from the engine's own cache, 50% from kvtier" in notes
    assert "against 7 slots" in notes
    assert not any("bytes a token" in warning for warning in answer["warnings"])

    daemon.cache(dataclasses.replace(SPEC, name="other")).save("lone", tokens, kv_for(tokens))
    assert "--served-name: other, test/model" in daemon.admin("plan", "--live", *GEOMETRY).stderr
    flags = ("--served-name", "other", "--dtype", "fp8")
    other = daemon.admin_json("plan", "--live", *GEOMETRY, *flags)
    assert other["sessions"]["p50"]["tokens"] == 900 and other["gpus_needed"] is None
    assert "stores 256 bytes a token, but this model has 128" in other["warnings"][0]


def test_turns_are_spread_over_a_sessions_life():
    sessions = [SessionRecord(1000, 5, at, at + 400) for at in range(0, 3600, 10)]
    workload = from_sessions("", sessions, 100, 50)
    assert workload.rate == 0.5
    assert (workload.returning_share, workload.mean_gap_seconds) == pytest.approx((0.8, 100))
    assert set(workload.reuse.end) == {850}
