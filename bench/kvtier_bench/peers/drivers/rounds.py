"""A worker's life: it saves and restores for a round with each line of its input."""

import contextlib
import json
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from .pool import Context, Pool, Work

SAVE, RESTORE = "save", "restore"


class Store:
    """`save` and `restore` are timed, and return how many tokens they moved."""

    def before(self, path: str, context: Context) -> None:
        """Whatever the store needs before a save or a restore, and is not charged for."""

    def save(self, context: Context) -> int:
        raise NotImplementedError

    def restore(self, context: Context) -> int:
        raise NotImplementedError

    def close(self) -> None:
        pass


def one_round(store: Store, pool: Pool, seed: int) -> dict[str, Any]:
    """The seconds of each path, or an error if the store did not do the whole work."""
    context, answer = pool.fresh(seed), {}
    for path, call in ((SAVE, store.save), (RESTORE, store.restore)):
        store.before(path, context)
        began = time.perf_counter()
        moved = call(context)
        answer[path] = time.perf_counter() - began
        if moved != len(context.tokens):
            return {"error": f"a {path} moved {moved} of {len(context.tokens)} tokens"}
    return answer if pool.is_copied(context) else {"error": "a restore gave wrong bytes"}


def sampled_round(store: Store, pool: Pool, number: int) -> dict[str, Any]:
    answers = []
    for seed in range(number * pool.work.samples, (number + 1) * pool.work.samples):
        answers.append(one_round(store, pool, seed))
        if "error" in answers[-1]:
            return answers[-1]
    return {path: statistics.median(it[path] for it in answers) for path in (SAVE, RESTORE)}


def serve(make: Callable[..., Store]) -> None:
    """`make` gets the pool, and the settings that follow the work on the command line."""
    # The stores log to stdout, also from native code.
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    work, settings = map(json.loads, sys.argv[1:])
    pool = Pool(Work(*work))
    with contextlib.closing(make(pool, **settings)) as store:
        print("{}", file=answers)
        for line in sys.stdin:
            print(json.dumps(sampled_round(store, pool, int(line))), file=answers)
