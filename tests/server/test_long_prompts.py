"""A request means the same whether or not its ids are taken out before it is parsed."""

import random

import pytest
from google.protobuf.message import DecodeError

from kvtier.server.rpc.long_prompts import has_prompt, split_ids
from kvtier.wire.v1 import cache_pb2 as pb

IDS = random.Random(0).randbytes(70_000)
KINDS = [pb.SaveRequest, pb.RestoreRequest, pb.LookupRequest, pb.PrefetchRequest]


def rejoined(kind, data):
    rest, ids = split_ids(data)
    request = kind.FromString(bytes(rest))
    if ids and not request.prompt.ids:
        request.prompt.ids = bytes(ids)
    return request


@pytest.mark.parametrize("kind", [*KINDS, pb.PlanRestoreRequest])
@pytest.mark.parametrize("session", [None, "chat", "x" * 1000])
@pytest.mark.parametrize("media", [0, 1, 5000])
def test_the_ids_are_taken_out_uncopied(kind, session, media):
    prompt = pb.Prompt(ids=IDS, media=[{"start": 1, "hash": b"cat"}] * media)
    request = kind(binding=pb.Binding(epoch=7), session=session, prompt=prompt)
    data = request.SerializeToString()
    assert has_prompt(kind.DESCRIPTOR) and not has_prompt(pb.ReportRequest.DESCRIPTOR)
    assert split_ids(data)[1].obj is data
    assert rejoined(kind, data) == request


def test_a_damaged_or_reordered_request_parses_or_fails_as_it_would_whole():
    def outcome(parse, data):
        try:
            return parse(data)
        except DecodeError:
            return None

    rng = random.Random(0)
    parts = [
        pb.SaveRequest(**fields).SerializeToString()
        for fields in (
            {"binding": {"epoch": 7}},
            {"session": "chat"},
            {"prompt": {"ids": IDS, "base_tokens": 9}},
            {"prompt": {"ids": b"more"}},
            {"metadata": IDS},
        )
    ]
    for _ in range(1000):
        data = bytearray(b"".join(parts[:3] if rng.random() < 0.7 else rng.sample(parts, 4)))
        if rng.random() < 0.7:
            data[rng.randrange(26)] = rng.randrange(256)
        data = bytes(data[: rng.choice([None, -1, -5])])
        ours = outcome(lambda it: rejoined(pb.SaveRequest, it), data)
        assert ours == outcome(pb.SaveRequest.FromString, data)
