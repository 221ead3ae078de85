"""Writes a session database as the first release did, and sees what a folder's bytes give away."""

import hashlib

import lmdb
import xxhash

from kvtier.history.session import Session
from kvtier.wire.v1.records_pb2 import AttachmentsRecord, SessionRecord

TABLES = ("sessions", "tokens", "attachments", "namespaces", "epochs", "deletions", "state")
_SEGMENT_BYTES = 1016 * 4


def rows_of(name, history, tenant="default"):
    session, ids = Session(tenant, name), history.prompt.ids
    record = SessionRecord(
        tenant=tenant,
        id=name,
        version=history.version,
        tokenizer=history.tokenizer,
        tokens=len(history.prompt),
        size_bytes=session.size_bytes(history),
    )
    attached = AttachmentsRecord(metadata=history.metadata)
    yield "sessions", session.key, record.SerializeToString()
    yield "attachments", session.key, attached.SerializeToString()
    for number, at in enumerate(range(0, len(ids), _SEGMENT_BYTES)):
        key = hashlib.sha256(session.key).digest()[:20] + number.to_bytes(4, "big")
        yield "tokens", key, ids[at : at + _SEGMENT_BYTES]


def write(folder, rows, deleted=(), damaged=()):
    """The `deleted` rows are left in free pages, and the `damaged` ones fail their checksums."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with lmdb.open(str(folder), max_dbs=32, map_size=2**30, lib_version=0) as env:
        tables = {table: env.open_db(table.encode()) for table in TABLES}
        with env.begin(write=True) as transaction:
            transaction.put(b"format", b"1")
            for row in (*rows, *deleted):
                table, key, value = row
                checksum = xxhash.xxh3_64_digest(value, seed=xxhash.xxh3_64_intdigest(key))
                checksum = bytes(8) if row in damaged else checksum
                transaction.put(key, checksum + value, db=tables[table])
        with env.begin(write=True) as transaction:
            for table, key, _ in deleted:
                transaction.delete(key, db=tables[table])
    with (folder / "data.mdb").open("ab") as file:
        file.write(bytes(2**16))


def found_in(folder, *needles):
    """Those that some file under the folder holds."""
    contents = [file.read_bytes() for file in folder.rglob("*") if file.is_file()]
    return [needle for needle in needles if any(needle in data for data in contents)]
