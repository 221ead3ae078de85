"""Hybrids in `vllm serve` on two ranks, with a session and without."""

import pytest

from tests.real_engines.vllm.recurrent.families import build
from tests.real_engines.vllm.server import VERSION, Server
from tests.real_engines.vllm.test_models import FLAGS, assert_same, prompt_of, scramble

pytestmark = [
    pytest.mark.timeout(1800),
    pytest.mark.skipif(VERSION[:2] > (0, 32), reason="too slow in Triton's interpreter"),
]

# Neither needs a stand-in.
SPLITS = {
    "falcon_h1": ["--tensor-parallel-size", 2, "--no-enable-prefix-caching"],
    "lfm2": ["--pipeline-parallel-size", 2, "--compilation-config", '{"custom_ops": ["none"]}'],
}


@pytest.mark.parametrize("family", SPLITS)
def test_a_turn_loads_every_rank_s_state(make_daemon, tmp_path, family):
    daemon = make_daemon(host_memory="256MiB", disk_size=0).start()
    # vLLM does not start if a stage has no attention.
    changes = {"layer_types": ["conv", "full_attention"] * 2} if family == "lfm2" else {}
    build(family, tmp_path, **changes)
    with Server(daemon, *FLAGS, *SPLITS[family], model=tmp_path) as server:
        # On a CPU, eager vLLM skips the warm-up that makes a later stage's input buffers.
        server.call("/collective_rpc", {"method": "execute_dummy_batch"})
        turns = {"chat": prompt_of(1, 500), None: prompt_of(2, 500)}
        for session, prompt in turns.items():
            prompt += server.complete(prompt, 90, session).tokens + prompt_of(3, 20)
        scramble(server)
        for session, prompt in turns.items():
            loaded = server.complete(prompt, 8, session)
            assert loaded.cached == 589, session
            assert_same(loaded, server.complete(prompt, 8, cache_salt=f"fresh {session}"))
