"""What reaches a real daemon's sockets. It must answer, log no traceback, and harm no bystander."""

import contextlib
import dataclasses
import itertools
import socket
import struct

import grpc
import numpy as np
from google.protobuf.message_factory import GetMessageClass

import kvtier
from kvtier.wire import filter_socket
from kvtier.wire.address import parse_address
from kvtier.wire.messages import encode_spec
from kvtier.wire.rpc.call_frames import ANSWER, CALL
from kvtier.wire.rpc.channel import SERVICES
from kvtier.wire.transports import bulk_frames as frames
from kvtier.wire.transports.bulk_frames import Operation
from kvtier.wire.transports.local_frames import memory_socket
from kvtier.wire.v1 import cache_pb2
from tests.fuzz.dice import target
from tests.fuzz.messages import bend
from tests.support.kv import CHUNK, SPEC, restore, save, tokens_for
from tests.support.raw import (
    RawWorker,
    call_frame,
    chunks_of,
    open_call_socket,
    read_answer,
    read_exactly,
    size_of,
    starts_of,
)
from tests.support.tls import NetworkDaemon

_TOKENS = tokens_for(1, 2 * CHUNK)
_CHUNKS = chunks_of(_TOKENS, SPEC)
_UNKNOWN = grpc.StatusCode.UNKNOWN.value[0]
_CHUNK_BYTES = len(_CHUNKS) // 2


@contextlib.contextmanager
def _daemon(folder):
    """Gives it, and a decorator that looks at its log after each run."""
    with contextlib.closing(NetworkDaemon(data_dir=folder / "data", disk_size="8MiB")) as daemon:
        cache = daemon.start().cache(SPEC)
        save(cache, "bystander", _TOKENS)

        def watched(run):
            def checked(dice):
                outcome, text = run(dice), log.read()
                assert "Traceback" not in text and daemon.process.poll() is None, text
                return outcome

            return checked

        with (daemon.folder / "log").open() as log:
            yield daemon, watched
        # The requests may have pushed its KV out, but what is left must be exact.
        assert restore(cache, "bystander", _TOKENS).version == 1
        daemon.assert_sound()


def _exchange(connected, dice, data):
    """All that the daemon says, once it has had `data` in pieces and then an end of file."""
    with contextlib.suppress(OSError):
        for low, high in dice.cuts(len(data)):
            connected.sendall(data[low:high], socket.MSG_NOSIGNAL)
        connected.shutdown(socket.SHUT_WR)
    return read_exactly(connected, 2**24)


def _bulk_reply(data, lease):
    """What bulk_frames.py promises for these requests, if a restore of _TOKENS has this lease."""
    reply = b""
    while len(data) >= frames.HEADER.size:
        operation, count, number, size = frames.HEADER.unpack_from(data)
        data = data[frames.HEADER.size :]
        if operation in (Operation.KEEP, Operation.RELEASE) and not (count or size):
            lease = None if (operation, number) == (Operation.RELEASE, lease) else lease
            continue
        if operation not in (Operation.READ, Operation.WRITE) or len(data) < 4 * count:
            break
        starts, data = struct.unpack_from(f"<{count}I", data), data[4 * count :]
        are_slots = len(set(starts) & {0, CHUNK}) == count and size == count * _CHUNK_BYTES
        if (operation, number) != (Operation.READ, lease) or not are_slots:
            return reply + frames.REFUSED, False
        chunks = (_CHUNKS[start // CHUNK * _CHUNK_BYTES :][:_CHUNK_BYTES] for start in starts)
        reply += frames.OK + b"".join(chunks)
    return reply, not data


@target(120, "served", "refused", "closed")
def bulk_frames(folder):
    def run(dice):
        with RawWorker(daemon.tcp, SPEC) as worker:
            lease, _ = worker.begin_restore("bystander")
            data = b""
            for _ in dice.some(3, 1):
                operation = dice.pick(Operation.READ, Operation.READ, *Operation)
                starts = dice.pick([], [0], [CHUNK, 0], [0, 0], [dice.unsigned(32)])
                size = len(starts) * _CHUNK_BYTES
                frame = frames.encode_request(operation, lease.number, starts, size)
                data += dice.damage(frame) if dice.one_in(3) else frame
            reply = _exchange(worker.bulk(), dice, data)
            worker.disconnect()
        expected, is_all_read = _bulk_reply(data, lease.number)
        # To close a socket with bytes unread resets it, which may cut the reply short.
        is_right = reply == expected if is_all_read else expected.startswith(reply)
        assert is_right
        return "served" if len(reply) > 1 else "refused" if reply == frames.REFUSED else "closed"

    with _daemon(folder) as (daemon, watched):
        yield watched(run)


@target(150, "greeted", "refused", "ignored")
def local_socket(folder):
    """Only a whole hello gets the arena, and no number that follows it ends another's lease."""

    def run(dice):
        hello = b"kvtier01".ljust(520, b"\0")
        numbers = b"".join(dice.unsigned(64).to_bytes(8, "little") for _ in dice.some(9))
        data = dice.pick(hello, dice.damage(hello)) + dice.pick(numbers, dice.damage(numbers))
        with socket.socket(socket.AF_UNIX) as connected:
            connected.settimeout(30)
            connected.connect(str(memory_socket(parse_address(daemon.unix))))
            reply = _exchange(connected, dice, data)
        assert worker.read(lease, starts_of(window)[:1]) == _CHUNKS[:_CHUNK_BYTES]
        if len(data) < len(hello):
            assert not reply
            return "ignored"
        if data[:8] in (filter_socket.MAGIC, b"kvcall01"):  # The damage made it another socket.
            return "ignored"
        assert len(reply) == 16 and any(reply[8:]) == data.startswith(hello[:8])
        return "greeted" if any(reply[8:]) else "refused"

    with _daemon(folder) as (daemon, watched), RawWorker(daemon.tcp, SPEC) as worker:
        lease, window = worker.begin_restore("bystander")
        yield watched(run)
        worker.disconnect()


@target(150, "served", "refused", "closed")
def call_frames(folder):
    """A whole call gets an answer or the end of its socket, and no KV but its window's."""

    def run(dice):
        with RawWorker(daemon.tcp, SPEC) as worker, open_call_socket(daemon.unix) as connected:
            lease = worker.new_lease()
            name = dice.pick("Cache/Restore", "Cache/Restore", "Cache/Advance")
            request = cache_pb2.RestoreRequest(
                binding=worker.binding, session="bystander", limit=2 * CHUNK, lease=lease
            )
            if name == "Cache/Advance":
                worker.begin_restore("bystander", lease)
                request = cache_pb2.AdvanceRequest(lease=lease, window=dice.pick(1, 2))
            kv = bytes(dice.pick(0, 0, 0, 1, len(_CHUNKS)))
            data = call_frame(name, request, kv, dice.pick(0, len(_CHUNKS), dice.unsigned(32)))
            data = dice.damage(data) if dice.one_in(2) else data
            message_bytes, kv_bytes, room_bytes, _, path_bytes = CALL.unpack_from(data + bytes(17))
            with contextlib.suppress(OSError):
                for low, high in dice.cuts(len(data)):
                    connected.sendall(data[low:high], socket.MSG_NOSIGNAL)
                if len(data) != CALL.size + path_bytes + message_bytes + kv_bytes:
                    connected.shutdown(socket.SHUT_WR)
            outcome = "closed"
            with contextlib.suppress(ConnectionResetError):
                if connected.recv(ANSWER.size, socket.MSG_PEEK):
                    code, _, sent = read_answer(connected)
                    assert len(sent) <= room_bytes and sent in _CHUNKS and code != _UNKNOWN
                    outcome = "refused" if code else "served"
            worker.disconnect()
        return outcome

    with _daemon(folder) as (daemon, watched):
        yield watched(run)


@target(50, "shown")
def filter_frames(folder):
    """Whatever follows the hello is only counted."""

    def run(dice):
        misses = b"".join(
            filter_socket.MISS.pack(dice.pick(1, 2, 3, dice.unsigned(32)), dice.unsigned(32))
            for _ in dice.some(9)
        )
        data = filter_socket.MAGIC.ljust(520, b"\0") + dice.pick(misses, dice.damage(misses))
        with socket.socket(socket.AF_UNIX) as connected:
            connected.settimeout(30)
            connected.connect(str(memory_socket(parse_address(daemon.unix))))
            assert _exchange(connected, dice, data) == filter_socket.MAGIC
        assert daemon.status()["leases"] == 0
        return "shown"

    with _daemon(folder) as (daemon, watched):
        yield watched(run)


@target(200, "200", "400", "403", "404")
def http_request(folder):
    def run(dice):
        path = dice.pick("/healthz", "/status?a=1", "/metrics", "/x")
        host = dice.pick("localhost", "127.0.0.1:1", "[::1]", "[", "\xff", "=?utf-8?b?x?=")
        lines = [f"GET {path} HTTP/1.1", f"Host: {host}", "Authorization: Bearer \xe9"]
        lines += ["A: b"] * dice.pick(0, 0, 0, 101, 3000)
        head = "\r\n".join([*lines, "", ""]).encode("latin-1")
        with socket.create_connection(("127.0.0.1", int(daemon.http.split(":")[1])), 30) as web:
            reply = _exchange(web, dice, dice.damage(head) if dice.one_in(2) else head)
        code = reply[9:12].decode()
        assert code in ("", "200", "400", "403", "404", "405"), reply
        return code

    with _daemon(folder) as (daemon, watched):
        yield watched(run)


_METHODS = {
    f"{service.name}/{method.name}": GetMessageClass(method.input_type)
    for service in SERVICES
    for method in service.methods
    # These would change the daemon for the runs that follow.
    if method.name not in ("Drain", "SetGate")
}
_OFTEN = ("Cache/Save", "Cache/Save", "Cache/Restore", "Cache/Report", "Admission/Admit")
_OFTEN += ("Outcomes/ReportOutcomes",)
_FAULTS = ("UNKNOWN", "INTERNAL", "DATA_LOSS", "DEADLINE_EXCEEDED")


def _fill(message, values):
    """Make it a request that would succeed."""
    for field in message.DESCRIPTOR.fields:
        held = getattr(message, field.name)
        if field.name in values and field.is_repeated:
            held.extend(values[field.name])
        elif field.name in values and field.message_type:
            held.CopyFrom(values[field.name])
        elif field.name in values:
            setattr(message, field.name, values[field.name])
        elif field.name in ("pages", "histories", "prefills", "prompt", "groups", "outcomes"):
            _fill(held.add() if field.is_repeated else held, values)


@target(150, "OK", "INVALID_ARGUMENT", "NOT_FOUND")
def grpc_requests(folder):
    """A few calls of any service in a row, each sound but for some fields or bytes."""
    values = {"session": "a", "id": "a", "tenant": "default", "model": "m", "tokenizer": "m"}
    values |= {"ids": np.arange(8, dtype="<u4").tobytes(), "kv_tokens": 8, "limit": 8, "end": 8}
    values |= {"keys": [b"a", b"b"], "tier": "disk", "seconds": 0.1, "window": 1, "starts": [0]}
    values |= {"holder": 1, "number": 1, "tokens": 8, "slots": 2, "token_bytes": 64, "version": 1}
    values |= {"prompt_tokens": 8}
    reporters = itertools.count()
    spec = dataclasses.replace(SPEC, name="m", chunk_tokens=4, block_tokens=4)
    state = kvtier.ModelSpec("m", 0, 0, 0, "float16", chunk_tokens=4, state=[((3, 5), "int32")])

    def call(name, data):
        method = channel.unary_stream(f"/kvtier.v1.{name}")
        try:
            replies = list(method(data, timeout=10))
        except grpc.RpcError as error:
            assert error.code().name not in _FAULTS, f"{name}: {error.details()}"
            return error.code().name, []
        return "OK", replies

    def run(dice):
        with RawWorker(daemon.tcp, spec) as worker:
            binding = cache_pb2.Binding(spec=encode_spec(dice.pick(spec, spec, state)))
            for _ in dice.some(dice.pick(0, 3)):
                bend(dice, binding.spec)
            given = values | {"binding": binding, "spec": binding.spec}
            for _ in dice.some(6, 1):
                name = dice.pick(*dice.pick(_OFTEN, _METHODS))
                request, lease = _METHODS[name](), worker.new_lease()
                lease.number = dice.pick(lease.number, 1)
                _fill(request, given | {"lease": lease, "reporter": next(reporters)})
                if name == "Admin/DeleteSessions":
                    request.tenant = "not the bystander's"
                for _ in dice.some(3):
                    bend(dice, request)
                if name == "Admission/Admit":
                    request.patience_seconds = min(request.patience_seconds, 0.01)
                data = request.SerializeToString()
                outcome, replies = call(name, dice.damage(data) if dice.one_in(10) else data)
                if name == "Cache/Save" and replies and request.lease == lease:
                    window = cache_pb2.SaveResponse.FromString(replies[0]).window
                    _finish_save(worker, lease, window)
            worker.disconnect()
        call("Watch/GetOverview", b"")
        call("Requests/ExplainRequest", b"")
        return outcome

    with _daemon(folder) as (daemon, watched), grpc.insecure_channel(daemon.tcp) as channel:
        yield watched(run)


def _finish_save(worker, lease, window):
    """So that later calls find KV, in whatever geometry this was."""
    with contextlib.suppress(kvtier.Error):
        if window.slots:
            worker.write(lease, starts_of(window), bytes(size_of(window)), 2**20)
            worker.advance(lease, window)
