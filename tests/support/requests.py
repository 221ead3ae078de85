"""Reads what a daemon knows of one model's requests, which are reported a moment after them."""

import contextlib

from kvtier.server.monitoring.split import Split
from kvtier.wire.v1 import requests_pb2 as pb
from tests.support.daemon import wait_until


def listed(daemon, **filters):
    request = pb.ListRequestsRequest(limit=1000, **filters)
    return daemon.call(request, pb.ListRequestsResponse)["requests"][::-1]


def requests_of(daemon, model, count, tenant=""):
    """The oldest first. There must be exactly so many, and each must add up."""

    def ours():
        return [one for one in listed(daemon, tenant=tenant) if one["model"] == model]

    wait_until(lambda: len(ours()) >= count)
    found = ours()
    assert len(found) == count
    for one in found:
        assert sum(one["sources"].values()) == one["prompt_tokens"]
        assert sum(one["reasons"].values()) == one["sources"].get("computed", 0)
    return found


def accounts(daemon, model, count):
    """For each request, its tokens by source, with the computed ones by reason."""
    return [
        {name: n for name, n in one["sources"].items() if name != "computed"} | one["reasons"]
        for one in requests_of(daemon, model, count)
    ]


def causes(daemon, request):
    """They must cover the computed tokens."""
    asked = pb.ExplainRequestRequest(id=request["id"], tenant=request["tenant"])
    found = daemon.call(asked, pb.ExplainRequestResponse)["causes"]
    edges = [request["prompt_tokens"] - request["sources"].get("computed", 0)]
    for cause in found:
        assert cause["start"] == edges[-1] < cause["end"]
        edges.append(cause["end"])
    assert edges[-1] == request["prompt_tokens"]
    return found


def main_cause(daemon, model, count):
    """That of most tokens of the last request."""
    found = causes(daemon, requests_of(daemon, model, count)[-1])
    return max(found, key=lambda cause: cause["end"] - cause["start"])


def differing(cause):
    assert cause["reason"] == "other_key", cause
    return [one["name"] for one in cause["differences"]]


def split_after(daemon, requests):
    """All that the daemon has counted, which must be exactly so many requests."""
    with contextlib.suppress(AssertionError):
        wait_until(lambda: daemon.counter("requests") >= requests)
    split = Split.of(daemon.status()["counters"])
    assert split.requests == requests
    assert sum(split.reasons.values()) == split.computed
    return split
