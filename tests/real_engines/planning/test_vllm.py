"""The planner's bytes against the cache specs of the models that vLLM builds, at full size."""

import json
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from kvtier.planning.models.config import Config
from kvtier.planning.models.find import from_config
from kvtier.planning.models.precision import Serving
from tests.planning.planner.families import CONFIGS
from tests.real_engines.vllm.server import ENV, VARIABLES

pytestmark = pytest.mark.timeout(3600)


class Case(NamedTuple):
    family: str
    ranks: int = 1
    flags: str = ""

    def __str__(self):
        return f"{self.family}-{self.ranks}-{self.flags}".rstrip("-")


DRAFTS = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
FLAGS = {
    "": ({}, Serving()),
    "mtp": (DRAFTS, Serving(draft_tokens=2)),
    "fp8": ({"kv_cache_dtype": "fp8_ds_mla"}, Serving("float8_e4m3fn")),
    "state": ({"mamba_ssm_cache_dtype": "float32"}, Serving(state_dtype="float32")),
}
# vLLM has dropped this one. The test against transformers has its layers.
SERVED = [family for family in CONFIGS if family != "minimax-m1"]
SPLIT = ["qwen3-moe", "mimo-v2", "deepseek-v3.2", "deepseek-v4", "qwen3.5-moe", "kimi-linear"]
SPLIT += ["nemotron-3", "granite-4", "jamba", "lfm2", "gemma-4"]
DRAFTING = ["qwen3.5", "qwen3-next", "deepseek-v3.2", "nemotron-3", "mimo-v2", "glm-4.7"]
CASES = [
    *map(Case, SERVED),
    *(Case(family, 8) for family in SPLIT),
    *(Case(family, flags="mtp") for family in DRAFTING),
    Case("deepseek-v3.2", flags="fp8"),
    Case("granite-4", flags="state"),
]


@pytest.fixture(scope="module")
def built(request, tmp_path_factory):
    """One process builds the models of all tests that are selected."""
    items = (item for item in request.session.items if item.module is request.module)
    cases = [item.callspec.params["case"] for item in items]
    folder = tmp_path_factory.mktemp("vllm")
    asked = [
        {"config": CONFIGS[case.family], "ranks": case.ranks, "options": FLAGS[case.flags][0]}
        for case in cases
    ]
    subprocess.run(
        [ENV / "bin/python", Path(__file__).with_name("vllm_specs.py"), "specs"],
        input=json.dumps(asked).encode(),
        env=os.environ | VARIABLES | {"HF_HUB_OFFLINE": "1", "VLLM_CACHE_ROOT": str(folder)},
        cwd=folder,
        check=True,
    )
    return dict(zip(cases, map(json.loads, (folder / "specs").open()), strict=True))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_bytes_equal_those_of_vllms_specs(built, case):
    found, ranks = built[case], case.ranks
    assert "error" not in found, found["error"]
    model = from_config(case.family, Config(CONFIGS[case.family]), FLAGS[case.flags][1])
    assert not model.warnings
    # vLLM widens this one's window by a token.
    wider = case.family == "command-a"
    for tokens in (1, 100_000):
        rank_bytes = sum(
            one.get("state_bytes")
            or one["token_bytes"] * min(tokens, one["window"] - wider if one["window"] else tokens)
            for one in found["caches"]
        )
        assert model.session_bytes(tokens, ranks) == ranks * rank_bytes
    assert model.state_bytes(ranks) == ranks * sum(
        it.get("state_bytes", 0) for it in found["caches"]
    )
    if (block := model.block_tokens(ranks)) > 1 and case.family != "glm-5-next":
        # On a CPU, vLLM's blocks are multiples of 128 tokens.
        assert -(-block // 128) * 128 == found["block_tokens"]
    if case.flags != "mtp":
        assert model.weights.total_on(ranks) == pytest.approx(ranks * found["parameters"], rel=0.02)
