"""The scripted engine with KV events on, and a router as strict as the real ones together."""

import hashlib
import pickle
import sys
import threading
from types import ModuleType, SimpleNamespace

from tests.engines.vllm.configs import BLOCK
from tests.engines.vllm.engine import Engine


class Stored(SimpleNamespace):
    pass


class Removed(SimpleNamespace):
    pass


class Cleared:
    pass


def hash_block(seed, parent, tokens, extra_keys):
    return hashlib.sha256(pickle.dumps((parent or seed, tuple(tokens), repr(extra_keys)))).digest()


def extra_keys_of(request, start, end, _):
    keys = [request.lora_request.name] if request.lora_request else []
    for feature in request.mm_features:
        at = feature.mm_position
        keys += [feature.identifier] if at.offset < end and start < at.offset + at.length else []
    keys += [request.cache_salt] if request.cache_salt and not start else []
    return tuple(keys) or None, 0


def _import_events():
    hashing = {
        "NONE_HASH": b"",
        "hash_block_tokens": hash_block,
        "generate_block_hash_extra_keys": extra_keys_of,
        "maybe_convert_block_hash": lambda whole: int.from_bytes(whole[:8]),
        "to_event_extra_keys": list,
    }
    modules = {
        "vllm.distributed.kv_events": {
            "MEDIUM_CPU": "CPU",
            "MEDIUM_STORAGE": "STORAGE",
            "BlockStored": Stored,
            "BlockRemoved": Removed,
            "AllBlocksCleared": Cleared,
            "KVEventBatch": SimpleNamespace,
        },
        # The name stands for the function, and for its seed.
        "vllm.utils.hashing": {"get_hash_fn_by_name": lambda name: name},
        "vllm.v1.core": {"kv_cache_utils": SimpleNamespace(**hashing)},
        "vllm.v1.core.kv_cache_utils": hashing,
    }
    for name, contents in modules.items():
        sys.modules[name] = ModuleType(name)
        vars(sys.modules[name]).update(contents)
    try:
        import kvtier.engines.vllm.events.publisher
    finally:
        for name in modules:
            del sys.modules[name]
    return kvtier.engines.vllm.events


package = _import_events()


class Router:
    """It takes the place of vLLM's publisher. A block's name is its tokens and those before."""

    def __init__(self):
        self.faults, self.stores, self.is_deaf = [], [], False
        self._lock = threading.Lock()
        self._names, self._held = {None: ()}, {}

    def publish(self, batch):
        with self._lock:
            for event in () if self.is_deaf else batch.events:
                self._apply(event)

    def _apply(self, event):
        if isinstance(event, Cleared):
            return self._held.clear()
        if not event.block_hashes:
            self.faults.append("an event has no blocks")
        held = self._held.setdefault(event.medium, {})
        if isinstance(event, Removed):
            for one in event.block_hashes:
                if held.pop(one, None) is None:
                    self.faults.append("a block that was not stored is removed")
            return None
        self.stores.append(event)
        if len(event.token_ids) != event.block_size * len(event.block_hashes):
            self.faults.append("the tokens don't fit the blocks")
        if (name := self._names.get(event.parent_block_hash)) is None:
            return self.faults.append("a parent is unknown")
        for at, one in enumerate(event.block_hashes):
            keys = event.extra_keys[at] if event.extra_keys else None
            name = (name, tuple(event.token_ids[at * BLOCK : (at + 1) * BLOCK]), keys)
            if one in held:
                self.faults.append("a block is stored twice")
            self._names[one] = held[one] = name
        return None

    def shutdown(self):
        pass

    def sees(self, request, hashes):
        """How many tokens of the request's leading blocks are in each medium."""
        with self._lock:
            found, name = {}, ()
            for at, whole in enumerate(hashes):
                start, one = at * BLOCK, int.from_bytes(whole[:8])
                keys, _ = extra_keys_of(request, start, start + BLOCK, 0)
                name = (name, tuple(request.all_token_ids[start : start + BLOCK]), keys)
                mediums = [it for it, held in sorted(self._held.items()) if held.get(one) == name]
                if not mediums:
                    break
                found[mediums[0]] = found.get(mediums[0], 0) + BLOCK
            return found

    @property
    def blocks(self):
        with self._lock:
            return sum(map(len, self._held.values()))


class PublishingEngine(Engine):
    def __init__(self, name, settings, *, seed="seed", lookahead=0, changes=None, **options):
        self.kv_event_publisher = self.router = Router()
        self._seed, self._lookahead = seed, lookahead
        changes = (changes or {}) | {
            "kv_events_config": SimpleNamespace(enable_kv_cache_events=True),
            "cache_config.prefix_caching_hash_algo": seed,
        }
        super().__init__(name, settings, changes=changes, **options)

    def get_kv_connector(self):
        self.pool.hash_block_size, self.pool.num_hash_lookahead_tokens = BLOCK, self._lookahead
        self.manager.kv_cache_event_metadata = [(type(it).__name__, None) for it in self.specs]
        return super().get_kv_connector()

    def add(self, *arguments, **fields):
        request = super().add(*arguments, **fields)
        request.block_hashes = self._hashes(request)
        return request

    def _advance(self, request, count):
        super()._advance(request, count)
        request.block_hashes = self._hashes(request)

    def _hashes(self, request):
        hashes = []
        for end in range(BLOCK, request.num_tokens + 1 - self._lookahead, BLOCK):
            keys, _ = extra_keys_of(request, end - BLOCK, end, 0)
            tokens = request.all_token_ids[end - BLOCK : end + self._lookahead]
            hashes.append(hash_block(self._seed, hashes[-1] if hashes else None, tokens, keys))
        return hashes

    def announced(self, request):
        """What its router sees of a request, which may be another engine's."""
        return self.router.sees(request, self._hashes(request))

    def close(self):
        self.kv_event_publisher.shutdown()
        super().close()
