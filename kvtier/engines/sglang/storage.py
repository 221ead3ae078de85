"""The calls that SGLang's cache controller makes, from its prefetch and backup threads."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch

from kvtier import Client, Error, InvalidArgument, ModelSpec
from kvtier.client.connectors.pages import PageClient, PageKeys, Spans
from kvtier.engines.names import model_name
from kvtier.engines.sglang import identity
from kvtier.engines.sglang.guard import Guard
from kvtier.engines.sglang.options import read_options
from kvtier.engines.sglang.outcomes import Prefetch, RequestOutcomes
from kvtier.engines.sglang.pools import HiCachePool
from kvtier.engines.sglang.scheduler import find_scheduler
from kvtier.engines.sglang.updates import FixedWeights, WeightWatcher

if TYPE_CHECKING:
    HiCacheStorage = object
else:
    try:
        from sglang.srt.mem_cache.hicache_storage import HiCacheStorage
    except ModuleNotFoundError as error:
        if error.name != "sglang":
            raise
        HiCacheStorage = object

log = logging.getLogger(__name__)

_KV = "kv"
_SMALL_PAGE_TOKENS = 16
_POLICIES = ("all_pages", "trailing_pages")
# A second form of the same KV, which a hit does not need.
_OPTIONAL = "block_groups"


def _keys(keys: Sequence[str], extra_info: Any) -> PageKeys:
    before = getattr(extra_info, "prefix_keys", None) or ()
    after = before[-1].encode() if before else b""
    return PageKeys([key.encode() for key in keys], after, len(before))


def _leading(flags: Sequence[bool]) -> int:
    return next((at for at, flag in enumerate(flags) if not flag), len(flags))


def _flags(done: int, keys: Sequence[str] | None) -> list[bool]:
    return [at < done for at in range(len(keys or ()))]


class KvtierStorage(HiCacheStorage):
    """Only the start can fail. After it, whatever goes wrong is a miss and a line in the log."""

    rank_keyed_mha_drafts = True
    """Has every rank write a draft model's KV, which is sharded even beside MLA."""

    def __init__(self, storage_config: Any, _: object = None) -> None:
        self._config = storage_config
        self._options = read_options(storage_config.extra_config)
        scheduler = find_scheduler()
        self._weights: WeightWatcher | FixedWeights = FixedWeights()
        self._hf_config = None
        if scheduler is not None:
            self._weights = WeightWatcher.of(scheduler, self._options.revision)
            self._hf_config = scheduler.model_config.hf_config
        self._pools: dict[str, tuple[HiCachePool, ModelSpec]] = {}
        self._client = Client(self._options.address, timeout=self._options.timeout)
        self._pages: PageClient
        self._guard: Guard
        # Every rank and stage schedules each request, so the first speaks for all.
        ranks = (getattr(storage_config, f"{kind}_rank", 0) for kind in ("tp", "pp", "attn_cp"))
        self._outcomes = RequestOutcomes.of(scheduler) if scheduler and not any(ranks) else None

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        self.mem_pool_host = mem_pool_host
        self._served = self._model = identity.served_name(self._config, mem_pool_host)
        if self._hf_config is not None:
            self._model = model_name(self._served, self._hf_config)
        spec = self._register(_KV, mem_pool_host, is_zero_copy=self._options.interface_v1)
        self._pages = PageClient(self._client, spec)
        self._guard = Guard(lambda seconds: self._pages.bind(seconds), self._options.timeout)
        # The epoch is bound now, before an `invalidate` can come.
        self._guard.run(lambda: log.info("kvtier stores the KV of %r", self._model), None)
        if self._outcomes is not None:
            self._outcomes.backend = self._client, self._reported_spec
        if spec.chunk_tokens < _SMALL_PAGE_TOKENS:
            log.warning(
                "kvtier keeps books for each page, and these have %d tokens; use --page-size 64 "
                "if SGLang allows it for this model",
                spec.chunk_tokens,
            )

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        if host_pool_name != _KV:
            self._register(str(host_pool_name), host_pool, is_zero_copy=True)

    def batch_exists(self, keys: list[str], extra_info: Any = None) -> int:
        return self._guard.run(lambda: _leading(self._find(_KV, _keys(keys, extra_info))), 0)

    def batch_get_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None
    ) -> list[bool]:
        return self._get(_KV, keys, host_indices, extra_info)

    def batch_set_v1(
        self, keys: list[str], host_indices: torch.Tensor, extra_info: Any = None
    ) -> list[bool]:
        return self._set(_KV, keys, host_indices, extra_info)

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: list[Any] | None = None, extra_info: Any = None
    ) -> Any:
        """The prefixes that every pool of a hybrid model has its part of."""
        ends, by_pool = self._guard.run(
            lambda: self._restorable(_keys(keys, extra_info), pool_transfers or []),
            (list[int](), dict[str, int]()),
        )
        return SimpleNamespace(
            kv_hit_pages=max(ends, default=0),
            extra_pool_hit_pages=by_pool,
            restorable_prefix_pages=ends,
        )

    def batch_get_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return {t.name: self._get(t.name, t.keys, t.host_indices, extra_info) for t in transfers}

    def batch_set_v2(self, transfers: list[Any], extra_info: Any = None) -> dict[str, list[bool]]:
        return {t.name: self._set(t.name, t.keys, t.host_indices, extra_info) for t in transfers}

    def batch_get(
        self, keys: list[str], target_locations: Any = None, target_sizes: Any = None
    ) -> list[torch.Tensor | None]:
        def get() -> list[torch.Tensor]:
            pool = self._pools[_KV][0]
            pages = target_locations or [pool.host.get_dummy_flat_data_page() for _ in keys]
            return pages[: self._restore(_KV, _keys(keys, None), pool.flat(pages))]

        found = self._guard.run(get, list[torch.Tensor]())
        self._prefetch.has_failed |= len(found) < len(keys)
        return [*found, *[None] * (len(keys) - len(found))]

    def batch_set(
        self,
        keys: list[str],
        values: Any = None,
        target_locations: Any = None,
        target_sizes: Any = None,
    ) -> bool:
        def save() -> bool:
            spans = self._pools[_KV][0].flat([page.contiguous() for page in values])
            return self._save(_KV, _keys(keys, None), spans) == len(keys)

        return self._guard.run(save, False)

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def get(
        self, key: str, target_location: Any = None, target_sizes: Any = None
    ) -> torch.Tensor | None:
        return self.batch_get([key], None if target_location is None else [target_location])[0]

    def set(
        self, key: str, value: Any = None, target_location: Any = None, target_sizes: Any = None
    ) -> bool:
        return self.batch_set([key], [value])

    def clear(self) -> bool:
        """Removes nothing: other servers use the same KV, and the weights are read anew."""
        log.warning(
            "kvtier keeps the KV that other servers may share; to remove it for all of them, run "
            "`kvtier-admin invalidate %s`",
            self._model,
        )
        return True

    def close(self) -> None:
        if self._outcomes is not None:
            self._outcomes.backend = None
        self._client.close()

    @property
    def _prefetch(self) -> Prefetch:
        return self._outcomes.prefetch if self._outcomes else Prefetch()

    def _reported_spec(self) -> ModelSpec:
        return self._spec(_KV, self._weights.name_to_report)

    def _register(self, name: str, host: Any, *, is_zero_copy: bool) -> ModelSpec:
        pool, page_tokens = (
            HiCachePool(name, host, is_zero_copy=is_zero_copy),
            self.mem_pool_host.page_size,
        )
        spec = identity.pool_spec(
            self._config, self._model, self._served, self._options.salt, page_tokens, pool
        )
        self._pools[name] = pool, spec
        return spec

    def _get(
        self, name: str, keys: list[str], indices: torch.Tensor, extra_info: Any
    ) -> list[bool]:
        def get() -> int:
            wanted, pool = _keys(keys, extra_info), self._pools[name][0]
            return pool.fill(indices, len(keys), lambda spans: self._restore(name, wanted, spans))

        done = self._guard.run(get, 0) if keys else 0
        self._prefetch.has_failed |= done < len(keys or ())
        return _flags(done, keys)

    def _set(
        self, name: str, keys: list[str], indices: torch.Tensor, extra_info: Any
    ) -> list[bool]:
        def save() -> int:
            spans = self._pools[name][0].read(indices, len(keys))
            return self._save(name, _keys(keys, extra_info), spans)

        return _flags(self._guard.run(save, 0) if keys else 0, keys)

    def _restorable(self, keys: PageKeys, transfers: list[Any]) -> tuple[list[int], dict[str, int]]:
        """The lengths, in pages, at which a hit can end; and the longest for each pool alone.

        A pool is asked only about the pages that those before it have left, since S3 and peers
        are searched for a window or a state at the end of those.
        """
        if unknown := {transfer.hit_policy for transfer in transfers} - {*_POLICIES, _OPTIONAL}:
            raise InvalidArgument(f"the hit policy {unknown.pop()!r} is unknown")
        needed = [one for policy in _POLICIES for one in transfers if one.hit_policy == policy]
        is_logical = self._pools[_KV][0].is_logical
        pages = len(keys.keys) if is_logical and needed else _leading(self._find(_KV, keys))
        agreed, by_pool = list(range(1, pages + 1)), {_KV: pages}
        for transfer in needed if pages else ():
            left = keys._replace(keys=keys.keys[: max(agreed, default=0)])
            fitting = self._ends(transfer, left)
            by_pool[transfer.name] = max(fitting, default=0)
            agreed = sorted({*agreed} & {*fitting})
        if is_logical:
            # SGLang writes none of the other pools for pages that it believes to be stored.
            by_pool[_KV] = max(agreed, default=0)
        return agreed, by_pool

    def _ends(self, transfer: Any, keys: PageKeys) -> Sequence[int]:
        if transfer.hit_policy == "all_pages":
            return range(1, _leading(self._find(transfer.name, keys)) + 1)
        window, ends, run = max(1, len(transfer.keys or ())), [], 0
        stored = self._find(transfer.name, keys, max(0, len(keys.keys) - window))
        for end, is_stored in enumerate(stored, start=1):
            run = run + 1 if is_stored else 0
            ends += [end] if run >= min(window, end) else []
        return ends

    def _find(self, name: str, keys: PageKeys, search_from: int = 0) -> list[bool]:
        pool = self._pools[name][0]
        if pool.is_logical or (weights := self._weights.name_to_find()) is None:
            return [False] * len(keys.keys)
        spec, pages = self._spec(name, weights), self._live_pages()
        if pool.is_state:
            stored = pages.find_states(spec, keys, self._options.timeout)
            self._prefetch.is_answered = True
            return stored
        stored = pages.find(spec, keys, self._options.timeout, search_from)
        self._prefetch.is_answered = True
        if name == _KV:
            self._prefetch.missing_pages = list(keys.keys[_leading(stored) :])
        return stored

    def _restore(self, name: str, keys: PageKeys, spans: Spans) -> int:
        if (weights := self._weights.name_to_load()) is None:
            return 0
        if self._pools[name][0].is_logical:
            return len(keys.keys)
        spec = self._spec(name, weights)
        is_counted = name == _KV or self._pools[_KV][0].is_logical
        tiers = self._prefetch.tiers if is_counted else None
        return self._live_pages().restore(spec, keys, spans, self._options.timeout, tiers)

    def _save(self, name: str, keys: PageKeys, spans: Spans) -> int:
        if (weights := self._weights.name_to_save()) is None:
            return 0
        if self._pools[name][0].is_logical:
            return len(keys.keys)
        spec = self._spec(name, weights)
        return self._live_pages().save(spec, keys, spans, self._options.timeout)

    def _live_pages(self) -> PageClient:
        """After an `invalidate` it goes on in the new epoch, if the weights name the KV."""
        if self._pages.is_retired:
            if not self._weights.is_complete:
                raise Error(
                    f'the KV of {self._model!r} was invalidated, and only "revision" says which '
                    "weights this server has; restart it with the new ones"
                )
            self._pages = PageClient(self._client, self._pools[_KV][1])
        return self._pages

    def _spec(self, name: str, weights: str) -> ModelSpec:
        return replace(self._pools[name][1], revision=weights + self._options.revision)
