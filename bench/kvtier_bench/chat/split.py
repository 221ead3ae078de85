"""Where a run's prompt tokens came from, by the daemons' counters. A reply's `usage` can't tell."""

import contextlib
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from kvtier import Error
from kvtier.server.monitoring.split import Split
from kvtier.wire.address import parse_address
from kvtier.wire.deadline import Deadline
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.security.credentials import find_credentials
from kvtier.wire.v1.admin_pb2 import GetStatusRequest, Status
from kvtier_bench.errors import BenchError

_CALL_SECONDS = 10.0
# An engine reports a request within a tenth of a second, or within one of an outage's end.
_SETTLE_SECONDS = 5.0
_POLL_SECONDS = 0.05


class Daemons:
    def __init__(self, addresses: Sequence[str]) -> None:
        self._addresses = list(dict.fromkeys(addresses))
        self._before: list[Status] = []
        self.restart(0)

    def restart(self, requests: int) -> None:
        """Count from now on, once so many earlier requests have been reported."""
        self._before = self._settled(requests)

    def since(self, requests: int) -> Split:
        return Split.of(self._gains(self._settled(requests)))

    def _settled(self, requests: int) -> list[Status]:
        deadline, statuses = Deadline.after(_SETTLE_SECONDS), list(map(_status, self._addresses))
        while requests and self._gains(statuses)["requests"] < requests and deadline.left_seconds:
            time.sleep(_POLL_SECONDS)
            statuses = list(map(_status, self._addresses))
        return statuses

    def _gains(self, statuses: list[Status]) -> Counter[str]:
        gains: Counter[str] = Counter()
        for before, after in zip(self._before, statuses, strict=True):
            gains.update(dict(after.counters))
            # One that has restarted counts from zero.
            if after.pid == before.pid and after.uptime_seconds >= before.uptime_seconds:
                gains.subtract(dict(before.counters))
        return gains


def _status(address: str) -> Status:
    try:
        channel = Channel(parse_address(address), find_credentials(None, None, None, None))
        with contextlib.closing(channel):
            return channel.call(GetStatusRequest(), Status, Deadline.after(_CALL_SECONDS))
    except Error as error:
        raise BenchError(f"can't read the counters of --daemon {address}: {error}") from None


def split_figures(split: Split) -> dict[str, Any]:
    return {
        "requests": split.requests,
        "prompt_tokens": split.total,
        "engine_tokens": split.engine,
        "kvtier_tokens": split.kvtier,
        "tokens_by_tier": split.tiers,
        "connector_tokens": split.connector,
        "computed_tokens": split.computed,
        "computed_by_reason": dict(split.reasons),
        "prefill_saved_seconds": split.saved_seconds,
        "is_prefill_guessed": split.is_guessed,
    }


def split_notes(split: Split, prompt_tokens: int | None) -> list[str]:
    """`prompt_tokens` is the sum of the replies' `usage`."""
    if not split.total:
        return ["No engine has reported a request to that --daemon. Is it this server's?"]
    notes = [split.sentence()]
    if split.reasons:
        reasons = ", ".join(f"{count:,.0f} {name}" for name, count in split.reasons.items())
        notes.append(f"Computed tokens by reason: {reasons}.")
    if prompt_tokens is not None and split.total != prompt_tokens:
        notes.append(
            f"The replies had {prompt_tokens:,} prompt tokens. The daemons also count other "
            "clients, failed requests and both halves of a disaggregated one, and forget at a "
            "restart; or a --daemon is missing."
        )
    return notes
