"""Objects in a bucket. A dict stands in for it, since HTTP would take nearly all of the time."""

import contextlib
import hashlib

import numpy as np
from xxhash import xxh3_64_digest

from kvtier.core.chunks import ChunkInfo
from kvtier.core.errors import Damaged
from kvtier.core.limits import check_name
from kvtier.core.media import Media, check_media
from kvtier.core.prompt import TOKEN_BYTES, Prompt
from kvtier.history.session import History
from kvtier.remote.histories.heads import Heads, folder
from kvtier.tiers.base import ChunkLost, TierError
from kvtier.tiers.bucket import sealed
from kvtier.tiers.s3 import S3Tier, objects, uses
from kvtier.tiers.s3.ledger import LEDGER
from kvtier.wire.v1.ledger_pb2 import LedgerRecord
from kvtier.wire.v1.records_pb2 import HeadRecord
from tests.fuzz.dice import target
from tests.fuzz.messages import bend
from tests.support.dict_bucket import DictBucket


@target(400, "lost", "resealed and lost", "resealed and read")
def s3_chunk(dice):
    """A damaged object is a lost chunk. With its checksum made right, it reaches the decoder."""
    raw, bucket = dice.noise(dice.between(1, 3000), dice.pick(2, 256)), DictBucket()
    info = ChunkInfo(b"k" * 32, b"p" * 32, b"n" * 32, 256, 7, len(raw))
    tier = S3Tier(bucket, 2**20, compression="on", part_bytes=dice.pick(2**20, 2**20, 1000))
    with contextlib.closing(tier):
        tier.write([(info, [raw.data])], 1.0)
        name = objects.name(objects.place(info))
        data, is_resealed = dice.damage(bucket[name]), dice.one_in(2)
        if is_resealed:
            body = data[objects.HEADER_BYTES :]
            data = objects.header(info, dice.below(3), [memoryview(body)]) + body
        bucket[name], into = data, np.zeros(len(raw), np.uint8)
        try:
            tier.read(info, [into.data[low:high] for low, high in dice.cuts(len(raw))])
        except ChunkLost:
            return "resealed and lost" if is_resealed else "lost"
    assert is_resealed or np.array_equal(into, raw)
    return "resealed and read" if is_resealed else "read"


@target(200, "kept", "removed")
def s3_listing(dice):
    """Whatever the notes of use and the names say, a collection spares what is not kvtier's."""
    bucket = DictBucket()
    with contextlib.closing(S3Tier(bucket, 2**20)) as tier:
        info = ChunkInfo(b"k" * 32, b"n" * 32, b"n" * 32, 0, 1, 1)
        name = objects.name(objects.place(info))
        bucket[name] = bucket[dice.damage(name.encode()).decode("latin-1")] = b"chunk"
        at = dice.pick(2.0, -1.0, 1e308, np.inf, np.nan)
        note = np.array([(int.from_bytes(info.key[:8], "little"), at)] * 2, uses.USE).tobytes()
        note = dice.pick(note, dice.damage(note))
        bucket[uses.NOTES + "note"] = note + dice.pick(xxh3_64_digest(note), b"")
        others = {key for key in bucket if not (objects.parse_name(key) or uses.NOTES in key)}
        tier.collect(100.0, dice.pick(None, 5.0), ())
        assert others <= bucket.keys()
        assert tier.used_bytes == sum(len(bucket[k]) for k in bucket if objects.parse_name(k))
    return "kept" if name in bucket else "removed"


@target(50, "kept")
def s3_ledger(dice):
    """Whatever the ledger says, the next listings make it true again, and uploads go on."""
    bucket, data = DictBucket(), [memoryview(b"x" * 100)]
    infos = [
        ChunkInfo(bytes([n]) * 32, b"p" * 32, bytes([n % 2]) * 32, n, 1, 100) for n in range(9)
    ]
    with contextlib.closing(S3Tier(bucket, 2**20, compression="off", range_chunks=4)) as tier:
        for info in infos[1:]:
            tier.write([(info, data)], 1.0)
        tier.collect(2.0, None, ())
        record, _ = sealed.read(bucket, LEDGER, LedgerRecord)
        for _ in dice.some(3, 1):
            bend(dice, dice.pick(record.grants[7], *record.ranges, record.ranges.add()))
            del record.ranges[len(record.ranges) - (not dice.one_in(8)) :]
        whole = sealed.seal(LEDGER, record)
        bucket[LEDGER] = dice.damage(whole) if dice.one_in(8) else whole
        try:
            for bucket.ahead_seconds in (0.0, 2 * 86400.0, 3 * 86400.0):
                tier.collect(2.0, None, ())
        except TierError as error:
            assert "upgrade kvtier" in str(error)
            return "newer"
        tier.write([(infos[0], data)], 1.0)
        sizes = [item.size_bytes for item in bucket.list(objects.CHUNKS)]
        assert tier.used_bytes == sum(sizes)
    return "kept" if len(sizes) == len(infos) else "removed"


@target(600, "damaged", "newer", "read")
def s3_history(dice):
    """Damage is told. A head whose checksums are right gives a history that a save could make."""
    ids = dice.noise(TOKEN_BYTES * dice.pick(3, 1024, 3100)).tobytes()
    history = History(3, "words", Prompt(ids, (Media(0, 2, b"cat"),)), b"notes")
    head = HeadRecord(tenant="t", id="s", version=3, tokenizer="words", tokens=len(history.prompt))
    heads, name = Heads(bucket := DictBucket()), folder("t", "s") + "head"
    heads.write(head, history, "", [])
    if is_resealed := dice.one_in(2):
        part = dice.pick(*head.parts)
        if part.inline and dice.one_in(2):
            part.inline = dice.damage(part.inline)
            part.sha256 = hashlib.sha256(part.inline).digest()
        else:
            bend(dice, head)
        bucket[name] = sealed.seal(name, head)
    else:
        victim = dice.pick(name, *bucket)
        bucket[victim] = dice.damage(bucket[victim])
    try:
        head, _ = heads.read("t", "s")
        if head.deleted:
            return "deleted"
        found = heads.history(head)
    except Damaged:
        return "damaged"
    except sealed.TooNew:
        return "newer"
    assert is_resealed or found == history
    assert (head.tenant, head.id) == ("t", "s") and 0 < found.version < 2**63
    assert len(found.prompt.ids) == head.tokens * TOKEN_BYTES
    assert check_media(found.prompt.media, head.tokens) == found.prompt.media
    check_name("tokenizer", found.tokenizer)
    return "read"
