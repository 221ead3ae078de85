"""`Sessions` on a real database, without a daemon."""

import math
import random
from unittest import mock

from kvtier.history import UnsentQueue
from kvtier.history.database import Database
from kvtier.history.database.journal import Journal
from kvtier.history.quota.limits import HistoryQuota
from kvtier.history.session import Edit, SentPrompt
from kvtier.history.sessions import Sessions
from tests.support.damage import flip


def ids(seed, tokens):
    return random.Random(seed).randbytes(4 * tokens)


class Rig:
    def __init__(self, folder):
        self.folder, self.journal = folder, None

    def open(self, quota_bytes=2**30):
        if self.journal:
            self.journal.close()
        self.journal, self.observer = Journal(Database(self.folder)), mock.Mock()
        self.sessions = Sessions(
            self.journal, HistoryQuota(quota_bytes), UnsentQueue(), self.observer, math.inf
        )
        list(self.sessions.recover())
        self.replaced, self.room = self.sessions.replaced, self.sessions.quota.replaced

    async def save(self, tokens, metadata=None, media=(), tokenizer="t", tenant="ann"):
        edit = Edit(SentPrompt(tokens, media), tokenizer, metadata, replace=True)
        return (await self.sessions.save(tenant, "chat", edit, ())).session.history

    async def versions(self):
        return [one.version for one in await self.replaced.versions("ann", "chat")]

    def read(self, version):
        return self.replaced.read("ann", "chat", version)

    def rows(self, table):
        return [key for key, _ in self.journal.database.scan_owned(table)]

    def damage(self, table, number):
        with self.journal.database.snapshot() as snapshot:
            row = snapshot.raw(table, self.rows(table)[number])
        flip(self.folder / "data.mdb", row[-16:])
