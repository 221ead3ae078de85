"""The sessions that were last saved on this node. Their prompts need no search elsewhere.

A node that saves a session which is not at home there tells the others that held it. If that word
is lost, a later restore here has a shorter hit, and nothing else.
"""

import asyncio
from collections.abc import Callable, Coroutine
from typing import Any
from weakref import WeakSet

from kvtier.history.session import Session
from kvtier.wire.deadline import Deadline

_MAX_CLAIMS = 1024


class HomeSessions:
    def __init__(self, tell_others: Callable[[Session], Coroutine[Any, Any, None]]) -> None:
        self._tell_others = tell_others
        self._sessions: WeakSet[Session] = WeakSet()
        self._claims: dict[Session, asyncio.Task[None]] = {}

    def __contains__(self, session: Session | None) -> bool:
        return session is not None and session in self._sessions

    def claim(self, session: Session) -> None:
        if session in self._sessions or session in self._claims or len(self._claims) >= _MAX_CLAIMS:
            return
        self._sessions.add(session)
        task = self._claims[session] = asyncio.create_task(self._tell_others(session))
        task.add_done_callback(lambda _: self._claims.pop(session))

    async def wait(self, session: Session, deadline: Deadline) -> None:
        """Until the others have been told."""
        if (task := self._claims.get(session)) is not None:
            await asyncio.wait([task], timeout=deadline.left_seconds)

    def leave(self, session: Session) -> None:
        self._sessions.discard(session)

    def clear(self) -> None:
        self._sessions.clear()
