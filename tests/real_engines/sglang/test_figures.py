"""The split of prompt tokens against SGLang's own account of each request."""

from tests.real_engines.sglang.models import ids, tiny
from tests.real_engines.sglang.server import PAGE
from tests.support.daemon import wait_until
from tests.support.requests import causes, differing, listed, split_after


def test_each_request_counts_once_as_sglang_counts_it(serve, make_daemon, tmp_path):
    daemon = make_daemon().start()
    flags = ["--skip-tokenizer-init", "--chunked-prefill-size", "64"]
    server, metas = serve(tiny(tmp_path, "llama"), daemon, flags), []

    def generate(prompt, **body):
        settings = {"temperature": 0, "max_new_tokens": 2}
        reply = server.post("/generate", input_ids=prompt, sampling_params=settings, **body)
        metas.append(reply.json()["meta_info"])
        return wait_until(lambda: [it for it in listed(daemon) if it["id"] == metas[-1]["id"]])[0]

    prompt = ids(0, 10 * PAGE + 5)
    assert generate(prompt)["reasons"] == {"new": len(prompt)}
    assert generate(prompt)["sources"] == {"engine": 10 * PAGE, "computed": 5}
    server.forget()
    assert generate(prompt)["sources"] == {"host": 10 * PAGE, "computed": 5}
    assert differing(causes(daemon, generate(prompt, cache_salt="ann"))[0]) == ["salt"]
    changed = generate([*prompt[:40], prompt[40] ^ 1, *prompt[41:]])
    assert causes(daemon, changed)[-1]["divergence"]["position"] == 40
    split = split_after(daemon, len(metas))
    assert split.total == sum(meta["prompt_tokens"] for meta in metas)
    assert split.engine + split.kvtier == sum(meta["cached_tokens"] for meta in metas)

    server.forget()
    daemon.restart(kv_ttl="0.2s")
    wait_until(lambda: not daemon.status()["chunks"])
    wait_until(lambda: server.forget() or "evicted" in generate(prompt)["reasons"], 120)
    daemon.kill()
    server.generate(ids(1, 100))
    assert split_after(daemon.start(), 1).reasons == {"outage": 100}
