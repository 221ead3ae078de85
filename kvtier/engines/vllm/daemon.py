"""One process's way to the daemon: its caches, and whether it is worth calling."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from kvtier import Cache, Client, Error, ModelSpec, Unavailable
from kvtier.client.connectors.serving import Reached, is_retired, ping, silence_retirement
from kvtier.client.connectors.tenants import for_tenant
from kvtier.engines.vllm.log import log, warn_rarely
from kvtier.engines.vllm.settings import ConnectorSettings
from kvtier.threads.breaker import Breaker

_Result = TypeVar("_Result")

_PROBE_SECONDS = 0.25
_KEPT_WEIGHTS = 4


class DaemonClient:
    def __init__(self, settings: ConnectorSettings, *, copies: bool) -> None:
        # A process that copies no KV has no use for a mapping of the whole host tier.
        self.client = Client(
            settings.address, timeout=settings.timeout, transport=None if copies else "sockets"
        )
        self._patience_seconds = settings.lookup_timeout
        self._breaker = Breaker(1, math.inf)
        self._closed = threading.Event()
        self._probe: threading.Thread | None = None

    @property
    def is_up(self) -> bool:
        return not self._breaker.is_tripped

    def identify(self) -> Reached | None:
        """None if it does not answer."""
        with contextlib.suppress(Error):
            return ping(self.client, self._patience_seconds)
        return None

    def cache(self, spec: ModelSpec) -> Cache:
        cache = self.client.cache(spec)
        silence_retirement(cache)
        return cache

    @contextlib.contextmanager
    def trying(self, what: str) -> Iterator[None]:
        """Whatever goes wrong inside is a miss, and must not reach the engine."""
        try:
            yield
        except Error as error:
            self.note_failure(what, error)
        except Exception:  # noqa: BLE001 - the scheduler waits for every job, failed or not
            warn_rarely(f"kvtier failed in {what}", with_trace=True)

    def note_failure(self, what: str, error: Error) -> None:
        if not isinstance(error, Unavailable):
            warn_rarely(f"kvtier refused {what}: %s", error)
        elif not self._closed.is_set() and self._breaker.failed(str(error)):
            warn_rarely("kvtier is passed over until it answers again: %s", error)
            self._probe = threading.Thread(target=self._wait, name="kvtier-probe", daemon=True)
            self._probe.start()

    def _wait(self) -> None:
        """Requests skip a daemon that hangs, so that only this thread waits for it."""
        try:
            pause_seconds = 0.0
            while not self._closed.wait(pause_seconds):
                with contextlib.suppress(Error):
                    ping(self.client, self._patience_seconds)
                    log.info("kvtier answers again")
                    return
                pause_seconds = _PROBE_SECONDS
        finally:
            self._breaker.succeeded()

    def close(self) -> None:
        self._closed.set()
        if self._probe is not None:
            self._probe.join(2 * self._patience_seconds)
        self.client.close()


class Caches:
    """They go by the name of the weights, which is their spec's salt."""

    def __init__(self, daemon: DaemonClient, specs: Sequence[ModelSpec]) -> None:
        self._daemon = daemon
        self._specs = specs
        self._caches: dict[str, list[Cache]] = {}
        self._lock = threading.Lock()

    def at_hand(self, weights: str, tenant: str) -> list[Cache]:
        """As `of`, but empty where that would contact the daemon for the first time."""
        return [for_tenant(cache, tenant) for cache in self._caches.get(weights, [])]

    def of(self, weights: str, tenant: str = "") -> list[Cache]:
        """One for each spec. The first call contacts the daemon, as does one after `invalidate`."""
        return [for_tenant(cache, tenant) for cache in self._own(weights)]

    def _own(self, weights: str) -> list[Cache]:
        if (caches := self._caches.get(weights)) is not None and not any(map(is_retired, caches)):
            return caches
        with self._lock:
            if self._caches.get(weights, caches) is caches:
                if weights not in self._caches and len(self._caches) == _KEPT_WEIGHTS:
                    del self._caches[next(iter(self._caches))]
                specs = (dataclasses.replace(spec, salt=weights) for spec in self._specs)
                self._caches[weights] = list(map(self._daemon.cache, specs))
            return self._caches[weights]

    def run(self, weights: str, tenant: str, job: Callable[[list[Cache]], _Result]) -> _Result:
        """The call that learns of an `invalidate` has missed, so the job is then done again."""
        result = job(caches := self.of(weights, tenant))
        return job(self.of(weights, tenant)) if any(map(is_retired, caches)) else result
