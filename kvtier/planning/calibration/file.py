"""A calibration, as `calibrate` writes it and `plan` reads it. It holds no id and no text."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from kvtier.core.errors import InvalidArgument
from kvtier.core.limits import MAX_TOKENS
from kvtier.planning.planner.worker import Fitted
from kvtier.planning.planner.workload import ReuseSpans, Workload, with_system_prompt

SAMPLE = 3000
_MOST_BYTES = 2**22
_Amount = Annotated[float, Field(ge=0, le=1e9)]
_Scale = Annotated[float, Field(ge=0.01, le=100)]
_Tokens = Annotated[int, Field(ge=0, le=MAX_TOKENS)]
_Prompt = Annotated[int, Field(ge=1, le=MAX_TOKENS)]


class Speeds(BaseModel, extra="forbid"):
    """The fields of a `Fitted`."""

    prefill_a: Annotated[float, Field(gt=0, le=1e3)]
    prefill_b: _Amount
    step_seconds: _Amount
    step_seconds_per_byte: _Amount
    overhead_seconds: _Amount
    wait_scale: _Scale
    capacity_scale: _Scale


class Figures(BaseModel, extra="forbid"):
    hit_ratio: _Amount
    ttft_p90_seconds: _Amount | None
    tpot_seconds: _Amount | None


class Calibration(BaseModel, extra="forbid"):
    version: Literal[1] = 1
    model: str
    bytes_per_token: int
    """In a tier. A plan must be for a model with the same."""
    gpu: str
    gpus_per_worker: Annotated[int, Field(ge=1, le=1024)]
    kv_memory_bytes: Annotated[int, Field(ge=1, le=10**18)]
    max_batch: Annotated[int, Field(ge=1, le=2**16)]
    workers: PositiveInt
    requests: PositiveInt
    requests_per_second: Annotated[float, Field(ge=1e-6, le=1e9)]
    prefill_share: _Amount
    """Of the engines' time."""
    speeds: Speeds
    measured: Figures
    planned: Figures
    """What the calibrated planner gives for the same service at the same load."""
    warnings: list[str]
    system_tokens: _Tokens
    sample: list[tuple[_Prompt, _Tokens, _Tokens, _Amount | None]] = Field(
        min_length=1, max_length=SAMPLE
    )
    """Requests: the prompt, the reply, what its session's last turn could have left of the prompt
    in a cache, and the seconds since that turn, if there was one."""

    @property
    def fitted(self) -> Fitted:
        return Fitted(**self.speeds.model_dump())

    def workload(self, source: str) -> Workload:
        return sampled_workload(source, self.sample, self.system_tokens, self.requests_per_second)


def sampled_workload(
    source: str, sample: list[tuple[int, int, int, float | None]], system_tokens: int, rate: float
) -> Workload:
    inputs, outputs, reusable, gaps = np.array(sample, np.float64).T
    returning = np.flatnonzero(~np.isnan(gaps))
    ends, always = np.minimum(reusable, inputs)[returning], np.full(len(returning), True)
    workload = Workload(
        source,
        inputs,
        outputs,
        ReuseSpans(returning, np.zeros_like(ends), ends, gaps[returning], always, always),
        len(returning) / len(inputs),
        float(gaps[returning].mean()) if len(returning) else 0.0,
        inputs + outputs,
        rate,
        notes=(f"The workload is a sample of {len(inputs):,} of the calibration's requests.",),
    )
    recorded = "output_tokens", "turns", "gap", "new_tokens", "system_tokens"
    return replace(with_system_prompt(workload, system_tokens), recorded=recorded)


def read_calibration(path: Path) -> Calibration:
    try:
        with path.open("rb") as file:
            return Calibration.model_validate_json(file.read(_MOST_BYTES))
    except OSError as error:
        raise InvalidArgument(f"can't read {path}: {error.strerror}") from None
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"])) or "the file"
        raise InvalidArgument(
            f"{path} is not from `kvtier-admin calibrate`: {where}: {problem['msg']}"
        ) from None


def check_target(path: Path) -> None:
    """A slip such as `--out requests.jsonl` must not destroy that file."""
    if path.exists():
        try:
            read_calibration(path)
        except InvalidArgument:
            raise InvalidArgument(f"{path} exists and is no calibration; change --out") from None


def write_calibration(path: Path, calibration: Calibration) -> None:
    try:
        path.write_text(calibration.model_dump_json() + "\n", encoding="utf-8")
    except OSError as error:
        raise InvalidArgument(f"can't write {path}: {error.strerror}") from None
