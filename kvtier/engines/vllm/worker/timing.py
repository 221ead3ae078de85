"""Times a worker's prefills and its load, for the cost model."""

import sys
from collections import deque
from time import perf_counter
from typing import Any, NamedTuple

from kvtier.engines.vllm.messages import StepMetadata

_MIN_TOKENS = 32
_MIN_SHARE = 0.75
_REPORT_SECONDS = 5.0
# The daemon forgets a worker's load after a minute.
_REPEAT_SECONDS = 30.0
_MAX_STEPS = 64
_MAX_TIMINGS = 1024


def is_worth_timing(prefills: list[tuple[int, int]], scheduled_tokens: int) -> bool:
    """Otherwise the step's fixed cost, or its decodes, would pass for prefill."""
    tokens = sum(end - start for start, end in prefills)
    return tokens >= max(_MIN_TOKENS, _MIN_SHARE * scheduled_tokens)


class TimingEvent:
    """A point in the work that the calling thread has queued on the KV's device."""

    def __init__(self, gpu: Any) -> None:
        self._at = perf_counter()
        self._event = None
        if gpu is not None:
            cuda = sys.modules["torch"].cuda
            self._event = cuda.Event(enable_timing=True, blocking=True)
            self._event.record(cuda.current_stream(gpu))

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "TimingEvent") -> float:
        self.wait()
        if earlier._event is None:
            return self._at - earlier._at
        return float(earlier._event.elapsed_time(self._event)) / 1000


class _TimedStep(NamedTuple):
    prefills: list[tuple[int, int]]
    scheduled_tokens: int
    began: TimingEvent
    ended: TimingEvent


class TimingReport(NamedTuple):
    steps: list[_TimedStep]
    busy: float

    def timings(self, stages: int) -> list[tuple[int, int, float]]:
        """Waits for the device. A token passes all `stages`, of which this worker saw one."""
        timings = []
        for prefills, scheduled_tokens, began, ended in self.steps:
            token_seconds = stages * ended.seconds_since(began) / scheduled_tokens
            timings += [(start, end, (end - start) * token_seconds) for start, end in prefills]
        return timings[-_MAX_TIMINGS:]


class Timer:
    def __init__(self, gpu: Any) -> None:
        self._gpu = gpu
        self._steps: deque[_TimedStep] = deque(maxlen=_MAX_STEPS)
        self._began: TimingEvent | None = None
        self._reported_at = self._stepped_at = perf_counter()
        self._has_reported = self._was_busy = False
        self._busy_seconds = 0.0

    def begin(self, metadata: StepMetadata) -> None:
        now = perf_counter()
        # vLLM follows its last step with an empty one, so no idle time is counted.
        if self._was_busy:
            self._busy_seconds += now - self._stepped_at
        self._stepped_at, self._was_busy = now, metadata.scheduled_tokens > 0
        self._began = TimingEvent(self._gpu) if metadata.prefills else None

    def end(self, metadata: StepMetadata) -> TimingReport | None:
        """Gives a report when one is due."""
        if self._began is not None:
            ended = TimingEvent(self._gpu)
            self._steps.append(
                _TimedStep(metadata.prefills, metadata.scheduled_tokens, self._began, ended)
            )
        seconds = self._stepped_at - self._reported_at
        due = (_REPORT_SECONDS if self._has_reported else 0.0) if self._steps else _REPEAT_SECONDS
        if seconds <= due:
            return None
        report = TimingReport(list(self._steps), min(self._busy_seconds / seconds, 1.0))
        self._steps.clear()
        self._reported_at, self._has_reported, self._busy_seconds = self._stepped_at, True, 0.0
        return report
