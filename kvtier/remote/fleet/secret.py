"""The fleet's secret, kept in the bucket. Who can read that can read all KV anyway.

So nodes need no credentials for each other, and the directory need not be trusted: it can't forge
a member, and it sees neither session ids nor chunks' keys.
"""

import base64
import hashlib
import hmac
import secrets

from kvtier.core.errors import Unavailable
from kvtier.tiers.bucket import Bucket, PreconditionFailed, sealed
from kvtier.wire.v1.nodes_pb2 import FleetRecord

MAC_BYTES = 32
_OBJECT = "fleet"
_SECRET_BYTES = 32
_NAME_BYTES = 12
_ROUNDS = 4


class Secret:
    def __init__(self, data: bytes) -> None:
        self._data = data
        self.fleet = self.mac(b"fleet", b"").hex()[:8]
        """Keeps the fleets of different buckets apart in one directory."""

    def mac(self, purpose: bytes, message: bytes) -> bytes:
        return hashlib.blake2b(
            message, digest_size=MAC_BYTES, key=self._data, person=purpose
        ).digest()

    def name(self, key: bytes) -> str:
        """What the directory knows a session or a chunk by."""
        return base64.urlsafe_b64encode(self.mac(b"name", key)[:_NAME_BYTES]).decode()

    def sign(self, data: bytes) -> bytes:
        return self.mac(b"member", data) + data

    def verify(self, signed: bytes) -> bytes | None:
        data = signed[MAC_BYTES:]
        return data if hmac.compare_digest(signed, self.sign(data)) else None


def agree_on_secret(bucket: Bucket) -> Secret:
    """The bucket's, which gets a new one if it has none. Blocks."""
    for _ in range(_ROUNDS):
        try:
            record, etag = sealed.read(bucket, _OBJECT, FleetRecord)
        except sealed.DamagedObject as error:
            record, etag = None, error.etag
        if record is not None and len(record.secret) == _SECRET_BYTES:
            return Secret(record.secret)
        offered = secrets.token_bytes(_SECRET_BYTES)
        try:
            sealed.replace(bucket, _OBJECT, FleetRecord(secret=offered), etag)
        except PreconditionFailed:
            continue
        return Secret(offered)
    raise Unavailable(f"other daemons keep writing {bucket.url}{_OBJECT}")
