"""SGLang's HTTP server in processes of its own."""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

import requests

from tests.support.daemon import wait_until
from tests.support.tls import free_port

ROOT = Path(__file__).parents[3]
PAGE = 16
ADMIN_KEY = "dummy"
ON_CPU = f"""--device cpu --dtype float32 --attention-backend torch_native
    --sampling-backend pytorch --grammar-backend none --disable-overlap-schedule
    --skip-server-warmup --host 127.0.0.1 --max-total-tokens 4096 --context-length 1024
    --page-size {PAGE}"""
# A prefetch is waited for, so that a slow machine gets the same hits.
HICACHE = """--hicache-ratio 2 --hicache-io-backend direct --hicache-mem-layout page_first_direct
    --hicache-storage-prefetch-policy wait_complete"""
LONG_FORM = {
    "backend_name": "kvtier",
    "module_path": "kvtier.engines.sglang",
    "class_name": "KvtierStorage",
    "interface_v1": 1,
    "hicache_storage_pass_prefix_keys": True,
}

# SGLang's imports are most of a start, so servers are forks of a process that has done them.
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["sglang.srt.entrypoints.http_server", "sglang.srt.models.registry"])


def _run(arguments, log, env, is_forked):
    os.setsid()
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    os.environ.update(env)
    if not is_forked:
        os.execv(sys.executable, [sys.executable, "-m", "kvtier_bench.sglang.on_cpu", *arguments])
    from tests.real_engines.sglang import forked

    forked.serve(arguments, log.with_suffix(".spoil"))


class Server:
    """Without a daemon, it runs with no HiCache at all."""

    def __init__(self, log, model, daemon=None, flags=(), is_forked=True, env=None, **config):
        self.log, port = log, free_port()
        self.url = f"http://127.0.0.1:{port}"
        arguments = [*ON_CPU.split(), "--model-path", str(model), "--port", str(port)]
        if daemon is not None:
            ours = {"address": daemon.address, "timeout": 60, "prefetch_threshold": PAGE}
            arguments += [*HICACHE.split(), "--hicache-storage-backend", "kvtier"]
            arguments += ["--hicache-storage-backend-extra-config", json.dumps(ours | config)]
        ranks = int(flags[flags.index("--tp-size") + 1]) if "--tp-size" in flags else 1
        cores = ",".join(map(str, os.sched_getaffinity(0)))
        env = {"SGLANG_CPU_OMP_THREADS_BIND": "|".join([cores] * ranks)} | (env or {})
        log.touch()
        self.process = _forks.Process(target=_run, args=([*arguments, *flags], log, env, is_forked))
        self.process.start()

    def wait(self):
        def is_up():
            text = self.log.read_text()
            assert self.process.is_alive(), text[-6000:]
            return "ready to roll" in text and is_listening()

        def is_listening():
            with contextlib.suppress(requests.ConnectionError):
                return requests.get(f"{self.url}/model_info", timeout=60).ok

        wait_until(is_up, 600)
        return self

    def post(self, path, method="POST", **body):
        headers = {"Authorization": f"Bearer {ADMIN_KEY}"}
        try:
            response = requests.request(
                method, self.url + path, json=body, headers=headers, timeout=300
            )
        except requests.ConnectionError:
            raise AssertionError(self.log.read_text()[-6000:]) from None
        assert response.ok, response.text + self.log.read_text()[-6000:]
        return response

    def generate(self, tokens, count=4, **body):
        """The reply's ids, their log probabilities, and the tokens that came from kvtier."""
        settings = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        reply = self.post(
            "/generate", input_ids=tokens, sampling_params=settings, return_logprob=True, **body
        ).json()
        meta = reply["meta_info"]
        chances = [chance for chance, *_ in meta["output_token_logprobs"]]
        return reply["output_ids"], chances, (meta["cached_tokens_details"] or {}).get("storage", 0)

    def forget(self):
        """Empty SGLang's own caches, once its writes are done."""
        self.post("/flush_cache?timeout=120")

    def spoil(self, pool):
        """From now on, what kvtier loads into this pool is overwritten with zeros."""
        self.log.with_suffix(".spoil").write_text(pool)

    def stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()
