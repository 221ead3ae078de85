"""A turn of a conversation: restore, generate, save."""

import contextlib
import functools
import threading
import time
import warnings
from typing import Any

import torch

from kvtier import (
    Cache,
    Client,
    Error,
    InvalidArgument,
    ModelSpec,
    Overloaded,
    Restored,
    SessionNotFound,
    Unavailable,
)
from kvtier.client.connectors.serving import is_retired, silence_retirement
from kvtier.engines.transformers.feed import TextFeed
from kvtier.engines.transformers.geometry import Model, ModelGeometry
from kvtier.engines.transformers.identity import Identity, ModelSignature
from kvtier.engines.transformers.request import GenerateRequest
from kvtier.engines.transformers.turn_cache import Caches, TurnCache
from kvtier.threads.breaker import Breaker

_PROBE_SECONDS = 1.0


class SessionModel:
    """Wraps a causal language model, so that each turn computes only what kvtier does not hold."""

    restored: Restored | None
    """Where the last turn's context came from. None before the first turn."""

    def __init__(
        self,
        model: Model,
        client: Client | None = None,
        *,
        revision: str = "",
        tokenizer: str = "",
        salt: str = "",
        timeout: float = 10.0,
    ) -> None:
        """The weights are read once a turn. `revision` names any that can't be read.

        `tokenizer` and `salt` are those of `ModelSpec`. `timeout` is the seconds that a turn
        waits for its restore, and again for its save.
        """
        if client is not None and not isinstance(client, Client):
            raise InvalidArgument(f"client must be a kvtier.Client, not {type(client).__name__}")
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise InvalidArgument(f"timeout must be a positive number of seconds, not {timeout!r}")
        self.restored = None
        self._model = model
        self._identity = Identity(model, revision, tokenizer, salt)
        self._client = client or Client()
        self._timeout_seconds = timeout
        self._recent: dict[ModelSpec, Cache] = {}
        # Kept, so that weights which only `revision` names never escape an `invalidate`.
        self._unsure: dict[ModelSpec, Cache] = {}
        self._breaker = Breaker(1, pause_seconds=0.0)
        self._lock = threading.Lock()
        self._bind(must_read=True)

    @property
    def cache(self) -> Cache:
        """The cache of the model as it is now, for `history`, `prefetch`, `drop` and the rest.

        It costs no pass over the weights unless torch has seen them change, so a write through
        `.data` shows here from the next turn on.
        """
        return self._bind(must_read=False)[0]

    def generate(
        self, session_id: str | None, input_ids: torch.Tensor | None = None, **options: Any
    ) -> Any:
        """`model.generate(input_ids, **options)`, where `input_ids` is the whole conversation.

        It and the reply become the session's history. If kvtier fails, the result is the same,
        with a RuntimeWarning at the start of the outage.
        """
        began_at = time.time()
        request = GenerateRequest(self._model, input_ids, options)  # type: ignore[arg-type]
        cache, geometry, state = self._bind(must_read=True)
        caches = self._both(cache, geometry)
        prompt = request.input_ids[0].cpu()
        feed = TextFeed(self._model, request.input_ids)
        turn = TurnCache(geometry, feed, len(prompt), request.setting("prefill_chunk_size"))
        # `generate` needs a token to take logits from.
        limit = len(prompt) - 1
        failure: Error | None = None
        try:
            restored = self._restore(caches, session_id, prompt, turn, limit)
        except InvalidArgument:
            raise
        except Error as error:
            failure = error.with_traceback(None)
            turn.recompute(limit)
            restored = Restored(ready=limit, loaded=0, recomputed=limit, by_tier={}, version=0)
        if any(one and is_retired(one) for one in caches) and not restored.loaded:
            # Nothing from before the `invalidate` is in this turn's KV, so it can be stored.
            caches = self._both(self._cache_of(cache.spec), geometry)
        self.restored = restored

        options.pop("past_key_values", None)
        options.pop("cache", None)
        output = self._model.generate(request.input_ids, **options | turn.inputs)
        turn.finish()

        if not isinstance(failure, Unavailable):
            tokens = (output if isinstance(output, torch.Tensor) else output.sequences)[0].cpu()
            # KV that two sets of weights had a part in belongs to neither.
            has_kv = self._identity.state() == state
            save = functools.partial(turn.save, caches) if has_kv else caches.short.save
            try:
                save(
                    session_id,
                    tokens,
                    replace=True,
                    began_at=began_at,
                    output_tokens=len(tokens) - len(prompt),
                    stop=request.stop_reason(tokens),
                    timeout=self._timeout_seconds,
                )
            except SessionNotFound:
                # It was deleted during the turn, and stays so.
                pass
            except Error as error:
                failure = error.with_traceback(None)
                if isinstance(error, Overloaded) and session_id is not None and has_kv:
                    # There is no room for the history. A bare prefix needs none.
                    with contextlib.suppress(Error):
                        save(None, tokens, timeout=self._timeout_seconds)
        self._note(failure)
        return output

    def _bind(self, *, must_read: bool) -> tuple[Cache, ModelGeometry, ModelSignature]:
        with self._lock:
            spec, geometry, state = self._identity.current(must_read=must_read)
        return self._cache_of(spec), geometry, state

    def _cache_of(self, spec: ModelSpec) -> Cache:
        """A new one after an `invalidate`, where the spec is sure to name the weights."""
        with self._lock:
            cache, is_sure = self._recent.pop(spec, None), self._identity.is_complete
            if cache is None or (is_sure and is_retired(cache)):
                cache = self._unsure.get(spec) or self._client.cache(spec)
                if is_sure:
                    silence_retirement(cache)
                else:
                    self._unsure[spec] = cache
            # One set of weights has at most two specs.
            self._recent = dict([*self._recent.items()][-1:]) | {spec: cache}
            return cache

    def _both(self, short: Cache, geometry: ModelGeometry) -> Caches:
        spec = geometry.long_spec(short.spec)
        return Caches(short, self._cache_of(spec) if spec else None)

    def _restore(
        self,
        caches: Caches,
        session_id: str | None,
        prompt: torch.Tensor,
        turn: TurnCache,
        limit: int,
    ) -> Restored:
        seconds = self._timeout_seconds
        if self._breaker.is_tripped:
            # A daemon that still hangs costs the turn one short wait, and not two long ones.
            wait = min(seconds, _PROBE_SECONDS)
            caches.short.lookup(prompt[:1], session_id=session_id, timeout=wait)
        return turn.restore(caches, session_id, prompt, limit, seconds)

    def _note(self, failure: Error | None) -> None:
        if failure is None:
            self._breaker.succeeded()
        elif self._breaker.failed(str(failure)):
            # Python shows one text only once, so the time lets a later outage be seen too.
            warnings.warn(
                f"kvtier failed at {time.strftime('%H:%M:%S')}: {failure}. Replies are not "
                "affected, but turns may be recomputed and go unsaved until it recovers",
                RuntimeWarning,
                stacklevel=3,
            )
