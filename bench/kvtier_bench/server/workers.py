"""Actors that use the public API, and check every hit and byte."""

import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import kvtier
from kvtier_bench.daemon import TIMEOUT_SECONDS
from kvtier_bench.errors import require
from kvtier_bench.server.sizes import PAGE, TURN_TOKENS, Sizes
from kvtier_bench.worker import Context, Worker

# So many stay stored, so that a session has reached the disk when it is deleted.
KEPT_HUGE = 4
KEPT_SMALL = 16


class Engine:
    """One client, with a thread for each of its conversations."""

    def __init__(self, address: str, sizes: Sizes, conversations: int) -> None:
        self._sizes = sizes
        self._client = kvtier.Client(address, timeout=TIMEOUT_SECONDS)
        cache = self._client.cache(sizes.spec)
        self._workers = [Worker(cache, sizes.last_tokens) for _ in range(conversations)]
        self._threads = ThreadPoolExecutor(conversations)
        self._opened: dict[Worker, list[Context]] = {}
        self._kept: dict[Worker, deque[str]] = {worker: deque() for worker in self._workers}

    def open(self, count: int) -> None:
        """Stores the beginnings of `count` conversations for each thread."""

        def save(worker: Worker) -> None:
            self._opened[worker] = [worker.fresh(self._sizes.first_tokens) for _ in range(count)]
            for context in self._opened[worker]:
                worker.save(context)

        list(self._threads.map(save, self._workers))

    def converse(self) -> list[float]:
        """Takes all their turns, and returns the seconds that each spent in its two calls."""
        return [turn for turns in self._threads.map(self._turns, self._workers) for turn in turns]

    def check(self) -> None:
        """No turn has read what the last one saved."""
        for worker, contexts in self._opened.items():
            for context in contexts:
                worker.restore(context, self._sizes.restored_from)
                is_kept = worker.cache.history(context.session_id) == context.tokens
                require(is_kept, "a history is not what was saved")

    def churn(self, sessions: int) -> None:
        """Each thread saves so many new sessions, and deletes as many old ones."""

        def run(worker: Worker) -> None:
            for _ in range(sessions):
                worker.save(context := worker.fresh(2 * TURN_TOKENS))
                _rotate(worker, self._kept[worker], context, KEPT_SMALL)
            worker.restore(context, "host")

        list(self._threads.map(run, self._workers))

    def _turns(self, worker: Worker) -> list[float]:
        seconds = []
        for context in self._opened[worker]:
            for _ in range(self._sizes.turns):
                restoring = worker.restore(context, self._sizes.restored_from)
                context.tokens.extend(worker.fresh_tokens(TURN_TOKENS))
                seconds.append(restoring.seconds + worker.save(context).seconds)
        return seconds


class HugeSaver:
    """Saves huge sessions and deletes them, with next to no work of its own between the calls."""

    def __init__(self, address: str, tokens: int) -> None:
        self._client = kvtier.Client(address, timeout=TIMEOUT_SECONDS)
        self._worker = Worker(self._client.cache(PAGE), tokens)
        self._context = self._worker.fresh()
        self._kv = self._worker.kv(self._context)
        self._kept: deque[str] = deque()
        for _ in range(KEPT_HUGE):
            self._save()

    def run(self, seconds: float) -> int:
        """Returns how many it saved, and so deleted."""
        until, count = time.monotonic() + seconds, 0
        while time.monotonic() < until:
            self._save()
            count += 1
        return count

    def _save(self) -> None:
        # Another first token gives every chunk another key.
        self._context.tokens[0] += 1
        context = self._context._replace(session_id=f"huge-{self._context.tokens[0]}")
        self._worker.save(context, self._kv)
        _rotate(self._worker, self._kept, context, KEPT_HUGE)


def _rotate(worker: Worker, kept: deque[str], newest: Context, most: int) -> None:
    kept.append(newest.session_id)
    if len(kept) > most:
        require(worker.cache.delete(kept.popleft()), "a saved session was not there to delete")
