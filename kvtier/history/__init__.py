"""Durable sessions: their records, group commit, quota, namespaces and epochs, and backups.

Everything runs on the daemon's loop, and a history in memory is always one that is durable. A
fault here is an error for the caller. The package knows nothing of chunks or tiers.

- `Sessions` has this daemon's copies. It tells a `SessionObserver` when tokens go.
- `HistorySync` is what a request calls. `remote` provides one that also asks the bucket, and sends
  it what `UnsentQueue` names.
- `Namespaces` says whose KV a key stands for, and whether its epoch is still live.
"""

from kvtier.history.namespaces import Namespaces
from kvtier.history.session import Session
from kvtier.history.sessions import SessionObserver, Sessions
from kvtier.history.sync import HistorySync, Need
from kvtier.history.unsent import UnsentQueue

__all__ = [
    "HistorySync",
    "Namespaces",
    "Need",
    "Session",
    "SessionObserver",
    "Sessions",
    "UnsentQueue",
]
