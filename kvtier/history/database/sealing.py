"""The bytes of a row: a checksum on every one, and AES-GCM on those that a session owns."""

import itertools
import secrets
import struct
from typing import NamedTuple

import xxhash
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from kvtier.history.database.changes import PutOwned
from kvtier.history.database.keys import KeyFile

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


class Sealer:
    def __init__(self, keys: KeyFile) -> None:
        self._keys = keys
        self._nonces = itertools.count(secrets.randbits(8 * _NONCE_BYTES - 1))

    def seal(self, slot: int, key: bytes, put: PutOwned) -> bytes:
        name = b"" if put.part else put.session_key
        plain = _LENGTHS.pack(len(name), len(put.summary)) + name + put.summary + put.value
        nonce = next(self._nonces).to_bytes(_NONCE_BYTES, "little")
        sealed = AESGCM(self._keys.key(slot)).encrypt(nonce, plain, put.table.encode() + key)
        return with_checksum(key, _HEAD.pack(slot, nonce) + sealed)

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
