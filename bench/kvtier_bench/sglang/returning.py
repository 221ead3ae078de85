"""The time to the first token of a conversation that returns to SGLang's server.

One server takes each backend in turn, so that nothing else differs.
"""

import contextlib
import http.client
import json
import os
import random
import secrets
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from kvtier_bench.daemon import TIMEOUT_SECONDS, launch, private_folder
from kvtier_bench.errors import require
from kvtier_bench.peers.engines import MODEL
from kvtier_bench.peers.processes import Process, free_ports, spawn
from kvtier_bench.peers.ratios import describe_round, in_turns
from kvtier_bench.report import Progress
from kvtier_bench.sglang.backends import KVTIER, PAGE_TOKENS, extra_configs
from kvtier_bench.stats import timed

LIVE = "SGLang's own cache"
STORED_TOKENS = 1024
_NEW_TOKENS = 16
_WARM_ROUNDS = 1
_FLAGS = f"""--device cpu --dtype float32 --attention-backend torch_native --grammar-backend none
    --disable-overlap-schedule --skip-server-warmup --skip-tokenizer-init --host 127.0.0.1
    --max-total-tokens 4096 --context-length 2048 --page-size {PAGE_TOKENS}
    --enable-hierarchical-cache --hicache-ratio 2 --hicache-io-backend direct
    --hicache-mem-layout page_first_direct --hicache-storage-prefetch-policy wait_complete"""


class Server(NamedTuple):
    process: Process
    port: int
    key: str

    def call(self, method: str, path: str, **body: object) -> bytes:
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
        with contextlib.closing(connection):
            connection.request(method, path, json.dumps(body), headers)
            response = connection.getresponse()
            text = response.read()
        if response.status != 200:
            self.process.fail(f"{path} gave the status {response.status}: {text.decode()}")
        return text

    def first_token(self, tokens: list[int]) -> dict[str, Any]:
        settings = {"temperature": 0, "max_new_tokens": 1}
        body = {"input_ids": tokens, "sampling_params": settings, "return_logprob": True}
        meta: dict[str, Any] = json.loads(self.call("POST", "/generate", **body))["meta_info"]
        return meta

    def forget(self) -> None:
        """Empties SGLang's own caches, once its writes are done."""
        self.call("POST", "/flush_cache?timeout=120")


def measure(
    python: Path, env: Mapping[str, str], repeats: int, parent: Path, progress: Progress
) -> dict[str, list[float]]:
    """The samples, by where the conversation's KV was."""
    (port,), key = free_ports(1), secrets.token_hex(16)
    command = [python, "-m", "kvtier_bench.sglang.on_cpu", "--model-path", MODEL, *_FLAGS.split()]
    command += ["--port", str(port), "--admin-api-key", key]
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))))
    env = {**env, "SGLANG_CPU_OMP_THREADS_BIND": cores}
    env["HF_HUB_OFFLINE"] = os.environ.get("HF_HUB_OFFLINE", "0")
    progress("returning: starting the server")
    with (
        launch(parent, host_memory=2**29, disk_size=2**30) as daemon,
        private_folder(parent) as folder,
        spawn("SGLang", command, env) as process,
    ):
        process.wait_for_port(port)
        configs = extra_configs(daemon.address, folder)
        return _rounds(Server(process, port, key), configs, repeats, progress)


def _rounds(
    server: Server, configs: Mapping[str, object], repeats: int, progress: Progress
) -> dict[str, list[float]]:
    draw = random.Random(0)
    history = draw.choices(range(100, 10_000), k=STORED_TOKENS)
    seconds: dict[str, list[float]] = {name: [] for name in (*configs, LIVE)}
    for number in range(_WARM_ROUNDS + repeats):
        progress(f"returning: {describe_round(number, _WARM_ROUNDS, repeats)}")
        turn, replies = history + draw.choices(range(100, 10_000), k=_NEW_TOKENS), {}
        for name in in_turns(list(seconds), number):
            backend = KVTIER if name == LIVE else name
            server.call(
                "PUT",
                "/hicache/storage-backend",
                hicache_storage_backend=backend,
                hicache_storage_backend_extra_config_json=json.dumps(configs[backend]),
            )
            # It stores the history, or else has the backend connect and warm up.
            server.first_token([*history, 0])
            if name != LIVE:
                server.forget()
            meta, span = timed(partial(server.first_token, turn))
            hit = (meta["cached_tokens_details"] or {}).get("device" if name == LIVE else "storage")
            require(hit == STORED_TOKENS, f"{name} gave {hit} tokens, not {STORED_TOKENS}")
            replies[name] = meta["output_token_logprobs"]
            seconds[name] += [span.seconds] if number >= _WARM_ROUNDS else []
            server.forget()
            server.call("DELETE", "/hicache/storage-backend")
        for name, reply in replies.items():
            require(reply == replies[LIVE], f"with {name}, the reply differs from that of {LIVE}")
    return seconds
