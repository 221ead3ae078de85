"""A scripted engine that calls a storage backend as SGLang's cache controller does."""

import hashlib
import random
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import torch

from kvtier.engines.sglang import KvtierStorage
from tests.support.kv import POISON

PAGE = 16
BATCH = 8
LAYERS = 3
ROW = 128


def page_hashes(seed, pages):
    """For one seed, a longer list extends a shorter one."""
    return [hashlib.sha256(f"{seed}/{page}".encode()).hexdigest() for page in range(pages)]


class HostPool:
    """`sides` is 2 for K and V, or 1 for MLA's latents."""

    storage_format_tag = None

    def __init__(
        self, layout="page_first", sides=2, pages=96, page_size=PAGE, dtype=torch.float16, row=ROW
    ):
        self.layout, self.page_size, self.dtype = layout, page_size, dtype
        self.size, self.layer_num, self.head_num, self.head_dim = pages * page_size, LAYERS, 1, row
        dims = (LAYERS, self.size) if layout == "layer_first" else (self.size, LAYERS)
        self.buffer = torch.empty((sides, *dims, row), dtype=dtype)
        self.poison()

    def poison(self):
        self.buffer.view(torch.uint8).numpy().fill(POISON)

    def get_data_page(self, index, flat=True):
        page = self.buffer.narrow(2 if self.layout == "layer_first" else 1, index, self.page_size)
        return page.flatten() if flat else page

    def get_dummy_flat_data_page(self):
        return torch.zeros_like(self.get_data_page(0))

    def set_from_flat_data_page(self, index, flat):
        page = HostPool.get_data_page(self, index, flat=False)
        page.copy_(flat.view(page.shape))

    def get_page_buffer_meta(self, indices):
        stretches = []
        for index in indices[:: self.page_size].tolist():
            page = HostPool.get_data_page(self, index, flat=False)
            if self.layout == "layer_first":
                # K and V take turns, unlike in the flat page.
                stretches += [side[layer] for layer in range(LAYERS) for side in page]
            else:
                stretches += list(page)
        return [one.data_ptr() for one in stretches], [one.nbytes for one in stretches]

    def bytes_at(self, index):
        return HostPool.get_data_page(self, index).view(torch.uint8).numpy().tobytes()


class StatePool(HostPool):
    """As SGLang's Mamba pool, it has a slot for each state."""

    def __init__(self, **options):
        super().__init__(page_size=1, **options)

    def get_hybrid_pool_buffer(self):
        return list(self.buffer)


@dataclass
class Config:
    model_name: str
    extra_config: dict = field(default_factory=dict)
    tp_rank: int = 0
    tp_size: int = 1
    pp_rank: int = 0
    pp_size: int = 1
    attn_cp_rank: int = 0
    attn_cp_size: int = 1
    dp_rank: int = 0
    is_mla_model: bool = False


class Engine:
    """A page's KV is a pure function of `weights`, its pool and its hash."""

    def __init__(
        self, address, model, pool=None, *, side_pools=None, config=None, scheduler=None, **options
    ):
        self.pools = {"kv": pool or HostPool()} | (side_pools or {})
        self.options = {"address": address, "interface_v1": 1, "timeout": 60} | options
        self.passes_prefix = True
        self.weights = ""
        dtype = str(self.pools["kv"].dtype).removeprefix("torch.")
        settings = Config(f"{model}-dtype_{dtype}", self.options, **config or {})
        self.scheduler = scheduler
        self.storage = scheduler.attach(settings) if scheduler else KvtierStorage(settings, {})
        try:
            self.storage.register_mem_pool_host(self.pools["kv"])
            for name, host in self.pools.items():
                self.storage.register_mem_host_pool_v2(host, name)
        except Exception:
            self.storage.close()
            raise

    def kv_of(self, key, name="kv"):
        weights = self.scheduler.weights() if self.scheduler else self.weights
        seed = hashlib.sha256(f"{weights}/{name}/{key}".encode()).digest()
        return np.random.default_rng(list(seed)).bytes(len(self.pools[name].bytes_at(0)))

    def allocate(self, pages, name="kv"):
        """Poisoned pages in a shuffled order, as one index per token."""
        pool = self.pools[name]
        pool.poison()
        chosen = random.Random(pages).sample(range(pool.size // pool.page_size), pages)
        return (
            torch.tensor(chosen)[:, None] * pool.page_size + torch.arange(pool.page_size)
        ).ravel()

    def compute(self, keys, name="kv"):
        pool, indices = self.pools[name], self.allocate(len(keys), name)
        for key, index in zip(keys, indices[:: pool.page_size].tolist(), strict=True):
            flat = torch.from_numpy(np.frombuffer(bytearray(self.kv_of(key, name)), np.uint8))
            flat = flat.view(pool.dtype) if len(flat) else flat
            HostPool.set_from_flat_data_page(pool, index, flat)
        return indices

    def check(self, keys, indices, name="kv"):
        """These pages are exact, and no other page of the pool has been written."""
        pool = self.pools[name]
        held = dict(zip(indices[:: pool.page_size].tolist(), keys, strict=False))
        for index in range(0, pool.size, pool.page_size):
            found = pool.bytes_at(index)
            poison = bytes([POISON]) * len(found)
            is_right = found == (self.kv_of(held[index], name) if index in held else poison)
            assert is_right, f"wrong bytes at slot {index} of the {name} pool"

    def batches(self, keys, indices, prefix):
        size = self.pools["kv"].page_size
        for at in range(0, len(keys), BATCH):
            before = [*prefix, *keys[:at]] if self.passes_prefix else None
            batch = keys[at : at + BATCH]
            yield batch, indices[at * size : (at + len(batch)) * size], info(before)

    def backup(self, keys, prefix=()):
        """Returns how many pages were stored, in whole batches."""
        pool, done = self.pools["kv"], 0
        if self.scheduler:
            self.scheduler.forward_ct += 1
        for batch, indices, extra in self.batches(keys, self.compute(keys), prefix):
            if self.options["interface_v1"]:
                is_stored = all(self.storage.batch_set_v1(batch, indices, extra))
            else:
                pages = [pool.get_data_page(index) for index in indices[:: pool.page_size]]
                is_stored = self.storage.batch_set(batch, pages)
            if not is_stored:
                break
            done += len(batch)
        return done

    def lookup(self, keys, prefix=()):
        return self.storage.batch_exists(keys, info(list(prefix) if self.passes_prefix else None))

    def load(self, keys, prefix=()):
        """Returns how many pages were loaded, once every byte of the pool has been checked."""
        pool, done, slots = self.pools["kv"], 0, self.allocate(len(keys))
        for batch, indices, extra in self.batches(keys, slots, prefix):
            if self.options["interface_v1"]:
                flags = self.storage.batch_get_v1(batch, indices, extra)
            else:
                targets = [pool.get_dummy_flat_data_page() for _ in batch]
                pages = self.storage.batch_get(batch, targets)
                flags = [page is not None for page in pages]
                for index, page in zip(indices[:: pool.page_size], pages, strict=True):
                    if page is not None:
                        pool.set_from_flat_data_page(index, page)
            assert flags == sorted(flags, reverse=True) and len(flags) == len(batch)
            done += sum(flags)
            if not all(flags):
                break
        self.check(keys[:done], slots)
        return done

    def prefetch(self, keys, prefix=()):
        found = self.lookup(keys, prefix)
        return self.load(keys[:found], prefix) if found else 0

    def store_part(self, name, keys, first, end):
        """Back up these pages of a pool beside the main one."""
        sent = transfer(name, keys[first:end], self.compute(keys[first:end], name))
        stored = self.storage.batch_set_v2([sent], info(keys[:first]))
        assert stored == {name: [True] * (end - first)}

    def load_part(self, name, keys, first, end):
        slots = self.allocate(end - first, name)
        wanted = transfer(name, keys[first:end], slots)
        flags = self.storage.batch_get_v2([wanted], info(keys[:first]))[name]
        self.check(keys[first : first + sum(flags)], slots, name)
        return sum(flags)

    def store_turn(self, keys, end):
        self.store_part("mamba", keys, end - 1, end)
        self.backup(keys[:end])

    def resume(self, keys):
        """Load the longest prefix that ends in a state. Returns its pages."""
        state = transfer("mamba", keys[-1:], hit_policy="trailing_pages")
        end = self.storage.batch_exists_v2(keys, [state], info(None)).kv_hit_pages
        if end:
            assert (self.load(keys[:end]), self.load_part("mamba", keys, end - 1, end)) == (end, 1)
        return end


def info(prefix_keys):
    return SimpleNamespace(prefix_keys=prefix_keys)


def transfer(name, keys, indices=None, hit_policy="all_pages"):
    return SimpleNamespace(name=name, keys=keys, host_indices=indices, hit_policy=hit_policy)
