"""KV that an engine names by page hashes of its own. Private to kvtier's connectors."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import groupby
from typing import NamedTuple

from kvtier.client.client import Client
from kvtier.client.connection.lease import ClientLease
from kvtier.core.errors import InvalidArgument
from kvtier.core.spec import ModelSpec, block_bytes, is_state
from kvtier.memory.views.spans import Spans as Spans
from kvtier.memory.views.spans import views_of_spans
from kvtier.memory.views.view import View
from kvtier.threads.interrupts import using
from kvtier.wire.deadline import Deadline
from kvtier.wire.messages import encode_spec
from kvtier.wire.v1 import cache_pb2
from kvtier.wire.v1 import pages_pb2 as pb

_CALL_KEYS = 2048
_encode_spec = lru_cache(maxsize=64)(encode_spec)


class PageKeys(NamedTuple):
    """Consecutive pages of one sequence."""

    keys: Sequence[bytes]
    after: bytes = b""
    """The page before them, if it is known. It orders evictions, and decides no hit."""
    pages_before: int = 0
    """As far as is known. It tells what a snapshot is worth, and decides no hit."""

    def part(self, first: int) -> "PageKeys":
        """What one call takes, from `first` on."""
        after = self.keys[first - 1] if first else self.after
        return PageKeys(self.keys[first : first + _CALL_KEYS], after, self.pages_before + first)


def _by_view(
    views: list[View], window: cache_pb2.Window
) -> Iterator[tuple[View, list[cache_pb2.Slot]]]:
    if len(views) == 1:
        yield from [(views[0], window.slots[:])] if window.slots else ()
        return
    ends = [view.tokens for view in views]
    for at, slots in groupby(window.slots, lambda slot: bisect_right(ends, slot.start)):
        yield views[at], list(slots)


class PageClient:
    """One model's pages, under the epoch of first contact. Safe across threads.

    A spec may differ from call to call in all but its name, so that an engine's pools share the
    epoch. Every call raises `kvtier.Error` when the daemon fails it.
    """

    is_retired = False
    """The last answer said that the epoch is over, so nothing is found or stored."""

    def __init__(self, client: Client, spec: ModelSpec) -> None:
        self._binding = client._unbound_cache(spec)._binding
        self._link = self._binding.link

    def bind(self, timeout: float) -> None:
        """Make first contact, or else check that the daemon answers."""
        deadline = Deadline.after(timeout)
        request = cache_pb2.BindRequest(spec=encode_spec(self._binding.spec))
        self._binding.message(deadline)
        self._link.channel.call(request, cache_pb2.BindResponse, deadline)

    def find(
        self, spec: ModelSpec, keys: PageKeys, timeout: float, search_from: int = 0
    ) -> list[bool]:
        """Which are stored. S3 and peers are searched from `search_from` to the first miss."""
        deadline, stored = Deadline.after(timeout), list[bool]()
        for first in range(0, len(keys.keys), _CALL_KEYS):
            is_searching = all(stored[search_from:])
            sought = max(0, search_from - first) if is_searching else _CALL_KEYS
            stored += self._find(spec, keys.part(first), sought, deadline)
        return stored

    def find_states(self, spec: ModelSpec, keys: PageKeys, timeout: float) -> list[bool]:
        """Which pages end in a stored snapshot. S3 and peers are searched for the latest."""
        deadline, stored = Deadline.after(timeout), list[bool]()
        for end in range(len(keys.keys), 0, -_CALL_KEYS):
            part = keys._replace(keys=keys.keys[:end]).part(max(0, end - _CALL_KEYS))
            stored[:0] = self._find(spec, part, _CALL_KEYS if stored else 0, deadline)
        return stored

    def save(self, spec: ModelSpec, keys: PageKeys, spans: Spans, timeout: float) -> int:
        """Returns how many leading pages are stored. Those that already were are not sent."""
        return self._move(spec, keys, spans, Deadline.after(timeout), self._send, is_save=True)

    def restore(
        self,
        spec: ModelSpec,
        keys: PageKeys,
        spans: Spans,
        timeout: float,
        tiers: Counter[str] | None = None,
    ) -> int:
        """Returns how many leading pages are valid. Later ones may have been written in part.

        `tiers` gains the tokens that came from each.
        """
        receive = partial(self._receive, Counter() if tiers is None else tiers)
        return self._move(spec, keys, spans, Deadline.after(timeout), receive, is_save=False)

    def _find(
        self, spec: ModelSpec, keys: PageKeys, search_from: int, deadline: Deadline
    ) -> Sequence[bool]:
        pages = self._message(spec, keys, deadline)
        request = pb.FindPagesRequest(pages=pages, search_from=search_from)
        found = self._link.channel.call(request, pb.FindPagesResponse, deadline)
        self.is_retired = found.epoch_retired
        return found.stored

    def _move(
        self,
        spec: ModelSpec,
        keys: PageKeys,
        spans: Spans,
        deadline: Deadline,
        copy: Callable[[ClientLease, list[View], pb.PageLease, Deadline], int],
        *,
        is_save: bool,
    ) -> int:
        page_bytes = block_bytes(spec)
        if len(spans.addresses) != len(keys.keys) or sum(spans.sizes) != page_bytes:
            raise InvalidArgument(
                f"got {len(spans.addresses)} pages of {sum(spans.sizes)} bytes; expected "
                f"{len(keys.keys)} of {page_bytes}"
            )
        size, done = spec.block_tokens, 0
        kind = pb.SavePagesRequest if is_save else pb.RestorePagesRequest

        def move(lease: ClientLease) -> tuple[int, bool]:
            request = kind(pages=self._message(spec, keys.part(done), deadline), lease=lease.id)
            request.numa_nodes.extend(lease.numa_nodes(None))
            call = self._link.channel.call if is_save else lease.read
            opened = call(request, pb.PageLease, deadline)
            self.is_retired = opened.epoch_retired
            if not opened.pages:
                return 0, False
            run = spans._replace(addresses=spans.addresses[done : done + opened.pages])
            views = views_of_spans(run, size, opened.start, writable=not is_save)
            moved = max(0, copy(lease, views, opened, deadline) - opened.start) // size
            # A snapshot that is stored stands for all tokens before it.
            moved = min(moved, 1) if is_state(spec) else moved
            return moved, moved == opened.pages

        def attempt() -> tuple[int, bool]:
            return using(self._link.lease(deadline), move)

        is_whole = True
        while is_whole and done < len(keys.keys):
            moved, is_whole = self._binding.retrying(None, attempt)
            done += moved
        return done

    def _send(
        self, lease: ClientLease, views: list[View], opened: pb.PageLease, deadline: Deadline
    ) -> int:
        """Returns the position up to which the pages are stored."""
        window = opened.window
        while window.slots or not window.last:
            if len(views) == 1:
                window = lease.write(views[0], window, deadline)
                continue
            for view, slots in _by_view(views, window):
                lease.send(view, slots, deadline)
            window = lease.commit(window, deadline)
        lease.has_ended = True
        return window.stored_tokens

    def _receive(
        self,
        tiers: Counter[str],
        lease: ClientLease,
        views: list[View],
        opened: pb.PageLease,
        deadline: Deadline,
    ) -> int:
        """Returns the position up to which the pages are valid."""
        window, ready = opened.window, opened.start
        while True:
            for view, slots in _by_view(views, window):
                lease.receive(view, slots, deadline)
            for slot in window.slots:
                ready = slot.end if slot.first == ready else ready
                tiers[slot.tier] += slot.end - slot.first
            if window.last:
                return ready
            request = cache_pb2.AdvanceRequest(lease=lease.id, window=window.number)
            window = lease.read(request, cache_pb2.Window, deadline)

    def _message(self, spec: ModelSpec, keys: PageKeys, deadline: Deadline) -> pb.PageKeys:
        return pb.PageKeys(binding=self._bound(spec, deadline), **keys._asdict())

    def _bound(self, spec: ModelSpec, deadline: Deadline) -> cache_pb2.Binding:
        epoch = self._binding.message(deadline).epoch
        return cache_pb2.Binding(spec=_encode_spec(spec), epoch=epoch)
