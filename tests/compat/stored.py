"""A data folder and a bucket, as an archive and as a place to run daemons.

`expected.json` in the archive says what they hold. It has token ids and digests of KV, and not
seeds, so that it depends on no code that may change.
"""

import contextlib
import hashlib
import json
import os
import shutil
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np

import kvtier
from kvtier.tiers.bucket import Bucket
from tests.support import s3
from tests.support.kv import POISON
from tests.support.tls import NetworkDaemon

FOLDER = Path(__file__).parent / "releases"
RELEASES = sorted(FOLDER.glob("*/"))
ARCHIVE = "stored.tar.xz"
URL = f"s3://{s3.BUCKET}/release"
TOKENS = {"default": "dummy-token-of-the-admin", "acme": "dummy-token-of-a-tenant"}


def make_spec(fields):
    groups = [kvtier.LayerGroup(**group) for group in fields.get("groups", ())]
    return kvtier.ModelSpec(**fields | {"groups": groups})


def empty_state(spec):
    return [np.full(one.shape, POISON, one.dtype) for one in spec.state]


def empty_kv(spec, tokens):
    """Poisoned tensors, and the same as a save or a restore takes them."""

    def tensor(*shape):
        return np.full((*shape[:-1], shape[-1] * dtype.itemsize), POISON, np.uint8).view(dtype)

    dtype = np.dtype({"bfloat16": "uint16", "float8_e4m3fn": "uint8"}.get(spec.dtype, spec.dtype))
    if spec.layout:
        blocks = tokens // spec.block_tokens
        shape = (blocks, 2, spec.block_tokens, spec.kv_heads, spec.head_dim)
        pools = [tensor(*shape) for _ in range(spec.layers)]
        return pools, kvtier.Paged(pools, list(range(blocks))[::-1], tokens=tokens)
    layers = [
        [tensor(group.kv_heads, tokens, dim) for dim in (group.head_dim, group.value_dim) if dim]
        for group in spec.groups or [kvtier.LayerGroup(spec.layers, spec.kv_heads, spec.head_dim)]
        for _ in range(group.layers)
    ]
    return [one for layer in layers for one in layer], layers


def digest(tensors):
    return hashlib.sha256(b"".join(tensor.tobytes() for tensor in tensors)).hexdigest()


def media_of(entry):
    return [(start, end, bytes.fromhex(name)) for start, end, name in entry["media"]]


def load(daemon, entry):
    """The result of restoring an entry's KV, and the tensors."""
    spec = make_spec(entry["spec"])
    tensors, into = empty_kv(spec, entry["kv_tokens"])
    prompt = {} if entry["id"] else {"tokens": entry["tokens"]}
    state = empty_state(spec)
    got = cache_of(daemon, entry).restore(entry["id"], into, state=state or None, **prompt)
    return got, tensors + state


def cache_of(daemon, entry):
    return daemon.cache(make_spec(entry["spec"]), token=TOKENS[entry["tenant"]])


class Site(contextlib.ExitStack):
    def __init__(self, folder, endpoint):
        super().__init__()
        self.folder, self.data_dir = folder, folder / "data"
        self._s3 = self.enter_context(contextlib.closing(s3.client(endpoint)))
        self.reach(endpoint)
        for name in self.objects():
            self._s3.delete_object(Bucket=s3.BUCKET, Key=f"release/{name}")

    def reach(self, endpoint):
        """A data folder knows its bucket by `s3` and `s3_endpoint`, so the port goes in neither."""
        self.enter_context(mock.patch.dict(os.environ, AWS_ENDPOINT_URL_S3=endpoint))
        self.bucket = self.enter_context(contextlib.closing(Bucket(URL)))
        assert self.bucket._client.s3.meta.endpoint_url == endpoint, "it would leave loopback"

    def daemon(self, *, has_folder, has_bucket, **settings):
        """Not started yet. Without the folder, it gets an empty one."""
        settings = {"tokens_file": self.folder / "tokens", "disk_size": "32MiB"} | settings
        if has_folder:
            settings["data_dir"] = self.data_dir
        if has_bucket:
            settings |= {"s3": URL, "s3_poll": "1h"}
        daemon = NetworkDaemon({"token": TOKENS["default"]}, **settings)
        self.callback(daemon.close)
        return daemon

    def objects(self):
        found = self._s3.list_objects_v2(Bucket=s3.BUCKET, Prefix="release/").get("Contents", [])
        return [item["Key"].removeprefix("release/") for item in found]

    def get(self, name):
        return self._s3.get_object(Bucket=s3.BUCKET, Key=f"release/{name}")["Body"].read()

    def put(self, name, data):
        self._s3.put_object(Bucket=s3.BUCKET, Key=f"release/{name}", Body=data)

    def pack(self, release, expected):
        (self.folder / "expected.json").write_text(json.dumps(expected))
        for name in self.objects():
            (path := self.folder / "bucket" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.get(name))
        with tarfile.open(release / ARCHIVE, "x:xz", preset=9) as archive:
            for path in sorted(filter(Path.is_file, self.folder.rglob("*"))):
                # A header made by hand has no owner and no time.
                header = tarfile.TarInfo(str(path.relative_to(self.folder)))
                header.size, header.mode = path.stat().st_size, 0o600
                with path.open("rb") as file:
                    archive.addfile(header, file)

    def unpack(self, release):
        with tarfile.open(release / ARCHIVE) as archive:
            for member in archive:
                file = archive.extractfile(member)
                if member.name.startswith("bucket/"):
                    self.put(member.name.removeprefix("bucket/"), file.read())
                    continue
                (path := self.folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as copy:
                    shutil.copyfileobj(file, copy)
                path.chmod(member.mode)
        self.expected = json.loads((self.folder / "expected.json").read_text())
