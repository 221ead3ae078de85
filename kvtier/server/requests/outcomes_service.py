"""The Outcomes service: counts each request once, and keeps it for `explain`."""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from random import getrandbits
from typing import NamedTuple

from kvtier.cache import CacheManager
from kvtier.core.errors import InvalidArgument
from kvtier.core.limits import (
    MAX_KEY_PART_CHARACTERS,
    MAX_KEY_PARTS,
    MAX_OUTCOME_PAGES,
    MAX_OUTCOMES,
    MAX_REMEMBERED_TOKENS,
    MAX_TOKENS,
    check_count,
    check_name,
    check_number,
)
from kvtier.core.media import check_media
from kvtier.core.namespace import Namespace
from kvtier.core.prompt import TOKEN_BYTES, Prompt
from kvtier.eventloop.slices import in_slices
from kvtier.eventloop.tasks import shielded
from kvtier.history import Namespaces
from kvtier.server.auth.tokens import Role
from kvtier.server.monitoring.keys import TIERS
from kvtier.server.requests.entries import KeyPart, Read, Request
from kvtier.server.requests.reasons import Reasons
from kvtier.server.requests.recent import KEPT_SECONDS, RecentLog
from kvtier.server.requests.writer import read_name
from kvtier.server.rpc.guard import Call
from kvtier.server.rpc.messages import decode_namespace, decode_sent_at
from kvtier.wire.messages import decode_media
from kvtier.wire.v1 import requests_pb2 as pb

_REMEMBERED_REPORTERS = 16384
_MAX_SUMMED_TOKENS = 2**44
_MAX_MEDIA = 1024


class _Checked(NamedTuple):
    outcome: pb.Outcome
    namespace: Namespace
    parts: tuple[KeyPart, ...]
    prompt: Prompt | None
    sources: dict[str, int]


@dataclass
class OutcomesService:
    log: RecentLog
    namespaces: Namespaces
    cache: CacheManager
    _numbers: OrderedDict[tuple[str, int], int] = field(default_factory=OrderedDict)
    """The last report of each reporter."""

    async def report_outcomes(
        self, request: pb.ReportOutcomesRequest, call: Call
    ) -> pb.ReportOutcomesResponse:
        """A report that is refused counts for nothing."""
        sent_at = decode_sent_at(request.sent_at)
        count = sum(len(group.outcomes) or 1 for group in request.groups)
        check_count("the number of outcomes", count, 0, MAX_OUTCOMES)
        checked = []
        async for group in in_slices(request.groups):
            if group.binding.tenant not in ("", call.tenant) and call.caller.role < Role.TRUSTED:
                # It has served them without kvtier. They count, and are kept for neither tenant.
                group.binding.tenant = ""
                for one in group.outcomes:
                    one.summed = one.summed or 1
            sent, parts = decode_namespace(group.binding, call), _key_parts(group.key_parts)
            if sent.epoch != (epoch := self.namespaces.epoch(sent.spec.name)):
                sent = replace(sent, epoch=epoch)
            namespace = self.namespaces.bound(sent)
            self.cache.costs.bind(namespace.key, namespace.spec, timed_by=call.tenant)
            async for one in in_slices(group.outcomes):
                all_parts = parts + _key_parts(one.key_parts) if one.key_parts else parts
                checked.append(_Checked(one, namespace, all_parts, _check(one), _sources(one)))
        if self._is_new((call.tenant, request.reporter), request.number):
            # A caller that gives up sends the report again, and it is then taken for counted.
            await shielded(self._count_all(checked, sent_at))
        return pb.ReportOutcomesResponse()

    async def _count_all(self, checked: list[_Checked], sent_at: float) -> None:
        async for one in in_slices(checked):
            self._count(*one, sent_at - one.outcome.age_seconds)

    def _is_new(self, reporter: tuple[str, int], number: int) -> bool:
        if number <= self._numbers.get(reporter, 0):
            return False
        self._numbers[reporter] = number
        self._numbers.move_to_end(reporter)
        if len(self._numbers) > _REMEMBERED_REPORTERS:
            self._numbers.popitem(last=False)
        return True

    def _count(
        self,
        outcome: pb.Outcome,
        namespace: Namespace,
        parts: tuple[KeyPart, ...],
        prompt: Prompt | None,
        sources: dict[str, int],
        at: float,
    ) -> None:
        session = outcome.session if outcome.HasField("session") else None
        read = self._read_of(outcome, namespace, session, at)
        text = read.text if read else None
        if read is not None and read.namespace.epoch != namespace.epoch:
            namespace = replace(namespace, epoch=read.namespace.epoch)
        asked_at = min(read.last_at, at) if read else at
        known = text.prompt if text else prompt
        reasons = Reasons(
            outcome, namespace, read, known, asked_at, self.namespaces, self.cache.losses
        )
        stretches = reasons.stretches(outcome.prompt_tokens - sources.get("computed", 0))

        counters = self.cache.counters
        counters["requests"] += outcome.summed or 1
        for source, tokens in sources.items():
            counters[f"prompt_tokens.{source}"] += tokens
        for reason, start, end in stretches:
            counters[f"computed_tokens.{reason}"] += end - start
        saved_seconds = self._count_saved(outcome, namespace, sources)

        log, tenant = self.log, namespace.tenant
        is_stale = outcome.age_seconds > KEPT_SECONDS or log.is_deleted_since(tenant, session, at)
        if outcome.summed or is_stale or not log.capacity_bytes:
            return
        request = Request(
            at,
            namespace,
            session,
            text or (None if prompt is None else log.text(tenant, session, prompt)),
            outcome.prompt_tokens,
            read.past if read else None,
            id=outcome.request_id or f"{getrandbits(32):08x}",
            asked_at=asked_at,
            sources=sources,
            stretches=stretches,
            saved_seconds=saved_seconds,
            key_parts=parts,
            note=outcome.note,
            loss=reasons.loss,
            declined=read.declined if read else None,
            has_state=bool(read and read.state_key),
            is_live=read is None or read.is_live,
            part_keys=tuple(read.ends) if read else (),
        )
        log.add(request)

    def _read_of(
        self, outcome: pb.Outcome, namespace: Namespace, session: str | None, at: float
    ) -> Read | None:
        if outcome.contact != pb.Outcome.CONTACT_ANSWERED or outcome.HasField("prompt"):
            return None
        name = read_name(namespace, session, outcome.prompt_tokens, outcome.mark)
        reads = self.log.reads(namespace.tenant, name)
        return next((one for one in reversed(reads) if one.at <= at), reads[0] if reads else None)

    def _count_saved(
        self, outcome: pb.Outcome, namespace: Namespace, sources: dict[str, int]
    ) -> float:
        """What the tokens that kvtier loaded would have taken an engine with nothing else to do."""
        if not (loaded := sum(tokens for source, tokens in sources.items() if source in TIERS)):
            return 0.0
        costs, count = self.cache.costs, outcome.summed or 1
        start = outcome.engine_tokens // count
        end = start + min(-(-loaded // count), MAX_TOKENS)
        seconds = costs.prefill(namespace.key).seconds(start, end) * loaded / (end - start)
        basis = "measured" if costs.is_measured(namespace.key) else "guessed"
        name, counters = f"prefill_saved_microseconds.{basis}", self.cache.counters
        # A worker can report any timing, and a status holds 64 bits.
        counters[name] = min(counters[name] + round(seconds * 1e6), 2**63)
        return seconds


def _sources(outcome: pb.Outcome) -> dict[str, int]:
    check_count("the number of tiers", len(outcome.tiers), 0, len(TIERS))
    sources = {"engine": outcome.engine_tokens, "connector": outcome.connector_tokens}
    for one in outcome.tiers:
        # They become labels of metrics.
        if (tier := one.tier) not in TIERS:
            raise InvalidArgument(f"an outcome's tier must be one of {', '.join(TIERS)}")
        sources[tier] = sources.get(tier, 0) + one.tokens
    sources["computed"] = outcome.prompt_tokens - sum(sources.values())
    if sources["computed"] < 0:
        raise InvalidArgument(
            f"an outcome's hits are more than its prompt of {outcome.prompt_tokens} tokens"
        )
    return {source: tokens for source, tokens in sources.items() if tokens}


def _check_text(what: str, text: str) -> str:
    check_count(f"the length of {what}", len(text), 0, MAX_KEY_PART_CHARACTERS)
    return text


def _key_parts(messages: Sequence[pb.KeyPart]) -> tuple[KeyPart, ...]:
    check_count("the number of key parts", len(messages), 0, MAX_KEY_PARTS)
    return tuple(
        KeyPart(*(_check_text("a key part", text) for text in (one.name, one.value, one.field)))
        for one in messages
    )


def _check(outcome: pb.Outcome) -> Prompt | None:
    """Gives the prompt, if it has one."""
    most = _MAX_SUMMED_TOKENS if outcome.summed else MAX_TOKENS
    tokens = check_count("prompt_tokens", outcome.prompt_tokens, 0, most)
    check_count("summed", outcome.summed, 0, _MAX_SUMMED_TOKENS)
    check_number("age_seconds", outcome.age_seconds)
    _check_text("request_id", outcome.request_id)
    _check_text("note", outcome.note)
    if outcome.HasField("session"):
        check_name("session id", outcome.session)
    check_count("the number of missing pages", len(outcome.missing_pages), 0, MAX_OUTCOME_PAGES)
    if not outcome.HasField("prompt"):
        return None
    ids, media = outcome.prompt.ids, outcome.prompt.media
    if len(ids) % TOKEN_BYTES or len(ids) > TOKEN_BYTES * min(tokens, MAX_REMEMBERED_TOKENS):
        raise InvalidArgument(
            f"an outcome's ids must be whole uint32s, at most {MAX_REMEMBERED_TOKENS} and at "
            "most prompt_tokens"
        )
    check_count("the number of an outcome's media", len(media), 0, _MAX_MEDIA)
    return Prompt(ids, check_media(decode_media(media), len(ids) // TOKEN_BYTES) if media else ())
