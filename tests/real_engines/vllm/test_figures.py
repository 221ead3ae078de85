"""The split of prompt tokens against real vLLM's own counters and `usage`, and `explain` on it."""

import json
import re
import subprocess
from collections import Counter

import pytest
import transformers

from tests.real_engines.vllm.server import MODEL, Server
from tests.real_engines.vllm.test_models import SIZES, build
from tests.support.daemon import BIN
from tests.support.requests import split_after

pytestmark = pytest.mark.timeout(1200)

NOTES = "".join(f"Note {n}: we counted {n * 7 % 31} today. " for n in range(30))


def test_the_figures_agree_with_vllm(make_daemon, tmp_path):
    """One test, since an engine takes a minute to start."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    tokenizer.save_pretrained(tmp_path)
    build(transformers.LlamaConfig(**SIZES | {"vocab_size": len(tokenizer)}), tmp_path)
    daemon = make_daemon(host_memory="256MiB", disk_size="256MiB").start()
    # A pool of 1,280 tokens, so that vLLM both evicts and preempts.
    with Server(daemon, "--num-gpu-blocks-override", 40, model=tmp_path) as server:
        for check in (check_its_own_hits, check_the_benchmark, check_explain):
            check(server, daemon)
            check_vllms_counters(server, daemon)
        daemon.assert_sound()


def check_vllms_counters(server, daemon):
    text, theirs = server.call("/metrics"), Counter()
    pattern = r'^vllm:prompt_tokens_by_source_total{.*source="(\w+)".*} (\S+)$'
    for source, count in re.findall(pattern, text, re.MULTILINE):
        theirs[source] += float(count)
    ours = split_after(daemon, server.metric("request_success_total"))
    assert ours.total == server.metric("prompt_tokens_total")
    assert theirs == {
        "local_cache_hit": ours.engine,
        "external_kv_transfer": ours.kvtier,
        "local_compute": ours.computed,
    }


def chat(server, text, **more):
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 2, "temperature": 0}
    return json.loads(server.call("/v1/chat/completions", body | more))


def check_its_own_hits(server, daemon):
    usages = [chat(server, NOTES)["usage"] for _ in range(2)]
    split = split_after(daemon, 2)
    assert split.engine == usages[1]["prompt_tokens_details"]["cached_tokens"] > 256
    assert (split.kvtier, split.saved_seconds) == (0, 0)
    assert "kvtier's hits 0%" in daemon.admin("top").stdout


def check_the_benchmark(server, daemon):
    shape = "--conversations 6 --turns 3 --system-tokens 100 --first-tokens 250 --later-tokens 20"
    command = [BIN / "kvtier-bench", "chat", server.address, "--daemon", daemon.address]
    command += [*shape.split(), "--output-tokens", "70", "--think", "0.1", "--session-ids"]
    command += ["--json", "--body", '{"ignore_eos": true}']
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    split, replies = report["split"], report["all"]
    print(split, "preemptions:", server.metric("num_preemptions_total"))
    assert (split["requests"], replies["errors"]) == (18, 0)
    assert split["prompt_tokens"] == replies["prompt_tokens"]
    assert split["engine_tokens"] + split["kvtier_tokens"] == replies["cached_tokens"]
    assert split["computed_tokens"] == replies["prompt_tokens"] - replies["cached_tokens"]
    assert split["engine_tokens"] > 0 and split["kvtier_tokens"] > 0
    assert split["prefill_saved_seconds"] > 0 and not split["is_prefill_guessed"]
    assert server.metric("num_preemptions_total") > 0


def check_explain(server, daemon):
    def explained(text, **more):
        count = daemon.counter("requests")
        reply = chat(server, text, **more)
        server.forget()
        split_after(daemon, count + 1)
        done = daemon.admin("explain", "--request", reply["id"])
        print(done.stdout)
        assert done.returncode == 0, done.stderr
        return " ".join(done.stdout.split())

    explained(f"It is ten past nine. {NOTES}", kv_transfer_params={"session_id": "alice"})
    assert "What differs: salt" in explained(f"It is ten past nine. {NOTES}", cache_salt="acme")
    text = explained(f"It is ten past four. {NOTES}")
    assert "then: ' nine." in text and "now: ' four." in text and "other_key" not in text
    assert f"It is ten past nine. {NOTES}" in daemon.admin("transcript", "alice").stdout
