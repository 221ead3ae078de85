"""Starts and stops the service's programs.

with open_service(ServiceOptions(model="tiny"), folder) as service:
    openai.OpenAI(base_url=f"{service.url}/v1", api_key=service.keys["acme"])
"""

import contextlib
import json
import os
import secrets
import shutil
import signal
import sys
import tempfile
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvtier.core.owners import SECRET_VARIABLE
from kvtier_bench.daemon import TIMEOUT_SECONDS, Daemon, family, launch, private_folder
from kvtier_bench.errors import require
from kvtier_bench.peers.engines import ENGINE_VARIABLES
from kvtier_bench.peers.processes import Process, free_ports, spawn
from kvtier_bench.report import Progress
from kvtier_bench.s3_server import find_program, seaweedfs_process, use_dummy_keys
from kvtier_bench.service.models import CHAT_TEMPLATE, TINY, model_folder

BLOCK_TOKENS = 32
_BUCKET = "kvtier-bench"
# A tool's arguments then have no whitespace, in which a small model would get lost.
_VARIABLES = ENGINE_VARIABLES | {"VLLM_ENFORCE_STRICT_TOOL_CALLING": "0"}
_http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class ServiceOptions:
    model: str = TINY
    """`tiny`, a folder, or a name on the Hugging Face hub. It is served under this name."""
    vllm: Path = Path("build/vllm")
    """The environment of scripts/install-vllm.sh."""
    nodes: int = 2
    """Each is a daemon and an engine."""
    slots: int = 4
    context_tokens: int = 2048
    kv_tokens: int = 8192
    """Each engine's own KV memory."""
    engine_flags: Sequence[str] = ()
    daemon_settings: Mapping[str, object] = field(default_factory=dict)
    gateway_settings: Mapping[str, object] = field(default_factory=dict)
    """Those that are no tables."""
    tenants: Sequence[str] = ("acme", "guest")
    is_fleet: bool = True
    """With Valkey and an S3 server."""
    has_prometheus: bool = True


def fetch(url: str, body: object = None) -> Any:
    """The answer in JSON, if any. Raises `OSError` for a status of failure."""
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
    with _http.open(request, timeout=TIMEOUT_SECONDS) as answer:
        return json.loads(answer.read() or "null")


@dataclass
class Node:
    daemon: Daemon
    address: str
    """As the daemon advertises itself."""
    http: str
    """HOST:PORT of the daemon's page and metrics."""
    engine: Process
    engine_url: str

    def forget(self) -> None:
        """Empties the engine's own prefix cache, which it refuses while a save is pending."""
        for _ in self.engine.waiting():
            if fetch(f"{self.engine_url}/reset_prefix_cache", {})["success"]:
                return

    def destroy_daemon(self) -> None:
        """With its histories and its disk tier."""
        for pid in reversed(family(self.daemon.pid)):
            os.kill(pid, signal.SIGKILL)
        shutil.rmtree(self.daemon.data_dir, ignore_errors=True)


@dataclass
class Service:
    model: str
    url: str
    """The gateway's."""
    keys: dict[str, str]
    """By tenant."""
    nodes: list[Node]
    request_log: Path
    prometheus_url: str | None

    def requests(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in self.request_log.read_text().split("\n")[:-1]]

    def query(self, expression: str) -> float:
        """The sum of what Prometheus gives."""
        query = urllib.parse.urlencode({"query": expression})
        found = fetch(f"{self.prometheus_url}/api/v1/query?{query}")["data"]["result"]
        return sum(float(one["value"][1]) for one in found)

    def describe(self) -> dict[str, Any]:
        nodes = [
            {"engine": it.engine_url, "daemon": it.address, "page": f"http://{it.http}"}
            for it in self.nodes
        ]
        return vars(self) | {"nodes": nodes, "request_log": str(self.request_log)}


@contextlib.contextmanager
def open_service(
    options: ServiceOptions, folder: Path, progress: Progress = lambda _: None
) -> Iterator[Service]:
    """Leaving ends all its programs, and deletes what they have written under `folder`."""
    vllm = options.vllm.absolute() / "bin/vllm"
    require(vllm.exists(), f"{vllm} is missing; run scripts/install-vllm.sh {options.vllm}")
    secret = {SECRET_VARIABLE: secrets.token_hex(32)}
    with contextlib.ExitStack() as cleanup:
        home = cleanup.enter_context(private_folder(folder))
        sockets = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="kvtier-bench-"))
        weights = model_folder(options.model, home)
        settings: dict[str, object] = {
            "host_memory": "1GiB",
            "disk_size": "2GiB",
            "policy": "learned",
        }
        if options.is_fleet:
            settings |= _start_shared(cleanup, home)
        ports, nodes = iter(free_ports(3 * options.nodes + 2)), []
        for number in range(options.nodes):
            address, http, port = (
                f"127.0.0.1:{next(ports)}",
                f"127.0.0.1:{next(ports)}",
                next(ports),
            )
            own = {"listen": f"unix://{sockets}/{number},{address}", "http": http}
            daemon = cleanup.enter_context(
                launch(home, **{**settings, **options.daemon_settings, **own})
            )
            command = [vllm, "serve", weights, "--port", port, *_engine_flags(options, daemon)]
            engine = cleanup.enter_context(spawn(f"vLLM {number}", command, _VARIABLES | secret))
            nodes.append(Node(daemon, address, http, engine, f"http://127.0.0.1:{port}"))
        progress(f"the daemons serve; waiting for {len(nodes)} engines of {options.model}")
        port, keys = next(ports), {tenant: secrets.token_hex(16) for tenant in options.tenants}
        service = Service(
            options.model, f"http://127.0.0.1:{port}", keys, nodes, home / "requests.jsonl", None
        )
        monitor_key, config = secrets.token_hex(16), home / "gateway.toml"
        config.write_text(
            _gateway_config(
                service, {"port": port, "monitor_key": monitor_key, **options.gateway_settings}
            )
        )
        if options.has_prometheus:
            service.prometheus_url = _start_prometheus(
                cleanup, service, monitor_key, next(ports), home
            )
        for node in nodes:
            _wait_for(node.engine, f"{node.engine_url}/health")
        command = [sys.executable, "-P", "-m", "kvtier", "gateway", config]
        gateway = cleanup.enter_context(spawn("the gateway", command, secret))
        _wait_for(gateway, f"{service.url}/health")
        progress(f"the gateway serves at {service.url}")
        yield service


def _wait_for(process: Process, url: str) -> None:
    for _ in process.waiting():
        with contextlib.suppress(OSError):
            fetch(url)
            return


def _start_shared(cleanup: contextlib.ExitStack, home: Path) -> dict[str, object]:
    """Gives the daemons' settings for the bucket and the directory."""
    (port,) = free_ports(1)
    command = [find_program("valkey-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""]
    cleanup.enter_context(spawn("Valkey", command)).wait_for_port(port)
    endpoint = cleanup.enter_context(seaweedfs_process(_BUCKET, use_dummy_keys(), home))
    return {
        "s3": f"s3://{_BUCKET}/service",
        "s3_endpoint": endpoint,
        "directory": f"redis://127.0.0.1:{port}",
    }


def _engine_flags(options: ServiceOptions, daemon: Daemon) -> list[object]:
    # The engines share their cores with all else, and so a lookup may take long.
    settings = {"address": daemon.address, "lookup_timeout": 10, "timeout": 60}
    connector = {"kv_connector": "KvtierConnector", "kv_role": "kv_both"}
    return [
        *("--host", "127.0.0.1", "--served-model-name", options.model, "--dtype", "float32"),
        *("--enforce-eager", "--disable-uvicorn-access-log", "--enable-prompt-tokens-details"),
        *("--block-size", BLOCK_TOKENS, "--max-model-len", options.context_tokens),
        *("--num-gpu-blocks-override", options.kv_tokens // BLOCK_TOKENS + 1),
        *("--max-num-seqs", options.slots, "--chat-template", CHAT_TEMPLATE),
        *("--enable-auto-tool-choice", "--tool-call-parser", "hermes"),
        *("--structured-outputs-config", '{"backend": "xgrammar", "disable_any_whitespace": true}'),
        *("--kv-transfer-config", json.dumps(connector | {"kv_connector_extra_config": settings})),
        *options.engine_flags,
    ]


def _gateway_config(service: Service, settings: Mapping[str, object]) -> str:
    def table(head: str, values: Mapping[str, object]) -> str:
        lines = (
            f"{json.dumps(key)} = {json.dumps(value, ensure_ascii=False)}"
            for key, value in values.items()
        )
        return "\n".join([head, *lines, ""])

    keys = {key: tenant for tenant, key in service.keys.items()}
    backends = [
        {"model": service.model, "url": it.engine_url, "daemon": it.address} for it in service.nodes
    ]
    return "".join(
        [
            table("", {"request_log": str(service.request_log), **settings}),
            table("[keys]", keys) if keys else "",
            *(table("[[backends]]", backend) for backend in backends),
        ]
    )


def _start_prometheus(
    cleanup: contextlib.ExitStack, service: Service, monitor_key: str, port: int, home: Path
) -> str:
    daemons = {
        "job_name": "kvtier",
        "static_configs": [{"targets": [it.http for it in service.nodes]}],
    }
    gateway = {
        "job_name": "kvtier-gateway",
        "static_configs": [{"targets": [service.url.removeprefix("http://")]}],
        "authorization": {"credentials": monitor_key},
    }
    config = home / "prometheus.yml"
    every = {"scrape_interval": "2s", "scrape_timeout": "2s"}
    config.write_text(json.dumps({"global": every, "scrape_configs": [daemons, gateway]}))
    flags = [f"--config.file={config}", f"--storage.tsdb.path={home}/prometheus"]
    command = [find_program("prometheus"), *flags, f"--web.listen-address=127.0.0.1:{port}"]
    cleanup.enter_context(spawn("Prometheus", command)).wait_for_port(port)
    return f"http://127.0.0.1:{port}"
