"""The worker's side of a save."""

import logging
import time
from concurrent.futures import Future
from dataclasses import dataclass, field, replace

from kvtier.client.connection.binding import Binding
from kvtier.client.connection.lease import ClientLease
from kvtier.client.results import Saved
from kvtier.core.errors import Conflict, Overloaded, SessionNotFound, Unavailable
from kvtier.core.prompt import Prompt
from kvtier.memory.views.view import View
from kvtier.threads.interrupts import using
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1 import cache_pb2 as pb

log = logging.getLogger(__name__)


@dataclass
class SaveCall:
    """A save whose arguments have been checked. It can run on any thread."""

    binding: Binding
    session_id: str | None
    prompt: Prompt
    view: View | None
    kv_tokens: int
    options: pb.SaveRequest
    deadline: Deadline
    began_at: float | None = None
    """When the turn began, on the monotonic clock."""
    snapshots: dict[int, View] = field(default_factory=dict)
    """By position, in order."""
    is_snapshot: bool = False
    """`view` is the state after `kv_tokens` tokens."""

    def run(self) -> Saved:
        return self.conclude(self.binding.retrying(self.session_id, self._attempt))

    def submit(self, wait_seconds: float) -> Future[Saved]:
        """`run` in the background. Past the deadline, no call is sent."""
        save_queue = self.binding.link.save_queue
        return save_queue.submit(self.session_id, self.run, wait_seconds, self.deadline)

    def conclude(self, saved: Saved) -> Saved:
        """All that follows the history and the attention layers."""
        if self.binding.state_spec is not None:
            saved = Saved(saved, self._store_snapshots(saved))
        if self.options.needs_s3:
            request = pb.AwaitS3Request(
                tenant=self.binding.tenant, session=self.session_id, version=saved
            )
            self.binding.link.channel.call(request, pb.AwaitS3Response, self.deadline)
        return saved

    def _store_snapshots(self, saved: Saved) -> int:
        """Returns the last position that is known to have all of its parts stored."""
        # If another writer has changed or deleted the history meanwhile, that must stand.
        options = pb.SaveRequest(needs_s3=False, hints=self.options.hints, keeps_history=True)
        call = replace(self, options=options, is_snapshot=True)
        reach, stored = saved.stored if self.binding.spec.layers else len(self.prompt), 0
        try:
            for call.kv_tokens, call.view in self.snapshots.items():
                options.is_interim = call.kv_tokens < max(self.snapshots)
                position = self.binding.retrying(self.session_id, call._attempt).stored
                stored = position if stored < position <= reach else stored
        except (Unavailable, Overloaded, Conflict, SessionNotFound) as error:
            log.info("a save stored its history, but not all of its snapshots: %s", error)
        return stored

    def _attempt(self) -> Saved:
        if self.view is None or not self.kv_tokens:
            return Saved(self.begin(None).version)
        return using(self.binding.link.lease(self.deadline), self._store)

    def _store(self, lease: ClientLease) -> Saved:
        response = self.begin(lease)
        return Saved(response.version, self.send(lease, response.window))

    def begin(self, lease: ClientLease | None, *, is_layerwise: bool = False) -> pb.SaveResponse:
        link = self.binding.link
        bound = self.binding.state_message if self.is_snapshot else self.binding.message
        request = pb.SaveRequest(
            binding=bound(self.deadline),
            session=self.session_id,
            prompt=link.prompts.encode(self.binding.known_as(self.session_id), self.prompt),
            kv_tokens=self.kv_tokens,
            lease=lease.id if lease else None,
            gpu=lease.gpu(self.view, self.deadline) if lease and self.view else None,
            is_layerwise=is_layerwise,
            numa_nodes=lease.numa_nodes(self.view) if lease else None,
        )
        request.MergeFrom(self.options)
        if self.snapshots and lease and self.session_id is not None and not self.is_snapshot:
            request.state.CopyFrom(self.binding.state_message(self.deadline))
        if self.began_at is not None and self.session_id is not None:
            request.sent_at = time.time()
            request.turn_seconds = time.monotonic() - self.began_at
        response = link.channel.call(request, pb.SaveResponse, self.deadline)
        if self.session_id is not None:
            link.prompts.learn(self.binding.known_as(self.session_id), response, self.prompt)
            if response.advises_s3 and not self.options.HasField("needs_s3"):
                self.options.needs_s3 = True
        self.binding.note(response.epoch_retired)
        return response

    def send(self, lease: ClientLease, window: pb.Window, *, is_copied: bool = False) -> int:
        """Returns how many leading tokens are stored. The history is safe whatever happens here.

        `is_copied` says that the caller has filled this first window.
        """
        assert self.view is not None
        try:
            while window.slots or not window.last:
                if is_copied:
                    window, is_copied = lease.commit(window, self.deadline), False
                else:
                    window = lease.write(self.view, window, self.deadline)
        except Unavailable as error:
            log.info("a save stored its history, but not all of its KV: %s", error)
            return 0
        lease.has_ended = True
        return window.stored_tokens
