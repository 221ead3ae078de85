"""Calibration, on the log of a simulated service that shares none of the planner's arithmetic.

Its engines batch prompts and replies into steps as vLLM does, which the planner does not.
"""

import heapq
import json
import random
from collections import OrderedDict
from datetime import UTC, datetime

import numpy as np
import pytest
from typer.testing import CliRunner

from kvtier import InvalidArgument
from kvtier.cli.admin import app

TOKEN_BYTES, SYSTEM, REPLY = 128 * 1024, 192, 12
STEP, PER_REQUEST, PER_TOKEN, OVERHEAD = 0.008, 0.0005, 1e-4, 0.02
# A fifth of the tier is lost, as to pages that are not full, and the planner is not told.
CACHE_TOKENS, TOLD_TOKENS = 80_000, 100_000
WORKER = f"--model llama-3.1-8b --host-memory {TOLD_TOKENS * TOKEN_BYTES} --disk-size 0 --s3-size 0"


def engine(name, rate, count):
    """Lines of the gateway's log, for conversations of 4 turns on average."""
    dice, due, at = random.Random(name), [], 0.0
    for session in range(count // 4):
        at += dice.expovariate(rate / 4)
        due.append((at, session, SYSTEM + int(dice.lognormvariate(7, 0.4))))
    end, now, batch, cache, lines = at, 0.0, [], OrderedDict(), []
    while due and due[0][0] < end:
        now = now if batch else max(now, due[0][0])
        seconds = STEP + PER_REQUEST * len(batch)
        while due and due[0][0] <= now:
            at, session, prompt = heapq.heappop(due)
            cached = (SYSTEM + cache.get(session, 0)) // 16 * 16
            seconds += (prompt - cached) * PER_TOKEN
            batch.append(
                {"at": at, "id": session, "prompt": prompt, "cached": cached, "left": REPLY}
            )
        now += seconds
        for one in batch:
            one.setdefault("first", now)
            one["left"] -= 1
            if one["left"]:
                continue
            lines.append(line(name, one, now))
            cache.pop(one["id"], None)
            cache[one["id"]] = one["prompt"] + REPLY - SYSTEM
            while sum(cache.values()) > CACHE_TOKENS:
                cache.popitem(last=False)
            if dice.random() < 0.75:
                turn = now + dice.lognormvariate(2.3, 1), one["id"], one["prompt"] + REPLY + 50
                heapq.heappush(due, turn)
        batch = [one for one in batch if one["left"]]
    return lines


def line(name, one, now):
    usage = {"prompt_tokens": one["prompt"], "cached_tokens": one["cached"]}
    return {
        "timestamp": datetime.fromtimestamp(2e9 + one["at"], UTC).isoformat(),
        "session_id": f"secret-{name}-{one['id']}",
        "model": "m",
        "engine": name,
        "status": 200,
        "usage": usage | {"completion_tokens": REPLY},
        "first_token_seconds": one["first"] - one["at"] + OVERHEAD,
        "seconds": now - one["at"] + OVERHEAD,
    }


def figures(lines):
    late = lines[len(lines) // 5 :]
    prompts, cached = (
        sum(one["usage"][name] for one in late) for name in ("prompt_tokens", "cached_tokens")
    )
    return cached / prompts, np.percentile([one["first_token_seconds"] for one in late], 90)


@pytest.fixture(scope="module")
def lines():
    return engine("a", 4, 3000)


@pytest.fixture
def calibrate(tmp_path):
    def run(lines, *flags, tail=""):
        (log := tmp_path / "log").write_text("".join(f"{json.dumps(it)}\n" for it in lines) + tail)
        arguments = [log, "--out", tmp_path / "c.json", "--kv-memory", "6GB", *WORKER.split()]
        words = ["calibrate", *map(str, [*arguments, *flags]), "--json"]
        done = CliRunner().invoke(app, words, catch_exceptions=False)
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout)

    return run


def test_one_load_tells_the_speeds_and_predicts_the_others(lines, calibrate, plan, tmp_path):
    found = calibrate(lines, tail='{"timestamp": "20')
    speeds = found["speeds"]
    assert not found["warnings"] and found["system_tokens"] == SYSTEM
    assert speeds["prefill_a"] + 1300 * speeds["prefill_b"] == pytest.approx(PER_TOKEN, rel=0.05)
    per_request = speeds["step_seconds_per_byte"] * 1500 * TOKEN_BYTES
    assert speeds["step_seconds"] + per_request == pytest.approx(STEP + PER_REQUEST, rel=0.1)
    assert speeds["capacity_scale"] == pytest.approx(CACHE_TOKENS / TOLD_TOKENS, rel=0.1)
    assert "secret" not in (tmp_path / "c.json").read_text()

    def check(rate):
        flags = f"{WORKER} --gpus 1 --ttft 600ms --tpot 1s --rate {rate} --calibration"
        return plan(flags, tmp_path / "c.json")["check"]

    limit, measured = check(4)["most_requests_per_second"], {}
    for share in (0.3, 0.85, 1.1):
        measured[share] = hit_ratio, _ = figures(engine("b", share * limit, 6000))
        assert check(share * limit)["hit_ratio"] == pytest.approx(hit_ratio, abs=0.05)
    assert measured[0.3][0] > measured[1.1][0] + 0.2
    assert measured[0.85][1] < 0.6 < measured[1.1][1]


def test_a_plan_searches_the_tiers_of_the_calibrated_worker(lines, calibrate, plan, tmp_path):
    twin = [one | {"engine": "b", "session_id": f"b{one['session_id']}"} for one in lines]
    found = calibrate(lines + twin, "--gpu", "A100")
    assert (found["workers"], round(found["requests_per_second"])) == (2, 8)
    flags = "--model llama-3.1-8b --calibration", tmp_path / "c.json"
    answer = plan(*flags, "--rate", 500, "--turns", 2)
    assert answer["is_calibrated"] and answer["worker"]["kv_memory_bytes"] == 6e9
    assert answer["fleet"]["gpu"] == "a100" and answer["check"]["hit_ratio"] > 0.65
    assert "--turns is not used" in answer["warnings"][-1]
    assert plan(*flags, "--context", 900, "--turns", 1)["sessions"]["p50"]["tokens"] == 900
    for more, message in (
        ("--gpu=h100", "only for workers of 1 x a100"),
        ("--dtype=fp8", "--dtype"),
    ):
        with pytest.raises(InvalidArgument, match=message):
            plan(*flags, more)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda at, one: one | {"first_token_seconds": None}, "0 streamed replies"),
        (lambda at, one: one | {"status": 429}, "no request that was answered"),
        (lambda at, one: one | {"model": "mn"[at % 2]}, "--served-name: m, n"),
        (lambda at, one: one | {"seconds": -at}, "line 2: seconds"),
        (lambda at, one: one | {"usage": one["usage"] | {"cached_tokens": 0}}, "tokens-details"),
        (lambda at, one: one | {"first_token_seconds": 50}, "at a lower load"),
        (lambda at, one: {"timestamp": 1, "input_length": 2}, "give the request_log"),
    ],
)
def test_a_log_that_cannot_tell_is_refused(lines, calibrate, change, message):
    with pytest.raises(InvalidArgument, match=message):
        calibrate([change(at, one) for at, one in enumerate(lines[:600])])


def test_what_makes_a_calibration_doubtful_reaches_its_plans(lines, calibrate, plan, tmp_path):
    assert "Check the sizes" in calibrate(lines, "--host-memory", "1TB")["warnings"][0]
    answer = plan(f"{WORKER} --calibration", tmp_path / "c.json")
    assert any(it.startswith("In the calibration: Tiers of") for it in answer["warnings"])
    assert "not steady" in " ".join(calibrate(lines[:1500] + lines[1500::3])["warnings"])


def test_no_other_file_is_overwritten_or_taken_for_a_calibration(lines, calibrate, plan, tmp_path):
    with pytest.raises(InvalidArgument, match="change --out"):
        calibrate(lines[:9], "--out", tmp_path / "log")
    with pytest.raises(InvalidArgument, match="is not from `kvtier-admin calibrate`"):
        plan("--model llama-3.1-8b --calibration", tmp_path / "log")
