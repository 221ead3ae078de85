"""The service's claims, and the traffic that tests each."""

import asyncio
import copy
import dataclasses
import json
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple

import openai

from kvtier.core.owners import UNSTORED_SALT
from kvtier.server.monitoring.split import Split
from kvtier.wire.v1 import admin_pb2 as pb
from kvtier_bench.chat.split import Daemons
from kvtier_bench.errors import BenchError, require
from kvtier_bench.report import Progress, milliseconds
from kvtier_bench.service import surge
from kvtier_bench.service.chats import CITIES, Answer, Chat, client_of, travel_notes
from kvtier_bench.service.rig import Node, Service, ServiceOptions

TENANT = "acme"
_USERS = ("alice", "bob", "carol", "dave")
_DAYS = 22
_REPLY_TOKENS, _LONG_REPLY_TOKENS = 8, 64
# The rest of a returning prompt is its new message, and the reply before that.
_LEAST_HIT = 0.75
_MOST_RESERVED = 1.15
_WAIT_SECONDS = 120
_REPORT_SECONDS = 0.3


class Claim(NamedTuple):
    text: str
    found: str
    holds: bool


class Pair(NamedTuple):
    """One turn through the gateway, and straight to the same engine without kvtier."""

    is_new: bool
    served: Answer
    alone: Answer


class Return(NamedTuple):
    """A turn after a failure."""

    after: str
    chat: str
    was_there: bool
    """Whether the failed node had served it."""
    answer: Answer
    loaded: Counter[str]
    """Tokens by tier."""


def with_settings(options: ServiceOptions) -> ServiceOptions:
    ladder = {"ladder": json.dumps(surge.LADDER), "ladder_window": f"{surge.WINDOW_SECONDS}s"}
    return dataclasses.replace(
        options, daemon_settings=ladder, gateway_settings={"patience_seconds": 120}
    )


@dataclass
class Demo:
    service: Service
    slots: int
    progress: Progress
    claims: list[Claim] = field(default_factory=list)
    pairs: list[Pair] = field(default_factory=list)
    returns: list[Return] = field(default_factory=list)
    overload: surge.Surge = field(init=False)

    async def run(self) -> None:
        """Raises if a turn that must be served is not."""
        service = self.service
        try:
            async with client_of(service.url, service.keys[TENANT]) as client:
                chats = [
                    Chat(client, service.model, f"{user}-{n}") for n in (1, 2) for user in _USERS
                ]
                homes = await self._compare(chats)
                await self._check_books(chats)
                survivor = await self._fail(chats, homes)
                self.progress("overloading the node that is left")
                self.overload = await surge.run(client, service.model, survivor.daemon, self.slots)
        except openai.APIError as error:
            raise BenchError(f"a turn has failed: {error}") from None
        self._check_overload()
        await self._check_prometheus()

    def _claim(self, text: str, found: str, holds: bool) -> None:
        self.claims.append(Claim(text, found, holds))
        self.progress(f"{'ok' if holds else 'FAILED'}: {text} ({found})")

    async def _compare(self, chats: list[Chat]) -> dict[str, Node]:
        """Gives the node of each conversation."""
        self.progress(f"{len(chats)} conversations of 3 turns, with kvtier and without")
        homes = {}
        for node in self.service.nodes:
            # The first prefill and the first grammar cost an engine far more than later ones.
            await self._alone(
                Chat(chats[0].client, self.service.model, "").add(travel_notes("", 8)), node, None
            )
        await self._forget(self.service.nodes)
        counted = Daemons([node.address for node in self.service.nodes])
        for turn, tokens in enumerate((_REPLY_TOKENS, None, _REPLY_TOKENS)):
            for chat in chats:
                chat.add(
                    (travel_notes(chat.name, _DAYS), "How is the weather there?", "Sunny.")[turn]
                )
                twin = dataclasses.replace(chat, messages=copy.deepcopy(chat.messages))
                await self._forget(self.service.nodes)
                served = await chat.reply(tokens)
                url = (await self._logged(served))["engine"]
                homes[chat.name] = node = next(
                    it for it in self.service.nodes if it.engine_url == url
                )
                self.pairs.append(Pair(not turn, served, await self._alone(twin, node, tokens)))
        self._check_pairs(counted.since(2 * len(self.pairs)))
        return homes

    async def _alone(self, chat: Chat, node: Node, tokens: int | None) -> Answer:
        await self._forget([node])
        async with client_of(node.engine_url, "none") as chat.client:
            chat.extra_body = {"cache_salt": UNSTORED_SALT}
            return await chat.reply(tokens)

    async def _forget(self, nodes: list[Node]) -> None:
        """As while a user thinks: other traffic takes the engine's cache, and the daemon writes.

        Those writes would otherwise take the cores from the next turn that is timed.
        """
        for node in nodes:
            await asyncio.to_thread(node.forget)
            await asyncio.to_thread(node.daemon.flush)

    async def _logged(self, answer: Answer) -> dict[str, Any]:
        def lines() -> list[dict[str, Any]]:
            return [it for it in self.service.requests() if it["request_id"] == answer.request_id]

        require(await _comes_true(lambda: bool(lines())), "a request is not in the gateway's log")
        return lines()[0]

    def first_token_seconds(self, *, is_new: bool) -> tuple[list[float], list[float]]:
        """With kvtier, and without."""
        pairs = [pair for pair in self.pairs if pair.is_new == is_new]
        return [it.served.first_token_seconds for it in pairs], [
            it.alone.first_token_seconds for it in pairs
        ]

    def _check_pairs(self, split: Split) -> None:
        for is_new, text, most in (
            (True, "a new turn starts at most 25% later with kvtier", 1.25),
            (False, "a returning turn starts in at most half the time", 0.5),
        ):
            served, alone = map(median, self.first_token_seconds(is_new=is_new))
            found = f"{milliseconds(served)} ms against {milliseconds(alone)} ms"
            self._claim(text, found, served <= most * alone)
        least = min(
            it.served.cached_tokens / it.served.prompt_tokens for it in self.pairs if not it.is_new
        )
        is_fair = not any(pair.alone.cached_tokens for pair in self.pairs)
        self._claim(
            "every returning turn hits",
            f"{least:.0%} of the prompt or more",
            is_fair and least >= _LEAST_HIT,
        )
        cached = sum(pair.served.cached_tokens for pair in self.pairs)
        self._claim(
            "the daemons' figures agree with the callers' usage",
            f"{split.kvtier:,.0f} of {cached:,} tokens from kvtier, {split.engine:,.0f} from vLLM",
            (split.kvtier, split.engine) == (cached, 0),
        )
        same = sum((a.text, a.arguments) == (b.text, b.arguments) for _, a, b in self.pairs)
        self._claim(
            "replies equal those without kvtier",
            f"{same} of {len(self.pairs)}",
            same == len(self.pairs),
        )
        whole = {f'{{"city":"{city}"}}' for city in CITIES}
        calls = [pair.served.arguments.replace(" ", "") in whole for pair in self.pairs]
        self._claim(
            "streamed tool calls arrive whole",
            f"{sum(calls)} of {len(self.pairs) // 3}",
            sum(calls) == len(self.pairs) // 3,
        )

    async def _check_books(self, chats: list[Chat]) -> None:
        def ids(tenant: str, user: str = "") -> set[str]:
            request = pb.ListSessionsRequest(tenant=tenant, user=user)
            pages = (it.daemon.call(request, pb.ListSessionsResponse) for it in self.service.nodes)
            return {session.id for page in pages for session in page.sessions}

        own, hers, others = ids(TENANT), ids(TENANT, "alice"), ids("default")
        self._claim(
            "sessions belong to their tenant and user",
            f"{len(own)} of {TENANT}, {len(hers)} of alice, {len(others)} of default",
            (own, hers, others) == ({it.name for it in chats}, {"alice-1", "alice-2"}, set()),
        )
        reserved = sum(
            [(await self._logged(pair.served))["reserved_tokens"] for pair in self.pairs]
        )
        ratio = reserved / sum(
            it.served.prompt_tokens + it.served.output_tokens for it in self.pairs
        )
        self._claim(
            "tickets reserve about the real KV", f"{ratio:.2f} times", 1 <= ratio <= _MOST_RESERVED
        )

    async def _fail(self, chats: list[Chat], homes: dict[str, Node]) -> Node:
        """Takes down the busier node, piece by piece. Gives the other."""
        survivor, victim = sorted(self.service.nodes, key=[*homes.values()].count)
        cut_off, *moved = [chat for chat in chats if homes[chat.name] is victim]
        stayed = [chat for chat in chats if homes[chat.name] is survivor]
        early, late = moved[: len(moved) // 2], moved[len(moved) // 2 :]

        async def go_on(
            after: str, chat: Chat, tokens: int = _REPLY_TOKENS, **options: Any
        ) -> Answer:
            await self._forget([survivor])
            # An engine reports a request a moment after its start.
            await asyncio.sleep(_REPORT_SECONDS)
            counted = Daemons([survivor.address])
            answer = await chat.add("Describe that place at length.").reply(tokens, **options)
            loaded = Counter({tier: int(count) for tier, count in counted.since(1).tiers.items()})
            self.returns.append(
                Return(after, chat.name, homes[chat.name] is victim, answer, loaded)
            )
            return answer

        self.progress("killing an engine in the middle of a reply")
        answer = await go_on(
            "engine",
            cut_off,
            _LONG_REPLY_TOKENS,
            on_text=lambda it: victim.engine.kill() if len(it.text) > 20 else None,
        )
        failovers = (await self._logged(answer))["failovers"]
        self._claim(
            "the reply goes on in the other engine",
            f"{answer.output_tokens} of {_LONG_REPLY_TOKENS} tokens, in {failovers + 1} engines",
            (answer.output_tokens, failovers) == (_LONG_REPLY_TOKENS, 1),
        )
        for chat in early + stayed[: len(stayed) // 2]:
            await go_on("engine", chat)
        self._check_returns("engine", "peer")

        self.progress("killing that engine's daemon, and deleting its disk")
        victim.destroy_daemon()
        for chat in late + stayed[len(stayed) // 2 :]:
            await go_on("daemon", chat)
        self._check_returns("daemon", "s3")
        return survivor

    def _check_returns(self, after: str, tier: str) -> None:
        moved = [one for one in self.returns if one.after == after and one.was_there]
        least = min(one.answer.cached_tokens / one.answer.prompt_tokens for one in moved)
        tiers = {name for one in moved for name, _ in one.loaded.most_common(1)}
        self._claim(
            f"after the {after}'s death, its conversations hit from {tier}",
            f"{len(moved)} turns, {least:.0%} or more, from {', '.join(tiers) or 'nowhere'}",
            least >= _LEAST_HIT and tiers == {tier},
        )

    def _check_overload(self) -> None:
        visits, spans = self.overload.visits, self.overload.spans()
        on, off = [first for first, _ in spans.values()], [last for _, last in spans.values()]
        self._claim(
            "the ladder's steps come on in order, and go off in reverse",
            f"{len(spans)} of {len(surge.LADDER)} steps",
            len(spans) == len(surge.LADDER) and on == sorted(on) and off == sorted(off)[::-1],
        )
        lengths = Counter(tokens for visit in visits for tokens in visit.output_tokens)
        self._claim(
            "replies are capped meanwhile",
            f"{lengths[surge.CAPPED_TOKENS]} of {lengths.total()}",
            set(lengths) == {surge.CAPPED_TOKENS, surge.REPLY_TOKENS},
        )
        refused = [visit for visit in visits if not visit.output_tokens]
        at_gate = sum("no new sessions" in visit.refusal for visit in refused)
        self._claim(
            "the gate holds newcomers", f"{at_gate} of {len(visits)}", 0 < at_gate == len(refused)
        )
        done, begun = (
            sum(len(it.output_tokens) == surge.TURNS for it in visits),
            len(visits) - len(refused),
        )
        self._claim(
            "every conversation that began finishes", f"{done} of {begun}", 0 < done == begun
        )
        later = [visit for visit in visits if visit.at_seconds > max(off, default=0)]
        whole = sum(it.output_tokens == [surge.REPLY_TOKENS] * surge.TURNS for it in later)
        self._claim(
            "afterwards newcomers are served in full",
            f"{whole} of {len(later)}",
            0 < whole == len(later),
        )

    async def _check_prometheus(self) -> None:
        turns = len(self.pairs) + len(self.returns) + self.slots * surge.TURNS
        turns += sum(len(visit.output_tokens) for visit in self.overload.visits)

        def counted() -> float:
            return self.service.query('kvtier_gateway_requests_total{status="200"}')

        await _comes_true(lambda: counted() >= turns)
        down = self.service.query('count(up{job="kvtier"} == 0)')
        found = f"{counted():.0f} of {turns} turns, {down:.0f} daemon down"
        self._claim("Prometheus agrees with the callers", found, (counted(), down) == (turns, 1))


async def _comes_true(condition: Callable[[], bool]) -> bool:
    end = time.monotonic() + _WAIT_SECONDS
    while not (is_true := condition()) and time.monotonic() < end:
        await asyncio.sleep(0.1)
    return is_true
