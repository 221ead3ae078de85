"""SGLang's HTTP server in processes of its own."""

import contextlib
import json
import os
import re
import signal
import subprocess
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
HICACHE = """--enable-hierarchical-cache --hicache-storage-backend dynamic --hicache-ratio 2
    --hicache-io-backend direct --hicache-mem-layout page_first_direct
    --hicache-storage-prefetch-policy wait_complete"""


def documented_config():
    text = (ROOT / "docs/sglang.md").read_text()
    return json.loads(re.search(r"extra-config '(\{.*?\})'", text, re.DOTALL)[1])


class Server:
    """Without a daemon, it runs with no HiCache at all."""

    def __init__(self, log, model, daemon=None, flags=(), **config):
        self.log, port = log, free_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [sys.executable, Path(__file__).with_name("on_cpu.py"), *ON_CPU.split()]
        command += ["--model-path", model, "--port", str(port)]
        if daemon is not None:
            ours = {"address": daemon.address, "timeout": 60, "prefetch_threshold": PAGE}
            extra = json.dumps(documented_config() | ours | config)
            command += [*HICACHE.split(), "--hicache-storage-backend-extra-config", extra]
        ranks = int(flags[flags.index("--tp-size") + 1]) if "--tp-size" in flags else 1
        cores = ",".join(map(str, os.sched_getaffinity(0)))
        env = os.environ | {"SGLANG_CPU_OMP_THREADS_BIND": "|".join([cores] * ranks)}
        env["TRITON_INTERPRET"] = "1"
        with log.open("w") as out:
            self.process = subprocess.Popen(
                [*command, *flags], env=env, stdout=out, stderr=out, start_new_session=True
            )

    def wait(self):
        def is_up():
            text = self.log.read_text()
            assert self.process.poll() is None, text[-6000:]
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

    def stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
