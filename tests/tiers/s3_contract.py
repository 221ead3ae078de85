"""What must hold on every S3 server. These classes need the `bucket` and `endpoint` fixtures."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from kvtier.core.errors import StartupError
from kvtier.tiers.base import TierFull
from kvtier.tiers.bucket import Bucket, ObjectMissing, PreconditionFailed
from kvtier.tiers.s3 import S3Tier, objects
from kvtier.tiers.s3.ledger import LEDGER
from kvtier.tiers.s3.uses import NOTES
from tests.tiers.contract import KIB, MIB, chunk, content, is_exact, is_lost, kv_bytes, read, write

SIZE = 10 * KIB
FOOTPRINT = SIZE + objects.HEADER_BYTES


def name_of(info):
    return objects.name(objects.place(info))


def chain(name, length, **options):
    infos = []
    for n in range(length):
        infos.append(chunk((name, n), SIZE, after=infos[-1] if infos else None, **options))
    return infos


class BucketContract:
    def test_a_sound_bucket_passes_the_check_and_keeps_nothing_of_it(self, bucket):
        assert bucket.check()
        assert list(bucket.list()) == []

    def test_a_wrong_bucket_is_named(self, endpoint):
        bucket = Bucket("s3://no-such-bucket/kv", endpoint)
        with closing(bucket), pytest.raises(StartupError, match=r"no-such-bucket.*does not exist"):
            bucket.check()

    def test_ranges(self, bucket):
        etag = bucket.put("a", [memoryview(b"0123"), memoryview(b"456789")])
        first, second = bytearray(b".."), bytearray(b"...")
        into = [memoryview(first), memoryview(second)]
        assert (bucket.get_into("a", into, 1), first + second) == ((5, etag), b"12345")
        assert (bucket.get_into("a", into, 7), first + second) == ((3, etag), b"78945")
        assert bucket.get_into("a", into, 11).size_bytes == 0
        assert bucket.get("a") == (b"0123456789", etag)

    def test_a_missing_object(self, bucket):
        assert not bucket.exists("a")
        with pytest.raises(ObjectMissing):
            bucket.get("a")

    def test_conditional_writes(self, bucket):
        first = bucket.put("a", b"1", if_absent=True)
        with pytest.raises(PreconditionFailed):
            bucket.put("a", b"2", if_absent=True)
        second = bucket.put("a", b"3", if_match=first)
        with pytest.raises(PreconditionFailed):
            bucket.put("a", b"4", if_match=first)
        with pytest.raises(PreconditionFailed):
            bucket.put("absent", b"5", if_match=first)
        assert bucket.get("a") == (b"3", second)
        assert bucket.breaker.last_failure == ""


class SharingContract:
    @pytest.fixture
    def daemon(self, bucket):
        """Makes the tier of one more daemon on the same bucket."""
        with ExitStack() as stack:
            yield lambda size_bytes=64 * MIB, **options: stack.enter_context(
                closing(S3Tier(bucket, size_bytes, **options))
            )

    def test_one_daemon_finds_reads_and_deletes_what_another_wrote(self, daemon):
        writer, reader, infos = daemon(), daemon(), chain("a", 3)
        write(writer, infos[0], infos[2])
        assert reader.find(infos) == [True, False, True]
        assert is_exact(reader, infos[2])
        reader.delete([infos[0].key])
        assert writer.find(infos) == [False, False, True]
        assert writer.collect(2.0, None, ()).forgotten == [infos[0].key]
        assert writer.used_bytes == FOOTPRINT

    def test_a_chunk_deleted_by_key_alone_goes_at_the_next_collection(self, daemon):
        writer, other, infos = daemon(), daemon(), chain("a", 2)
        write(writer, *infos)
        other.delete([infos[1].key])
        assert other.find(infos) == [True, False]
        other.collect(2.0, None, ())
        assert writer.find(infos) == [True, False]

    def test_a_compressed_chunk_is_smaller_and_any_daemon_reads_it(self, daemon):
        writer, data = daemon(compression="on"), kv_bytes(5 * MIB)
        info = chunk("a", len(data))
        writer.write([(info, [memoryview(data)])], 1.0)
        assert writer.used_bytes < 0.75 * len(data)
        assert read(daemon(compression="off", part_bytes=MIB), info, (MIB + 16 * KIB,)) == data

    @pytest.mark.parametrize(
        "damage",
        [
            lambda data, other: data[:-1] + bytes([data[-1] ^ 1]),
            lambda data, other: data[:9] + b"\x07" + data[10:],
            lambda data, other: data[:-1],
            lambda data, other: data[:20],
            lambda data, other: b"",
            lambda data, other: b"<html>" * 9000,
            lambda data, other: other,
        ],
        ids=["payload", "header", "short", "no header", "empty", "foreign", "another chunk"],
    )
    def test_a_bad_object_is_lost_and_can_be_rewritten(self, daemon, bucket, damage):
        tier, (info, other) = daemon(), chain("a", 2)
        write(tier, info, other)
        sound = [bucket.get(name_of(each))[0] for each in (info, other)]
        assert sound[0].endswith(content(info))
        bucket.put(name_of(info), damage(*sound))
        assert is_lost(tier, info)
        write(tier, info)
        assert is_exact(tier, info)

    def test_the_quota_takes_the_least_recently_used_and_tails_first(self, daemon):
        writer, user = daemon(), daemon()
        used, unused = chain("used", 4), chain("unused", 4)
        for n, info in enumerate(used + unused):
            write(writer, info, used_at=10.0 + n)
        user.find(used[-1:])
        user.touch([used[-1].key], 50.0)
        writer.close()
        user.close()
        collector = daemon(7 * FOOTPRINT)
        assert collector.collect(60.0, None, ())[:2] == (2, 2 * FOOTPRINT)
        assert collector.find(used + unused) == [True] * 6 + [False] * 2
        assert collector.used_bytes == 6 * FOOTPRINT

    def test_expired_and_retired_chunks_go_and_foreign_objects_stay(self, daemon, bucket):
        tier, old, touched = daemon(), chain("old", 2), chain("touched", 2)
        retired = chain("retired", 2, namespace=b"r" * 31 + b"\0")
        foreign = {objects.CHUNKS + "readme", name_of(old[0]).replace("/v1/", "/v2/")}
        for name in foreign:
            bucket.put(name, b"not ours")
        write(tier, *old, *touched, used_at=10.0)
        write(tier, *retired, used_at=99.0)
        tier.touch([touched[0].key], 95.0)
        tier.collect(100.0, 30.0, {retired[0].namespace})
        left = {item.key for item in bucket.list() if not item.key.startswith((NOTES, LEDGER))}
        assert left == {name_of(touched[0]), *foreign}
        assert daemon().collect(120.0, 30.0, ()).chunks == 0
        assert daemon().collect(130.0, 30.0, ()).chunks == 1
        assert {item.key for item in bucket.list()} == {*foreign, LEDGER}

    def test_daemons_that_collect_at_once_remove_no_more_than_one_would(self, daemon, bucket):
        infos = [chunk(n, SIZE) for n in range(20)]
        writer = daemon()
        for n, info in enumerate(infos):
            write(writer, info, used_at=100.0 - n)
        writer.close()
        tiers = [daemon(10 * FOOTPRINT + 100) for _ in range(3)]
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(lambda tier: tier.collect(101.0, None, ()), tiers))
        assert tiers[0].find(infos) == [True] * 9 + [False] * 11
        for tier in tiers:
            tier.collect(101.0, None, (), period_seconds=900)
        assert [tier.used_bytes for tier in tiers] == [9 * FOOTPRINT] * 3
        tiers[0].collect(101.0, 5.5, ())
        assert tiers[0].find(infos) == [True] * 5 + [False] * 15
        assert len(list(bucket.list(NOTES))) == 1

    def test_writes_stop_at_the_quota_until_a_collection(self, daemon, bucket):
        tier, large = daemon(5 * FOOTPRINT), chunk("large", 3 * SIZE)
        write(tier, *chain("a", 4))
        assert not tier.wants_collection
        with pytest.raises(TierFull):
            write(tier, large, used_at=2.0)
        assert tier.wants_collection
        tier.collect(3.0, None, ())
        assert not tier.wants_collection
        write(tier, large, used_at=2.0)
        held_bytes = sum(item.size_bytes for item in bucket.list(objects.CHUNKS))
        assert held_bytes == tier.used_bytes <= tier.capacity_bytes
