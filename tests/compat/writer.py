"""Writes a release's archive: one of everything that kvtier stores. A new format adds its own."""

import contextlib
import zlib

import numpy as np

import kvtier
from kvtier.remote.fleet.secret import agree_on_secret
from tests.compat import engines
from tests.compat.stored import (
    TOKENS,
    cache_of,
    digest,
    empty_kv,
    empty_state,
    load,
    make_spec,
    media_of,
)
from tests.support.s3 import FaultyProxy

SMALL = {"name": "org/small", "layers": 2, "kv_heads": 2, "head_dim": 8, "dtype": "float16"}
# A chunk has 1.125 MiB: two blocks when it is coded. The shortest chunks lie in the disk's index.
LARGE = {"name": "org/large", "layers": 9, "kv_heads": 2, "head_dim": 64, "dtype": "bfloat16"}
RETRAINED = SMALL | {"name": "org/retrained"}
SHARD = SMALL | {"revision": "v2", "adapter": "lora", "salt": "salt", "ranks": 2}
GROUPS = [
    {"layers": 1, "kv_heads": 1, "head_dim": 24, "value_dim": 0},
    {"layers": 1, "kv_heads": 2, "head_dim": 8, "value_dim": 4},
]
STATE = [[[24, 3], "float16"], [[2, 32, 32], "float32"]]
HINTS = {"priority": 2.5, "kv_ttl": 1e9}
BOTH = ["folder", "bucket"]


def _values(spec, seed):
    """Numbers such as KV holds. They repeat, after a prime, so that the archive is small."""
    values = np.random.default_rng(seed).normal(size=509).astype(np.float32)
    if spec.dtype == "bfloat16":
        return (values.view(np.uint32) >> 16).astype(np.uint16)
    return abs(values * 8).astype(np.uint8) if "8" in spec.dtype else values.astype(spec.dtype)


class Writer:
    def __init__(self, site):
        self.site = site
        self.entries = []
        self.expected = {"entries": self.entries, "deleted": [], "branches": []}

    def write(self, endpoint):
        site = self.site
        (site.folder / "tokens").write_text(
            f"default admin {TOKENS['default']}\nacme worker {TOKENS['acme']}\n"
        )
        with self._serving("off") as daemon:
            self._sessions(daemon)
            self._specs(daemon)
            self._forgetting(daemon)
            self._with_another_daemon(daemon)
        with self._serving("on") as daemon:
            self._codings(daemon)
            self._state(daemon)
        with self._serving("off") as daemon:
            self._note_rounded(daemon)
            backup = ("--token", TOKENS["default"], "export", site.folder / "backup.jsonl.gz")
            assert daemon.admin(*backup).returncode == 0
        self.expected["fleet"] = agree_on_secret(site.bucket).fleet
        with FaultyProxy(endpoint) as proxy:
            site.reach(proxy.endpoint)
            self._crash_in_an_outage(proxy)
        return self.expected

    @contextlib.contextmanager
    def _serving(self, compression):
        daemon = self._start(disk_compression=compression, s3_compression=compression)
        yield daemon
        daemon.flush()
        assert daemon.stop() == 0

    def _start(self, **settings):
        settings["trace_file"] = self.site.folder / "trace.jsonl"
        return self.site.daemon(has_folder=True, has_bucket=True, **settings).start()

    def _save(self, daemon, name, count, spec=SMALL, *, turns=(), **fields):
        """`where` lists the places that have the history, and `has_kv` says if KV is there too."""
        entry = {"tenant": "default", "id": name, "spec": spec, "kv_tokens": count, "has_kv": True}
        entry |= {"media": [], "metadata": "", "hints": {}, "where": BOTH} | fields
        seed = zlib.crc32(repr(entry).encode())
        entry.setdefault("tokens", [(seed + 7919 * at) % 2**32 for at in range(count)])
        tensors, kv = empty_kv(make_spec(spec), entry["kv_tokens"])
        tensors += (state := empty_state(make_spec(spec)))
        for number, tensor in enumerate(tensors):
            values = np.roll(_values(make_spec(spec), seed), 31 * number)
            tensor[...] = np.resize(values, tensor.shape)
        cache, options = cache_of(daemon, entry), {"media": media_of(entry), **entry["hints"]}
        if entry["metadata"]:
            options["metadata"] = entry["metadata"].encode()
        for end in turns:
            earlier = [[tensor[:, :end] for tensor in layer] for layer in kv]
            cache.save(name, entry["tokens"][:end], earlier, **options)
        if state:
            options["snapshots"] = {count: state}
        saved = cache.save(name, entry["tokens"], kv, replace=bool(name), **options)
        assert saved.stored == entry["kv_tokens"]
        self.entries.append(entry | {"version": saved.version, "sha256": digest(tensors)})
        return self.entries[-1]

    def _sessions(self, daemon):
        # Its ids fill three segments on disk. In the bucket, one part lies outside the head.
        self._save(daemon, "chat", 2100, turns=(300, 700), kv_tokens=2099, hints=HINTS)
        self._save(daemon, "chat", 300, tenant="acme")
        media = [[2, 10, "ab" * 32], [250, 260, "cd" * 128]]
        self._save(daemon, "images", 300, media=media, metadata="Grüße " * 1000)
        self._save(daemon, "../long \0 " + "é" * 900, 10, metadata="short")
        self._save(daemon, "history alone", 3, tokens=[0, 1, 2**32 - 1], kv_tokens=0)
        self._save(daemon, None, 512)
        # Its tail is two blocks and a stub.
        self._save(daemon, None, 300)
        daemon.cache(make_spec(SMALL)).save("edited", range(1500))
        daemon.flush()
        self._save(daemon, "edited", 260)

    def _specs(self, daemon):
        tokens = self._save(daemon, "shards", 300, SHARD)["tokens"]
        self._save(daemon, "shards", 300, SHARD | {"rank": 1}, tokens=tokens)
        self._save(daemon, "groups", 300, SMALL | {"groups": GROUPS, "chunk_tokens": 128})
        self._save(daemon, "paged", 304, SMALL | {"layout": "blocks", "block_tokens": 16})
        self._save(daemon, "hybrid", 300, SMALL | {"state": STATE})
        self._save(daemon, None, 256, SMALL | {"state": STATE})
        self._save(daemon, "tokenizer", 40, SMALL | {"tokenizer": "org/words"})
        self._save(daemon, "large", 256, LARGE)
        with engines.sglang_engine(daemon) as engine:
            assert engine.backup(engines.PAGES) == len(engines.PAGES)
        assert engines.run_vllm(daemon) == 0
        daemon.assert_idle()
        self.expected["vllm_tokens"] = engines.run_vllm(daemon)
        assert self.expected["vllm_tokens"] > 256

    def _forgetting(self, daemon):
        self._save(daemon, "old weights", 300, RETRAINED)["has_kv"] = False
        self._save(daemon, "dropped", 300)["has_kv"] = False
        self._save(daemon, "deleted", 300)
        self.expected["deleted"].append(self.entries.pop())
        daemon.flush()
        daemon.invalidate(RETRAINED["name"])
        self._save(daemon, "new weights", 300, RETRAINED)
        cache = daemon.cache(make_spec(SMALL))
        assert cache.drop("dropped") and cache.delete("deleted")

    def _with_another_daemon(self, daemon):
        other = self.site.daemon(has_folder=False, has_bucket=True).start()
        self._save(other, "elsewhere", 300, where=["bucket"], hints=HINTS)
        ours, theirs = (one.cache(make_spec(SMALL)) for one in (daemon, other))
        ours.save("contested", [1], wait_for_s3=True)
        assert theirs.history("contested") == [1]
        self._save(daemon, "contested", 2, tokens=[1, 2])
        daemon.flush()
        with contextlib.suppress(kvtier.Conflict):
            theirs.save("contested", [1, 3], wait_for_s3=True)
        self.expected["branches"].append({"id": "contested", "tokens": [1, 3]})
        assert other.stop() == 0

    def _codings(self, daemon):
        self._save(daemon, "coded large", 256, LARGE)
        for dtype in ("float8_e4m3fn", "float16", "float32"):
            self._save(daemon, f"coded {dtype}", 300, SMALL | {"dtype": dtype})
        for dtype in ("bfloat16", "float16", "float32"):
            self._save(daemon, f"rounded {dtype}", 300, SMALL | {"dtype": dtype, "lossy": "int8"})

    def _note_rounded(self, daemon):
        """What was stored of these is not what was given, and must decode the same for good."""
        for entry in self.entries:
            if entry["spec"].get("lossy"):
                got, tensors = load(daemon, entry)
                assert got.by_tier == {"disk": 300} and digest(tensors) != entry["sha256"]
                entry["sha256"] = digest(tensors)

    def _state(self, daemon):
        cache = daemon.cache(make_spec(SMALL))
        cache.report(prefills=[(0, end, end / 1000) for end in (256, 1024, 4096) * 4])
        self.expected["prefill_seconds"] = cache.plan("chat").recompute_seconds
        assert daemon.admin("--token", TOKENS["default"], "gate", "closed").returncode == 0

    def _crash_in_an_outage(self, proxy):
        """Leaves a history, a delete and an epoch that have yet to reach the bucket."""
        daemon = self._start()
        stale = self._save(daemon, "stale", 300, SMALL | {"name": "org/stale"})
        self._save(daemon, "deleted late", 300)
        daemon.flush()
        proxy.fail("503")
        self.expected["deleted_late"] = self.entries.pop()
        daemon.cache(make_spec(SMALL)).delete("deleted late")
        assert daemon.invalidate("org/stale")["s3_pending"]
        self.expected["invalidated_late"] = self.entries.pop(self.entries.index(stale))
        self._save(daemon, "unsent", 512, where=["folder"])
        daemon.move("unsent", "disk")
        daemon.kill()
