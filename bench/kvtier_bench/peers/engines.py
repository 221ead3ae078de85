"""vLLM servers on the CPU that differ only in their KV connector."""

import contextlib
import http.client
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from kvtier.core.spec import block_bytes
from kvtier_bench.chat.conversations import Conversation
from kvtier_bench.chat.endpoint import Endpoint, Message, Reply, RequestError
from kvtier_bench.chat.load import Load, drive, options
from kvtier_bench.daemon import TIMEOUT_SECONDS, launch
from kvtier_bench.geometries import GEOMETRIES
from kvtier_bench.peers import servers
from kvtier_bench.peers.environments import Environments
from kvtier_bench.peers.processes import Process, free_ports, spawn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALONE, CONTROL, LMCACHE = "vLLM alone", "a second vLLM alone", "LMCache"
KVTIER, SESSIONS = "kvtier", "kvtier, session ids"

_CAPACITY_BYTES = 2**30
_TOKEN_BYTES = block_bytes(replace(GEOMETRIES["smollm2-135m"], dtype="float32"))
_FLAGS = (
    "--host 127.0.0.1 --dtype float32 --enforce-eager --block-size 32 --max-model-len 4096 "
    "--enable-prompt-tokens-details --disable-uvicorn-access-log"
)
ENGINE_VARIABLES = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # Scheduler and worker in one process, as on one GPU. Apart, they spin through others' turns.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    # For /reset_prefix_cache.
    "VLLM_SERVER_DEV_MODE": "1",
}


class Arm(NamedTuple):
    """A server, and a way to use it."""

    process: Process
    port: int
    store_pids: tuple[int, ...] = ()
    has_session_ids: bool = False
    saved_tokens: Callable[[], int] | None = None
    """How many kvtier has stored so far."""

    def complete(self, conversation: Conversation, turn: int, messages: list[Message]) -> Reply:
        try:
            return self._endpoint().complete(messages, options(self._load(1), conversation, turn))
        except RequestError as error:
            self.process.fail(str(error))

    def serve(self, conversations: list[Conversation], concurrency: int) -> list[Reply]:
        replies = []
        for outcome in drive(self._endpoint(), conversations, self._load(concurrency)):
            if isinstance(outcome.result, RequestError):
                self.process.fail(str(outcome.result))
            replies.append(outcome.result)
        return replies

    def forget(self) -> None:
        """Empties vLLM's own prefix cache, which it refuses while a save is pending."""
        for _ in self.process.waiting():
            connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=TIMEOUT_SECONDS)
            with contextlib.closing(connection), contextlib.suppress(ConnectionRefusedError):
                connection.request("POST", "/reset_prefix_cache")
                response = connection.getresponse()
                if response.status != 200:
                    self.process.fail(f"/reset_prefix_cache gave the status {response.status}")
                if json.load(response)["success"]:
                    return

    def _endpoint(self) -> Endpoint:
        return Endpoint(f"http://127.0.0.1:{self.port}/v1", TIMEOUT_SECONDS)

    def _load(self, concurrency: int) -> Load:
        # The salt keeps this arm from hitting what the other one on its server has stored.
        salt = {"cache_salt": "sessions"} if self.has_session_ids else {}
        return Load(MODEL, concurrency, self.has_session_ids, {"ignore_eos": True, **salt})


@contextlib.contextmanager
def arms(environments: Environments, folder: Path, *, control: bool) -> Iterator[dict[str, Arm]]:
    """With `control` there is a second plain server, to show how much two equal ones differ."""
    with contextlib.ExitStack() as cleanup:
        daemon = cleanup.enter_context(launch(folder, host_memory=_CAPACITY_BYTES, disk_size=0))
        lmcache_pid, lmcache_port = cleanup.enter_context(
            servers.lmcache(environments, servers.ENGINE_DRIVEN, _CAPACITY_BYTES)
        )
        connectors = {
            ALONE: None,
            **({CONTROL: None} if control else {}),
            KVTIER: _kvtier(daemon.address),
            LMCACHE: _lmcache(lmcache_port),
        }
        made, store_pids = {}, {KVTIER: (daemon.pid,), LMCACHE: (lmcache_pid,)}
        for name, port in zip(connectors, free_ports(len(connectors)), strict=True):
            command = [environments.program("lmcache", "vllm"), "serve", MODEL, "--port", port]
            command += _FLAGS.split()
            if connector := connectors[name]:
                shared = {"kv_role": "kv_both", "kv_load_failure_policy": "recompute"}
                command += ["--kv-transfer-config", json.dumps({**shared, **connector})]
            process = cleanup.enter_context(spawn(f"vLLM ({name})", command, ENGINE_VARIABLES))
            made[name] = Arm(process, port, store_pids.get(name, ()))
        for arm in made.values():
            arm.forget()
        made[KVTIER] = made[KVTIER]._replace(
            saved_tokens=lambda: daemon.counters()["saved_bytes"] // _TOKEN_BYTES
        )
        yield made | {SESSIONS: made[KVTIER]._replace(has_session_ids=True)}


def _kvtier(address: str) -> Mapping[str, Any]:
    return {
        "kv_connector": "KvtierConnector",
        "kv_connector_module_path": "kvtier.engines.vllm",
        "kv_connector_extra_config": {"address": address},
    }


def _lmcache(port: int) -> Mapping[str, Any]:
    settings = {
        "host": "tcp://127.0.0.1",
        "port": port,
        "mp_transfer_mode": servers.ENGINE_DRIVEN,
        # Both are off by default, and both can shorten a returning turn.
        "eager_prefetch": True,
        "save_decode_cache": True,
    }
    return {
        "kv_connector": "LMCacheMPConnector",
        "kv_connector_module_path": "lmcache.integration.vllm.lmcache_mp_connector",
        "kv_connector_extra_config": {f"lmcache.mp.{key}": settings[key] for key in settings},
    }
