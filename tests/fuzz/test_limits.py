"""Input past a stated limit is refused by name, before the memory that it asks for is spent."""

import gzip
import itertools
import tracemalloc
from pathlib import Path

import grpc
import numpy as np
import psutil
import pytest

from kvtier.cli.backup.jsonl import read_backup
from kvtier.core.errors import InvalidArgument, StartupError
from kvtier.core.limits import (
    MAX_MEDIA,
    MAX_MEDIA_HASH_BYTES,
    MAX_MESSAGE_BYTES,
    MAX_MESSAGE_ITEMS,
    MAX_MESSAGE_LIST_BYTES,
    MAX_METADATA_BYTES,
    MAX_PARSED_BYTES,
    MAX_TOKENS,
)
from kvtier.planning.inputs.trace import TraceOptions
from kvtier.planning.models.config import read_config
from kvtier.planning.planner.recorded import from_trace
from kvtier.planning.planner.workload import Turns
from kvtier.server.config.settings import load_settings
from kvtier.server.rpc.decoding import decode_request
from kvtier.wire.v1 import admin_pb2, cache_pb2, capacity_pb2
from tests.support.kv import SPEC
from tests.support.tokens import read_tokens

MIB = 2**20
HEADER = b'{"format":"kvtier-histories","version":1}\n'


def backup(path):
    list(read_backup(path))


def trace(path):
    from_trace(path, TraceOptions(), None, Turns())


def refusal(read, path):
    """The message, and the most memory that was in use on the way to it."""
    tracemalloc.start()
    try:
        with pytest.raises((InvalidArgument, StartupError)) as caught:
            read(path)
        return str(caught.value), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("read", "start", "unit", "mib", "words", "most_mib"),
    [
        (backup, HEADER, b"1", 4096, "line 2: it has more than 268435456 characters", 600),
        (backup, HEADER + b'{"media":[', b"[],", 16, f"limit of {MAX_MEDIA} media", 50),
        (backup, HEADER + b'{"tokens":[', b"1,", 36, f"limit of {MAX_TOKENS} tokens", 100),
        (trace, b"{", b"1", 4096, "line 1: it has more than 33554432 characters", 100),
        (trace, b'time,input_tokens\n1,"', b"x" * 4095 + b"\n", 4096, "line 2: a quote", 300),
        (read_config, b"{", b" " * 4095 + b"\n", 4096, "too large", 100),
    ],
    ids=["backup line", "media", "tokens", "trace line", "open quote", "model"],
)
def test_a_small_gzip_that_unpacks_to_a_huge_file(
    tmp_path, read, start, unit, mib, words, most_mib
):
    path = tmp_path / "file.gz"
    path.write_bytes(gzip.compress(start) + gzip.compress(unit * (MIB // len(unit))) * mib)
    message, peak_bytes = refusal(read, path)
    assert words in message
    assert peak_bytes < most_mib * MIB


@pytest.mark.parametrize(
    ("read", "limit"),
    [(lambda path: load_settings(path, {}), 16 * MIB), (read_tokens, 64 * MIB)],
    ids=["settings", "tokens"],
)
def test_a_file_without_an_end(read, limit):
    message, peak_bytes = refusal(read, Path("/dev/zero"))
    assert f"is over {limit} bytes" in message
    assert peak_bytes < 2 * limit


def field(number, data):
    size = bytes(len(data) >> shift & 0x7F | 0x80 * (shift < 21) for shift in (0, 7, 14, 21))
    return bytes([number << 3 | 2]) + size + data


def test_a_request_of_millions_of_empty_items_is_refused_unparsed(make_daemon):
    daemon = make_daemon().start()
    many = 2**23
    requests = {
        "Admin/ImportHistories": b"\x0a\x00" * many,
        "Cache/Bind": field(1, b"\x62\x00" * many),
        "Admission/Follow": field(2, b"\x01" * 2 * many),
    }
    before = psutil.Process(daemon.process.pid).memory_info().rss
    with grpc.insecure_channel(daemon.address) as channel:
        for name, data in requests.items():
            with pytest.raises(
                grpc.RpcError, match=f"more than {MAX_MESSAGE_LIST_BYTES} bytes of lists"
            ):
                channel.unary_unary(f"/kvtier.v1.{name}")(data, timeout=60)
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    assert int(status.split("VmHWM:")[1].split()[0]) * 1024 < before + 200 * MIB

    media = [(at, at + 1, b"hash" * 8) for at in range(MAX_MEDIA)]
    cache = daemon.cache(SPEC)
    cache.save("at the limit", [7] * MAX_MEDIA, media=media)
    assert cache.session("at the limit").media == media


def test_only_a_prompts_ids_take_a_workers_request_past_what_is_parsed(daemon, cache, session):
    # Known and unknown fields in turn are what costs protobuf the most.
    crafted = b"\x1a\x02\x78\x00\x78\x00" * (MAX_PARSED_BYTES // 6 + 1)
    with grpc.insecure_channel(daemon.address) as channel:
        restore = channel.unary_unary("/kvtier.v1.Cache/Restore")
        with pytest.raises(grpc.RpcError, match=f"ids; the limit is {MAX_PARSED_BYTES}"):
            restore(crafted, timeout=60)
    tokens = np.zeros(MAX_PARSED_BYTES // 4 + 1, np.uint32)
    assert cache.plan(session, tokens).stored == 0


@pytest.mark.parametrize(
    ("kind", "of_items"),
    [
        (admin_pb2.ImportHistoriesRequest, lambda count: b"\x0a\x00" * count),
        (cache_pb2.SaveRequest, lambda count: field(3, b"\x12\x00" * count)),
        (capacity_pb2.FollowRequest, lambda count: field(2, b"\x01" * count)),
        (
            admin_pb2.ImportHistoriesRequest,
            lambda count: admin_pb2.ImportHistoriesRequest(
                histories=[{"media": [{}] * (count - 2)}, {}]
            ).SerializeToString(),
        ),
    ],
    ids=["messages", "nested", "numbers", "lists in a list"],
)
def test_list_items_are_taken_up_to_the_limit(kind, of_items):
    data = of_items(MAX_MESSAGE_ITEMS)
    assert decode_request(kind.DESCRIPTOR, data) == kind.FromString(data)
    with pytest.raises(InvalidArgument, match=f"more than {MAX_MESSAGE_ITEMS} list items"):
        decode_request(kind.DESCRIPTOR, of_items(MAX_MESSAGE_ITEMS + 1))


def test_a_save_at_every_limit_is_taken_and_unknown_fields_count_as_lists():
    last = {"start": MAX_TOKENS - 1, "end": MAX_TOKENS, "hash": bytes(MAX_MEDIA_HASH_BYTES)}
    prompt = {"ids": bytes(4 * MAX_TOKENS), "media": [last] * MAX_MEDIA}
    request = cache_pb2.SaveRequest(prompt=prompt, metadata=bytes(MAX_METADATA_BYTES))
    data = request.SerializeToString()
    assert len(data) <= MAX_MESSAGE_BYTES
    assert decode_request(request.DESCRIPTOR, data) == request
    with pytest.raises(InvalidArgument, match="bytes of lists and unknown fields"):
        decode_request(request.DESCRIPTOR, b"\xf8\x07\x00" * (MAX_MESSAGE_LIST_BYTES // 2))
    with pytest.raises(InvalidArgument, match="is no SaveRequest"):
        decode_request(request.DESCRIPTOR, data[:-1])


def test_a_request_that_is_too_large_is_refused_and_the_daemon_serves_on(daemon, cache, session):
    with grpc.insecure_channel(daemon.address) as channel:
        save = channel.unary_unary("/kvtier.v1.Cache/Save")
        with pytest.raises(grpc.RpcError, match=f"larger than max.*{MAX_MESSAGE_BYTES}"):
            save(bytes(MAX_MESSAGE_BYTES + 1), timeout=60)
    assert cache.save(session, [1]) == 1


def test_media_without_an_end_are_refused_at_the_limit(cache, session):
    with pytest.raises(InvalidArgument, match=f"more than {MAX_MEDIA} items"):
        cache.save(session, [1], media=itertools.repeat((0, 1, b"hash")))
