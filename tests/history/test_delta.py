"""A replaced history comes back exact, and takes about the room of what was lost."""

import random

import pytest

from kvtier.core.media import Media
from kvtier.core.prompt import Prompt
from kvtier.history import delta
from kvtier.history.session import History


def ids(seed, tokens):
    return random.Random(seed).randbytes(4 * tokens)


def history(*parts, media=(), metadata=b""):
    return History(1, "tokenizer", Prompt(b"".join(parts), media), metadata)


HEAD, LOST, REST, NEW = ids(0, 500), ids(1, 300), ids(2, 5000), ids(3, 200)


@pytest.mark.parametrize(
    ("old", "new", "lost_tokens"),
    [
        ((REST, ids(4, 3)), (REST, NEW), 3),
        ((HEAD, LOST, REST), (HEAD, REST, NEW), 300),
        ((HEAD, LOST, REST, ids(4, 3)), (HEAD, REST, NEW), 303),
        ((HEAD, ids(4, 2), LOST), (HEAD, ids(5, 1), LOST, NEW), 2),
        ((HEAD, REST), (NEW,), 5500),
    ],
    ids=["last tokens", "oldest turn", "both", "tokenised again", "all"],
)
def test_only_what_is_lost_is_stored(old, new, lost_tokens):
    metadata = ids(9, 10_000)
    old, new = history(*old, metadata=metadata), history(*new, metadata=metadata)
    record = delta.encode(old, new)
    assert 0 < record.ByteSize() - 4 * lost_tokens < 100
    assert delta.decode(record, new) == old


def test_any_edit_is_undone_with_any_extension_of_its_result():
    rng = random.Random(0)

    def tokens(count):
        # Few values make runs repeat, and match across the bounds of tokens.
        return bytes(rng.choices(range(rng.choice([1, 2, 256])), k=4 * count))

    def media():
        return tuple(Media(at, at + 1, rng.choice([b"a", b"b"])) for at in range(rng.randrange(3)))

    for _ in range(300):
        parts = [tokens(rng.choice([0, 1, 70, 300])) for _ in range(6)]
        old = history(*parts, media=media(), metadata=tokens(rng.choice([0, 100])))
        edited = rng.choices([*parts, tokens(90)], k=rng.randrange(7))
        new = history(*edited, media=media(), metadata=rng.choice([old.metadata, b"other"]))
        record = delta.encode(old, new)
        later = new._replace(prompt=Prompt(new.prompt.ids + tokens(9), new.prompt.media))
        assert delta.decode(record, later) == old
        assert delta.is_exact(record, old)


def test_the_wrong_successor_is_noticed():
    record = delta.encode(history(HEAD, LOST), history(HEAD))
    assert not delta.is_exact(record, delta.decode(record, history(REST)))
