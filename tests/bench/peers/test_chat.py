"""`kvtier-bench chat` against a mock server."""

import json
import signal
import statistics
import subprocess
import threading
from itertools import pairwise

import pytest
from kvtier_bench.chat import app
from kvtier_bench.chat.conversations import Shape, generate
from kvtier_bench.chat.split import Daemons, split_notes
from kvtier_bench.chat.traces import group_requests
from rich.text import Text
from typer.testing import CliRunner

from kvtier.planning.inputs.trace import TraceRequest
from tests.bench.peers.mock_server import DONE, delta, words
from tests.support.daemon import BIN
from tests.support.kv import SPEC, restore, save, tokens_for

SMALL = "--conversations 3 --turns 3 --first-tokens 40 --later-tokens 5 --output-tokens 4"


def invoke(server, flags):
    return CliRunner().invoke(app, [server.url, *flags.split()], env={"COLUMNS": "200"})


def chat(server, flags):
    """The report, and the requests after the trial one."""
    server.bodies.clear()
    done = invoke(server, f"{flags} --json")
    assert done.exit_code == 0, (done.output, done.exception)
    return json.loads(done.stdout), server.bodies[1:]


def test_returning_turns_carry_the_history_and_are_counted_apart(server):
    report, bodies = chat(server, f"{SMALL} --think 0 --system-tokens 10 --session-ids")
    sessions = {}
    for body in bodies:
        sessions.setdefault(body["kv_transfer_params"]["session_id"], []).append(body["messages"])
    assert [len(turns) for turns in sessions.values()] == [3, 3, 3]
    assert len({turns[0][0]["content"] for turns in sessions.values()}) == 1
    assert len({turns[0][1]["content"] for turns in sessions.values()}) == 3
    for first, second, third in sessions.values():
        assert second[:3] == [*first, {"role": "assistant", "content": " r52.0 r52.1 r52.2 r52.3"}]
        assert third[:4] == second
    new, returning = report["new"], report["returning"]
    assert (new["requests"], new["prompt_tokens"], new["output_tokens"]) == (3, 3 * 52, 12)
    assert (returning["requests"], returning["prompt_tokens"]) == (6, 3 * (63 + 74))
    assert returning["cached_tokens"] == 3 * (57 + 68)
    for kind, figures in ((False, new), (True, returning)):
        times = [r["first_token_seconds"] for r in report["requests"] if r["is_returning"] is kind]
        assert figures["first_token"] == {
            "samples": len(times),
            "p50_seconds": statistics.median(times),
            "p99_seconds": max(times),
        }
    assert report["seconds"] == max(record["ended_seconds"] for record in report["requests"])
    assert report["throughput"]["output_tokens_per_second"] == 36 / report["seconds"]
    assert (report["errors"], report["unfinished"]) == ({}, 0)


def test_turns_wait_for_their_start_and_their_think_time(server):
    report, _ = chat(server, f"{SMALL} --think 0.03 --rate 40 --seed 1")
    planned = generate(Shape(3, 3, think_seconds=0.03, rate=40), 1)
    assert 0 == planned[0].turns[0].at_seconds < planned[1].turns[0].at_seconds
    for number, conversation in enumerate(planned):
        records = [record for record in report["requests"] if record["conversation"] == number]
        assert records[0]["sent_seconds"] >= conversation.turns[0].at_seconds
        for turn, (before, after) in zip(conversation.turns[1:], pairwise(records), strict=True):
            assert after["sent_seconds"] >= before["ended_seconds"] + turn.think_seconds


def test_think_times_and_arrivals_have_the_means_asked_for():
    planned = generate(Shape(4000, 2, think_seconds=7, rate=20), 0)
    assert statistics.mean(c.turns[1].think_seconds for c in planned) == pytest.approx(7, rel=0.1)
    assert planned[-1].turns[0].at_seconds == pytest.approx(200, rel=0.1)


def test_concurrency_is_reached_and_never_passed(server):
    barrier = threading.Barrier(3, timeout=60)

    def answer(body):
        if body["max_tokens"] > 1:
            barrier.wait()
        return server.complete(body)

    server.answer = answer
    records = chat(server, "--conversations 9 --turns 1 --concurrency 3")[0]["requests"]
    spans = [(record["sent_seconds"], record["ended_seconds"]) for record in records]
    assert max(sum(start <= at < end for start, end in spans) for at, _ in spans) == 3


def test_a_seed_repeats_the_prompts_and_no_seed_does_not(server):
    runs = [
        chat(server, f"--conversations 1 --turns 1 {seed}")[1]
        for seed in ("--seed 5", "--seed 5", "", "")
    ]
    assert runs[0] == runs[1] != runs[2] != runs[3]


def test_failures_are_counted_and_the_conversation_goes_on(server):
    server.answer = lambda body: (
        (429, [b"busy"]) if len(words(body)) == 41 else server.complete(body)
    )
    report, bodies = chat(server, f"{SMALL} --think 0")
    assert report["errors"] == {"HTTP 429": {"count": 3, "first": "busy"}}
    # The second turn is the first that the server answers, so it is no returning one.
    assert [report[kind]["requests"] for kind in ("new", "returning")] == [6, 3]
    assert report["new"]["first_token"]["samples"] == 3
    assert report["throughput"]["requests_per_second"] == 6 / report["seconds"]
    roles = {tuple(message["role"] for message in body["messages"]) for body in bodies}
    assert roles == {("user",), ("user", "assistant", "user")}
    assert "3 x HTTP 429: busy" in invoke(server, f"{SMALL} --think 0").stdout


def test_a_server_without_counts_gives_no_token_figures(server):
    server.answer = lambda _: (200, [delta(content="a"), DONE])
    report, bodies = chat(server, f'{SMALL} --think 0 --body {{"stream_options":null,"top_k":1}}')
    assert report["throughput"]["output_tokens_per_second"] is None
    assert report["all"]["first_token"]["samples"] == 9
    assert all("stream_options" not in body and body["top_k"] == 1 for body in bodies)


def test_a_trace_keeps_its_prefixes_lengths_and_times(server, tmp_path):
    rows = [(0, 56, [0, 1, 2, 3]), (10, 48, [0, 4, 5]), (900, 70, [0, 1, 2, 6]), (901, 32, [0, 7])]
    trace = tmp_path / "trace.jsonl"
    names = ("timestamp", "input_length", "hash_ids")
    lines = [json.dumps({"output_length": 6, **dict(zip(names, r, strict=True))}) for r in rows]
    trace.write_text("\n".join(lines))
    flags = f"--trace {trace} --block-tokens 16 --requests 3 --shrink 2 --speedup 10 --seed 0"
    report, _ = chat(server, f"{flags} --concurrency 1")
    records = report["requests"]
    assert [(r["conversation"], r["is_returning"]) for r in records] == [(0, 0), (1, 0), (0, 1)]
    # The mock counts the role as a token too.
    assert [r["prompt_tokens"] - 1 for r in records] == [28, 24, 35]
    assert [r["cached_tokens"] - 1 for r in records[1:]] == [8, 24]
    assert [r["output_tokens"] for r in records] == [3, 3, 3]
    assert records[1]["due_seconds"] == pytest.approx(0.001)
    assert records[2]["due_seconds"] == pytest.approx(max(0.09, records[0]["ended_seconds"]))


def test_a_shared_opening_does_not_join_conversations():
    prompts = [[0, 1, 2, 3], [0, 4], [0, 1, 2, 5, 6], [0, 4, 7], [0, 8], [0], [], [0, 1, 2, 5, 9]]
    groups = group_requests(
        [TraceRequest(0, 0, blocks, line=at) for at, blocks in enumerate(prompts)]
    )
    assert [[r.line for r in group] for group in groups] == [[0, 2, 7], [1, 3], [4], [5], [6]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--turns 0", "--turns"),
        ("--think nan", "--think"),
        ("--rate -1", "--rate"),
        ("--speedup 2", "needs --trace"),
        (f"--trace {__file__} --turns 2", "the trace decides"),
        ("--body [1]", "not a JSON object"),
        ('--body {"stream":false}', "decides stream"),
        ('--body {"kv_transfer_params":1}', "must be an object"),
        ("--api-key-env NO_SUCH_VARIABLE", "must name an environment variable"),
    ],
)
def test_bad_flags_send_nothing(server, flags, message):
    done = invoke(server, flags)
    assert done.exit_code == 2
    assert message in Text.from_ansi(done.output).plain
    assert server.bodies == []


@pytest.mark.parametrize("form", ["{}", "ftp://{}", "http://me@{}", "http://{}?a", "http://{}x"])
def test_a_bad_address_is_refused(server, form):
    done = CliRunner().invoke(app, [form.format(server.url.removeprefix("http://"))])
    assert done.exit_code == 2
    assert server.bodies == []


def test_a_run_that_can_not_work_ends_with_the_reason(server):
    server.models = ["a", "b"]
    assert "['a', 'b']; choose one with --model" in str(invoke(server, "").exception)
    server.answer = lambda _: (404, [b"no such model"])
    assert "HTTP 404: no such model" in str(invoke(server, "--model c").exception)
    assert len(server.bodies) == 1
    server.answer = lambda body: (
        (400, [b"long"]) if body["max_tokens"] > 1 else server.complete(body)
    )
    done = invoke(server, f"{SMALL} --think 0 --model a")
    assert "no request was answered; the first got HTTP 400: long" in str(done.exception)


def test_a_run_that_is_stopped_reports_what_it_has(server, tmp_path):
    stuck, release = threading.Event(), threading.Event()

    def answer(body):
        if len(body["messages"]) == 5:
            stuck.set()
            release.wait(60)
        return server.complete(body)

    server.answer = answer
    command = [BIN / "kvtier-bench", "chat", server.url, "--conversations=1", "--think=0"]
    with subprocess.Popen([*command, "--out", tmp_path], stdout=subprocess.PIPE) as process:
        assert stuck.wait(120)
        process.send_signal(signal.SIGTERM)
        assert b"returning" in process.communicate(timeout=50)[0]
    release.set()
    report = json.loads((tmp_path / "chat.json").read_text())
    assert (process.returncode, report["all"]["requests"], report["unfinished"]) == (143, 2, 2)


def test_the_split_is_of_the_run_alone_and_says_when_it_is_not_the_servers(make_daemon):
    daemons = [make_daemon().start() for _ in range(2)]
    tokens, caches = tokens_for(1, 400), [daemon.cache(SPEC) for daemon in daemons]
    counted = Daemons([daemon.address for daemon in daemons])
    restore(caches[0], None, tokens, tokens=tokens)
    counted.restart(1)
    assert "No engine has reported" in split_notes(counted.since(0), 0)[0]
    save(caches[0], None, tokens[:300])
    for cache in caches:
        restore(cache, None, tokens, tokens=tokens, start=100)
    split = counted.since(2)
    assert (split.engine, split.tiers, split.computed) == (200, {"host": 200}, 400)
    assert (
        "25% from the engine's own cache, 25% from kvtier (host 25%)" in split_notes(split, 800)[0]
    )
    assert "The replies had 900" in split_notes(split, 900)[-1]
    assert "The replies had" not in split_notes(split, 800)[-1]


def test_a_daemon_that_does_not_answer_costs_no_run(server, tmp_path):
    server.bodies.clear()
    done = invoke(server, f"{SMALL} --daemon unix://{tmp_path}/none")
    assert "--daemon" in str(done.exception) and server.bodies == []
