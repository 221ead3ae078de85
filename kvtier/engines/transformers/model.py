"""The wrapper: ties a model's weights to their caches, and runs each call on them."""

import contextlib
import functools
import inspect
import threading
import time
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from kvtier import Cache, Client, Error, InvalidArgument, ModelSpec, Restored
from kvtier.client.connectors.serving import is_retired, silence_retirement
from kvtier.engines.transformers.call import Call
from kvtier.engines.transformers.geometry import Model, ModelGeometry, unwrap
from kvtier.engines.transformers.identity import Identity, ModelSignature
from kvtier.engines.transformers.inputs.apart import join_outputs, rows_apart
from kvtier.engines.transformers.inputs.media import takes_media
from kvtier.engines.transformers.inputs.pipelines import pass_session_ids_to
from kvtier.engines.transformers.inputs.request import GenerateRequest
from kvtier.engines.transformers.outcomes import report_outcomes
from kvtier.engines.transformers.stops import ToolCallFinder
from kvtier.engines.transformers.turn_cache import Caches
from kvtier.threads.breaker import Breaker


class SessionModel:
    """Wraps a language model, so that each turn computes only what kvtier does not hold.

    It has the model's other attributes too, so it can stand for the model in a pipeline.
    """

    restored_rows: list[Restored]
    """Where the context of each row of the last call came from."""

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

        A tensor subclass without `__tensor_flatten__` can't be read. Wrap such a model again after
        those weights change, or after an `invalidate`.
        """
        if client is not None and not isinstance(client, Client):
            raise InvalidArgument(f"client must be a kvtier.Client, not {type(client).__name__}")
        if not isinstance(timeout, int | float) or not timeout > 0:
            raise InvalidArgument(f"timeout must be a positive number of seconds, not {timeout!r}")
        if isinstance(model, SessionModel):
            raise InvalidArgument("model is a SessionModel already; pass the model that it wraps")
        self.restored_rows = []
        self._model = model
        self._identity = Identity(model, revision, tokenizer, salt)
        self._tool_calls = ToolCallFinder(unwrap(model).config.name_or_path)
        self._client = client or Client()
        self._timeout_seconds = timeout
        self._recent: dict[ModelSpec, Cache] = {}
        # Kept, so that weights which only `revision` names never escape an `invalidate`.
        self._unsure: dict[ModelSpec, Cache] = {}
        self._breaker = Breaker(1, pause_seconds=0.0)
        self._lock = threading.Lock()
        self._module_state_lock = threading.Lock()
        self._bind(must_read=True)
        if takes_media(unwrap(model)):
            pass_session_ids_to(SessionModel)

    def __setattr__(self, name: str, value: Any) -> None:
        """Otherwise a new `generation_config` would be read back, and never used."""
        is_models = not name.startswith("_") and hasattr(vars(self).get("_model"), name)
        if is_models and not hasattr(type(self), name):
            setattr(self._model, name, value)
        else:
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        found = getattr(object.__getattribute__(self, "_model"), name)
        if not inspect.ismethod(found):
            return found

        @functools.wraps(found)
        def method(*args: Any, **options: Any) -> Any:
            result = found(*args, **options)
            # Otherwise `SessionModel(model).to(device)` would lose the wrapper.
            return self if result is self._model else result

        return method

    @property  # type: ignore[misc]
    def __class__(self) -> type[Any]:
        """A pipeline logs an error unless this is one of the classes of its task."""
        return type(self._model)

    @property
    def restored(self) -> Restored | None:
        """Where the last turn's context came from: in a batch, the first row's."""
        return self.restored_rows[0] if self.restored_rows else None

    @property
    def cache(self) -> Cache:
        """The cache of the model as it is now, for `history`, `delete` and the rest.

        It costs no pass over the weights unless torch has seen them change, so a write through
        `.data` shows here from the next turn on.
        """
        return self._bind(must_read=False)[0]

    def prefetch(self, session_id: str) -> int:
        """`Cache.prefetch`, also for a long conversation of a model with windows."""
        return max(cache.prefetch(session_id) for cache in self._current_caches())

    def drop(self, session_id: str) -> bool:
        """`Cache.drop`, also for a long conversation of a model with windows."""
        existed = [cache.drop(session_id) for cache in self._current_caches()]
        return any(existed)

    def generate(
        self,
        session_id: str | Iterable[str | None] | None = None,
        input_ids: torch.Tensor | None = None,
        **options: Any,
    ) -> Any:
        """`model.generate(input_ids, **options)`, where each row is a whole conversation.

        It and its reply become the history of the row's session. If kvtier fails, the result is
        the same, with a RuntimeWarning at the start of the outage.

        Each row loads its own hit, and its history ends where the row did. With
        `num_return_sequences` the first reply becomes the history. Beam search stores the prompt's
        KV alone, and its best reply. Some caches can't be joined into a batch, such as those with
        an indexer or compressed KV, RWKV's and RecurrentGemma's. Their rows run one after another,
        without beams, a streamer, or your own logits processors or stopping criteria, and the
        output has no cache.

        Mamba, Falcon-Mamba, Jamba, Zamba and RecurrentGemma ignore their state when they get
        several tokens at once, so their new tokens run one at a time. Past 256 of those, and an
        eighth of the prompt, all of it is computed in one step instead. RecurrentGemma keeps its
        state on the model, so give all threads the same wrapper.

        These raise `InvalidArgument`:

        - padding on the right or inside a row, `inputs_embeds`, `position_ids`, and a cache of your
          own;
        - group and constrained beam search, assisted and custom decoding, guidance, token healing,
          `cache_implementation`, `use_cache=False`, `output_attentions` and `output_hidden_states`;
        - models that are bidirectional, generate images or audio, have KV on several GPUs or an
          adapter other than plain LoRA, or are in training mode;
        - a turn that may reach the length where dynamic rope or LongRoPE rescales.
        """
        began_at = time.time()
        request = GenerateRequest(self._model, session_id, input_ids, options)
        bound = self._bind(must_read=True)
        layout = bound[1].layout
        refusal = bound[1].batch_refusal if request.is_batch else None
        parts = rows_apart(request, refusal) if refusal else [request]
        outputs, restored = [], []
        for part in parts:
            # Where state is kept on the model, a turn would store that of another thread's.
            with self._module_state_lock if layout.attributes else contextlib.nullcontext():
                output, call = self._run(part, *bound, began_at)
            outputs.append(output)
            restored += call.restored
            self._note(call.failure)
        self.restored_rows = restored
        return join_outputs(request, outputs) if refusal else outputs[0]

    def _run(
        self,
        request: GenerateRequest,
        cache: Cache,
        geometry: ModelGeometry,
        state: ModelSignature,
        began_at: float,
    ) -> tuple[Any, Call]:
        caches = self._both(cache, geometry)
        tool_calls = self._tool_calls.find(request.options.get("tokenizer"))
        call = Call(request, geometry, self._timeout_seconds, tool_calls)
        call.restore(caches, is_outage=self._breaker.is_tripped)
        report_outcomes(self._client, call.outcomes(caches))
        # A streamer's reader may look while the reply is still coming.
        self.restored_rows = call.restored
        has_loaded = any(row.loaded for row in call.restored)
        if any(one and is_retired(one) for one in caches) and not has_loaded:
            # Nothing from before the `invalidate` is in this turn's KV, so it can be stored.
            caches = self._both(self._cache_of(cache.spec), geometry)
        output = call.generate()
        # KV that two sets of weights had a part in belongs to neither.
        call.save(caches, output, began_at, has_kv=self._identity.state() == state)
        return output, call

    def _current_caches(self) -> list[Cache]:
        short, geometry, _ = self._bind(must_read=False)
        return [cache for cache in self._both(short, geometry) if cache]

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
