"""Each recurrent family in real vLLM, across a restart of the engine and of the daemon.

The reference is the engine's live cache: one request that writes the first reply and goes on.
"""

import json
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.real_engines.vllm.recurrent.families import FAMILIES, VOCABULARY, build
from tests.real_engines.vllm.server import ENV, VARIABLES, VERSION, Reply
from tests.support.daemon import Daemon
from tests.support.kv import tokens_for

pytestmark = pytest.mark.timeout(3600)

PROMPT, EDIT = ([token % VOCABULARY for token in tokens_for(seed, 410)] for seed in (1, 2))
EDITED = PROMPT[:400] + EDIT[:20]
REPLY_TOKENS, NEXT_TOKENS, DRAFT_TOKENS = 60, 8, 3


class Case(NamedTuple):
    family: str
    has_prefix_cache: bool
    has_drafts: bool = False

    def __str__(self):
        return f"{self.family}-{'on' if self.has_prefix_cache else 'off'}" + "-drafts" * self[2]

    def job(self, daemon, folder, requests):
        family = FAMILIES[self.family]
        stand_in = "full_drafts" if self.has_drafts else family.stand_in
        options = (family.options or {}) | {
            "model": str(folder / self.family),
            "served_model_name": str(self),
            "enable_prefix_caching": self.has_prefix_cache,
        }
        requests = {label: {"session": str(self)} | one for label, one in requests.items()}
        if self.has_drafts:
            drafts = {"num_speculative_tokens": DRAFT_TOKENS, "prompt_lookup_max": 2}
            options["speculative_config"] = drafts | {"method": "ngram"}
            # With two tokens to choose from, some drafts are accepted and some are not.
            requests = {label: one | {"allowed": [7, 8]} for label, one in requests.items()}
        job = {"name": str(self), "address": daemon.address, "stand_in": stand_in}
        return job | {"options": options, "requests": requests}


# On a CPU, vLLM has no prefix cache with MLA, and no kernel that moves a drafted state for one.
CASES = [
    *(Case(family, True) for family in FAMILIES if family != "kimi_linear"),
    *(Case(family, False) for family in FAMILIES),
    Case("qwen3_5", False, has_drafts=True),
]
# The other families of a later release call CPU kernels that the wheel of 0.32 does not have.
if VERSION[:2] > (0, 32):
    CASES = [Case("lfm2", True)]


def run(jobs, folder):
    (path := folder / "jobs.json").write_text(json.dumps(jobs))
    log = subprocess.run(
        [ENV / "bin/python", Path(__file__).with_name("turns.py"), path],
        env=os.environ | VARIABLES | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=True,
    ).stdout
    print(log)
    assert not re.search("kvtier (failed|refused)", log)
    return {
        name: {label: Reply(*reply) for label, reply in json.loads(replies).items()}
        for name, replies in re.findall(r"replies (\S+) ({\".*)", log)
    }


def later_requests(first):
    second = {"prompt": PROMPT + first.tokens, "count": NEXT_TOKENS}
    edit = {"prompt": EDITED, "count": NEXT_TOKENS}
    return {
        "second": second,
        "without state": second | {"zero": "state"},
        "without block": second | {"zero": "block"},
        "edit": edit,
        "whole edit": edit | {"salt": "fresh"},
    }


@pytest.fixture(scope="module")
def replies(request, tmp_path_factory):
    """Of the selected cases. They share the two processes, whose imports take most of the time."""
    items = [item for item in request.session.items if item.module is request.module]
    cases = dict.fromkeys(item.callspec.params["case"] for item in items)
    folder = tmp_path_factory.mktemp("families")
    for family in {case.family for case in cases}:
        build(family, folder / family)
    first = {"prompt": PROMPT, "count": REPLY_TOKENS}
    live = first | {"count": REPLY_TOKENS + NEXT_TOKENS, "session": "live"}
    daemon = Daemon(host_memory="256MiB", disk_size="1GiB").start()
    try:
        # With prefix caching on, the first turn starts from what the live one left there.
        requests = {"live": live, "first": first | {"resets": False}}
        before = run([case.job(daemon, folder, requests) for case in cases], folder)
        daemon.flush()
        daemon.kill()
        daemon.start()
        jobs = [
            case.job(daemon, folder, later_requests(before[str(case)]["first"]))
            for case in cases
            if str(case) in before
        ]
        after = run(jobs, folder)
        daemon.assert_sound()
    finally:
        daemon.close()
    return {name: before[name] | later for name, later in after.items()}


def distance(logprobs, others):
    return max(abs(one - other) for one, other in zip(logprobs, others, strict=True))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_second_turn_goes_on_as_the_live_cache_does(replies, case):
    got = replies[str(case)]
    live, second, computed = got["live"], got["second"], len(PROMPT) + REPLY_TOKENS - 1
    expected = live.logprobs[REPLY_TOKENS:]
    print(case, {label: distance(one.logprobs[-8:], expected) for label, one in got.items()})
    has_attention = hasattr(FAMILIES[case.family].config, "num_attention_heads")
    assert got["first"].cached or not (case.has_prefix_cache and has_attention)
    assert got["first"].tokens + second.tokens == live.tokens
    # The state after a step's accepted drafts is not kept, so they are computed again.
    assert computed - DRAFT_TOKENS * case.has_drafts <= second.cached <= computed
    tolerance = 0.02 if case.has_drafts else 1e-5
    assert distance(second.logprobs, expected) < tolerance
    for label in ["without state"] + ["without block"] * has_attention:
        assert got[label].cached == second.cached
        assert distance(got[label].logprobs, expected) > max(2 * tolerance, 1e-3)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_an_edit_falls_back_to_the_snapshot_before_it(replies, case):
    edit, whole = replies[str(case)]["edit"], replies[str(case)]["whole edit"]
    print(case, edit, whole)
    # On a CPU, vLLM can't cut a prefill with MLA, so only the turn's end has a snapshot.
    before_prompt_end = 0 if case.family == "kimi_linear" else len(PROMPT) - 16
    assert (edit.cached, whole.cached) == (before_prompt_end, 0)
    is_rounded = "dtype" in (FAMILIES[case.family].options or {})
    assert is_rounded or edit.tokens == whole.tokens
    # In 16 bits, the length of a step can decide a tie. The replies are compared up to that token.
    steps = max(n for n in range(NEXT_TOKENS) if edit.tokens[:n] == whole.tokens[:n]) + 1
    assert steps > 3
    tolerance = 0.05 if is_rounded else 1e-3
    assert distance(edit.logprobs[:steps], whole.logprobs[:steps]) < tolerance
