"""One workload in every kind of file gives the same requests, to `plan` and to `simulate`."""

import csv
import gzip
import io
import json
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest
from pyarrow import parquet
from typer.testing import CliRunner

from kvtier.cli.admin import app
from kvtier.planning.inputs import containers
from kvtier.planning.inputs.trace import TraceError, TraceOptions, load_trace

START = datetime(2026, 3, 2, 9, tzinfo=UTC)
# Seconds, session, input, output, and the ids of blocks of 16 tokens.
TURNS = [
    (0.25, "a", 40, 9, [1, 2]),
    (7.5, "b", 33, 20, [3, 4]),
    (61, "a", 70, 5, [1, 2, 5, 6]),
    (90.125, "b", 64, 1, [3, 4, 7, 8]),
]


def moment(seconds):
    return START + timedelta(seconds=seconds)


def flat(at, session, sent, made, _):
    return {"timestamp": moment(at), "session_id": session, "input_tokens": sent, "output": made}


def openai(at, session, sent, made, _):
    details = {"prompt_tokens_details": {"cached_tokens": 3}, "total_tokens": sent + made}
    usage = {"prompt_tokens": sent, "completion_tokens": made, **details}
    asked = {"stop": ["\n"], "priority": 0, "version": "2.1", "input": "Hello", "chat": [{"a": 1}]}
    return {"created_at": moment(at), "conversation_id": session, "usage": usage, **asked}


def nested(at, session, sent, made, _):
    response = {"created": 5, "usage": {"input_tokens": sent, "output_tokens": made}}
    return {"ts": moment(at).timestamp(), "metadata": {"session_id": session}, "response": response}


def anthropic(at, session, sent, made, _):
    cached = {"cache_read_input_tokens": sent - 8, "cache_creation_input_tokens": 8}
    usage = {"input_tokens": 0, "output_tokens": made, **cached}
    return {"time_ms": at * 1000, "session": session, "usage": usage}


def bedrock(at, session, sent, made, _):
    cached = {"cacheReadInputTokenCount": sent - 9, "cacheWriteInputTokenCount": 8}
    counts = {"input": {"inputTokenCount": 1, **cached}, "output": {"outputTokenCount": made}}
    return {"meta": {"time_s": at}, "attributes": {"gen_ai.conversation.id": session}, **counts}


def misleading(at, session, sent, made, _):
    others = {"context_length": 8192, "response_length": 900, "time_ms": 35, "log_type": "access"}
    usage = {"promptTokenCount": sent, "candidatesTokenCount": made}
    nested = {"request": {"ts": moment(at).timestamp() * 1000}, "usageMetadata": usage}
    return {"session": session, **others, "cost|usd": 1, **nested}


def data_frame(at, session, sent, made, _):
    number, clock = [turn[0] for turn in TURNS].index(at), moment(at).time().isoformat()
    turn = {"chat_id": number, "parent_chat_id": number - 2.0 if number > 1 else None}
    return turn | {"date": "2026-03-02", "timestamp": clock, "input": sent, "output": made}


def bailian(at, session, sent, made, ids):
    number = [turn[0] for turn in TURNS].index(at)
    turn = {"chat_id": number, "parent_chat_id": max(number - 2, -1), "timestamp": at}
    return turn | {"input_length": sent, "output_length": made, "hash_ids": ids}


def mooncake(at, _, sent, made, ids):
    row = {"timestamp": int(at * 1000), "input_length": sent, "output_length": made}
    return row | {"hash_ids": ids}


def dumps(value, **options):
    return json.dumps(value, default=datetime.isoformat, **options)


def as_parquet(rows):
    table = pa.Table.from_struct_array(pa.array(rows))
    if pa.types.is_timestamp(table[0].type):
        table = table.set_column(0, table.field(0).name, table[0].cast(pa.timestamp("ns", "CET")))
    parquet.write_table(table, file := io.BytesIO())
    return file.getvalue()


def as_csv(rows):
    table = pa.Table.from_struct_array(pa.array(rows)).flatten().flatten()
    writer = csv.DictWriter(file := io.StringIO(), table.column_names)
    writer.writeheader()
    writer.writerows(table.to_pylist())
    return file.getvalue().encode()


CONTAINERS = {
    "lines": lambda rows: "\n".join(map(dumps, rows)).encode(),
    "array": lambda rows: dumps(rows).encode(),
    "indented array": lambda rows: gzip.compress(dumps(rows, indent=2).encode("utf-16")),
    "indented objects": lambda rows: "\n".join(dumps(row, indent=2) for row in rows).encode(),
    "export": lambda rows: dumps({"created": 5, "data": rows}).encode(),
    "export in lines": lambda rows: dumps({"data": rows}).replace("[{", "[\n{", 1).encode(),
    "csv": as_csv,
    "parquet": as_parquet,
}
each_container = pytest.mark.parametrize("container", CONTAINERS)


@pytest.fixture
def saved(tmp_path):
    def save(container, rows):
        (path := tmp_path / "requests").write_bytes(CONTAINERS[container](rows))
        return path

    return save


def admin(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(result.stdout), result.stderr


@each_container
@pytest.mark.parametrize(
    "form", [flat, openai, nested, anthropic, bedrock, misleading, data_frame, bailian, mooncake]
)
def test_every_form_in_every_container(saved, container, form):
    trace = load_trace(saved(container, [form(*turn) for turn in TURNS]), TraceOptions(16))
    requests, start = trace.with_blocks(), trace.requests[0].at - TURNS[0][0]
    assert [(one.at - start, one.input_tokens, one.output_tokens) for one in requests] == [
        (at, sent, made) for at, _, sent, made, _ in TURNS
    ]
    assert [one.blocks for one in requests] == [[0, 1], [2, 3], [0, 1, 4, 5], [2, 3, 6, 7]]
    assert [trace.sessions.index(name) for name in trace.sessions] == (
        [0] * 4 if form is mooncake else [0, 1, 0, 1]
    )
    assumed = {"mooncake": ["milliseconds,"], "bailian": ["seconds,"]}.get(form.__name__, [])
    assert [note.split()[3] for note in trace.notes] == assumed


@each_container
def test_failed_requests_are_skipped_and_counted(saved, container):
    rows = [openai(*turn) for turn in TURNS]
    failed = [rows[0] | {"usage": None}, openai(3, "c", 0, 0, [])]
    clean = load_trace(saved(container, rows), TraceOptions())
    trace = load_trace(saved(container, [rows[0], *failed, *rows[1:]]), TraceOptions())
    assert [one[:4] for one in trace.requests] == [one[:4] for one in clean.requests]
    [note] = trace.notes
    first = {"lines": "line 2", "export": "line 1", "csv": "line 3"}.get(container, "row 2")
    assert note.startswith("Skipped 2 of the rows") and note.endswith(f"The first is {first}.")


@each_container
@pytest.mark.parametrize(
    "usage", [None, {"input_tokens": 0.0}, {"input_tokens": 0, "cache_read_input_tokens": 0}]
)
def test_a_failed_request_has_no_other_length(saved, container, usage):
    row = {"ts": START, "context_length": 8192}
    trace = load_trace(
        saved(container, [row | {"usage": {"input_tokens": 5}}, row | {"usage": usage}]),
        TraceOptions(),
    )
    assert [one.input_tokens for one in trace.requests] == [5] and len(trace.notes) == 1


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("date,timestamp,input\n2026-03-02,09:00:00,5\n2026-03-03,09:00:01,5", 86401),
        ("time,created,input\n1772000000.5,1772000003,5\n1772000001,1772000009,5", 0.5),
        ("ts,parent_chat_id,input\n1772000000000,,5\n1772000001000,,5", 1),
        ("ts,input\n2026-03-02 09:00:00 +0100 CET,5\n2026-03-02 09:00:00 +0000 UTC,5", 3600),
        ("ts,input,hash_ids,chat_id,thread_id\n0,5,[1],a,b\n2000,5,[1],a,b", 2),
    ],
)
def test_other_columns_leave_the_times_right(tmp_path, text, seconds):
    (path := tmp_path / "requests").write_text(text)
    first, second = load_trace(path, TraceOptions()).requests
    assert second.at - first.at == seconds


def test_both_commands_read_a_log_and_say_what_they_skip(saved):
    path = saved("parquet", [*(openai(*turn) for turn in TURNS), {"created_at": START}])
    result, said = admin("simulate", path, "--block-tokens", 16, "--capacity-blocks", 99)
    assert result["hit_ratio"] == pytest.approx(64 / 207, abs=1e-4)
    assert said.startswith("Skipped 1 of the rows")
    plan, _ = admin("plan", "--model", "llama-3.1-8b", "--gpu", "h100", "--trace", path)
    assert "There are 4 requests" in str(plan) and "Skipped 1 of the rows" in str(plan)


def test_tenants_may_give_their_sessions_one_name(saved):
    rows = [flat(at, "chat", 40, 1, []) | {"tenant": name} for at, name in enumerate("xyx")]
    first, second, third = load_trace(saved("lines", rows), TraceOptions()).sessions
    assert first == third != second


@each_container
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"timestamp": 12.5}, "timestamp is '?12.5'?, which is no Unix time.*--time-unit"),
        ({"timestamp": 12}, "no Unix time.*--time-unit"),
        ({"prompt_tokens": 7}, "'input_tokens' and 'prompt_tokens' could each be the input"),
    ],
)
def test_what_is_ambiguous_is_refused_by_name(saved, container, change, message):
    with pytest.raises(TraceError, match=message):
        load_trace(saved(container, [flat(*TURNS[0]) | change]), TraceOptions())


def test_lengths_alone_tell_the_simulator_no_prefix(saved):
    path = saved("csv", [{"timestamp": START, "input_tokens": 40}])
    with pytest.raises(TraceError, match="neither hash_ids nor session_id"):
        load_trace(path, TraceOptions()).with_blocks()


@pytest.mark.parametrize(
    ("container", "message"), [("array", "not JSON"), ("parquet", "Parquet file can't be read")]
)
def test_a_file_that_is_cut_off(saved, container, message):
    path = saved(container, [flat(*turn) for turn in TURNS])
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(TraceError, match=message):
        load_trace(path, TraceOptions())


def test_an_array_may_be_longer_than_a_line_but_has_a_limit(saved, monkeypatch):
    monkeypatch.setattr(containers, "MAX_LINE_CHARACTERS", 100)
    path = saved("array", [flat(*turn) for turn in TURNS])
    assert len(load_trace(path, TraceOptions()).requests) == 4
    monkeypatch.setattr(containers, "MAX_DOCUMENT_CHARACTERS", 200)
    with pytest.raises(TraceError, match="limit for a JSON array"):
        load_trace(path, TraceOptions())
