"""Ties a spec to the epoch that was current at first contact."""

import warnings
from collections.abc import Callable
from typing import TypeVar

from kvtier.client.connection.link import DaemonLink
from kvtier.client.connection.misses import Spared, SureMisses
from kvtier.client.connection.prefill_reporter import PrefillReporter
from kvtier.client.outcomes.restores import RestoreOutcomes
from kvtier.core.errors import InvalidArgument
from kvtier.core.prompt import Prompt
from kvtier.core.snapshots import split_spec
from kvtier.core.spec import ModelSpec
from kvtier.memory.numa.locality import worker_nodes
from kvtier.memory.views.snapshot import Snapshot
from kvtier.memory.views.view import View, view_of
from kvtier.wire.deadline import Deadline
from kvtier.wire.messages import encode_spec
from kvtier.wire.status import Stale
from kvtier.wire.v1 import cache_pb2 as pb

Result = TypeVar("Result")
_Id = TypeVar("_Id", bound=str | None)


class Binding:
    def __init__(self, link: DaemonLink, spec: ModelSpec) -> None:
        self.link = link
        self.whole_spec = spec
        self.tenant = ""
        """Empty for the client's own."""
        self.may_name_tenants = False
        self.of_tenants: dict[str, Binding] = {}
        self.spec, self.state_spec = split_spec(spec)
        """For a hybrid model, the first is that of its attention layers."""
        self._state_message = None if self.state_spec is None else encode_spec(self.state_spec)
        # A list, so that of two threads that bind at once the first one wins.
        self._bound: list[pb.Binding] = []
        self.misses: SureMisses | None = None
        """From the first contact on."""
        self.is_retired = False
        """Whether a call has found that an `invalidate` came after the first contact."""
        self.warns_when_retired = True
        self.timings = PrefillReporter(link)
        self.outcomes = RestoreOutcomes(link, spec)
        self.last_gpu: pb.Gpu | None = None
        """The GPU that this cache's KV was last on, which a prefetch names."""
        self.last_numa_nodes: list[int] = []

    def view(self, kv: object, name: str, *, writable: bool) -> View:
        spec = self.state_spec if isinstance(kv, Snapshot) else self.spec
        if spec is None:
            raise InvalidArgument(f"{name} is recurrent state, but the spec lists none")
        view = view_of(kv, spec, name=name, writable=writable)
        if view.device is not None:
            self.last_gpu = pb.Gpu(uuid=view.device.uuid)
            self.last_numa_nodes = worker_nodes(view.device)
        return view

    def message(self, deadline: Deadline) -> pb.Binding:
        if not self._bound:
            # Both halves have one epoch. A daemon that takes no state says so before any save.
            spec = encode_spec(self.spec)
            request = pb.BindRequest(spec=self._state_message or spec)
            bound = self.link.channel.call(request, pb.BindResponse, deadline)
            self.may_name_tenants = bound.may_name_tenants
            self._bind(pb.Binding(spec=spec, epoch=bound.epoch))
        return self._bound[0]

    def _bind(self, message: pb.Binding) -> None:
        self._bound.append(message)
        self.misses = SureMisses(self.link.filter, self._bound[0], self.spec)

    def state_message(self, deadline: Deadline) -> pb.Binding:
        """The same for the model's recurrent state, under the same epoch."""
        epoch = self.message(deadline).epoch
        return pb.Binding(spec=self._state_message, epoch=epoch, tenant=self.tenant)

    def known_as(self, session_id: _Id) -> _Id | str:
        """The session's key in `link.prompts`, which serves all tenants."""
        return f"{self.tenant}\0{session_id}" if self.tenant and session_id else session_id

    def is_sure_miss(
        self,
        spared: Spared,
        session_id: str | None,
        prompt: Prompt | None,
        start: int = 0,
        limit: int | None = None,
    ) -> bool:
        """As `SureMisses.covers`. The caller has waited for the session's pending saves.

        A model with state asks even so, to hear where it should take snapshots.
        """
        if prompt is None or self.misses is None or self.state_spec is not None:
            return False
        end = len(prompt) if limit is None else min(limit, len(prompt))
        return self.misses.covers(spared, session_id, prompt, start, end)

    def note(self, epoch_retired: bool) -> None:
        if epoch_retired and not self.is_retired:
            self.is_retired = True
            if not self.warns_when_retired:
                return
            # Python shows one text only once, so the epoch lets a later invalidation be seen too.
            warnings.warn(
                f"the KV of {self.spec.name!r} was invalidated (epoch {self._bound[0].epoch:x}), "
                "so this cache now misses and saves only histories; once the new weights are "
                "loaded, call client.cache() again",
                RuntimeWarning,
                stacklevel=2,
            )

    def retrying(self, session_id: str | None, attempt: Callable[[], Result]) -> Result:
        """Try again without what the daemon may no longer know: a history, then the connection."""
        for also_connection in (False, True):
            try:
                return attempt()
            except Stale:
                self.link.prompts.forget(self.known_as(session_id))
                if also_connection:
                    self.link.reconnect()
        return attempt()
