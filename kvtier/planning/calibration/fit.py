"""Makes a calibration from a log and a description of the workers that served it."""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvtier.core.errors import InvalidArgument
from kvtier.core.units import format_duration
from kvtier.planning.calibration.file import SAMPLE, Calibration, Figures, Speeds, sampled_workload
from kvtier.planning.calibration.log import RequestLog, read_log
from kvtier.planning.calibration.timing import fit_timing
from kvtier.planning.models.architecture import Architecture
from kvtier.planning.planner.inputs import PlanInputs
from kvtier.planning.planner.queueing import Queue, SteadyState
from kvtier.planning.planner.sizing import Unservable, WorkerKind

HISTORY_SHARE = 0.2
"""The first part of a log only tells which of the later requests are returns."""
_LEAST_REQUESTS = 100
_CAPACITY_SCALES = np.geomspace(0.5, 2, 129).tolist()
_NOTABLE_HITS = 0.03
_UNSTEADY = 1.5
_MUCH_FAILED = 0.02
_FAR_OFF = 1.3


class Workers(NamedTuple):
    """Those that served the log, which are all alike."""

    model: Architecture
    gpu: str
    gpus: int
    kv_memory_bytes: int
    max_batch: int
    sizes: dict[str, int]
    """Of all four tiers, as in `PlanInputs`."""


def calibrate(
    path: Path, served_name: str | None, last_seconds: float | None, workers: Workers
) -> Calibration:
    log, failed = read_log(path, served_name)
    span = float(log.at[-1])
    seconds = min(last_seconds or (1 - HISTORY_SHARE) * span, span)
    is_used = log.at > span - seconds
    first_seconds = log.first_token_seconds[is_used & ~np.isnan(log.first_token_seconds)]
    if len(first_seconds) < _LEAST_REQUESTS:
        raise InvalidArgument(
            f"the last {format_duration(seconds)} of {path} have {len(first_seconds)} streamed "
            f"replies, and it takes {_LEAST_REQUESTS}; only a stream times its first token"
        )
    count, engines = int(is_used.sum()), len(np.unique(log.engine[is_used]))
    if (log.previous[is_used] >= 0).any() and not log.cached_tokens.any():
        raise InvalidArgument(
            f"sessions return in {path}, but none has cached tokens; start vLLM with "
            "--enable-prompt-tokens-details, or SGLang with --enable-cache-report"
        )
    rate = count / seconds
    timing = fit_timing(log, is_used, rate / engines, workers.model, workers.gpus)
    system_tokens, sample = _sample(log, is_used)
    inputs = PlanInputs(
        workers.model,
        sampled_workload(path.name, sample, system_tokens, rate),
        (workers.gpu,),
        gpus_per_worker=workers.gpus,
        max_batch=workers.max_batch,
        kv_memory_bytes=workers.kv_memory_bytes,
        sizes=workers.sizes,
    )

    @cache
    def queue(scale: float) -> Queue:
        scaled = replace(inputs, fitted=timing.fitted._replace(capacity_scale=scale))
        try:
            kind = WorkerKind(scaled, *scaled.workers(workers.gpu))
        except Unservable:
            raise InvalidArgument(
                "--kv-memory can't hold the log's long requests; check it, --model and --dtype"
            ) from None
        return kind.queue(kind.storage(kind.largest))

    def hit_ratio(scale: float) -> float:
        return queue(scale).hit_ratio(rate / engines)

    hits = float(log.cached_tokens[is_used].sum() / log.prompt_tokens[is_used].sum())
    scale, last = 1.0, len(_CAPACITY_SCALES) - 1
    # Where half or twice the size would hit as often, the hits tell nothing of it.
    if hit_ratio(_CAPACITY_SCALES[last]) - hit_ratio(_CAPACITY_SCALES[0]) > _NOTABLE_HITS:
        scale = _CAPACITY_SCALES[bisect_left(_CAPACITY_SCALES, hits, hi=last, key=hit_ratio)]
    load = queue(scale).at(rate / engines)
    steady = load if isinstance(load, SteadyState) else None
    measured = Figures(
        hit_ratio=hits,
        ttft_p90_seconds=np.percentile(first_seconds, 90),
        tpot_seconds=_token_seconds(log, is_used),
    )
    planned = Figures(
        hit_ratio=hit_ratio(scale),
        ttft_p90_seconds=steady.first_token_seconds if steady else None,
        tpot_seconds=steady.token_seconds if steady else None,
    )
    return Calibration(
        model=workers.model.name,
        bytes_per_token=workers.model.token_bytes(workers.gpus),
        gpu=workers.gpu,
        gpus_per_worker=workers.gpus,
        kv_memory_bytes=workers.kv_memory_bytes,
        max_batch=workers.max_batch,
        workers=engines,
        requests=count,
        requests_per_second=rate,
        prefill_share=timing.prefill_share,
        speeds=Speeds(**timing.fitted._replace(capacity_scale=scale)._asdict()),
        measured=measured,
        planned=planned,
        warnings=[*timing.warnings, *_of_log(log, is_used, failed), *_of_fit(measured, planned)],
        system_tokens=system_tokens,
        sample=sample,
    )


def _sample(
    log: RequestLog, is_used: NDArray[np.bool_]
) -> tuple[int, list[tuple[int, int, int, float | None]]]:
    """The tokens that even a session's first request hits, and requests evenly over the lengths."""
    prompts, before, is_return = log.prompt_tokens, log.previous, log.previous >= 0
    firsts = log.cached_tokens[is_used & ~is_return]
    shared = min(np.median(firsts), prompts[is_used].min()) if len(firsts) else 0
    gaps = log.at - log.at[before]
    # A prompt that has shrunk was cut or summarised, and so starts anew.
    goes_on = is_return & (prompts >= prompts[before])
    reusable = np.minimum((prompts + log.output_tokens)[before], prompts) * goes_on
    # A hit falls short by a part of a block, and by a reply that comes back as other tokens. The
    # soonest returns show by how much, as nothing of theirs was evicted.
    is_hit = is_used & goes_on & (log.cached_tokens > shared)
    if is_hit.any():
        is_soon = is_hit & (gaps <= np.quantile(gaps[is_hit], 1 / 3))
        reusable = (
            np.maximum(reusable - (reusable - log.cached_tokens)[is_soon].mean(), 0) * goes_on
        )
    used = np.flatnonzero(is_used)
    count = min(len(used), SAMPLE)
    ranks = ((np.arange(count) + 0.5) * len(used) / count).astype(np.intp)
    kept = used[np.lexsort((prompts[used], is_return[used]))][ranks]
    return int(shared), [
        (
            int(prompts[at]),
            int(log.output_tokens[at]),
            round(reusable[at]),
            round(float(gaps[at]), 3) if is_return[at] else None,
        )
        for at in kept.tolist()
    ]


def _token_seconds(log: RequestLog, is_used: NDArray[np.bool_]) -> float | None:
    is_timed = is_used & ~np.isnan(log.first_token_seconds) & (log.output_tokens > 1)
    seconds = np.maximum(log.seconds - log.first_token_seconds, 0)[is_timed].sum()
    return float(seconds / (log.output_tokens - 1)[is_timed].sum()) if is_timed.any() else None


def _of_log(log: RequestLog, is_used: NDArray[np.bool_], failed: int) -> Iterator[str]:
    parts, _ = np.histogram(log.at[is_used], 4)
    if parts.max() > _UNSTEADY * parts.min() + 4 * np.sqrt(parts.min()):
        yield (
            f"The load was not steady: a quarter of the time had from {parts.min():,} to "
            f"{parts.max():,} requests. Choose a steady stretch with --last."
        )
    if failed > _MUCH_FAILED * len(log.at):
        yield f"{failed:,} of the log's requests failed or changed engines, and are left out."


def _of_fit(measured: Figures, planned: Figures) -> Iterator[str]:
    if abs(planned.hit_ratio - measured.hit_ratio) > _NOTABLE_HITS:
        yield (
            f"Tiers of these sizes should hit {planned.hit_ratio:.0%}, and the service hit "
            f"{measured.hit_ratio:.0%}. Check the sizes, and that sessions return to their node."
        )
    ours, theirs = planned.ttft_p90_seconds, measured.ttft_p90_seconds or 0
    if ours is None or not theirs / _FAR_OFF <= ours <= theirs * _FAR_OFF:
        yield (
            "The calibrated planner does not give the measured time to the first token, so don't "
            "rely on its limit. Check --kv-memory and --max-batch."
        )
