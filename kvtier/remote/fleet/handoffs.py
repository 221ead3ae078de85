"""Ties a session to the KV that a prefiller has saved without its id, on another node.

That node announces the prompt. Once the decoder's node has the turn in the bucket, it looks the
prompt up, and has that node take a copy of the history. From then on the session's edits and its
delete reach that KV as they do on any node with a copy, even one that is down at the time.
"""

import contextlib
import hashlib
from dataclasses import dataclass

from kvtier.core.errors import Conflict, Unavailable
from kvtier.core.prompt import Prompt
from kvtier.history import Session
from kvtier.history.session import History
from kvtier.remote.fleet.announcer import Announcer
from kvtier.remote.fleet.directory import Directory
from kvtier.remote.fleet.members import Members
from kvtier.remote.histories.consistency import Puller
from kvtier.remote.histories.heads import cut_parts, join_parts
from kvtier.remote.histories.outbox import Outbox
from kvtier.remote.peers.client import PeerClient
from kvtier.remote.peers.protocol import MAX_MESSAGE_BYTES
from kvtier.transfer.session_chunks import SessionChunks
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1.nodes_pb2 import FollowQuestion, Question, SessionName

_SEND_SECONDS = 60.0


def _key(tenant: str, prompt: Prompt, tokens: int) -> bytes:
    """Of no namespace, since the two pools may split their tensors differently."""
    return prompt.key(hashlib.sha256(b"handoff " + tenant.encode()).digest(), 0, tokens)


@dataclass
class BareHandoffs:
    """No call waits for any of this, and none fails by it."""

    announcer: Announcer
    directory: Directory
    members: Members
    peers: PeerClient
    puller: Puller
    outbox: Outbox
    chunks: SessionChunks

    def announce(self, tenant: str, prompt: Prompt) -> None:
        self.announcer.add(_key(tenant, prompt, len(prompt)))

    def claim(self, session: Session, prompt: Prompt, tokens: int) -> None:
        with contextlib.suppress(Unavailable):
            self.puller.calls.start(self._claim(session, prompt, tokens))

    async def _claim(self, session: Session, prompt: Prompt, tokens: int) -> None:
        deadline, version = Deadline.after(_SEND_SECONDS), session.history.version
        with contextlib.suppress(Conflict):
            await self.outbox.wait_for_history(session, version, deadline, retries=True)
        _, nodes = await self.directory.holders(None, [_key(session.tenant, prompt, tokens)])
        if members := await self.members.some(nodes):
            follow = FollowQuestion(session=SessionName(tenant=session.tenant, id=session.id))
            if session.size_bytes(turn := History(1, prompt=prompt)) < MAX_MESSAGE_BYTES // 2:
                follow.parts.extend(cut_parts(turn))
            await self.peers.ask_all(members, Question(follow=follow), deadline)

    def follow(self, question: FollowQuestion) -> None:
        self.puller.calls.start(self._follow(question))

    async def _follow(self, question: FollowQuestion) -> None:
        tenant, parts = question.session.tenant, question.parts
        session = await self.puller.histories.sessions.load(tenant, question.session.id)
        await self.puller.pull(session)
        if parts:
            # The turn may have been deleted or edited away before it got into any history.
            prompt, _ = join_parts(parts)
            self.chunks.erase_turns(tenant, prompt, prompt.common(session.history.prompt))
