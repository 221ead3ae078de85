"""The engines, each with the daemon that admits to it, and whether each of them answers."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Iterator

import aiohttp

import kvtier
from kvtier.client.connectors.serving import ping
from kvtier.core.limits import MAX_TOKENS
from kvtier.core.owners import SECRET_VARIABLE, Owner, signed_params
from kvtier.gateway.apis.base import Json, encode
from kvtier.gateway.config import BackendConfig, Config
from kvtier.gateway.errors import EngineLost
from kvtier.gateway.processes.shared import SharedMemory, SharedNumber

log = logging.getLogger(__name__)

# What a daemon that hangs adds to the requests that meet it first.
_CALL_SECONDS = 3.0
_PROBE_SECONDS = 1.0
# uvicorn closes an idle connection after 5 seconds, and a request on its way there would fail.
_KEEP_ALIVE_SECONDS = 2.0
_CONNECT_SECONDS = 5.0

OWN_SPEC = kvtier.ModelSpec("kvtier gateway", 1, 1, 1, "int8")
"""For what needs no engine's memory. No worker reports for it, so it has no queue."""


class Alarm:
    """Ends what waits for a server, once that has failed."""

    def __init__(self) -> None:
        self._waits: set[asyncio.Timeout] = set()

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator[None]:
        """Raises `TimeoutError` when it rings."""
        async with asyncio.timeout(None) as wait:
            self._waits.add(wait)
            try:
                yield
            finally:
                self._waits.discard(wait)

    def ring(self) -> None:
        while self._waits:
            self._waits.pop().reschedule(0)


class Daemon:
    def __init__(self, address: str | None) -> None:
        self.address = address
        self.name = address or "the default address"
        self.client = kvtier.AsyncClient(address, timeout=_CALL_SECONDS, transport="sockets")
        self.blocking = kvtier.Client(address, timeout=_CALL_SECONDS, transport="sockets")
        """For threads."""
        self.own_cache = self.client.cache(OWN_SPEC)
        self.is_up = True
        self.alarm = Alarm()

    async def probe(self) -> None:
        try:
            await asyncio.to_thread(ping, self.blocking, _CALL_SECONDS)
        except kvtier.Error as error:
            self.failed(error)
        else:
            if not self.is_up:
                log.info("the daemon at %s answers again", self.name)
            self.is_up = True

    def failed(self, error: kvtier.Error) -> None:
        if self.is_up:
            log.warning("the daemon at %s is passed over: %s", self.name, error)
        self.is_up = False
        self.alarm.ring()

    async def close(self) -> None:
        await self.client.close()
        await asyncio.to_thread(self.blocking.close)


class Engine:
    def __init__(
        self,
        config: BackendConfig,
        http: aiohttp.ClientSession,
        timeout_seconds: float,
        running: SharedNumber,
    ) -> None:
        self.url, self.model = config.url, config.model
        self.is_up: bool | None = None
        self._running = running
        self.card: Json = {}
        """Its entry in /v1/models."""
        self.problem = ""
        """What is wrong with its set-up."""
        self._http = http
        self._timeout_seconds = timeout_seconds
        self._headers = {"Content-Type": "application/json"}
        if config.api_key:
            self._headers["Authorization"] = f"Bearer {config.api_key}"
        self._alarm = Alarm()
        self._answered_at = time.monotonic()

    @property
    def running(self) -> float:
        """How many requests it has from all processes of this gateway."""
        return self._running.total

    @contextlib.contextmanager
    def counted(self) -> Iterator[None]:
        self._running.own += 1
        try:
            yield
        finally:
            self._running.own -= 1

    @contextlib.asynccontextmanager
    async def open(
        self, path: str, body: Json | None, request_id: str = ""
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Raises `EngineLost`, also while the answer is being read."""
        headers = self._headers | {"X-Request-Id": request_id} if request_id else self._headers
        method, data = ("GET", None) if body is None else ("POST", encode(body))
        try:
            async with (
                self._alarm.listening(),
                self._http.request(
                    method, self.url + path, data=data, headers=headers, allow_redirects=False
                ) as answer,
            ):
                yield answer
        except (aiohttp.ClientError, TimeoutError) as error:
            if isinstance(error, aiohttp.ClientConnectorError):
                self._note(str(error))
            raise EngineLost(f"{self.url}: {error or 'it does not answer'}") from None

    async def ask(self, path: str, body: Json | None = None) -> Json | None:
        """The answer, if it is a success in JSON. Raises `EngineLost`."""
        async with self.open(path, body) as answer:
            with contextlib.suppress(ValueError):
                found = await answer.json(content_type=None)
                return found if answer.ok and isinstance(found, dict) else None
        return None

    async def probe(self) -> bool:
        try:
            async with (
                asyncio.timeout(self._timeout_seconds),
                self._http.get(
                    self.url + "/health", headers=self._headers, allow_redirects=False
                ) as answer,
            ):
                self._answered_at = time.monotonic()
                self._note(f"/health gives {answer.status}" if answer.status >= 500 else "")
        except (aiohttp.ClientError, TimeoutError) as error:
            self._note(str(error) or "/health does not answer")
            # One that refuses connections has died, which ends its requests, or is finishing them.
            is_refused = isinstance(getattr(error, "os_error", None), ConnectionRefusedError)
            if not is_refused and time.monotonic() - self._answered_at >= self._timeout_seconds:
                self._alarm.ring()
        return bool(self.is_up)

    async def inspect(self, secret: bytes | None) -> None:
        """Finds the mistakes that would otherwise show only as misses. Raises `EngineLost`."""
        cards = (await self.ask("/v1/models") or {}).get("data") or []
        self.card = next((card for card in cards if card.get("id") == self.model), {})
        self.problem = ""
        if cards and not self.card:
            self.problem = f"it serves {cards[0].get('id')!r}, not {self.model!r}"
        elif secret is not None:
            params = signed_params(Owner(tenant="default"), None, secret)
            body = {"model": self.model, "prompt": [1], "max_tokens": 1}
            answer = await self.ask("/v1/completions", body | {"kv_transfer_params": params}) or {}
            if "kvtier_error" in (answer.get("kv_transfer_params") or {}):
                self.problem = f"it stores no tenant's KV; give it this gateway's {SECRET_VARIABLE}"
        if self.problem:
            log.error("the engine at %s is set up wrong: %s", self.url, self.problem)

    def _note(self, failure: str) -> None:
        if failure and self.is_up is not False:
            log.warning("the engine at %s is passed over: %s", self.url, failure)
        elif not failure and not self.is_up:
            log.info("the engine at %s serves", self.url)
        self.is_up = not failure


class Node:
    """The engines of one model that share a daemon, and so a queue."""

    def __init__(self, daemon: Daemon, model: str, shared: SharedMemory) -> None:
        self.daemon = daemon
        self.engines: list[Engine] = []
        # Admission goes by the name alone. The engines' reports say what a token weighs.
        self.cache = daemon.client.cache(kvtier.ModelSpec(model, 1, 1, 1, "int8"))
        self._waits: dict[object, float] = {}
        """The seconds that each of this process's waiters has yet to wait, in order of arrival."""
        self.waiters, self._last_wait = shared.number(), shared.number()
        self.alarm = Alarm()
        """Rings when it has no engine left."""

    @property
    def live_engines(self) -> list[Engine]:
        return [engine for engine in self.engines if engine.is_up]

    @property
    def wait_seconds(self) -> float:
        return max(self._last_wait.parts)

    def note_wait(self, waiter: object, seconds: float | None) -> None:
        """None once it waits no more."""
        if seconds is None:
            self._waits.pop(waiter, None)
        else:
            self._waits[waiter] = seconds
        self.waiters.own = len(self._waits)
        self._last_wait.own = next(reversed(self._waits.values()), 0.0)

    @property
    def running_per_engine(self) -> float:
        return sum(engine.running for engine in self.engines) / max(len(self.live_engines), 1)


class Backends:
    def __init__(self, config: Config, secret: bytes | None, shared: SharedMemory) -> None:
        self._config = config
        self._shared = shared
        self._secret = secret
        self.daemons: dict[str | None, Daemon] = {}
        self.nodes: dict[str, list[Node]] = {}
        """By model."""
        self.engines: list[Engine] = []
        models = dict.fromkeys(backend.model for backend in config.backends)
        self.estimated_prompts = {model: shared.number(outlives_process=True) for model in models}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with contextlib.AsyncExitStack() as cleanup:
            # Admission is the limit on connections, and the probes stand in for a time-out.
            connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
            timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS)
            http = aiohttp.ClientSession(
                connector=connector, timeout=timeout, cookie_jar=aiohttp.DummyCookieJar()
            )
            await cleanup.enter_async_context(http)
            await self._add_all(http, cleanup)
            await asyncio.gather(
                *map(Engine.probe, self.engines), *map(Daemon.probe, self.daemons.values())
            )
            nodes = [node for found in self.nodes.values() for node in found]
            jobs = [self._follow_engine(it, node) for node in nodes for it in node.engines]
            tasks = [*map(asyncio.create_task, [*jobs, *map(_follow, self.daemons.values())])]
            try:
                yield
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)

    def context_tokens(self, model: str) -> int:
        """The longest request that an engine of the model takes, as far as is known."""
        cards = (engine.card for node in self.nodes[model] for engine in node.engines)
        return max(card.get("max_model_len") or 0 for card in cards) or MAX_TOKENS

    def least_busy(self, model: str) -> list[Engine]:
        engines = (engine for node in self.nodes[model] for engine in node.live_engines)
        return sorted(engines, key=lambda engine: engine.running)

    async def _add_all(
        self, http: aiohttp.ClientSession, cleanup: contextlib.AsyncExitStack
    ) -> None:
        slots: dict[Node, int] = {}
        for backend in self._config.backends:
            if (daemon := self.daemons.get(backend.daemon)) is None:
                daemon = self.daemons[backend.daemon] = Daemon(backend.daemon)
                cleanup.push_async_callback(daemon.close)
            nodes = self.nodes.setdefault(backend.model, [])
            if (node := next((it for it in nodes if it.daemon is daemon), None)) is None:
                nodes.append(node := Node(daemon, backend.model, self._shared))
            seconds = self._config.engine_timeout_seconds
            self.engines.append(Engine(backend, http, seconds, self._shared.number()))
            node.engines.append(self.engines[-1])
            # The daemon adds up the reports of all its clients.
            if backend.slots and self._shared.process == 0:
                slots[node] = slots.get(node, 0) + backend.slots
        for node, count in slots.items():
            # If the daemon is down, the client reports this when it is back.
            with contextlib.suppress(kvtier.Unavailable):
                await node.cache.report(slots=count)

    async def _follow_engine(self, engine: Engine, node: Node) -> None:
        inspection: asyncio.Task[None] | None = None
        async with asyncio.TaskGroup() as tasks:
            while True:
                if not engine.is_up:
                    inspection = None
                elif inspection is None:
                    inspection = tasks.create_task(self._inspect(engine))
                if not node.live_engines:
                    node.alarm.ring()
                await asyncio.sleep(_PROBE_SECONDS)
                await engine.probe()

    async def _inspect(self, engine: Engine) -> None:
        try:
            await engine.inspect(self._secret)
        except Exception as error:  # noqa: BLE001 - whatever a server answers, the probes go on
            log.warning("the set-up of the engine at %s was not checked: %s", engine.url, error)


async def _follow(daemon: Daemon) -> None:
    while True:
        await asyncio.sleep(_PROBE_SECONDS)
        await daemon.probe()
