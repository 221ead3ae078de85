"""Tells the daemon's cost model how long this worker's prefills take."""

import contextlib
import logging
import os
import secrets
from collections import deque
from collections.abc import Sequence

from kvtier.client.connection.link import DaemonLink
from kvtier.client.connection.save_queue import SaveQueue
from kvtier.core.errors import Error
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1 import cache_pb2 as pb

log = logging.getLogger(__name__)

MAX_TIMINGS = 1024
_SEND_SECONDS = 1.0
# No session has this id, so reports take one thread between them, and no call waits for them.
_QUEUE = ""
_SALT = secrets.randbits(64)


class PrefillReporter:
    def __init__(self, link: DaemonLink) -> None:
        self._link = link
        self._unsent: deque[pb.Timing] = deque(maxlen=MAX_TIMINGS)
        # Not a flag, since a forked child has another `SaveQueue`, with nothing queued.
        self._queued_in: SaveQueue | None = None

    def send(
        self,
        binding: pb.Binding,
        prefills: Sequence[pb.Timing],
        busy: float | None,
        deadline: Deadline,
    ) -> None:
        request = pb.ReportRequest(
            binding=binding, worker=_SALT ^ os.getpid(), prefills=prefills, busy=busy
        )
        self._link.channel.call(request, pb.ReportResponse, deadline)

    def add(self, start: int, end: int, seconds: float) -> None:
        self._unsent.append(pb.Timing(start=start, end=end, seconds=seconds))

    def send_later(self, binding: pb.Binding) -> None:
        """Send what was added, in the background. Never waits, and never raises."""
        save_queue = self._link.save_queue
        if self._unsent and self._queued_in is not save_queue:
            try:
                self._queued_in = save_queue
                save_queue.submit(_QUEUE, lambda: self._send_unsent(binding), 0)
            except BaseException as error:
                self._queued_in = None
                if not isinstance(error, Error | RuntimeError):  # Closed, full, or out of threads.
                    raise

    def _send_unsent(self, binding: pb.Binding) -> None:
        self._queued_in = None
        prefills: list[pb.Timing] = []
        with contextlib.suppress(IndexError):
            while len(prefills) < MAX_TIMINGS:
                prefills.append(self._unsent.popleft())
        try:
            if prefills:
                self.send(binding, prefills, None, Deadline.after(_SEND_SECONDS))
        except Error as error:
            log.info("prefill timings were not reported: %s", error)
