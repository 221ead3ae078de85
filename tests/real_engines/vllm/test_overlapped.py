import json
import os
import re
import subprocess
from collections import Counter
from pathlib import Path

import pytest
import transformers

from tests.real_engines.vllm.server import ENV, VARIABLES


@pytest.mark.timeout(1800)
def test_random_traffic_through_the_asynchronous_scheduler(make_daemon, tmp_path):
    daemon = make_daemon(host_memory="256MiB", disk_size=0).start()
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained(tmp_path)
    done = subprocess.run(
        [ENV / "bin/python", Path(__file__).with_name("overlapped.py"), daemon.address, tmp_path],
        env=os.environ | VARIABLES,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    print(done.stdout)
    assert done.returncode == 0
    assert not re.search("kvtier (failed|refused)", done.stdout)
    cases = [Counter(json.loads(line)) for line in re.findall(r"counts \S+ (.*)", done.stdout)]
    assert len(cases) == 12
    assert all(case["loads"] for case in cases)
    kinds = {"loads", "failed_loads", "preemptions", "aborts", "resets"}
    assert set(sum(cases, Counter())) == kinds
    daemon.assert_sound()
