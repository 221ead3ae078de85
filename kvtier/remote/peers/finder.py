"""Finds chunks on other nodes: the directory says whom to ask, and they say what they have."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kvtier.cache import CacheManager
from kvtier.core.chunks import ChunkInfo
from kvtier.core.errors import Unavailable
from kvtier.core.namespace import Namespace
from kvtier.core.page_keys import is_page_key
from kvtier.core.snapshots import snapshot_key
from kvtier.history import Namespaces, Sessions, records
from kvtier.history.session import Session
from kvtier.policy.index import Chunk
from kvtier.remote.fleet.announcer import sought_at
from kvtier.remote.fleet.directory import Directory
from kvtier.remote.fleet.members import Members
from kvtier.remote.histories.consistency import Puller
from kvtier.remote.peers.client import PeerClient
from kvtier.remote.peers.source import PeerSource
from kvtier.remote.snapshots import handed_snapshot, sought_snapshots
from kvtier.remote.tails import sought_tail
from kvtier.transfer import Target
from kvtier.transfer.keys import common_tokens, own_chunks, prompt_keys, proven_chain, whole_chunks
from kvtier.transfer.matching import enter
from kvtier.transfer.session_chunks import SessionChunks
from kvtier.transfer.snapshots import candidates
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1.nodes_pb2 import Answer, FindQuestion, MemberRecord, Question
from kvtier.wire.v1.records_pb2 import ChainRecord

_PREFIX_HOLDERS = 2
_PAGE_LANDMARKS = 256
_SNAPSHOT_LANDMARKS = 16
# Once the likeliest node has answered with something, a slow one is not worth more.
_GRACE_SECONDS = 0.05
_RECALLED_SECONDS = 2.0

_Answers = list[tuple[MemberRecord, Answer]]


class _Search(NamedTuple):
    wanted: list[ChunkInfo]
    announced: list[bytes]
    """The keys under which the directory may know a node that has them, the best first."""


class Recalled(NamedTuple):
    """What a session's only holder has just said that it has."""

    member: MemberRecord
    whole_keys: set[bytes]
    chain: ChainRecord

    def has(self, info: ChunkInfo) -> bool:
        return info.key in self.whole_keys or info.key in _end_keys(self.chain)


def _end_keys(chain: ChainRecord) -> set[bytes]:
    """Of the chunks at which a hit on the chain can end."""
    return {chain.tail, *(snapshot.key for snapshot in chain.snapshots)}


@dataclass
class PeerFinder:
    sessions: Sessions
    namespaces: Namespaces
    cache: CacheManager
    chunks: SessionChunks
    puller: Puller
    directory: Directory
    members: Members
    peers: PeerClient
    source: PeerSource
    _recalled: dict[tuple[Session | None, bytes], Recalled] = field(default_factory=dict)

    def recall(self, session: Session, namespace: Namespace, recalled: Recalled) -> None:
        """Spares the session's next search its questions, if that wants nothing more."""
        self._recalled[name := (session, namespace.key)] = recalled
        asyncio.get_running_loop().call_later(_RECALLED_SECONDS, self._recalled.pop, name, None)

    async def discover(
        self, target: Target, start: int, end: int, is_home: bool, deadline: Deadline
    ) -> None:
        """Put in the peer tier what other nodes have of the tokens `start..end`."""
        is_home = is_home and not self.directory.note
        await self._discover_chunks(target, start, end, is_home, deadline)
        await self._discover_tail(target, start, end, deadline.within(deadline.left_seconds / 2))

    async def _discover_tail(
        self, target: Target, start: int, end: int, deadline: Deadline
    ) -> None:
        """A tail is announced by its first block and its last."""
        near = self.cache.local_tiers | self.source.state.bit
        tail = None if self.source.is_full else sought_tail(self.cache, target, start, end, near)
        if tail is None:
            return
        wanted = tail.blocks + tail.stubs
        _, members = await self._holders(
            None, [*(info.key for info in reversed(wanted)), tail.first_key], deadline
        )
        bare = target._replace(session=None)
        await self._assume_present(bare, wanted, await self._ask(bare, wanted, members, deadline))
        rest = sought_tail(self.cache, target, start, end, near) if members else None
        if rest and rest.stubs and rest.stubs != tail.stubs:
            answers = await self._ask(bare, rest.stubs, members, deadline)
            await self._assume_present(bare, rest.stubs, answers)

    async def _holders(
        self, session: Session | None, announced: list[bytes], deadline: Deadline
    ) -> tuple[list[str], list[MemberRecord]]:
        """The nodes that had the session, and all whom to ask."""
        holders: list[str] = []
        with contextlib.suppress(Unavailable, TimeoutError):
            async with asyncio.timeout_at(deadline.at):
                holders, others = await self.directory.holders(
                    session.key if session else None, announced
                )
                others = [node for node in dict.fromkeys(others) if node != self.members.id]
                return holders, await self.members.some([*holders, *others[:_PREFIX_HOLDERS]])
        return holders, []

    async def _discover_chunks(
        self, target: Target, start: int, end: int, is_home: bool, deadline: Deadline
    ) -> None:
        search = self._search_state if target.namespace.is_state else self._search
        if self.source.is_full or (found := search(target, start, end, is_home)) is None:
            return
        wanted, announced = found
        session, wait_deadline = target.session, deadline.within(deadline.left_seconds / 2)
        recalled = self._recalled.pop((session, target.namespace.key), None)
        if recalled is not None and all(map(recalled.has, wanted)):
            answer = Answer(found=b"\1" * len(wanted), chain=recalled.chain)
            await self._assume_present(target, wanted, [(recalled.member, answer)])
            return
        holders, members = await self._holders(session, announced, wait_deadline)
        answers = await self._ask(target, wanted, members, wait_deadline)
        if session is not None and self._is_behind(target, session, holders, answers):
            await self.puller.refresh(session, deadline)
        await self._assume_present(target, wanted, answers)

    async def discover_at(self, target: Target, member: MemberRecord, deadline: Deadline) -> bool:
        """The same for all of the target, at one node. False if that does not answer."""
        end, local = len(target.prompt), self.cache.local_tiers
        if target.namespace.is_state:
            wanted = [
                one for one in candidates(target, 0, end) if not self._is_near(one.key, local)
            ]
        else:
            wanted = self._wanted(target, 0, end, near=local)
        answers = await self._ask(target, wanted, [member], deadline)
        await self._assume_present(target, wanted, answers)
        return bool(answers)

    def _is_near(self, key: bytes, tiers: int = 0) -> bool:
        chunk = self.cache.index.stored(key)
        tiers = tiers or self.cache.local_tiers | self.source.state.bit
        return (
            chunk is not None and bool(chunk.tiers & tiers) and not self.source.is_unclaimed(chunk)
        )

    def _search(self, target: Target, start: int, end: int, is_home: bool) -> _Search | None:
        """Away from home it asks even for no key, since the answers tell where a session ends."""
        namespace, _, session = target
        if wanted := self._wanted(target, start, end, is_home):
            return _Search(wanted, self._announced_keys(target, wanted, end))
        if session is None or is_home:
            return None
        known = max(start, proven_chain(namespace, session).tokens)
        known = min(known, max(start, common_tokens(target)))
        return _Search([], []) if known + namespace.spec.block_tokens <= end else None

    def _search_state(self, target: Target, start: int, end: int, is_home: bool) -> _Search | None:
        """Away from home it asks even for no key, since the answers list a session's snapshots."""
        own, guessed, held, is_own_held = sought_snapshots(target, start, end, self._is_near)
        if target.session is None:
            guessed = handed_snapshot(target, held, end) + guessed
        if is_home and (own or is_own_held):
            guessed = []
        is_away = target.session is not None and target.session.history.version and not is_home
        if not (own or guessed or (is_away and held < end)):
            return None
        if guessed and is_page_key(guessed[0].key):
            return _Search(guessed, [info.key for info in guessed[:_PAGE_LANDMARKS]])
        size = target.namespace.spec.chunk_tokens
        keys = prompt_keys(target, common_tokens(target), end)
        lengths = sorted(sought_at(held // size, len(keys)), reverse=True)
        exact = [info.key for info in guessed[:_SNAPSHOT_LANDMARKS]]
        return _Search(own + guessed, exact + [snapshot_key(keys[at - 1]) for at in lengths])

    def _wanted(
        self, target: Target, start: int, end: int, is_home: bool = False, near: int = 0
    ) -> list[ChunkInfo]:
        """What the session is known to have, and the rest if that is worth a question."""
        infos = own_chunks(target)
        known = infos[-1].start + infos[-1].tokens if infos else 0
        if not infos or (end - known >= target.namespace.spec.chunk_tokens and not is_home):
            infos += whole_chunks(target, end)
        return [
            info
            for info in dict.fromkeys(infos)
            if start < info.start + info.tokens
            and info.start < end
            and not self._is_near(info.key, near)
        ]

    def _announced_keys(self, target: Target, wanted: Sequence[ChunkInfo], end: int) -> list[bytes]:
        """The chunks under which a longer prefix would have been announced, the last first."""
        if is_page_key(wanted[0].key):
            # Pages may be sought from mid-chain, where their positions are not known.
            return [info.key for info in reversed(wanted[:_PAGE_LANDMARKS])]
        whole = whole_chunks(target, end)
        held = next(
            (at for at, info in enumerate(whole) if not self._is_near(info.key)), len(whole)
        )
        # The worker may have a longer prefix than this daemon.
        skipped = wanted[0].start // target.namespace.spec.chunk_tokens
        lengths = sought_at(held, len(whole)) | sought_at(skipped, len(whole))
        return [whole[length - 1].key for length in sorted(lengths, reverse=True)]

    async def _ask(
        self,
        target: Target,
        wanted: Sequence[ChunkInfo],
        members: Sequence[MemberRecord],
        deadline: Deadline,
    ) -> _Answers:
        find = FindQuestion(keys=b"".join(info.key for info in wanted))
        if target.session is not None:
            find.session.tenant, find.session.id = target.session.tenant, target.session.id
            find.namespace = target.namespace.key
        asked = [self.peers.ask(member, Question(find=find)) for member in members]
        answers: _Answers = []
        for member, question in zip(members, asked, strict=True):
            if not question.done():
                await asyncio.wait([question], timeout=deadline.left_seconds)
            answer = question.result() if question.done() else None
            if answer is not None and len(answer.found) == len(wanted):
                answers.append((member, answer))
                deadline = deadline.within(_GRACE_SECONDS) if any(answer.found) else deadline
        return answers

    def _is_behind(
        self, target: Target, session: Session, holders: list[str], answers: _Answers
    ) -> bool:
        """Whether the prompt may go on with turns that were saved elsewhere."""
        common = target.prompt.common(session.history.prompt)
        if common == len(target.prompt):
            return False
        if any(answer.chain.tokens > common for _, answer in answers):
            return True
        heard = {self.members.id, *(member.node.id for member, _ in answers)}
        is_far = len(target.prompt) - common >= target.namespace.spec.chunk_tokens
        return is_far and not (holders and holders[0] in heard)

    async def _assume_present(
        self, target: Target, wanted: list[ChunkInfo], answers: _Answers
    ) -> None:
        namespace, _, session = target
        if not any(any(answer.found) or answer.chain.tokens for _, answer in answers):
            return
        try:
            await self.namespaces.register(namespace)
        except Unavailable:
            return
        is_deleted = session is not None and not session.history.version
        if is_deleted or not self.namespaces.is_live(namespace):
            return
        found = {
            info: [member for member, answer in answers if answer.found[at]]
            for at, info in enumerate(wanted)
        }
        if session is not None:
            # A node may have stored more of the history than the bucket has yet heard of.
            for _, answer in answers:
                for chain in records.decode_chains([answer.chain]).values():
                    self.chunks.adopt(namespace, session, chain)
                    self.sessions.hint(session)
            ends = [(member, _end_keys(answer.chain)) for member, answer in answers]
            end = len(target.prompt)
            for info in (
                candidates(target, 0, end) if namespace.is_state else own_chunks(target)[-1:]
            ):
                if info not in found and not self._is_near(info.key):
                    found[info] = [member for member, keys in ends if info.key in keys]
        chunks: dict[Chunk, list[MemberRecord]] = {
            enter(self.cache.index, target, info): nodes for info, nodes in found.items() if nodes
        }
        self.source.assume_present(chunks)
