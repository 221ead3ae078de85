"""A worker's process: it carries out orders through the public API, and checks every byte."""

import faulthandler
import importlib
import json
import logging
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

import kvtier
from kvtier_bench.pure_kv import POISON, Pairs, kv_for, poisoned, poisoned_state, state_for
from kvtier_bench.soak.orders import CALL_SECONDS, SPECS, Answer, Order
from kvtier_bench.soak.record import Violation

_GUARD_TOKENS = 8
# About as slow as a tier on loopback, so that a restore both loads and computes.
_PREFILL_SECONDS_PER_TOKEN = 50e-6
_ONE_EXPONENT = 0x83FF


def _tensors(kv: Pairs) -> Iterator[Any]:
    return (tensor for pair in kv for tensor in pair)


def _bytes(tensor: Any, start: int = 0, end: int | None = None) -> Any:
    return tensor.view(np.uint8)[:, start:end]


def _is_poison(kv: Pairs, start: int = 0, end: int | None = None) -> bool:
    return all((_bytes(tensor, start, end) == POISON).all() for tensor in _tensors(kv))


def _poison(kv: Pairs) -> None:
    for tensor in _tensors(kv):
        _bytes(tensor)[...] = POISON


def _check(into: Pairs, right: Pairs, start: int, end: int, when: str) -> None:
    for number, (ours, theirs) in enumerate(zip(_tensors(into), _tensors(right), strict=True)):
        wrong = (_bytes(ours, start, end) != _bytes(theirs, start, end)).any(axis=(0, 2))
        if wrong.any():
            raise Violation(
                "wrong byte",
                f"{when}, tensor {number} is wrong in {int(wrong.sum())} of tokens {start}..{end}, "
                f"the first at {start + int(wrong.argmax())}",
            )


class Engine:
    """For one thread. `arrays` is NumPy or CuPy."""

    def __init__(self, caches: Mapping[str, kvtier.Cache], arrays: Any = np) -> None:
        self._caches = caches
        self._arrays = arrays
        self._handed_back: Pairs = []

    def answer(self, order: Order, on_call: Callable[[], None] = lambda: None) -> Answer:
        """`on_call` comes once the tensors are ready, right before kvtier is called."""
        cache, answer = self._caches[order.model], Answer()
        right, into = self._prepare(order)
        on_call()
        began_at = time.monotonic()
        try:
            if order.call == "save":
                answer.version = int(self._save(cache, order, right))
            elif order.call == "restore":
                self._restore(cache, order, right, into, answer)
            else:
                self._ask(cache, order, answer)
            if not _is_poison(self._handed_back):
                raise Violation("wrong byte", "the restore before this call wrote after its end")
        except kvtier.Error as error:
            answer.error, answer.message = type(error).__name__, str(error)
        except Violation as violation:
            answer.violation, answer.message = violation.kind, str(violation)
        answer.seconds = time.monotonic() - began_at
        # Both are the worker's again, so a late read would store poison, and a late write show.
        _poison(right + into)
        self._handed_back = into
        return answer

    def _prepare(self, order: Order) -> tuple[Pairs, Pairs]:
        spec, array = SPECS[order.model], self._arrays.asarray
        right = kv_for(order.tokens[: order.end], spec) if order.end else []
        if order.model == "compressible":
            for tensor in _tensors(right):
                tensor.view(np.uint16)[...] &= _ONE_EXPONENT
        into = poisoned(order.end + _GUARD_TOKENS, spec) if order.call == "restore" else []
        return [(array(k), array(v)) for k, v in right], [(array(k), array(v)) for k, v in into]

    def _state_at(self, order: Order, position: int) -> list[Any]:
        spec = SPECS[order.model]
        state = state_for(order.tokens[:position], spec) if spec.state else []
        return list(map(self._arrays.asarray, state))

    def _save(self, cache: kvtier.Cache, order: Order, kv: Pairs) -> kvtier.Saved:
        options = dict(order.options)
        if "metadata" in options:
            options["metadata"] = options["metadata"].encode()
        if order.snapshots:
            options["snapshots"] = {at: self._state_at(order, at) for at in order.snapshots}
        if order.way == "future":
            return cache.submit_save(order.session, order.tokens, kv or None, **options).result()
        if order.way != "layers" or not kv:
            return cache.save(order.session, order.tokens, kv or None, **options)
        with cache.save_layers(order.session, order.tokens, kv, **options) as saving:
            for layer in range(len(kv)):
                saving.layer_computed(layer)
            return saving.wait()

    def _restore(
        self, cache: kvtier.Cache, order: Order, right: Pairs, into: Pairs, answer: Answer
    ) -> None:
        start, end = order.start, order.end
        tokens = order.tokens if order.sends_tokens else None
        state = list(map(self._arrays.asarray, poisoned_state(cache.spec)))

        def check(position: int, when: str) -> None:
            _check(into, right, start, position, when)
            pairs = zip(state, self._state_at(order, position), strict=True)
            if position > start and any(a.tobytes() != b.tobytes() for a, b in pairs):
                raise Violation("wrong byte", f"{when}, the state is not that at {position}")

        def prefill(first: int, last: int) -> None:
            check(first, "before a prefill")
            for target, source in zip(state, self._state_at(order, last), strict=True):
                target[...] = source
            for target, source in zip(_tensors(into), _tensors(right), strict=True):
                target[:, first:last] = source[:, first:last]
            time.sleep((last - first) * _PREFILL_SECONDS_PER_TOKEN)

        if order.way == "layers":
            with cache.restore_layers(
                order.session, into or None, tokens, start=start, limit=end, state=state or None
            ) as begun:
                for layer in range(len(into)):
                    begun.wait_layer(layer)
                got = begun.wait()
        else:
            compute = prefill if order.way == "prefill" else None
            got = cache.restore(
                order.session, into or None, tokens, compute, start, end, state=state or None
            )
        answer.version, answer.by_tier, answer.recomputed = got.version, got.by_tier, got.recomputed
        least = end if order.way == "prefill" else start
        if not least <= got.ready == start + sum(got.by_tier.values()) + got.recomputed <= end:
            raise Violation("wrong answer", f"a restore of tokens {start}..{end} gave {got}")
        check(got.ready, f"after {got}")
        if not _is_poison(into, 0, start) or not _is_poison(into, end):
            raise Violation("wrong byte", f"a restore wrote outside tokens {start}..{end}")

    def _ask(self, cache: kvtier.Cache, order: Order, answer: Answer) -> None:
        session = order.session or ""
        if order.call == "session":
            with suppress(kvtier.SessionNotFound):
                info = cache.session(session)
                answer.version, answer.tokens = info.version, info.tokens or []
                answer.metadata = info.metadata.decode(errors="replace")
        elif order.call == "lookup":
            cache.lookup(order.tokens, session_id=order.session)
        elif order.call == "prefetch":
            cache.prefetch(order.session, order.tokens)
        else:
            answer.existed = (cache.drop if order.call == "drop" else cache.delete)(session)


def _serve(engine: Engine, line: Connection) -> None:
    """An empty message says that the call begins. The process ends with any of its lines."""
    try:
        while True:
            order = Order(**json.loads(line.recv_bytes()))
            answer = engine.answer(order, lambda: line.send_bytes(b""))
            line.send_bytes(json.dumps(vars(answer)).encode())
    finally:
        traceback.print_exc()
        os._exit(1)


def main(address: str, transport: Any, arrays: str, *descriptors: str) -> None:
    faulthandler.enable()
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(process)d %(message)s")
    client = kvtier.Client(address, timeout=CALL_SECONDS, transport=transport)
    caches = {name: client.cache(spec) for name, spec in SPECS.items()}
    threads = [
        threading.Thread(
            target=_serve,
            args=(Engine(caches, importlib.import_module(arrays)), Connection(int(descriptor))),
        )
        for descriptor in descriptors
    ]
    for thread in threads:
        thread.start()
    # Once the main thread has ended, Python's executors take no more work.
    threads[0].join()


if __name__ == "__main__":
    main(*sys.argv[1:])
