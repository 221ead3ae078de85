"""What copies and a model cost each other. The model is on the default stream, as vLLM's can be."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from kvtier import Cache, Saved
from kvtier_bench.gpu.engine import Engine
from kvtier_bench.gpu.parts import Fact, Findings, Profile, Setup, pin_host_tier, speed
from kvtier_bench.report import milliseconds
from kvtier_bench.stats import Series
from kvtier_bench.targets import Row


class _Overlap:
    """Each method gives seconds."""

    def __init__(
        self, engine: Engine, cache: Cache, steps: int, copy_thread: ThreadPoolExecutor
    ) -> None:
        self._engine, self._cache, self._steps, self._thread = engine, cache, steps, copy_thread
        self.copy_speed = ""
        """Of the copies beside the last steps."""

    def steps(self, before_each: Callable[[], None] = lambda: None) -> float:
        self._engine.sample()
        began = time.perf_counter()
        for _ in range(self._steps):
            before_each()
            self._engine.queue_step()
            self._engine.sample()
        return time.perf_counter() - began

    def steps_during_saves(self) -> float:
        """The model's own thread keeps a save running, and another queued behind it."""
        pending: deque[Future[Saved]] = deque()
        ended = []

        def submit() -> None:
            while pending and pending[0].done():
                ended.append(pending.popleft())
            while len(pending) < 2:
                pending.append(self._engine.submit_save(self._cache))

        seconds = self.steps(submit)
        for future in (*ended, *pending):
            self._engine.check_saved(future.result())
        self.copy_speed = speed(len(ended) * self._engine.size_bytes, seconds)
        return seconds

    def steps_during_loads(self) -> float:
        stop = threading.Event()

        def keep_loading() -> str:
            loads = [self._load()]
            while not stop.is_set():
                loads.append(self._load())
            return speed(len(loads) * self._engine.size_bytes, sum(loads))

        with self._engine.checking():
            loading = self._thread.submit(keep_loading)
            try:
                seconds = self.steps()
            finally:
                stop.set()
            self.copy_speed = loading.result()
        return seconds

    def load(self, queued_steps: int, *, idle: bool = True) -> float:
        with self._engine.checking():
            for _ in range(queued_steps):
                self._engine.queue_step()
            return self._thread.submit(self._load, idle).result()

    def load_beside_python(self) -> float:
        with self._engine.checking():
            loading = self._thread.submit(self._load)
            while not loading.done():
                pass
            return loading.result()

    def _load(self, idle: bool = True) -> float:
        return self._engine.load(self._cache, "host", idle=idle)


def _row(what: str, series: Series, target: float, more: str) -> Row:
    figures = series.latency()
    ours, alone = (milliseconds(figures[key]) for key in ("p50_seconds", "baseline_p50_seconds"))
    note = f"{ours} and {alone} ms, {more}"
    return Row(what, series.time_ratio, "at most", target, "ratio", note, figures)


def run(setup: Setup) -> Findings:
    engine, steps = Engine(setup, setup.sizes.tokens), setup.sizes.steps
    with engine.serving() as (_, cache), ThreadPoolExecutor(1) as copy_thread:
        engine.fill(cache)
        pin_host_tier()
        engine.save(cache)
        overlap = _Overlap(engine, cache, steps, copy_thread)

        series = setup.pairs(lambda: overlap.load(steps), lambda: overlap.load(0))
        queued = f"with {milliseconds(overlap.steps())} ms of products queued"
        yield _row("a load behind queued matrix products / alone", series, 2.0, queued)
        waiting_seconds = overlap.load(steps, idle=False)
        yield Fact("that load without idle=True", f"{milliseconds(waiting_seconds)} ms")

        for name, during in (
            ("loads", overlap.steps_during_loads),
            ("saves", overlap.steps_during_saves),
        ):
            series = setup.pairs(during, overlap.steps)
            meanwhile = f"copying {overlap.copy_speed} meanwhile"
            yield _row(f"matrix products during {name} / alone", series, 1.05, meanwhile)
        engine.restore(cache, "host")

        busy_seconds = overlap.load_beside_python()
        yield Fact("a load beside a thread that holds the GIL", f"{milliseconds(busy_seconds)} ms")
        yield Profile("load-behind-products", lambda: overlap.load(steps))
