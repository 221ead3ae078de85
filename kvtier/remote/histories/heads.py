"""Histories in the bucket: a small head per session, which names immutable parts. Calls block."""

import contextlib
import hashlib
import secrets
from collections.abc import Iterator, Sequence
from itertools import islice, takewhile

from google.protobuf.message import DecodeError

from kvtier.core.errors import Damaged, InvalidArgument
from kvtier.core.limits import (
    MAX_MEDIA,
    MAX_MESSAGE_BYTES,
    MAX_TOKENS,
    check_count,
    check_name,
    check_number,
)
from kvtier.core.owners import user_in
from kvtier.core.prompt import TOKEN_BYTES, Prompt
from kvtier.history.expiry import Name
from kvtier.history.records import to_backup
from kvtier.history.session import History, Session, session_digest
from kvtier.memory.media import pack_media
from kvtier.tiers.bucket import Bucket, BucketError, Listed, ObjectMissing, sealed
from kvtier.tiers.bucket.sweep import Slice
from kvtier.wire.messages import decode_media, encode_media
from kvtier.wire.v1.backup_pb2 import StoredHistory
from kvtier.wire.v1.records_pb2 import AttachmentsRecord, HeadRecord, PartRecord

SESSIONS = "sessions/"
_BRANCHES = "branches/"
_INLINE_BYTES = 1024 * TOKEN_BYTES
_MAX_PARTS = 64
_MAX_SECONDS = 1e12
# No tombstone is larger, and every other head is.
_TOMBSTONE_BYTES = 64


def folder(tenant: str, session_id: str) -> str:
    return _folder(session_digest(tenant, session_id))


def _folder(digest: bytes) -> str:
    return f"{SESSIONS}{digest.hex()}/"


def _is_live_head(item: Listed) -> bool:
    return item.key.endswith("/head") and item.size_bytes > _TOMBSTONE_BYTES


def is_branch_name(name: str) -> bool:
    return _BRANCHES in name


def _holds_history(item: Listed) -> bool:
    return _is_live_head(item) or is_branch_name(item.key)


def cut_parts(history: History) -> Iterator[bytes]:
    """The attachments, and then the ids in aligned powers of two, longest first.

    So a head names few parts, and most appends change only the last, which lies inside the head.
    """
    media = encode_media(history.prompt.media)
    yield AttachmentsRecord(media=media, metadata=history.metadata).SerializeToString()
    ids, at = history.prompt.ids, 0
    while left := len(ids) - at:
        size = 1 << left.bit_length() - 1 if left >= _INLINE_BYTES else left
        yield ids[at : at + size]
        at += size


def join_parts(parts: Sequence[bytes]) -> tuple[Prompt, bytes]:
    """The prompt and the metadata. Raises `InvalidArgument`."""
    ids = b"".join(parts[1:])
    try:
        attachments = AttachmentsRecord.FromString(parts[0])
    except DecodeError:
        raise InvalidArgument("a history's attachments are malformed") from None
    if len(ids) % TOKEN_BYTES:
        raise InvalidArgument("a history ends inside a token")
    media = pack_media(decode_media(attachments.media[: MAX_MEDIA + 1]), len(ids) // TOKEN_BYTES)
    return Prompt(ids, media), attachments.metadata


def _check(head: HeadRecord, name: str) -> None:
    """A checksum shows that a head is as it was written, and not that its writer was sound."""
    is_named = bool(head.id) or not head.deleted
    if is_named and name != folder(head.tenant, head.id) + "head":
        raise InvalidArgument("it is another session's")
    for field, value in (*head.ListFields(), *head.stamps.ListFields()):
        if isinstance(value, float):
            check_number(field.name, value, high=_MAX_SECONDS)
    if not head.deleted:
        check_count("version", head.version, 1)
        check_count("tokens", head.tokens, 0, MAX_TOKENS)
        check_count("the number of parts", len(head.parts), 1, _MAX_PARTS)
        check_name("tokenizer", head.tokenizer)


class Heads:
    def __init__(self, bucket: Bucket) -> None:
        self.bucket = bucket

    def read(self, tenant: str, session_id: str) -> tuple[HeadRecord | None, str]:
        return self.read_digest(session_digest(tenant, session_id))

    def read_digest(self, digest: bytes) -> tuple[HeadRecord | None, str]:
        return self.read_object(_folder(digest) + "head")

    def read_object(self, name: str) -> tuple[HeadRecord | None, str]:
        head, etag = sealed.read(self.bucket, name, HeadRecord)
        try:
            if head is not None:
                _check(head, name)
        except InvalidArgument as error:
            message = f"{self.bucket.url}{name} is damaged ({error})"
            raise sealed.DamagedObject(message, etag) from None
        return head, etag

    def history(self, head: HeadRecord, offered: Sequence[bytes] = ()) -> History:
        """Raises `Damaged`, also if the head has been replaced and its parts removed since.

        A part that is among those `offered` is not read from the bucket.
        """
        known = {hashlib.sha256(data).digest(): data for data in offered}
        attached, ids = self._part(head, head.parts[0], known), []
        left_bytes = head.tokens * TOKEN_BYTES
        for part in head.parts[1:]:
            ids.append(self._part(head, part, known))
            if (left_bytes := left_bytes - len(ids[-1])) < 0:
                break
        if left_bytes:
            raise self._damaged(head)
        try:
            return History(head.version, head.tokenizer, *join_parts([attached, *ids]))
        except InvalidArgument:
            raise self._damaged(head) from None

    def _damaged(self, head: HeadRecord) -> Damaged:
        return Damaged(f"the history of session {head.id!r} in {self.bucket.url} is damaged")

    def _part(self, head: HeadRecord, part: PartRecord, known: dict[bytes, bytes]) -> bytes:
        if part.sha256 in known:
            return known[part.sha256]
        data = part.inline
        if part.name:
            with contextlib.suppress(ObjectMissing):
                name = folder(head.tenant, head.id) + part.name
                data, _ = self.bucket.get(name, MAX_MESSAGE_BYTES)
        if hashlib.sha256(data).digest() != part.sha256:
            raise self._damaged(head)
        return data

    def write(
        self, head: HeadRecord, history: History, etag: str, stored: Sequence[PartRecord]
    ) -> str:
        """Give `head` its parts, and put it in place of the one with this ETag and these parts.

        Raises `PreconditionFailed` if that is no longer the head.
        """
        root = folder(head.tenant, head.id)
        names = {part.sha256: part.name for part in stored}
        for data in cut_parts(history):
            digest = hashlib.sha256(data).digest()
            if len(data) < _INLINE_BYTES:
                head.parts.add(sha256=digest, inline=data)
                continue
            if not names.get(digest):
                # No later head can arrive at a name that one has dropped, so removing it is safe.
                unique = hashlib.sha256(digest + f"{head.writer} {etag}".encode()).hexdigest()
                names[digest] = f"{head.life:016x}/{unique[:32]}"
                self.bucket.put(root + names[digest], data)
            head.parts.add(sha256=digest, name=names[digest])
        etag = sealed.replace(self.bucket, root + "head", head, etag)
        dropped = {part.name for part in stored} - {part.name for part in head.parts} - {""}
        with contextlib.suppress(BucketError):  # They go with the session at the latest.
            self.bucket.delete([root + name for name in dropped])
        return etag

    def write_tombstone(
        self,
        digest: bytes,
        head: HeadRecord | None,
        etag: str,
        deleted_at: float,
        is_expiry: bool,
        is_awaited: bool = False,
    ) -> str:
        """Put a tombstone in place of the head with this ETag, and remove what came before it.

        While the delete's caller waits, that is all that the bucket has, whatever its stamps.
        """
        root = _folder(digest)
        # These parts are for heads that build on an older one than the tombstone, and so must fail.
        names = [item.key.removeprefix(root) for item in self.bucket.list(root)]
        # The random life gives each tombstone an ETag of its own.
        tombstone = HeadRecord(
            life=secrets.randbits(63), deleted=True, changed_at=deleted_at, is_expiry=is_expiry
        )
        is_repeat = head is not None and head.deleted and head.changed_at == deleted_at
        tombstone.is_awaited = is_awaited or bool(is_repeat and head and head.is_awaited)
        # An expiry spares the copies that are in use, and an earlier life's are not among those.
        if is_expiry and head and (head.deleted or head.deleted_at < head.created_at):
            tombstone.deleted_at = head.deleted_at
        etag = sealed.replace(self.bucket, root + "head", tombstone, etag, version=2)
        last_branch = _branch_name(deleted_at) + "~"
        later = (name for name in names if name.startswith(_BRANCHES) and name > last_branch)
        kept = {"head", *(() if is_awaited else later)}
        self.bucket.delete([root + name for name in names if name not in kept])
        return etag

    def remove_parts(self, digest: bytes, life: int) -> None:
        """Those of a life that has ended."""
        items = self.bucket.list(f"{_folder(digest)}{life:016x}/")
        self.bucket.delete([item.key for item in items])

    def remove_branches(self, digest: bytes, used_before: float) -> None:
        root = _folder(digest)
        last = root + _branch_name(used_before) + "~"
        items = self.bucket.list(root + _BRANCHES)
        self.bucket.delete([item.key for item in items if item.key <= last])

    def keep_branch(self, branch: StoredHistory) -> None:
        digest = hashlib.sha256(branch.SerializeToString()).hexdigest()[:16]
        name = f"{folder(branch.tenant, branch.id)}{_branch_name(branch.used_at)}-{digest}"
        self.bucket.put(name, sealed.seal(name, branch))

    def branch_names(self, tenant: str, session_id: str) -> list[str]:
        return [item.key for item in self.bucket.list(folder(tenant, session_id) + _BRANCHES)]

    def names(self, after: str, count: int) -> list[str]:
        """The names of the next heads and branches, of all sessions."""
        items = self.bucket.list(SESSIONS, after)
        keys = (item.key for item in items if _holds_history(item))
        return list(islice(keys, count))

    def written_before(self, unix_time: float, part: Slice, count: int) -> tuple[list[str], str]:
        """Those that old among the slice's first `count` objects, and the last, if more follow."""
        inside = takewhile(
            lambda item: item.key < part.before, self.bucket.list(SESSIONS, part.after)
        )
        items = list(islice(inside, count))
        old = [item.key for item in items if _holds_history(item) and item.modified_at < unix_time]
        return old, items[-1].key if len(items) == count else ""

    def owner(self, name: str, user: str = "") -> Name | None:
        """The session that one of those names belongs to, unless deleted or another user's."""
        if is_branch_name(name):
            branch, _ = sealed.read(self.bucket, name, StoredHistory)
            is_wanted = branch and user in ("", user_in(branch.metadata))
            return (branch.tenant, branch.id) if branch and is_wanted else None
        head, _ = self.read_object(name)
        if head is None or head.deleted:
            return None
        if user:
            attached = AttachmentsRecord.FromString(self._part(head, head.parts[0], {}))
            if user_in(attached.metadata) != user:
                return None
        return head.tenant, head.id

    def backup(self, name: str) -> StoredHistory | None:
        """The history under one of those names, unless it has been deleted."""
        if is_branch_name(name):
            return sealed.read(self.bucket, name, StoredHistory)[0]
        for is_last_try in (False, False, True):
            head, _ = self.read_object(name)
            try:
                return None if head is None or head.deleted else backup_of(head, self.history(head))
            except Damaged:
                if is_last_try:
                    raise
        return None


def backup_of(head: HeadRecord, history: History, *, is_branch: bool = False) -> StoredHistory:
    session = Session(head.tenant, head.id, history)
    session.created_at, session.used_at = head.created_at, head.changed_at
    return to_backup(session, is_branch=is_branch)


def _branch_name(unix_time: float) -> str:
    return f"{_BRANCHES}{int(unix_time * 1e6):020d}"
