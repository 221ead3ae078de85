"""The bytes of a row: a checksum on every one, and AES-GCM on those that a session owns."""

import itertools
import secrets
import struct
from collections.abc import Iterator
from typing import NamedTuple

import xxhash
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kvtier.history.database.changes import digest_of
from kvtier.history.database.keys import Keys

_CHECKSUM_BYTES = 8
_NONCE_BYTES = 12
_HEAD = struct.Struct(f"<I{_NONCE_BYTES}s")
_LENGTHS = struct.Struct("<HI")


class Opened(NamedTuple):
    slot: int
    session_key: bytes
    """Empty in a row that has a part."""
    summary: bytes
    value: bytes


def _checksum(key: bytes, value: bytes) -> bytes:
    return xxhash.xxh3_64_digest(value, seed=xxhash.xxh3_64_intdigest(key))


def with_checksum(key: bytes, value: bytes) -> bytes:
    return _checksum(key, value) + value


def checked(key: bytes, row: bytes) -> bytes | None:
    value = row[_CHECKSUM_BYTES:]
    return value if row[:_CHECKSUM_BYTES] == _checksum(key, value) else None


def slot_of(key: bytes, row: bytes) -> int | None:
    """The checksum vouches for it even where the slot's key is damaged."""
    sealed = checked(key, row)
    return None if sealed is None else _HEAD.unpack_from(sealed)[0]


class Owner:
    """Seals one session's rows. It holds the session's key, so it must not outlast a commit."""

    def __init__(self, slot: int, cipher: AESGCM, name: bytes, nonces: Iterator[int]) -> None:
        self.slot = slot
        self._cipher = cipher
        self._name = name
        self._digest = digest_of(name)
        self._nonces = nonces

    def seal(
        self, table: str, part: bytes, value: bytes, summary: bytes = b""
    ) -> tuple[bytes, bytes]:
        """The row's key, and its bytes."""
        key, name = self._digest + part, b"" if part else self._name
        plain = _LENGTHS.pack(len(name), len(summary)) + name + summary + value
        nonce = next(self._nonces).to_bytes(_NONCE_BYTES, "little")
        sealed = self._cipher.encrypt(nonce, plain, table.encode() + key)
        return key, with_checksum(key, _HEAD.pack(self.slot, nonce) + sealed)


class Sealer:
    def __init__(self, keys: Keys) -> None:
        self._keys = keys
        self._nonces = itertools.count(secrets.randbits(8 * _NONCE_BYTES - 1))

    def owner(self, slot: int, session_key: bytes) -> Owner:
        return Owner(slot, AESGCM(self._keys.key(slot)), session_key, self._nonces)

    def open(self, table: str, key: bytes, row: bytes) -> Opened | None:
        """None if the row or its key is damaged."""
        if (sealed := checked(key, row)) is None:
            return None
        slot, nonce = _HEAD.unpack_from(sealed)
        try:
            cipher = AESGCM(self._keys.key(slot))
            plain = cipher.decrypt(nonce, sealed[_HEAD.size :], table.encode() + key)
        except InvalidTag:
            return None
        name_bytes, summary_bytes = _LENGTHS.unpack_from(plain)
        middle = _LENGTHS.size + name_bytes
        end = middle + summary_bytes
        return Opened(slot, plain[_LENGTHS.size : middle], plain[middle:end], plain[end:])
