"""What a node hears from other nodes and from the directory. A lie may cost a hit, and no more."""

import contextlib
import dataclasses
import itertools
import math
import socket
from unittest import mock

import numpy as np
from kvtier_bench import pure_kv

from kvtier.core.namespace import Namespace
from kvtier.remote.fleet.secret import MAC_BYTES
from kvtier.remote.peers import protocol
from kvtier.tiers.buffers import checksum
from kvtier.wire.transports import bulk_frames
from kvtier.wire.v1 import cluster_pb2
from kvtier.wire.v1.nodes_pb2 import Answer, MemberRecord, Question
from tests.fuzz.dice import target
from tests.fuzz.messages import bend
from tests.fuzz.nodes import Nodes, encode_reply
from tests.support.daemon import wait_until
from tests.support.kv import SPEC, assert_exact, kv_for, poisoned, tokens_for
from tests.support.raw import read_exactly

_CHUNK = 16
_PLAIN = dataclasses.replace(SPEC, name="m", chunk_tokens=_CHUNK)
_HYBRID = dataclasses.replace(_PLAIN, name="h", state=[((3, 5), "int32")])
_numbers = itertools.count()


def _save(nodes, spec, session, tokens):
    """On the first node."""
    options = {}
    if spec.state:
        ends = (_CHUNK, len(tokens))
        options["snapshots"] = {at: pure_kv.state_for(tokens[:at], spec) for at in ends}
    nodes.clients[0].cache(spec).save(session, tokens, kv_for(tokens, spec), **options)


def _restore(cache, session, tokens, /, **options):
    spec, into = cache.spec, poisoned(len(tokens), cache.spec)
    state = pure_kv.poisoned_state(spec) if spec.state else None
    got = cache.restore(session, into, state=state, **options)
    assert_exact(into, kv_for(tokens, spec), 0, got.ready)
    if state and got.ready:
        assert all(map(np.array_equal, state, pure_kv.state_for(tokens[: got.ready], spec)))
    return got.ready


def _hop(nodes, dice, lying):
    """A session moves from the first node to the second, which is lied to meanwhile."""
    number, spec = next(_numbers), dice.pick(_PLAIN, _PLAIN, _HYBRID)
    session, tokens = f"hop {number}", tokens_for(number, dice.pick(40, 48, 17))
    _save(nodes, spec, session, tokens)
    client, peers = nodes.clients[1], nodes.fleets[1].ranker.peers
    cache, options = client.cache(spec), dice.pick({}, {"tokens": tokens})
    with lying:
        if dice.one_in(2):
            for place in client.locate(session):
                assert 0 <= place.seconds < math.inf, place
        ready = _restore(cache, session, tokens, **options)
    # Whatever it has taken in must do no harm later either.
    assert cache.history(session) == tokens
    _restore(cache, session, tokens)
    assert cache.delete(session)
    peers._breakers.clear()
    nodes.check()
    return "hit" if ready == len(tokens) else "shorter hit"


@target(25, "hit", "shorter hit")
def node_answers(folder):
    encode = protocol.encode

    def run(dice):
        def lie(message):
            if isinstance(message, Answer) and dice.one_in(2):
                told = Answer.FromString(message.SerializeToString())
                parts = [
                    told,
                    *(getattr(told, n) for n in ("chain", "estimate") if told.HasField(n)),
                ]
                for _ in dice.some(3, 1):
                    bend(dice, dice.pick(*parts))
                data = told.SerializeToString()
                data = dice.damage(data) if dice.one_in(8) else data
                too_long = (protocol.MAX_MESSAGE_BYTES + 1) * dice.one_in(16)
                return protocol.LENGTH.pack(too_long or len(data)) + data
            return encode(message)

        return _hop(nodes, dice, mock.patch.object(protocol, "encode", lie))

    with Nodes(folder) as nodes:
        yield run


@target(25, "hit", "shorter hit")
def directory_entries(folder):
    """Replies of any shape, and members' records that a faulty node has signed."""

    def run(dice):
        def lie(command, value):
            if command[0] == b"MGET" and b":node:" in command[1] and value[0] and dice.one_in(2):
                record = MemberRecord.FromString(value[0][MAC_BYTES:])
                bend(dice, dice.pick(record, record, record.node))
                data = record.SerializeToString()
                data = dice.damage(data) if dice.one_in(8) else data
                value = [fleet.directory.secret.sign(data), *value[1:]]
            elif dice.one_in(6):
                odd = dice.pick(
                    None, dice.signed(), b"", b"f" * 16, b"\xff", "+OK", "-ERR", [], [[]]
                )
                value = dice.pick(odd, [odd], [odd, odd], value * 2 if value else value)
            elif dice.one_in(12):
                return bytearray(dice.damage(encode_reply(value)))
            return encode_reply(value)

        @contextlib.contextmanager
        def lying():
            fleet.members._known.clear()
            fleet.members._listed_at = -math.inf
            with mock.patch.object(nodes.directory, "reply", lie):
                if dice.one_in(3):
                    nodes.run(node.list_nodes(cluster_pb2.ListNodesRequest(), None))
                    nodes.run(node.heartbeat.beat())
                yield

        outcome = _hop(nodes, dice, lying())
        # It finds its way back, as the node that it was.
        wait_until(lambda: nodes.run(node.heartbeat.beat()) or not fleet.directory.note)
        return outcome

    with Nodes(folder) as nodes:
        fleet = nodes.fleets[1]
        node = nodes.services[1]
        yield run


def _greet(nodes, dice=None):
    """A socket to the first node, and whether that has proved the secret in return."""
    member, secret = nodes.members[0], nodes.fleets[0].directory.secret
    connected, nonce = socket.create_connection(nodes.bulk_addresses[0], 30), bytes(32)
    hello = sent = bulk_frames.HELLO.pack(bulk_frames.NODE_MAGIC, int(member.node.id, 16), nonce)
    if dice and dice.one_in(2):
        sent = dice.damage(hello).ljust(len(hello), b"\1")[: len(hello)]
    connected.sendall(sent)
    its_nonce = read_exactly(connected, len(bulk_frames.MAGIC) + protocol.NONCE_BYTES)[8:]
    ours, its = protocol.proofs(secret, member.node.id, nonce, its_nonce)
    proof = dice.pick(its, dice.damage(ours).ljust(len(ours))[: len(ours)], ours) if dice else ours
    with contextlib.suppress(OSError):
        connected.sendall(proof)
    is_greeted = read_exactly(connected, len(its)) == its
    assert is_greeted == ((sent, proof) == (hello, ours))
    return connected, is_greeted


@target(120, "chunk", "answered", "refused", "closed", "shut out")
def node_questions(folder):
    """Only the secret opens the socket. After that, any question gets an answer or its end."""
    tokens = tokens_for(2**40, 2 * _CHUNK)

    def question(dice):
        field = dice.pick(*Question.DESCRIPTOR.oneofs_by_name["kind"].fields)
        name = {"tenant": "default", "id": dice.pick("victim", "absent")}
        find = {"keys": b"".join(chunks), "session": name, "namespace": space.key}
        read = {"key": dice.pick(*chunks), "size_bytes": space.size_bytes(_CHUNK)}
        take = {"session": name, "giver": nodes.members[1].node.id}
        sound = {"find": find, "recall": find, "read": read, "take": take, "invalidated": True}
        follow = {"session": name, "parts": [b"", np.array(tokens, "<u4").tobytes()]}
        sound |= {"attach": b"", "follow": follow}
        asked = Question(**{field.name: sound.get(field.name, name)})
        for _ in dice.some(dice.pick(0, 3)):
            bend(dice, getattr(asked, field.name) if field.message_type else asked)
        return asked

    def exchange(connected, dice):
        data = protocol.encode(asked := question(dice))
        if is_damaged := dice.one_in(6):
            data = dice.damage(data)
        with contextlib.suppress(OSError):
            for low, high in dice.cuts(len(data)):
                connected.sendall(data[low:high], socket.MSG_NOSIGNAL)
            if is_damaged:
                connected.shutdown(socket.SHUT_WR)
        if is_damaged:
            read_exactly(connected, 2**24)
            return "closed"
        length = read_exactly(connected, protocol.LENGTH.size)
        answer = Answer.FromString(read_exactly(connected, protocol.decode_length(length)))
        if asked.HasField("read") and not answer.refusal:
            chunk = chunks[asked.read.key]
            digest = protocol.CHECKSUM.pack(checksum(asked.read.key, [memoryview(chunk)]))
            assert read_exactly(connected, len(chunk + digest)) == chunk + digest
            return "chunk"
        return "refused" if answer.refusal else "answered"

    def run(dice):
        if cache.lookup(tokens) < len(tokens):  # A question has dropped it.
            _save(nodes, _PLAIN, "victim", tokens)
        connected, is_greeted = _greet(nodes, dice if dice.one_in(5) else None)
        with connected:
            outcome = exchange(connected, dice) if is_greeted else "shut out"
            if outcome not in ("closed", "shut out") and dice.one_in(2):
                outcome = exchange(connected, dice)
        _restore(cache, "victim", tokens)
        assert cache.history("victim") == tokens
        wait_until(lambda: nodes.fleets[0].server.source.is_quiescent)
        nodes.check()
        return outcome

    with Nodes(folder) as nodes:
        _save(nodes, _PLAIN, "victim", tokens)
        cache, space = nodes.clients[0].cache(_PLAIN), Namespace("default", _PLAIN, 0)
        stored = [chunk.info for chunk in nodes.daemons[0].core.cache.index]
        tensors = [tensor for pair in kv_for(tokens, _PLAIN) for tensor in pair]
        chunks = {
            info.key: b"".join(one[:, info.start :][:, :_CHUNK].tobytes() for one in tensors)
            for info in stored
        }
        yield run
