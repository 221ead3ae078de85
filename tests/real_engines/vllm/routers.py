"""Real consumers of KV events, from the environment of scripts/install-routers.sh."""

import contextlib
import json
import os
import socket
import subprocess
import urllib.request
from pathlib import Path

from tests.real_engines.vllm.server import BLOCK
from tests.support.daemon import wait_until

ENV = Path(os.environ.get("TEST_ROUTERS_DIR", Path(__file__).parents[3] / "build/routers"))
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Consumer:
    def __init__(self, log, module, *flags):
        port = free_port()
        self._address, self._log = f"http://127.0.0.1:{port}", log
        self._command = [ENV / "bin/python", "-m", module, "--port", port, *flags]

    def __enter__(self):
        with self._log.open("wb") as log:
            command, env = list(map(str, self._command)), os.environ | {"DO_NOT_TRACK": "1"}
            self._process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        try:
            wait_until(self._is_serving, 120)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
        print(self.log)

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def _is_serving(self):
        assert self._process.poll() is None, self.log
        with contextlib.suppress(OSError):
            return self.call("/health") is not None
        return False

    def call(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        with _http.open(
            urllib.request.Request(self._address + path, data, headers), None, 600
        ) as r:
            return r.read().decode()


class Indexer(Consumer):
    """Dynamo's. It numbers the engines from 0."""

    def __init__(self, log, event_ports):
        workers = ",".join(f"{at}=tcp://127.0.0.1:{port}" for at, port in enumerate(event_ports))
        flags = ("--block-size", BLOCK, "--threads", 1, "--workers", workers)
        super().__init__(log, "dynamo.indexer", *flags)

    def sees(self, tokens, engine=0, **more):
        """The leading tokens on the GPU, with those in memory, and with those on disk."""
        body = {"token_ids": tokens, "model_name": "default", **more}
        found = json.loads(self.call("/query", body))["instances"].get(str(engine), {})
        return tuple(found.get(medium, 0) for medium in ("gpu", "cpu", "disk"))


class Router(Consumer):
    """vllm-router, with the policy kv_aware."""

    def __init__(self, log, model, event_ports):
        """`event_ports` are by each engine's URL."""
        flags = [
            *("--host", "127.0.0.1", "--policy", "kv_aware", "--worker-urls", *event_ports),
            *("--kv-event-block-size", BLOCK, "--kv-event-model", model),
            *("--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()),
            *("--worker-startup-check-interval", 1),
        ]
        for url, port in event_ports.items():
            flags += ["--kv-event-source", f"{url}=tcp://127.0.0.1:{port}"]
        super().__init__(log, "vllm_router.launch_router", *flags)
        self._model = model

    def cached_tokens(self, prompt):
        """Of a request that it routes. One output token leaves no block to the engine's cache."""
        body = {"model": self._model, "prompt": prompt, "max_tokens": 1, "temperature": 0}
        details = json.loads(self.call("/v1/completions", body))["usage"]["prompt_tokens_details"]
        return details["cached_tokens"] if details else 0
