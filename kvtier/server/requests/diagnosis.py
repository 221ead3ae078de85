"""Explains a request's computed tokens, by comparing it with its tenant's earlier prompts."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from kvtier.cache.losses import Loss, Losses
from kvtier.core.prompt import TOKEN_BYTES, Prompt
from kvtier.core.spec import ModelSpec
from kvtier.core.units import format_duration
from kvtier.eventloop.slices import in_slices
from kvtier.history import Namespaces
from kvtier.memory.tokens import unpack_tokens
from kvtier.server.requests.entries import Drop, Entry, KeyPart, Request, Save, Text
from kvtier.server.requests.key_differences import (
    Keyed,
    leading_item,
    media_differences,
    spec_differences,
)
from kvtier.server.requests.recent import RecentLog
from kvtier.wire.v1 import requests_pb2 as pb

# The reasons that the request's own read has settled.
_SETTLED = ("outage", "uncached", "failed", "declined", "partial", "evicted")
# Any two prompts may share so many by their template.
_CHANCE_TOKENS = 16
_SHOWN_TOKENS = 12
_WINDOW_TOKENS = 16
_SEARCHED_PROMPTS = 2048
_LOSSES = {
    "evicted": "It was evicted from the {tier} tier {ago} earlier, and no other tier had it. "
    "Raise the tiers' sizes, or the disk's write budget if `status` says that it declines.",
    "expired": "It expired {ago} earlier, having been idle for too long. Raise kv_ttl.",
    "damaged": "It was found damaged or missing in the {tier} tier {ago} earlier. See the log.",
}


class _Earlier(NamedTuple):
    entry: Save | Request
    prompt: Prompt
    same_ids: int
    same_kv: int
    """Of those leading tokens, how many have the same media too."""

    def saved(self, common: int) -> int:
        return min(common, self.entry.kv_tokens) if isinstance(self.entry, Save) else 0


@dataclass
class Diagnosis:
    request: Request
    log: RecentLog
    namespaces: Namespaces
    losses: Losses
    deleted_at: float
    """When the request's session was last deleted, or 0."""

    def __post_init__(self) -> None:
        # The log may forget the request while this waits.
        self._prompt = self.request.text.prompt if self.request.text else None
        self._past = self.request.past
        self._causes: list[pb.Cause] = []
        self._at = self.request.tokens - self.request.sources.get("computed", 0)
        self._earlier: list[_Earlier] = []
        self._drops: list[Entry] = []
        self._spec_parts: dict[ModelSpec, tuple[KeyPart, ...]] = {}
        self._item_parts: dict[bytes, tuple[KeyPart, ...]] = {}

    async def causes(self) -> list[pb.Cause]:
        request = self.request
        for reason, _, end in request.stretches:
            if reason == "invalidated" and not request.is_live:
                text = (
                    "The worker's cache is from before an `invalidate`. Call client.cache() again."
                )
                self._add(reason, end, text)
                continue
            if reason not in _SETTLED or (reason == "partial" and self._past and self._causes):
                break
            if reason == "partial" and self._past and end > self._saved_by_session():
                break
            self._add(reason, end, self._settled_text(reason))
        if self._at < request.tokens and self._prompt is not None:
            await self._compare(self._prompt)
            self._add_saved()
            self._add_other_key(self._prompt)
            self._add_deleted()
            self._add_unsaved()
            await self._add_divergence(self._prompt)
        if any(one.reason == "unknown" for one in request.stretches):
            self._add("unknown", request.tokens, "The daemon no longer knows what it had found.")
        self._add("new", request.tokens, "No earlier prompt that is remembered had these tokens.")
        return self._causes

    def _add(self, reason: str, end: int, text: str) -> pb.Cause:
        cause = pb.Cause(
            start=self._at, end=min(end, self.request.tokens), reason=reason, text=text
        )
        if cause.end > cause.start:
            self._causes.append(cause)
            self._at = cause.end
        return cause

    def _saved_by_session(self) -> int:
        chain = self._past.chains.get(self.request.namespace.key) if self._past else None
        return chain.tokens if chain else 0

    def _settled_text(self, reason: str) -> str:
        request = self.request
        if reason == "outage":
            return "The engine could not reach the daemon, or got its answer too late."
        if reason == "uncached":
            return f"The engine does not look such a request up: {request.note}."
        if reason == "failed":
            return "Their KV was stored, but its load failed or ran out of time. See the logs."
        if reason == "declined" and request.declined:
            load, compute = map(format_duration, request.declined)
            return (
                f"Their KV was stored, but the hit was declined: the prompt should take {load} "
                f"with it, and {compute} without. A faster tier would serve."
            )
        if reason == "declined":
            return "Their KV was stored, but the engine computed them rather than wait for it."
        if reason == "evicted":
            return self._loss_text(request.loss, self._past.used_at if self._past else request.at)
        return (
            "Their KV was stored, but the engine did not ask for it. It loads whole blocks, and "
            "computes at least the last token."
        )

    def _loss_text(self, loss: Loss | None, used_at: float) -> str:
        if loss is not None:
            ago = format_duration(max(self.request.at - loss.at, 0.001))
            return f"Their KV had been saved. {_LOSSES[loss.cause].format(tier=loss.tier, ago=ago)}"
        if used_at < self.log.started_at:
            return (
                "Their KV had been saved, but was gone: it was evicted, or was only in memory "
                "when the daemon last stopped, or another daemon has it."
            )
        return "Their KV had been saved, but was gone. The daemon no longer knows when it left."

    async def _compare(self, prompt: Prompt) -> None:
        request, commons = self.request, dict[Text, tuple[int, int]]()
        async for entry in in_slices(
            [*self._history(), *self.log.entries(request.namespace.tenant)]
        ):
            if isinstance(entry, Drop) and entry.at < request.at:
                self._drops.append(entry)
            if not isinstance(entry, Save | Request) or (text := entry.text) is None:
                continue
            if isinstance(entry, Request):
                self._spec_parts[entry.namespace.spec] = entry.key_parts
                if item := leading_item(text.prompt):
                    self._item_parts[item.hash] = entry.key_parts
            if entry.at < request.at and entry.namespace.is_state == request.namespace.is_state:
                if text not in commons:
                    ids = prompt.tokens.common(text.prompt.tokens) // TOKEN_BYTES
                    commons[text] = ids, prompt.common(text.prompt)
                same_ids, same_kv = (min(n, entry.tokens, request.tokens) for n in commons[text])
                if self._past and text is self._past.text and same_kv == len(prompt):
                    # Only the head of a very long prompt is kept.
                    same_ids = same_kv = max(same_kv, min(self._past.common, entry.tokens))
                self._earlier.append(_Earlier(entry, text.prompt, same_ids, same_kv))
        self._earlier.reverse()

    def _history(self) -> Iterator[Save]:
        """The session's saves as its record shows them, for when the log has them no more."""
        if (past := self._past) is None:
            return
        own, at = self.request.namespace, min(past.used_at, self.request.asked_at) - 1e-6
        reach = {own.key: 0} | {key: chain.tokens for key, chain in past.chains.items()}
        for key, tokens in reach.items():
            if namespace := own if key == own.key else self.namespaces.get(key):
                save = Save(
                    at, namespace, self.request.session, past.text, past.tokens, kv_tokens=0
                )
                save.kv_tokens, save.stored_tokens, save.stored_at = tokens, tokens, at
                yield save

    def _same_key(self) -> list[_Earlier]:
        key = self.request.namespace.key
        return [one for one in self._earlier if one.entry.namespace.key == key]

    def _add_saved(self) -> None:
        """Tokens that a save under the same key had KV for."""
        request, spec = self.request, self.request.namespace.spec
        best = max(self._same_key(), key=lambda one: one.saved(one.same_kv), default=None)
        if best is None or not isinstance(save := best.entry, Save):
            return
        end, which = best.saved(best.same_kv), self._describe(save)
        if end - end % spec.block_tokens <= self._at:
            return
        drops = (one for one in self._drops if one.session == save.session and one.at > save.at)
        if drop := next(drops, None):
            ago = format_duration(request.at - drop.at)
            text = f"Their KV was dropped {ago} earlier, by `drop` or by the session's kv_ttl."
            self._add("dropped", end, text)
        elif edit := self._edit_after(best):
            ago = format_duration(request.at - edit.at)
            text = (
                f"Their KV went {ago} earlier, when the history of {save.session!r} was replaced."
            )
            self._add("replaced", end, text)
        elif save.stored_tokens <= self._at:
            text = (
                f"{which} was to store their KV, but never finished: the engine died or gave up, "
                "or the host tier had no room."
            )
            self._add("unfinished", end, text[0].upper() + text[1:])
        elif save.stored_at > request.asked_at:
            self._add("unfinished", end, f"Their KV was still on its way, in {which}.")
        elif (loss := self.losses.find(save.tail)) and save.at <= loss.at <= request.at:
            self._add("evicted", end, self._loss_text(loss, save.at))
        elif request.has_state:
            self._add("unsaved", end, "No snapshot of the recurrent state was stored after them.")
        elif end - self._at < spec.chunk_tokens and (save.session or "") != request.session:
            text = (
                "They had been saved, but within a larger piece of KV that this prompt does not "
                "share to its end. Only that piece's own session matches to the token."
            )
            self._add("partial", end, text)
        else:
            self._add("evicted", end, self._loss_text(None, save.at))

    def _edit_after(self, saved: _Earlier) -> Entry | None:
        session, at = saved.entry.session, saved.entry.at
        for one in self._earlier if session is not None else ():
            is_later = isinstance(one.entry, Save) and one.entry.at > at
            if (
                is_later
                and one.entry.session == session
                and one.same_kv <= self._at + _CHANCE_TOKENS
            ):
                return one.entry
        return None

    def _add_other_key(self, prompt: Prompt) -> None:
        """Tokens that an earlier prompt had too, under another key."""
        own = self.request.namespace
        own_keys = {own.key, *self.request.part_keys}
        seen = max(
            (one.same_kv for one in self._same_key() if isinstance(one.entry, Request)), default=0
        )

        def reach(one: _Earlier) -> int:
            if one.entry.namespace.key in own_keys and one.same_kv == one.same_ids:
                return 0
            if isinstance(one.entry, Save):
                return one.saved(one.same_ids)
            return one.same_ids if one.same_ids > seen else 0

        def differences(one: _Earlier) -> list[pb.KeyDifference]:
            spec, parts = one.entry.namespace.spec, self.request.key_parts
            found = spec_differences(
                Keyed(spec, self._spec_parts.get(spec)), Keyed(own.spec, parts)
            )
            if one.same_kv < one.same_ids:
                item = leading_item(one.prompt)
                theirs = self._item_parts.get(item.hash) if item else ()
                found += media_differences(one.prompt, prompt, theirs, parts)
            return found

        def distance(one: _Earlier) -> tuple[int, ...]:
            theirs, ours = vars(one.entry.namespace.spec), vars(own.spec)
            fields = sum(theirs[name] != ours[name] for name in ours)
            return len(differences(one)), fields, -one.same_kv, -reach(one)

        furthest = max(map(reach, self._earlier), default=0)
        ours = max((one.saved(one.same_kv) for one in self._same_key()), default=0)
        least = max(self._at, ours) + min(_CHANCE_TOKENS, (self.request.tokens - self._at) // 2)
        if furthest <= least:
            return
        # Of several, the one with the fewest differences is what the operator has in mind.
        alike = [one for one in self._earlier if reach(one) > (least + furthest) // 2 - 1][:64]
        saves = [one for one in alike if isinstance(one.entry, Save)]
        best = min(saves or alike, key=distance)
        which = self._describe(best.entry)
        if found := differences(best):
            names = ", ".join(one.name for one in found)
            text = f"They were in {which}, but under another key. What differs: {names}."
            self._add("other_key", reach(best), text).differences.extend(found)
        else:
            text = f"They were in {which}, but `invalidate` has retired the model's KV since."
            self._add("invalidated", reach(best), text)

    def _add_deleted(self) -> None:
        request = self.request
        is_known = self._past or any(one.entry.session == request.session for one in self._earlier)
        if 0 < self.deleted_at < request.at and not is_known:
            ago = format_duration(request.at - self.deleted_at)
            text = (
                f"The session was deleted, with its KV, by `delete` {ago} earlier or by "
                "history_ttl after it had been idle since then."
            )
            self._add("deleted", request.tokens, text)

    def _add_unsaved(self) -> None:
        """Tokens that an earlier prompt had under the same key, and that no save had KV for."""
        request = self.request
        if (best := max(self._same_key(), key=lambda one: one.same_kv, default=None)) is None:
            return
        which = self._describe(best.entry)
        if best.same_kv - self._at <= request.namespace.spec.block_tokens:
            text = "An earlier prompt had them, but KV is stored only in whole blocks."
            self._add("partial", best.same_kv, text)
        elif isinstance(best.entry, Save):
            text = f"They were in {which}, which had KV for only {best.entry.kv_tokens} tokens."
            self._add("unsaved", best.same_kv, text)
        else:
            text = (
                f"They were in {which}, but their KV had not been stored: that request was still "
                "running, or its engine did not save it."
            )
            self._add("unsaved", best.same_kv, text)

    async def _add_divergence(self, prompt: Prompt) -> None:
        request = self.request
        own = [one for one in self._earlier if one.entry.session == request.session]
        earlier = own if self._past else self._earlier
        earlier = sorted(earlier, key=lambda one: one.same_kv < one.same_ids)
        best = max(
            earlier, key=lambda one: (one.same_ids, one.same_ids == one.entry.tokens), default=None
        )
        if best is None or self._at == request.tokens:
            return
        if best.same_ids == best.entry.tokens and best.same_ids >= self._at:
            self._add("new", request.tokens, f"They follow {self._describe(best.entry)}.")
            return
        relative = None if self._past else await self._relative(prompt, earlier)
        best = relative or best
        position, which = best.same_ids, self._describe(best.entry)
        is_edit = self._past or relative or 2 * position > best.entry.tokens
        is_compared = position < min(len(prompt), len(best.prompt), best.entry.tokens)
        if not is_compared or not (is_edit or 0 < position >= self._at):
            return
        text = f"At token {position}, the prompt differs from {which}."
        if relative:
            text += (
                " Later tokens agree again, so something that changes, such as a time, is early."
            )
        elif not is_edit:
            text += " No other was closer, which is as expected of a new conversation."
        cause = self._add("diverged" if is_edit else "new", request.tokens, text)
        shown, end = cause.divergence, position + _SHOWN_TOKENS
        shown.position = position
        shown.before.extend(unpack_tokens(prompt.cut(max(position - _SHOWN_TOKENS, 0), position)))
        shown.earlier.extend(unpack_tokens(best.prompt.cut(position, min(end, best.entry.tokens))))
        shown.now.extend(unpack_tokens(prompt.cut(position, min(end, request.tokens))))

    async def _relative(self, prompt: Prompt, earlier: list[_Earlier]) -> _Earlier | None:
        """An earlier prompt of which most comes again in this one, after a difference."""
        ids, searched = prompt.cut(0, self.request.tokens), set[int]()
        least = self._at - self.request.namespace.spec.chunk_tokens
        async for one in in_slices(one for one in earlier if one.same_ids >= least):
            if len(searched) == _SEARCHED_PROMPTS:
                break
            first, end = one.same_ids, min(one.entry.tokens, len(one.prompt))
            if id(one.prompt) in searched or end - first < 3 * _WINDOW_TOKENS:
                continue
            searched.add(id(one.prompt))
            places = (first + (end - first) * third // 3 for third in (1, 2))
            windows = (one.prompt.cut(at, at + _WINDOW_TOKENS) for at in places)
            if all(ids.find(window, first * TOKEN_BYTES) >= 0 for window in windows):
                return one
        return None

    def _describe(self, entry: Save | Request) -> str:
        ago = format_duration(max(self.request.at - entry.at, 0.001))
        if isinstance(entry, Request):
            return f"request {entry.id} of {ago} earlier"
        if entry.session is None:
            return f"a save of {ago} earlier"
        if entry.session == self.request.session:
            return f"the session's save of {ago} earlier"
        return f"a save of session {entry.session!r} of {ago} earlier"


def summary(request: Request) -> pb.RequestSummary:
    found = pb.RequestSummary(
        id=request.id,
        tenant=request.namespace.tenant,
        session=request.session,
        model=request.namespace.spec.name,
        age_seconds=max(time.time() - request.at, 0.0),
        prompt_tokens=request.tokens,
        sources=request.sources,
        prefill_saved_seconds=request.saved_seconds,
    )
    for reason, start, end in request.stretches:
        found.reasons[reason] += end - start
    return found
