"""Traces with `hash_ids`."""

import gzip
import json

import pytest

from kvtier.planning.inputs.trace import TraceError, TraceOptions, load_trace, read_trace

ROWS = [
    {"timestamp": 0, "input_length": 20, "output_length": 5, "hash_ids": [7, 8]},
    {"timestamp": 1500, "input_length": 30, "hash_ids": [7, 8, 9], "stop": "fin é"},
    {"timestamp": 1500, "input_length": 9, "hash_ids": ["x"]},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
TEXT = "\n".join(LINES) + "\n"


def retimed(time, **more):
    rows = [row | {"timestamp": time(row["timestamp"])} | more for row in ROWS]
    return "\n".join(map(json.dumps, rows)).encode()


FORMS = {
    "plain": TEXT.encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "joined": b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    "utf-16": TEXT.encode("utf-16"),
    "utf-16-be": TEXT.encode("utf-16-be"),
    "utf-32": TEXT.encode("utf-32"),
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "blank": ("\n \t\n" + TEXT.replace("\n", "\n\n")).rstrip().encode(),
    "remarks": f"```json\n// From March\n{TEXT}```\n".encode(),
    "gzip": gzip.compress(TEXT.encode("utf-16")),
    "unsorted": "\n".join(LINES[1:] + LINES[:1]).encode(),
    "unix-seconds": retimed(lambda at: 1_772_000_000 + at / 1000),
    "unix-microseconds": retimed(lambda at: (1_772_000_000_000 + at) * 1000),
    "bailian": retimed(lambda at: at / 1000, parent_chat_id=-1),
    "numbers": TEXT.replace("1500", "1.5e3").replace("20", '"20"').encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_the_same(tmp_path, form):
    (path := tmp_path / "trace").write_bytes(FORMS[form])
    requests = read_trace(path, 10)
    assert [(round(one.at - requests[0].at, 6), *one[1:5]) for one in requests] == [
        (0, 20, [0, 1], 5, None),
        (1.5, 30, [0, 1, 2], None, "fin é"),
        (1.5, 9, [3], None, None),
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ('{"timestamp": 1,', "not JSON"),
        ("[1]", "JSON object"),
        ("[" * 100_000, "nested"),
        ({"hash_ids": None}, "hash_ids is missing"),
        ({"hash_ids": [[1]]}, "list of integers"),
        ({"hash_ids": "[1 2 ... 9]"}, "cut short"),
        ({"hash_ids": [1, 2, 3, 4]}, "--block-tokens"),
        ({"timestamp": float("nan")}, "timestamp is missing"),
        ({"input_length": -1}, "not a number of tokens"),
        ({"input_length": 20.5}, "not a number of tokens"),
        ({"input_length": True}, "must be a number"),
        ({"priority": 0}, "more than 0"),
        ({"stop": 3}, "must be a string"),
        ({"version": 2}, "upgrade"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_malformed_line_is_named(tmp_path, change, message):
    line = change if isinstance(change, str) else json.dumps(ROWS[0] | change)
    (path := tmp_path / "trace").write_text(f"{LINES[0]}\n\n{line}\n")
    with pytest.raises(TraceError, match=f"line 3: .*{message}"):
        read_trace(path, 10)


@pytest.mark.parametrize(
    ("data", "message"),
    [(None, "can't read"), (b"\n", "no requests"), (FORMS["gzip"][:-9], "gzip")],
)
def test_a_file_that_is_absent_empty_or_cut_off(tmp_path, data, message):
    if data:
        (tmp_path / "trace").write_bytes(data)
    with pytest.raises(TraceError, match=message):
        read_trace(tmp_path / "trace")


def test_block_tokens_selects_among_a_recording_of_two_chunk_sizes(tmp_path):
    rows = [
        {"timestamp": size, "input_length": size, "hash_ids": [size], "block_tokens": size}
        for size in (128, 256)
    ]
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, rows)))
    trace = load_trace(path, TraceOptions(128))
    assert [request.input_tokens for request in trace.requests] == [128]
    assert trace.notes[0] == "Skipped 1 of the rows for having blocks of another size."
    with pytest.raises(TraceError, match="--block-tokens 128 or 256"):
        read_trace(path, 512)


def test_times_with_fractions_need_their_unit(tmp_path):
    (path := tmp_path / "trace").write_bytes(retimed(lambda at: at / 1000))
    with pytest.raises(TraceError, match=r"line 2: timestamp is 1\.5, .* pass --time-unit"):
        read_trace(path)
    ends = [load_trace(path, TraceOptions(None, unit)).requests[-1].at for unit in ("s", "ms")]
    assert ends == [1.5, 0.0015]


def chats(path, per_second, **more):
    """Twelve conversations of two turns, 90 seconds apart, on one system prompt."""
    rows = [
        {"timestamp": (chat + 90 * turn) * per_second, "input_length": 40 + 48 * turn}
        | {"output_length": 20, "hash_ids": [0, *([chat, 100 + turn, 1, 2, 3][: 2 + 3 * turn])]}
        | more
        for chat in range(1, 13)
        for turn in (0, 1)
    ]
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_an_assumed_unit_is_said_and_one_that_is_stated_is_not(tmp_path):
    path = tmp_path / "trace"
    trace = load_trace(chats(path, 1000), TraceOptions())
    [note] = trace.notes
    assert "timestamp as milliseconds" in note and "lasts 1.68 min" in note
    assert trace.requests[-1].at == 102
    assert not load_trace(path, TraceOptions(time_unit="ms")).notes
    assert not load_trace(chats(path, 1, version=1), TraceOptions()).notes
    [note] = load_trace(chats(path, 1, parent_chat_id=-1), TraceOptions()).notes
    assert "timestamp as seconds" in note and "lasts 1.68 min" in note


def test_whole_seconds_do_not_pass_for_milliseconds(tmp_path):
    with pytest.raises(TraceError, match=r"timestamp could count .* 12 of 12 .*--time-unit"):
        read_trace(path := chats(tmp_path / "trace", 1))
    assert load_trace(path, TraceOptions(time_unit="s")).requests[-1].at == 102


def test_ids_that_name_a_blocks_content_are_chained(tmp_path):
    prompts = [[1, 2, 3], [4, 2, 3], [1, 2, 2], [4, 2, 3]]
    rows = [{"timestamp": 0, "input_length": 48, "hash_ids": ids} for ids in prompts]
    (path := tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    blocks = [request.blocks for request in read_trace(path)]
    assert blocks == [[0, 1, 2], [3, 4, 5], [0, 1, 6], [3, 4, 5]]


@pytest.mark.parametrize(("size", "short"), [(16, 0), (16, 1), (512, 1), (2048, 0)])
def test_the_size_of_a_block_follows_from_the_lengths(tmp_path, size, short):
    rows = [
        {"timestamp": 0, "input_length": size * blocks + 3, "hash_ids": [*range(blocks + short)]}
        for blocks in (1, 7)
    ]
    (path := tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    assert load_trace(path, TraceOptions()).block_tokens == size
