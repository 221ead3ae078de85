"""A real `vllm serve` on loopback, from the environment of scripts/install-vllm.sh."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
import urllib.request
from pathlib import Path
from typing import NamedTuple

from tests.support.daemon import wait_until

ENV = Path(os.environ.get("TEST_VLLM_DIR", Path(__file__).parents[3] / "build/vllm")).resolve()
VERSION = tuple(map(int, os.environ.get("TEST_VLLM_VERSION", "0.32.0").split(".")))
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK = 32

VARIABLES = {
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # Unless it is set, later releases want a NUMA node for each worker.
    "VLLM_CPU_SIM_MULTI_NUMA": "0",
    "OMP_NUM_THREADS": "1",
    # For /reset_prefix_cache.
    "VLLM_SERVER_DEV_MODE": "1",
}
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Reply(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    cached: int


class Exited(Exception):
    pass


def kvtier_config(address, **settings):
    # Generous, so that a loaded machine turns no hit into a miss.
    patient = {"address": address, "lookup_timeout": 30, "timeout": 60}
    return {
        "kv_connector": "KvtierConnector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": patient | settings,
    }


class Server:
    """With a daemon, it has the connector, as docs/vllm.md sets it."""

    def __init__(self, daemon, *flags, model=MODEL, variables=None):
        self._variables = VARIABLES | (variables or {})
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.address = f"http://127.0.0.1:{self._port}"
        self._command = [
            *(ENV / "bin/vllm", "serve", model, "--host", "127.0.0.1", "--port", self._port),
            *("--dtype", "float32", "--enforce-eager", "--max-model-len", 1024),
            *("--block-size", BLOCK, "--enable-prompt-tokens-details", *flags),
        ]
        if daemon is not None:
            self._command += ["--kv-transfer-config", json.dumps(kvtier_config(daemon.address))]

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory(prefix="kvtier-vllm-")
        self._log = Path(self._folder.name, "log")
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                list(map(str, self._command)),
                env=os.environ | self._variables,
                cwd=self._folder.name,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            wait_until(self._is_serving, 600)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        try:
            self._process.terminate()
            self._process.wait(60)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            log = self.log
            print(log)
            self._folder.cleanup()
        assert "kvtier failed" not in log
        assert "kvtier refused" not in log

    def kill(self):
        os.killpg(self._process.pid, signal.SIGKILL)

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def _is_serving(self):
        if self._process.poll() is not None:
            raise Exited(self.log)
        try:
            return self.call("/health") is not None
        except OSError:
            return False

    def call(self, path, body=None, engine=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        if engine is not None:
            headers["X-data-parallel-rank"] = str(engine)
        request = urllib.request.Request(self.address + path, data, headers)
        with _http.open(request, timeout=600) as response:
            return response.read().decode()

    def complete(self, prompt, count, session=None, *, engine=None, **more):
        body = {
            "prompt": prompt,
            "max_tokens": count,
            "temperature": 0,
            "ignore_eos": True,
            "logprobs": 0,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        if session is not None:
            body["kv_transfer_params"] = {"session_id": session}
        answer = json.loads(self.call("/v1/completions", body | more, engine))
        (choice,), details = answer["choices"], answer["usage"]["prompt_tokens_details"]
        cached = details["cached_tokens"] if details else 0
        return Reply(choice["token_ids"], choice["logprobs"]["token_logprobs"], cached)

    def tokenize(self, text):
        return json.loads(self.call("/tokenize", {"prompt": text}))["tokens"]

    def metric(self, name, source=None):
        labels = f'.*source="{source}".*' if source else ".*"
        values = re.findall(
            rf"^vllm:{name}{{{labels}}} (\S+)$", self.call("/metrics"), re.MULTILINE
        )
        assert values, f"vLLM has no metric {name}"
        return sum(map(float, values))

    def forget(self, *, external=False):
        """Empty vLLM's own prefix cache."""
        path = f"/reset_prefix_cache?reset_external={external}"
        assert json.loads(self.call(path, {}))["success"]
