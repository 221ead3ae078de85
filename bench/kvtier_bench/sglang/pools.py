"""Times each backend under one of SGLang's host pools, through the calls of its cache controller.

python -m kvtier_bench.sglang.pools GEOMETRY TOKENS REPEATS FOLDER ANSWER_FILE
"""

import contextlib
import json
import sys
from collections import defaultdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.mem_cache import hicache_storage
from sglang.srt.mem_cache.hybrid_cache.hybrid_pool_assembler import build_kv_host_pool
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.runtime_context import get_context

from kvtier import ModelSpec
from kvtier.engines.sglang.plugin import dynamic_config
from kvtier_bench import files
from kvtier_bench.daemon import Daemon, launch, private_folder
from kvtier_bench.disk import cold
from kvtier_bench.errors import BenchError, require
from kvtier_bench.geometries import find_geometry
from kvtier_bench.peers.ratios import in_turns
from kvtier_bench.sglang import on_cpu  # noqa: F401
from kvtier_bench.sglang.backends import KVTIER, PAGE_TOKENS, extra_configs
from kvtier_bench.stats import timed

WRITE, WRITE_THROUGH = "write", "write, until it is on the drive"
READ, COLD_READ = "read from memory", "read from the drive"
# A connection may hold a quarter of the host tier.
_HOST_CONTEXTS = 4
_WARM_ROUNDS = _HOST_CONTEXTS + 1


class Pages:
    """A host pool in SGLang's default layout, with one context to write and room for another."""

    def __init__(self, spec: ModelSpec, tokens: int) -> None:
        device = MHATokenToKVPool(
            size=PAGE_TOKENS,
            page_size=PAGE_TOKENS,
            dtype=torch.bfloat16,
            head_num=spec.kv_heads,
            head_dim=spec.head_dim,
            layer_num=spec.layers,
            device="cpu",
            enable_memory_saver=False,
        )
        self.count = tokens // PAGE_TOKENS
        settings = {"hicache_mem_layout": "page_first", "hicache_ratio": 2 * self.count}
        with get_context().override_server_args(hicache_size=0, **settings):
            self.host = build_kv_host_pool(kv_pool=device, page_size=PAGE_TOKENS)
        self.source, self.target = torch.arange(tokens), torch.arange(tokens, 2 * tokens)
        words = self.host.kv_buffer.view(torch.int64)
        self._source, self._target = words[:, :tokens], words[:, tokens : 2 * tokens]
        self._source.random_()
        self.size_bytes = self._source.nbytes

    def stamp(self, context: int) -> list[str]:
        """Its keys. Each page carries the context's number, so no other can pass the check."""
        self._source[:, ::PAGE_TOKENS, 0] = context
        return [f"{context:032x}{page:032x}" for page in range(self.count)]

    def poison(self) -> None:
        self._target.zero_()

    def is_copied(self) -> bool:
        return torch.equal(self._source, self._target)


class Arm:
    def __init__(self, name: str, config: dict[str, Any], pages: Pages) -> None:
        self.name, self._pages, self._config = name, pages, config
        kind = "dynamic" if name == KVTIER else name
        settings = hicache_storage.HiCacheStorageConfig(
            **{f"{axis}_rank": 0 for axis in ("tp", "pp", "attn_cp")},
            **{f"{axis}_size": 1 for axis in ("tp", "pp", "attn_cp")},
            is_mla_model=False,
            enable_storage_metrics=False,
            is_page_first_layout=True,
            model_name="bench",
            extra_config=json.loads(dynamic_config(json.dumps(config)))
            if name == KVTIER
            else config,
        )
        self.backend = StorageBackendFactory.create_backend(kind, settings, pages.host)
        self.backend.register_mem_pool_host(pages.host)
        controller = SimpleNamespace(
            storage_backend=self.backend, storage_host_pool=pages.host, page_size=PAGE_TOKENS
        )
        operation = SimpleNamespace(request_id="bench", is_terminated=lambda: False)
        # As `attach_storage_backend` chooses.
        get, put = HiCacheController._page_get_zero_copy, HiCacheController._page_set_zero_copy
        if name == "file":
            get, put = HiCacheController._generic_page_get, HiCacheController._generic_page_set
        self._get, self._put = partial(get, controller, operation), partial(put, controller)

    def write(self, context: int) -> float:
        batches = self._batches(context, self._pages.source)
        is_stored, span = timed(lambda: all(self._put(*batch) for batch in batches))
        require(is_stored, f"{self.name} did not store all pages")
        return span.seconds

    def read(self, context: int) -> float:
        """With the lookup that comes before it."""
        batches, pages = self._batches(context, self._pages.target), self._pages
        pages.poison()

        def read() -> tuple[int, int]:
            found = sum(self.backend.batch_exists(keys, info) for keys, _, info in batches)
            return found, sum(self._get(*batch) for batch in batches)

        counts, span = timed(read)
        require(
            min(counts) == pages.count, f"{self.name} read {min(counts)} of {pages.count} pages"
        )
        require(pages.is_copied(), f"{self.name} read wrong bytes")
        return span.seconds

    def file_round(self, context: int) -> dict[str, float]:
        folder = Path(self._config["file_storage_path"])
        seconds = {WRITE: self.write(context)}
        seconds[WRITE_THROUGH] = seconds[WRITE] + timed(lambda: files.sync(folder))[1].seconds
        seconds[READ] = self.read(context)
        files.make_cold(folder, 0)
        seconds[COLD_READ] = self.read(context)
        self.backend.clear()
        return seconds

    def daemon_round(self, context: int, daemon: Daemon) -> dict[str, float]:
        """The cold read is of a context that later ones have pushed out of the host tier."""
        seconds = {WRITE: self.write(context)}
        seconds[WRITE_THROUGH] = seconds[WRITE] + timed(daemon.flush)[1].seconds
        seconds[READ] = self.read(context)
        if context >= _HOST_CONTEXTS:
            with cold(daemon, self._pages.size_bytes):
                seconds[COLD_READ] = self.read(context - _HOST_CONTEXTS)
        return seconds

    def _batches(self, context: int, slots: torch.Tensor) -> list[tuple[list[str], Any, Any]]:
        keys, size = self._pages.stamp(context), hicache_storage.STORAGE_BATCH_SIZE
        return [
            (
                keys[at : at + size],
                slots[at * PAGE_TOKENS : (at + size) * PAGE_TOKENS],
                hicache_storage.HiCacheStorageExtraInfo(keys[:at]),
            )
            for at in range(0, len(keys), size)
        ]


def measure(spec: ModelSpec, tokens: int, repeats: int, parent: Path) -> dict[str, Any]:
    """The bytes of a context, and the samples by path and backend."""
    pages = Pages(spec, tokens)
    seconds = defaultdict[str, defaultdict[str, list[float]]](lambda: defaultdict(list))
    host_bytes = _HOST_CONTEXTS * pages.size_bytes
    with contextlib.ExitStack() as cleanup:
        daemon = cleanup.enter_context(
            launch(parent, host_memory=host_bytes, disk_size=max(3 * host_bytes, 2**28))
        )
        configs = extra_configs(daemon.address, cleanup.enter_context(private_folder(parent)))
        arms = [Arm(name, config, pages) for name, config in configs.items()]
        for arm in arms:
            cleanup.callback(arm.backend.close)
        for number in range(_WARM_ROUNDS + repeats):
            for arm in in_turns(arms, number):
                is_ours = arm.name == KVTIER
                paths = arm.daemon_round(number, daemon) if is_ours else arm.file_round(number)
                for path in paths if number >= _WARM_ROUNDS else ():
                    seconds[path][arm.name].append(paths[path])
    return {"size_bytes": pages.size_bytes, "seconds": seconds}


if __name__ == "__main__":
    geometry, count, rounds, place, answer_file = sys.argv[1:]
    try:
        answer = measure(find_geometry(geometry), int(count), int(rounds), Path(place))
    except BenchError as error:
        sys.exit(str(error))
    Path(answer_file).write_text(json.dumps(answer))
