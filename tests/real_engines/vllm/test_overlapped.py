import json
import os
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest
import transformers

from tests.real_engines.vllm.server import ENV, VARIABLES, VERSION

KINDS = {
    "attention": ["full", "sliding", "hybrid"],
    "recurrent": ["state", "state+full", "state+sliding"],
}
# The scripted runner takes checkpoints as that release does.
if VERSION < (0, 33):
    KINDS["recurrent"].append("checkpoints")


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("layers", KINDS)
def test_random_traffic_through_the_asynchronous_scheduler(make_daemon, tmp_path, layers):
    daemon = make_daemon(host_memory="256MiB", disk_size=0).start()
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    script = Path(__file__).with_name("overlapped.py")
    done = subprocess.run(
        [ENV / "bin/python", script, daemon.address, tmp_path, *KINDS[layers]],
        env=os.environ | VARIABLES,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(done.stdout)
    assert done.returncode == 0
    assert not re.search("kvtier (failed|refused)", done.stdout)
    cases = [Counter(json.loads(line)) for line in re.findall(r"counts \S+ (.*)", done.stdout)]
    assert len(cases) == 4 * len(KINDS[layers])
    assert all(case["loads"] for case in cases)
    kinds = {"loads", "failed_loads", "preemptions", "aborts", "resets"}
    if layers == "recurrent":
        kinds.add("state_copies")
        lost = {"0": [], "3": []}
        for drafts, tokens in re.findall(r"lost (\d) (.*)", done.stdout):
            lost[drafts] += json.loads(tokens)
        # A turn's last token is in its snapshot if a step was in flight.
        assert set(lost["0"]) == {0, 1}
        # With drafts, a step in flight leaves none at the turn's end, and the prompt's serves.
        assert min(lost["3"]) <= 1
        assert max(lost["3"]) <= 35 + 16
    assert set(sum(cases, Counter())) >= kinds
    daemon.assert_sound()
