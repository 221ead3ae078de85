"""A turn sends and stores only its new media."""

from unittest import mock

import pytest

from kvtier.client.connection.prompts import KnownPrompts
from kvtier.core.errors import Damaged, InvalidArgument
from kvtier.core.limits import MAX_MEDIA
from kvtier.core.prompt import Prompt
from kvtier.history import records
from kvtier.history.database import Delete, PutOwned
from kvtier.history.database.rows import delete_parts
from kvtier.history.database.writing import growth_of
from kvtier.history.session import Edit, SentPrompt
from kvtier.server.rpc.messages import decode_prompt
from kvtier.wire.messages import encode_media
from kvtier.wire.status import Stale
from kvtier.wire.v1 import cache_pb2 as pb
from kvtier.wire.v1.records_pb2 import AttachmentsRecord
from tests.history.rig import ids


def media(count, name=b"image"):
    return tuple((at, at + 1, name + b"%d" % at) for at in range(count))


def stored(rig):
    return records.read_session(rig.journal.database, "ann", "chat").history


def test_a_turn_sends_and_writes_what_is_new(run):
    async def test(rig):
        known, database = KnownPrompts(), rig.journal.database
        for count in (20_000, 20_001, 20_031, 20_032, 20_033):
            prompt = Prompt(ids(0, 30_000)[: 4 * count], media(count))
            message = known.encode("chat", prompt)
            edit = Edit(decode_prompt(message), "t", b"notes" * 10_000)
            with mock.patch.object(database, "apply", wraps=database.apply) as apply:
                saved = await rig.sessions.save("ann", "chat", edit, ())
            answer = pb.SaveResponse(lineage=saved.lineage, takes_base_media=True)
            known.learn("chat", answer, prompt)
            if count > 20_000:
                assert message.ByteSize() < 1000
                assert growth_of(*apply.call_args.args).size_bytes < 8000
            assert stored(rig).prompt == prompt

    run(test)


def test_a_daemon_that_would_ignore_the_base_gets_all_media_or_a_lineage_that_it_refuses():
    known, prompt = KnownPrompts(), Prompt(ids(0, 9), media(3))
    known.learn("chat", pb.SaveResponse(lineage=7), prompt)
    message = known.encode("chat", prompt)
    assert (message.base_tokens, message.base_media, len(message.media)) == (9, 0, 3)

    known.learn("chat", pb.SaveResponse(lineage=7, takes_base_media=True), prompt)
    assert known.encode("chat", prompt).base_media == 3
    message = known.encode("chat", Prompt(ids(1, 9), media(3)))
    assert (message.base_tokens, message.base_media, len(message.media)) == (0, 0, 3)


@pytest.mark.parametrize(
    ("base_tokens", "base_media", "more", "error", "text"),
    [
        (MAX_MEDIA, MAX_MEDIA + 1, (), Stale, "send all"),
        (4, 5, (), InvalidArgument, "media end"),
        (9, 5, ((4, 6, b"c"),), InvalidArgument, "overlap"),
        (MAX_MEDIA + 1, MAX_MEDIA, ((MAX_MEDIA, MAX_MEDIA + 1, b"c"),), InvalidArgument, "limit"),
    ],
)
def test_media_that_do_not_fit_their_base_are_refused(base_tokens, base_media, more, error, text):
    session = mock.Mock(lineage=7)
    session.history.prompt = Prompt(ids(0, MAX_MEDIA + 1), media(MAX_MEDIA))
    with pytest.raises(error, match=text):
        SentPrompt(b"", more, 7, base_tokens, base_media).check(session)
    with pytest.raises(Stale):
        SentPrompt(ids(0, 9), (), 8, 0, 1).check(session)


def test_media_that_are_cut_changed_or_lost_leave_the_right_rows(run):
    async def test(rig):
        versions = [media(200), media(128), media(130, b"other"), (), media(64), media(65)]
        for items in versions:
            history = await rig.save(ids(0, 200), media=items)
            assert stored(rig) == history
            assert len(rig.rows("attachments")) == 1 + -(-len(items) // 64)
        for version, items in enumerate(versions[:-1], 1):
            assert tuple((await rig.read(version)).prompt.media) == items
        last = rig.rows("attachments")[-1]
        await rig.journal.commit([Delete("attachments", last, last)])
        with pytest.raises(Damaged, match="media are missing"):
            stored(rig)

    run(test)


@pytest.mark.parametrize("change", [{"metadata": b"new"}, {"media": media(101)}, {"media": ()}])
def test_media_among_the_attachments_move_to_rows_at_their_first_change(run, change):
    async def test(rig):
        await rig.save(ids(0, 100), b"old", media(100))
        session = await rig.sessions.load("ann", "chat")
        row = AttachmentsRecord(media=encode_media(media(100)), metadata=b"old").SerializeToString()
        await rig.journal.commit(
            [
                delete_parts("attachments", session.digest, 0),
                PutOwned("attachments", session.key, row),
            ]
        )
        rig.open()
        for options in ({}, change, {"media": media(102)}):
            history = await rig.save(ids(0, 200), **{"media": media(100)} | options)
            assert stored(rig) == history

    run(test)
