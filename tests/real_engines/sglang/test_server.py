"""The backend in SGLang's server, with its scheduler, radix cache and cache controller."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.real_engines.sglang.models import ids, tiny
from tests.real_engines.sglang.server import LONG_FORM, PAGE, ROOT
from tests.support.daemon import wait_until

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WINDOW = {
    "sliding_window": 32,
    "head_dim": 32,
    "hidden_act": "gelu_pytorch_tanh",
    "final_logit_softcapping": None,
}


def test_conversations_equal_a_run_without_kvtier(serve, make_daemon):
    def talk(server, prompts):
        with ThreadPoolExecutor(8) as pool:
            replies = list(pool.map(server.generate, prompts))
        return [reply[0] for reply in replies], [reply[2] for reply in replies]

    plain = serve(REAL_MODEL)
    firsts = [ids(seed, 50) for seed in range(8)]
    replies, _ = talk(plain, firsts)
    seconds = [[*a, *b, *ids(9, 5)] for a, b in zip(firsts, replies, strict=True)]
    expected, _ = talk(plain, seconds)
    plain.stop()

    daemon = make_daemon(host_memory="256MiB", disk_size="1GiB").start()
    server = serve(REAL_MODEL, daemon, is_forked=False)
    assert talk(server, firsts) == (replies, [0] * 8)
    server.forget()
    assert talk(server, seconds) == (expected, [3 * PAGE] * 8)

    server.stop()
    daemon.restart()
    flags = ["--enable-hierarchical-cache", "--hicache-storage-backend", "dynamic"]
    server = serve(REAL_MODEL, daemon, flags, **LONG_FORM | {"interface_v1": 0})
    assert talk(server, seconds) == (expected, [3 * PAGE] * 8)
    assert daemon.counter("hit_tokens.disk") == 8 * 3 * PAGE

    example = [sys.executable, ROOT / "examples/sglang_return.py", server.url]
    lines = subprocess.run(example, capture_output=True, text=True, check=True).stdout.splitlines()
    loaded = [int(line.rsplit(": ", 1)[1].split()[0]) for line in lines]
    assert loaded[0] == 0 and loaded[1] > 256

    server.forget()
    restores = daemon.counter("restores")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(talk, server, seconds)
        wait_until(lambda: daemon.counter("restores") > restores, 120)
        daemon.kill()
        assert running.result()[0] == expected
    server.forget()
    assert talk(server, seconds) == (expected, [0] * 8)
    daemon.start()
    wait_until(lambda: server.forget() or server.generate(seconds[0])[2], 120)
    assert "Traceback" not in server.log.read_text().split("ready to roll")[1]


@pytest.mark.parametrize(
    ("kind", "settings", "flags", "copies"),
    [
        ("llama", {}, ["--hicache-mem-layout", "layer_first"], 1),
        ("llama", {}, ["--tp-size", "2"], 2),
        ("gemma2", WINDOW, [], None),
    ],
    ids=["layer_first", "two_ranks", "sliding_window"],
)
def test_logits_equal_those_from_the_live_cache(
    serve, make_daemon, tmp_path, kind, settings, flags, copies
):
    daemon = make_daemon().start()
    server = serve(tiny(tmp_path, kind, **settings), daemon, ["--skip-tokenizer-init", *flags])
    prompt = ids(0, 10 * PAGE + 5)
    server.generate(prompt)
    *live, loaded = server.generate(prompt)
    assert loaded == 0
    server.forget()
    assert server.generate(prompt) == (*live, 10 * PAGE)
    chunks = daemon.status()["tiers"]["host"]["chunks"]
    # A sliding window has a pool of its own.
    assert chunks == 10 * copies if copies else chunks > 10
    daemon.assert_sound()


def test_salts_and_a_head_that_sglang_holds(serve, make_daemon, tmp_path):
    server = serve(tiny(tmp_path, "llama"), make_daemon().start(), ["--skip-tokenizer-init"])
    prompt = ids(0, 4 * PAGE + 5)

    def hits(**body):
        """For the prompt twice, each time with SGLang's own caches empty."""
        return [server.forget() or server.generate(prompt, **body)[2] for _ in range(2)]

    assert hits() == hits(cache_salt="ann") == [0, 4 * PAGE]
    # SGLang holds the head, and asks for the rest alone.
    server.forget()
    server.generate(prompt[: 2 * PAGE + 1], 1)
    assert server.generate(prompt)[2] == 2 * PAGE
