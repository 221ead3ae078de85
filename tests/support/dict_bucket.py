"""A bucket in a dict, for tests of many daemons or objects, where HTTP would take all the time."""

import threading
import time
from collections import Counter
from types import SimpleNamespace

from xxhash import xxh3_64_hexdigest

from kvtier.tiers.bucket import Fetched, Listed, ObjectMissing, PreconditionFailed
from kvtier.tiers.buffers import scatter, total_bytes, window


class DictBucket(dict):
    url = identity = "s3://bucket/"
    problem = ""

    def __init__(self):
        self.calls = Counter()
        """By method, and as `listed`, the objects that listings have given."""
        self.ahead_seconds = 0.0
        """A test moves this to let time pass."""
        self.clock = SimpleNamespace(
            now=lambda: time.time() + self.ahead_seconds,
            ahead_seconds=lambda: 0.0,
            assume=lambda _: None,
        )
        self.modified_at = {}
        self._lock = threading.Lock()

    def put(self, key, data, *, if_absent=False, if_match=None):
        data = data if isinstance(data, bytes) else b"".join(data)
        with self._lock:
            self.calls["put"] += 1
            etag = xxh3_64_hexdigest(self[key]) if key in self else None
            if (if_absent and etag) or if_match not in (None, etag):
                raise PreconditionFailed(key, "PreconditionFailed", 412)
            self[key], self.modified_at[key] = data, self.clock.now()
        return xxh3_64_hexdigest(data)

    def exists(self, key):
        return key in self

    def get(self, key, max_bytes=None):
        self.calls["get"] += 1
        if (data := super().get(key)) is None:
            raise ObjectMissing(key, "NoSuchKey")
        return data, xxh3_64_hexdigest(data)

    def get_into(self, key, into, start=0):
        data, etag = self.get(key)
        data = data[start : start + total_bytes(into)]
        scatter(memoryview(data), window(into, 0, len(data)))
        return Fetched(len(data), etag)

    def list(self, prefix="", after=""):
        with self._lock:
            self.calls["list"] += 1
            found = [
                pair for pair in self.items() if pair[0].startswith(prefix) and pair[0] > after
            ]
        for key, data in sorted(found):
            self.calls["listed"] += 1
            yield Listed(key, len(data), self.modified_at.get(key, 1.0), "etag")

    def delete(self, keys):
        with self._lock:
            self.calls["delete"] += 1
            for key in keys:
                self.pop(key, None)

    def check(self):
        return True

    def close(self):
        pass
