"""One daemon, its bucket, and its workers' clients."""

import contextlib
import json
import secrets
import sys
import zlib
from collections import Counter
from typing import NamedTuple

import numpy as np

import kvtier
from kvtier import LayerGroup, ModelSpec
from kvtier.client.connectors.pages import PageClient
from kvtier.wire.address import parse_address
from kvtier.wire.deadline import Deadline
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.security.credentials import find_credentials
from kvtier.wire.v1 import admin_pb2 as pb
from tests.device.models import BLOCK, Kv
from tests.device.rigs import HostRig, LateRig
from tests.memory import late_device
from tests.model.model import CHUNK
from tests.model.state import STATE
from tests.support import s3
from tests.support.kv import POISON
from tests.support.tls import NetworkDaemon
from tests.support.workers import ROOT

TENANTS = ("ann", "bob")
ROUTES = ("local", "bulk", "streams")
_SHARED = {"tokenizer": "words", "chunk_tokens": CHUNK}
_PAGED = {"block_tokens": BLOCK, "layout": "test"}
_GROUPS = (LayerGroup(1, 2, 64), LayerGroup(1, 1, 200, value_dim=200))
# Up to 1 KiB a token. All share histories but the fourth, which has its own tokenizer.
SPECS = (
    ModelSpec("dense", 2, 2, 128, "uint8", ranks=2, **_SHARED),
    ModelSpec("dense", 2, 2, 128, "uint8", ranks=2, rank=1, **_SHARED),
    ModelSpec("paged", 2, 2, 64, "uint8", groups=_GROUPS, **_SHARED | _PAGED),
    ModelSpec("other", 3, 1, 40, "uint8", tokenizer="letters", chunk_tokens=CHUNK),
    ModelSpec("hybrid", 1, 2, 64, "uint8", state=STATE, **_SHARED),
    ModelSpec("recurrent", 0, 0, 0, "uint8", state=STATE, **_SHARED),
)
PAGE_BYTES = 20_000
PAGE_SPEC = ModelSpec(
    *("keyed", 1, 1, 8, "uint8"),
    groups=(LayerGroup(1, 1, 8, block_bytes=PAGE_BYTES),),
    layout="test",
    block_tokens=CHUNK,
    chunk_tokens=CHUNK,
)


class Setup(NamedTuple):
    policy: str
    disk_size: str
    """`ROOMY` never fills, so that no KV is lost without a reason that the model knows."""
    has_s3: bool = False
    has_plans: bool = False
    gpu_memory: str = "512KiB"
    host_memory: str = "1MiB"
    write_delay: str = "20ms"
    compression: str = "off"
    bug: str | None = None


ROOMY = "256MiB"


def random_setup(rng):
    return Setup(
        policy=rng.choice(["learned", "learned", "lru", "threshold"]),
        disk_size=rng.choice([ROOMY, ROOMY, ROOMY, "3MiB", "3MiB", "0"]),
        has_s3=rng.random() < 0.4,
        has_plans=rng.random() < 0.5,
        gpu_memory=rng.choice(["0", "512KiB", "2MiB"]),
        host_memory=rng.choice(["1MiB", "1MiB", "1MiB", "4MiB", "0"]),
        write_delay=rng.choice(["0", "20ms", "1h"]),
        compression=rng.choice(["on", "off"]),
    )


def faulty_command(daemon, bug):
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from tests.model import faulty"
    code += f"; faulty.main({str(daemon.folder)!r}, {bug!r})"
    return [sys.executable, "-c", code, "serve"]


class Memory(Kv):
    """An engine's memory, with a model that can compute any part of it."""

    def head(self, tokens):
        """As `arg`, for a save of only so many tokens."""
        if not self.layers:
            return None
        if self.spec.layout:
            return kvtier.Paged(self.layers, self._tables, block_axis=1, tokens=tokens)
        return [layer[:, :, :tokens] for layer in self.layers]

    def prefill(self, start, end):
        """Later tokens may be loaded already, so it writes no others."""
        for layer, tensor in enumerate(self.layers):
            before, new = self.expected(layer, 0, start), self.expected(layer, start, end)
            assert ((tensor == before) | (before == POISON)).all(), f"wrong KV before {start}"
            np.copyto(tensor, new, where=new != POISON)


class World(contextlib.ExitStack):
    def __init__(self, setup, s3_endpoint):
        super().__init__()
        self.setup = setup
        self.is_roomy = setup.disk_size == ROOMY
        self.has_gaps = False
        """Whether some KV may be in S3 alone."""
        self.weights = Counter()
        """For each model, how often it was invalidated."""
        self.tokens = {name: secrets.token_urlsafe(24) for name in ("default", *TENANTS)}
        self.rigs = (HostRig(), LateRig(self.enter_context(late_device.installed())))
        self.proxy = self.enter_context(s3.FaultyProxy(s3_endpoint)) if setup.has_s3 else None
        self.daemon = daemon = NetworkDaemon({"token": self.tokens["default"]})
        self.callback(daemon.close)
        daemon.command = faulty_command(daemon, setup.bug)
        del daemon.settings["http"]
        daemon.start(**self._settings())
        self._channel = Channel(
            parse_address(daemon.unix), find_credentials(self.tokens["default"])
        )
        self.callback(self._channel.close)
        self._counters = Counter()

    def _settings(self):
        setup, tokens_file = self.setup, self.daemon.folder / "tokens"
        roles = {"default": "admin"} | dict.fromkeys(TENANTS, "trusted")
        tokens_file.write_text("".join(f"{t} {roles[t]} {self.tokens[t]}\n" for t in roles))
        tokens_file.chmod(0o600)
        names = ("policy", "disk_size", "gpu_memory", "host_memory", "write_delay")
        settings = {name: getattr(setup, name) for name in names}
        settings |= {"tokens_file": tokens_file, "disk_compression": setup.compression}
        if setup.has_s3:
            settings |= {"s3": s3.fresh_url(), "s3_endpoint": self.proxy.endpoint}
            settings |= {"s3_compression": setup.compression}
        if setup.has_plans:
            quotas = {"gpu": "256KiB", "host": "512KiB"} | (
                {} if self.is_roomy else {"disk": "1MiB"}
            )
            settings["plans"] = json.dumps({"small": {"quotas": quotas}})
            settings["tenants"] = json.dumps({"bob": {"plan": "small"}})
        return settings

    @property
    def tiers(self):
        setup = self.setup
        sizes = {"gpu": setup.gpu_memory, "host": setup.host_memory, "disk": setup.disk_size}
        return [name for name, size in sizes.items() if size != "0"] + ["s3"] * setup.has_s3

    def admin(self, request, response):
        return self._channel.call(request, response, Deadline.after(60))

    def status(self):
        return self.admin(pb.GetStatusRequest(), pb.Status)

    def keep_counters(self):
        """Call it before the daemon ends."""
        self._counters = self.counters()

    def counters(self):
        return self._counters + Counter(dict(self.status().counters))

    def salt(self, tenant, spec):
        """Differs wherever the KV must not be shared."""
        return zlib.crc32(f"{tenant} {spec} {self.weights[spec.name]}".encode())

    def memory(self, rng, tenant, spec, prompt, is_on_gpu, *, room=0):
        """Poisoned, on the CPU or on either GPU."""
        salt = self.salt(tenant, spec)
        marks = [*prompt.marks, *[0] * (room + -(len(prompt) + room) % spec.block_tokens)]
        mixed = [(mark + salt) * (2 * at + 1) * 0x9E3779B1 % 2**32 for at, mark in enumerate(marks)]
        if is_on_gpu:
            return Memory(self.rigs[1], spec, mixed, 0)
        return Memory(rng.choice(self.rigs), spec, mixed, rng.choice([0, 0, 1]))


class Workers:
    """A client for each tenant and transport, and their caches for the current weights."""

    def __init__(self, world):
        self._world = world
        self._caches = {}
        daemon = world.daemon
        self.clients = {
            (tenant, route): daemon.client(
                address=daemon.unix if route == "local" else daemon.tcp,
                token=world.tokens[tenant],
                transport="streams" if route == "streams" else "auto",
                timeout=60,
            )
            for tenant in TENANTS
            for route in ROUTES
        }

    def cache(self, tenant, spec, route="local"):
        key = tenant, spec, route, self._world.weights[spec.name]
        if key not in self._caches:
            client = self.clients[tenant, route]
            is_keyed = spec is PAGE_SPEC
            self._caches[key] = (
                PageClient(client, spec) if is_keyed else client.cache(spec, timeout=60)
            )
        return self._caches[key]
