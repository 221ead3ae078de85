"""Reads the fleet's secret from the bucket, at the start and now and then."""

import time
from dataclasses import dataclass

from kvtier.core.errors import Error
from kvtier.remote.fleet.directory import Directory
from kvtier.remote.fleet.secret import agree_on_secret
from kvtier.remote.s3.calls import BucketCalls

# Removing the secret from the bucket gives the whole fleet a new one within this time.
_SECRET_SECONDS = 60.0


@dataclass
class SecretRefresher:
    calls: BucketCalls
    directory: Directory
    _due_at: float = 0.0

    def start_if_due(self) -> None:
        if time.monotonic() >= self._due_at:
            self._due_at = time.monotonic() + _SECRET_SECONDS
            self.calls.start(self.read())

    async def read(self) -> None:
        try:
            self.directory.secret = await self.calls.run(agree_on_secret, self.calls.bucket)
        except Error as error:
            if self.directory.secret is None:
                self.directory.why_unused = f"the fleet's secret has yet to be read: {error}"
                self._due_at = 0.0
            raise
        self._due_at = time.monotonic() + _SECRET_SECONDS
