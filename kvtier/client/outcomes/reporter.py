"""Sends outcomes in batches, from a thread that lives only while there are some.

Through an outage it keeps them. Where they would take too much memory it keeps their sums, so the
daemon's totals still come out right once it is back.
"""

import logging
import secrets
import threading
import time
from collections import deque
from typing import NamedTuple

from kvtier.client.outcomes.outcome import Model, Outcome, encode_key_parts, encode_outcome
from kvtier.core.errors import Error, InvalidArgument
from kvtier.core.limits import MAX_OUTCOMES
from kvtier.threads.primitives import Event, start_thread
from kvtier.wire.deadline import Deadline
from kvtier.wire.messages import encode_spec
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.v1 import cache_pb2
from kvtier.wire.v1 import requests_pb2 as pb

log = logging.getLogger(__name__)

_PERIOD_SECONDS = 0.1
_CALL_SECONDS = 1.0
_RETRY_SECONDS = 1.0
_IDLE_SECONDS = 2.0
# After so long with no new request, a backlog waits for the next one.
_GIVE_UP_SECONDS = 600.0
_BACKLOG_BYTES = 16 * 2**20
_BATCH_BYTES = 2**20
_OVERHEAD_BYTES = 1024


class _Queued(NamedTuple):
    model: Model
    message: pb.Outcome
    at: float
    size_bytes: int = 0


class OutcomeReporter:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._id = secrets.randbits(64)
        self._inbox: deque[Outcome] = deque()
        self._thread: threading.Thread | None = None
        self._handover = threading.RLock()
        self._closing = Event()
        self._serving = threading.Lock()
        """Guards the rest. After an interrupt in `add`, there may be two threads."""
        self._backlog: deque[_Queued] = deque()
        self._backlog_bytes = 0
        self._sums: dict[tuple[Model, int], _Queued] = {}
        self._batch: list[_Queued] = []
        """It stays as it is until the daemon has answered, which may have counted it already."""
        self._number = 1

    def add(self, outcome: Outcome) -> None:
        if self._closing.is_set():
            return
        with self._handover:
            self._inbox.append(outcome)
            if self._thread is not None and self._thread.is_alive():
                return
            # Python's exit waits for it, so a short script's requests count too.
            self._thread = threading.Thread(target=self._serve, name="kvtier-report", daemon=False)
            if not start_thread(self._thread):
                self._inbox.pop()

    def close(self, deadline: Deadline) -> None:
        """Makes one more try to send what is left."""
        self._closing.set()
        if (thread := self._thread) is not None and thread.is_alive():
            thread.join(deadline.left_seconds)

    def _serve(self) -> None:
        with self._serving:
            added_at = retry_at = time.monotonic()
            while True:
                is_last = self._closing.wait(_PERIOD_SECONDS)
                is_last = is_last or not threading.main_thread().is_alive()
                now = time.monotonic()
                added_at = now if self._inbox else added_at
                self._take_inbox()
                if (is_last or now >= retry_at) and not self._send_all():
                    retry_at = time.monotonic() + _RETRY_SECONDS
                patience_seconds = _GIVE_UP_SECONDS if self._batch else _IDLE_SECONDS
                if is_last or now - added_at > patience_seconds:
                    with self._handover:
                        if not self._inbox:
                            self._thread = None
                            return

    def _take_inbox(self) -> None:
        for _ in range(len(self._inbox)):
            outcome = self._inbox.popleft()
            try:
                message = encode_outcome(outcome)
            except InvalidArgument:  # The engine has taken a prompt that kvtier can't.
                outcome.prompt = lambda: None
                message = encode_outcome(outcome)
            size_bytes = message.ByteSize() + _OVERHEAD_BYTES
            self._backlog.append(_Queued(outcome.model, message, outcome.at, size_bytes))
            self._backlog_bytes += size_bytes
            while self._backlog_bytes > _BACKLOG_BYTES:
                self._add_to_sum(self._pop())

    def _pop(self) -> _Queued:
        self._backlog_bytes -= self._backlog[0].size_bytes
        return self._backlog.popleft()

    def _add_to_sum(self, one: _Queued) -> None:
        part, key = one.message, (one.model, one.message.contact)
        if key not in self._sums:
            self._sums[key] = _Queued(one.model, pb.Outcome(contact=part.contact), one.at)
        total = self._sums[key].message
        total.summed += 1
        total.prompt_tokens += part.prompt_tokens
        total.engine_tokens += part.engine_tokens
        total.connector_tokens += part.connector_tokens
        for loaded in part.tiers:
            known = (it for it in total.tiers if it.tier == loaded.tier)
            (next(known, None) or total.tiers.add(tier=loaded.tier)).tokens += loaded.tokens

    def _send_all(self) -> bool:
        """Says whether the daemon has taken all."""
        while self._batch or self._fill_batch():
            try:
                deadline = Deadline.after(_CALL_SECONDS)
                self._channel.call(self._request(), pb.ReportOutcomesResponse, deadline)
            except InvalidArgument as error:
                log.warning(
                    "the daemon's figures leave out %d requests: %s", len(self._batch), error
                )
            except Error as error:
                log.debug("outcomes wait for the daemon: %s", error)
                return False
            self._batch = []
            self._number += 1
        return True

    def _fill_batch(self) -> bool:
        batch, size_bytes = self._batch, 0
        while self._sums and len(batch) < MAX_OUTCOMES:
            batch.append(self._sums.popitem()[1])
        while self._backlog and len(batch) < MAX_OUTCOMES and size_bytes < _BATCH_BYTES:
            batch.append(self._pop())
            size_bytes += batch[-1].size_bytes
        return bool(batch)

    def _request(self) -> pb.ReportOutcomesRequest:
        request = pb.ReportOutcomesRequest(reporter=self._id, number=self._number)
        request.sent_at, now, model = time.time(), time.monotonic(), None
        # In order, since the daemon explains a request by those before it.
        for one in self._batch:
            if one.model != model:
                model = one.model
                binding = cache_pb2.Binding(spec=encode_spec(model.spec), tenant=model.tenant)
                request.groups.add(binding=binding, key_parts=encode_key_parts(model.key_parts))
            one.message.age_seconds = now - one.at
            request.groups[-1].outcomes.append(one.message)
        return request
