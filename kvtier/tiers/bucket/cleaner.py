"""Clears a versioned bucket's old versions in the background, so that no write waits for that.

The keys that this daemon has written or deleted are cleared within seconds. A sweep of all of
kvtier's objects finds the rest: what a crash left, and what is older than this daemon. Each
daemon sweeps a small bucket. A large one is swept by whichever daemon first finds that due.
"""

import logging
import re
import threading
import time
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

from kvtier.tiers.bucket.deletes import refusal
from kvtier.tiers.bucket.errors import STALE_KEYS, BucketError
from kvtier.tiers.bucket.retries import RetryPolicy
from kvtier.tiers.bucket.sealed import TooNew
from kvtier.tiers.bucket.sweep import Sweep
from kvtier.tiers.bucket.versions import Versions

log = logging.getLogger(__name__)

ADVICE = (
    "the bucket keeps versions, so deleted conversations would stay in it. Give the daemon's key "
    "or role s3:ListBucketVersions and s3:DeleteObjectVersion there, and use neither Object "
    "Lock's retention nor MFA delete; or use a bucket that never had versioning"
)
_OURS = {
    "deleted/": r"\d{12}",
    "deletes/": r"\d{4}",
    "deleting/": r"[0-9a-f]{64}-[0-9a-f]{16}",
    "sweeps/": r"idle-[0-9.e+-]+|versions",
    "sessions/": r"[0-9a-f]{64}/.+",
    "kv/v1/": r"chunks/[0-9a-f]{64}/[0-9a-f-]{90}|uses/(r/[0-9a-f]{152}-)?[0-9a-f]{32}|ledger",
    "epochs": "",
    "fleet": "",
    "probe-": r"[0-9a-f]{32}",
}
"""How the names in docs/internals/formats.md begin and go on. Others keep their own versions."""
_SWEEP_SECONDS = 6 * 3600.0
_UNSHARED_KEYS = 10_000
_THREADS = 16
_BATCH = 256
_MAX_QUEUED = 2**16
_CLOSE_SECONDS = 2.0


class Cleaner:
    """It does nothing until `start`, which is for a bucket that has been seen to keep versions."""

    def __init__(self, versions: Versions, sweep: Sweep, policy: RetryPolicy) -> None:
        self.problem = ""
        """Why old versions stay, while they do."""
        self.has_seen_marker = False
        """Unlike a version id, that proves that the bucket keeps versions."""
        self._versions = versions
        self._shared_sweep = sweep
        self._sweeps_all: bool | None = None
        """Whether this sweep goes on past the first keys, once that is decided."""
        self._pause_seconds = policy.cleaning_seconds
        self._retry_seconds = max(policy.cleaning_seconds, policy.breaker_seconds)
        self._lock = threading.Lock()
        self._queues: defaultdict[str, dict[str, None]] = defaultdict(dict)
        """By top folder, so that a flood of evicted KV does not hold up a deleted conversation."""
        self._refused: dict[str, None] = {}
        """Keys to try again now and then. A legal hold on one must not hold up the others."""
        self._threads: list[threading.Thread] = []
        self._is_queued = threading.Event()
        self._is_sweep_due = threading.Event()
        self._is_closed = threading.Event()

    @property
    def is_started(self) -> bool:
        return bool(self._threads)

    def start(self) -> None:
        with self._lock:
            if self._threads or self._is_closed.is_set():
                return
            self._threads = [
                threading.Thread(target=work, name="kvtier-s3-clean", daemon=True)
                for work in (self._clear_queued, self._keep_sweeping)
            ]
            for thread in self._threads:
                thread.start()

    def add(self, keys: Iterable[str]) -> None:
        if not self._threads or self._is_closed.is_set():
            return
        with self._lock:
            for key in keys:
                queue = self._queues[key.partition("/")[0] if "/" in key else ""]
                if len(queue) < _MAX_QUEUED:
                    queue[key] = None
                else:
                    self._is_sweep_due.set()
                self._is_queued.set()

    def _take(self) -> list[str]:
        with self._lock:
            keys = []
            for queue in self._queues.values():
                for key in list(islice(queue, _BATCH)):
                    keys.append(key)
                    del queue[key]
            if not any(self._queues.values()) and not self._is_closed.is_set():
                self._is_queued.clear()
            return keys

    def _clear_queued(self) -> None:
        is_last, retry_at = False, 0.0
        with ThreadPoolExecutor(_THREADS, "kvtier-s3-clean") as pool:
            while not is_last:
                self._is_queued.wait(self._retry_seconds if self._refused else None)
                # Writes of one key that follow each other then share a listing.
                is_last = self._is_closed.wait(self._pause_seconds)
                if time.monotonic() >= retry_at:
                    while self._refused and self._clear(list(islice(self._refused, _BATCH)), pool):
                        pass
                    retry_at = time.monotonic() + self._retry_seconds
                while keys := self._take():
                    self._clear(keys, pool)
                    if len(keys) < _BATCH or self._is_closed.is_set():
                        break

    def _clear(self, keys: list[str], pool: ThreadPoolExecutor) -> bool:
        """Returns whether all went well."""
        for key in keys:
            self._refused.pop(key, None)
        try:
            changed, refused = self._versions.clear(list(pool.map(self._versions.of, keys)))
        except BucketError as error:
            self.add(keys)
            self._failed(error)
            return False
        except RuntimeError:  # The interpreter is ending, and the pool takes no more work.
            self._stop()
            return False
        self.add(changed)
        self._refused.update(dict.fromkeys(islice(refused, _MAX_QUEUED - len(self._refused))))
        if refused:
            self._report(refusal(self._versions.url, len(refused)))
        elif not self._refused:
            self.problem = ""
        return not refused

    def _keep_sweeping(self) -> None:
        while not self._is_closed.is_set():
            # Nobody else knows that this daemon's queue has overflowed.
            self._sweeps_all = self._is_sweep_due.is_set() or None
            self._is_sweep_due.clear()
            for start, rest in _OURS.items():
                while not self._sweep(start, re.compile(f"{start}(?:{rest})")):
                    if self._is_closed.is_set():
                        return
            self._is_sweep_due.wait(_SWEEP_SECONDS)

    def _sweep(self, start: str, name: re.Pattern[str]) -> bool:
        """Only finds the keys. Clearing each from a listing of its own keeps that listing fresh."""
        try:
            for count, found in enumerate(self._versions.by_key(start)):
                if self._is_closed.is_set():
                    return False
                if count == _UNSHARED_KEYS and not self._may_sweep_all():
                    break
                if (len(found) > 1 or found[0].is_marker) and name.fullmatch(found[0].key):
                    self._wait_for_room()
                    self.add([found[0].key])
        except BucketError as error:
            self._failed(error)
            return False
        return True

    def _may_sweep_all(self) -> bool:
        if self._sweeps_all is None:
            with suppress(TooNew):
                self._sweeps_all = self._shared_sweep.take(_SWEEP_SECONDS) is not None
        return bool(self._sweeps_all)

    def _wait_for_room(self) -> None:
        """A delete that is made now must not queue behind years of old versions."""
        while not self._is_closed.is_set():
            with self._lock:
                if sum(map(len, self._queues.values())) < 4 * _BATCH:
                    return
            time.sleep(self._pause_seconds / 10)

    def is_needless(self, error: BucketError) -> bool:
        """Some stores give each write a version id, but keep no versions and list none."""
        return error.status == 501 and not self.has_seen_marker

    def _failed(self, error: BucketError) -> None:
        if self.is_needless(error):
            self._stop()
        elif not error.is_transient and error.code not in STALE_KEYS:
            self._report(error)
        self._is_closed.wait(self._retry_seconds)

    def _report(self, error: BucketError) -> None:
        if not self.problem:
            self.problem = f"{error}; {ADVICE}"
            log.error("%s", self.problem)

    def _stop(self) -> None:
        with self._lock:
            self._is_closed.set()
            self._is_queued.set()
            self._is_sweep_due.set()

    def close(self) -> None:
        """What is still queued after a moment is left to the next sweep."""
        self._stop()
        if self._threads:
            self._threads[0].join(_CLOSE_SECONDS)
