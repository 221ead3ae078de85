"""A program that calls the client itself: each request counts once, and its tokens add up."""

import contextlib
import dataclasses
import subprocess
import sys

import numpy as np
import pytest

import kvtier
from kvtier.client.outcomes import reporter
from kvtier.wire.messages import encode_spec
from kvtier.wire.v1 import cache_pb2
from kvtier.wire.v1 import requests_pb2 as pb
from tests.support.damage import flip_chunk
from tests.support.kv import CHUNK, SPEC, kv_for, poisoned, prefill_from, restore, save, tokens_for
from tests.support.requests import accounts, requests_of, split_after

TOKENS = tokens_for(1, 4 * CHUNK)


def compute(cache, session, tokens, **options):
    into = poisoned(len(tokens), cache.spec)
    prefill = prefill_from(kv_for(tokens, cache.spec), into)
    return cache.restore(session, into, tokens, prefill, **options)


def test_every_kind_of_restore_is_one_request(daemon, cache, session):
    save(cache, session, TOKENS[:600])
    daemon.move(session, "disk")
    restore(cache, session, TOKENS[:600], limit=CHUNK)
    restore(cache, session, TOKENS, tokens=TOKENS, start=100)
    compute(cache, None, tokens_for(2, 700))  # A sure miss, which makes no call.
    with cache.restore_layers(session, poisoned(600, cache.spec)):
        pass
    compute(cache, session, [*TOKENS[:300], *range(400)])
    assert accounts(daemon, cache.spec.name, 5) == [
        {"disk": CHUNK, "partial": 600 - CHUNK},
        {"engine": 100, "host": CHUNK - 100, "disk": 600 - CHUNK, "new": 424},
        {"new": 700},
        {"host": 600},
        {"host": 300, "diverged": 300, "new": 100},
    ]


def test_a_program_that_restores_only_its_hits_has_its_misses_counted(daemon, cache, session):
    def turn(tokens, ask):
        if hit := ask(tokens):
            restore(cache, None, tokens[:hit], tokens=tokens[:hit])
        save(cache, None, [*tokens, 7])

    prompts = [tokens_for(seed, 2 * CHUNK) for seed in range(3)]
    turn(prompts[0], cache.lookup)
    turn(prompts[1], lambda tokens: cache.lookup(tokens) or cache.lookup(tokens))
    turn(prompts[2], lambda tokens: cache.plan(None, tokens).prefix)
    turn([*prompts[0], 8, 9], cache.lookup)
    # Neither a question alone nor a save alone is a request.
    cache.lookup(tokens_for(4, 600))
    cache.lookup(prompts[1])
    save(cache, None, [*prompts[1], 7, 7])
    turn(prompts[2], cache.lookup)
    hits = [{"host": 512, "new": 2}, {"host": 512}]
    assert accounts(daemon, cache.spec.name, 5) == [{"new": 512}] * 3 + hits


def test_the_first_rank_speaks_for_all_and_a_hybrid_counts_once(daemon, spec, session):
    with kvtier.Client(daemon.address) as client:
        for rank in (1, 0):
            cache = client.cache(dataclasses.replace(spec, rank=rank, ranks=2), timeout=20)
            save(cache, session, TOKENS)
            restore(cache, session, TOKENS)
        hybrid = client.cache(dataclasses.replace(spec, state=[((4,), "uint8")]), timeout=20)
        state = [np.zeros(4, np.uint8)]
        hybrid.save(session, TOKENS, kv_for(TOKENS), snapshots={700: state})
        hybrid.restore(session, poisoned(len(TOKENS)), state=state)
    assert accounts(daemon, spec.name, 2) == [{"host": 1024}, {"host": 700, "unsaved": 324}]


def test_a_load_that_fails_is_computed(daemon, cache, session):
    save(cache, session, TOKENS)
    daemon.move(session, "disk")
    flip_chunk(daemon, TOKENS, 2, cache.spec)
    for _ in range(2):
        restore(cache, session, TOKENS)
    expected = [{"disk": 512, "failed": 512}, {"host": 512, "evicted": 512}]
    assert accounts(daemon, cache.spec.name, 2) == expected


def test_prefill_saved_is_that_of_kvtiers_hits_by_the_workers_timings(daemon, cache, session):
    cache.report(prefills=[(0, end, end / 100) for end in (256, 512, 1024, 2048) * 4])
    save(cache, session, TOKENS)
    restore(cache, session, TOKENS)
    restore(cache, session, TOKENS, start=768)
    saved = [one["prefill_saved_seconds"] for one in requests_of(daemon, cache.spec.name, 2)]
    assert saved == pytest.approx([10.24, 2.56], rel=0.05)


def test_an_outage_loses_no_request_and_counts_none_twice(make_daemon, monkeypatch):
    # So that most are kept as a sum.
    monkeypatch.setattr(reporter, "_BACKLOG_BYTES", 20_000)
    daemon = make_daemon()
    cache = daemon.cache(SPEC)
    for seed in range(30):
        compute(cache, None, tokens_for(seed, 300))
    for _ in range(3):
        with pytest.raises(kvtier.Unavailable):
            restore(cache, None, TOKENS, tokens=TOKENS)
    daemon.start()
    save(cache, None, TOKENS)
    assert split_after(daemon, 31).reasons == {"outage": 30 * 300 + 1024}

    # A report that the daemon gets too late is sent again.
    restore(cache, None, TOKENS, tokens=TOKENS)
    daemon.pause()
    compute(cache, None, TOKENS, timeout=1.5)
    daemon.resume()
    restore(cache, None, TOKENS, tokens=TOKENS)
    split = split_after(daemon, 34)
    assert (split.tiers, split.total) == ({"host": 2048}, 30 * 300 + 4 * 1024)


def test_a_script_that_exits_at_once_is_counted(daemon, spec):
    script = (
        "import sys, kvtier, numpy as np\n"
        "spec = kvtier.ModelSpec(sys.argv[2], 1, 1, 8, 'float16')\n"
        "kv = [[np.zeros((1, 9, 8), np.float16) for _ in 'kv']]\n"
        "kvtier.Client(sys.argv[1]).cache(spec, timeout=20).restore(None, kv, range(9))"
    )
    subprocess.run([sys.executable, "-c", script, daemon.address, spec.name], check=True)
    assert accounts(daemon, spec.name, 1) == [{"new": 9}]


def report(daemon, spec, *outcomes, number=1):
    group = pb.OutcomeGroup(binding=cache_pb2.Binding(spec=encode_spec(spec)), outcomes=outcomes)
    request = pb.ReportOutcomesRequest(reporter=hash(spec.name) % 2**63, number=number)
    request.groups.append(group)
    daemon.call(request, pb.ReportOutcomesResponse)


@pytest.mark.parametrize(
    "fields",
    [
        {"engine_tokens": 11},
        {"tiers": [{"tier": "host", "tokens": 6}, {"tier": "disk", "tokens": 6}]},
        {"tiers": [{"tier": "chosen", "tokens": 1}]},
        {"prompt": {"ids": bytes(41)}},
        {"prompt": {"ids": bytes(8), "media": [{"start": 1, "end": 9, "hash": b"x"}]}},
        {"age_seconds": float("nan")},
        {"request_id": "x" * 257},
        {"session": ""},
    ],
    ids=str,
)
def test_a_bad_report_counts_for_nothing_and_a_repeated_one_once(daemon, spec, fields):
    spec = dataclasses.replace(spec, name=spec.name[:200])
    good = pb.Outcome(prompt_tokens=10, engine_tokens=4)
    with contextlib.suppress(kvtier.InvalidArgument):
        report(daemon, spec, good, pb.Outcome(prompt_tokens=10, **fields))
        pytest.fail("it was taken")
    for _ in range(2):
        report(daemon, spec, good)
    assert accounts(daemon, spec.name, 1) == [{"engine": 4, "new": 6}]


def test_a_request_is_found_by_its_replys_id_or_by_the_gateways(daemon, spec):
    ids = {"a1": "chatcmpl-a1-77", "b2": "1_cmpl-b2-0-77", "c3": "resp_c3-77"}
    others = ["chatcmpl-a11-77", "chatcmpl-1a1-77"]
    sent = [pb.Outcome(prompt_tokens=10, request_id=one) for one in (*ids.values(), *others)]
    report(daemon, spec, *sent)
    ids |= {"chatcmpl-a1": ids["a1"], "cmpl-b2": ids["b2"], "resp_c3": ids["c3"]}
    for given, whole in ids.items():
        found = daemon.call(pb.ExplainRequestRequest(id=given), pb.ExplainRequestResponse)
        assert found["request"]["id"] == whole
