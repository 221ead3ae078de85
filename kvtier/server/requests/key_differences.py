"""Names what differs between the keys of two prompts that have the same token ids.

An engine hashes many things into one field of its spec. Its outcomes list them as key parts, and
where both sides' parts are known, the very one that differs is named.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kvtier.core.media import Media
from kvtier.core.prompt import Prompt
from kvtier.core.spec import ModelSpec, block_bytes, layer_groups
from kvtier.server.requests.entries import KeyPart
from kvtier.wire.v1.requests_pb2 import KeyDifference

_NAMES = {"name": "model", "revision": "weights"}
_FIELDS = ("revision", "salt", "adapter", "dtype", "lossy", "ranks", "rank", "chunk_tokens")
# Many other differences bring one of these with them.
_FOLLOWING_FIELDS = ("block_tokens", "layout")
# An engine names its weights by their tensors, as each rank holds them.
_CHANGE_WEIGHTS = ("dtype", "quantization", "ranks")
_SHOWN_CHARACTERS = 40


class Keyed(NamedTuple):
    spec: ModelSpec
    parts: Sequence[KeyPart] | None
    """None if no outcome has told them."""


def spec_differences(earlier: Keyed, now: Keyed) -> list[KeyDifference]:
    if earlier.spec.name != now.spec.name:
        return list(_of_field("name", earlier, now))
    found = [one for field in _FIELDS for one in _of_field(field, earlier, now)]
    if earlier.parts and now.parts:
        found += [one for one in _named("layout", earlier, now) if one.name == "engine version"]
    if now.parts and any(one.name in _CHANGE_WEIGHTS for one in found):
        found = [one for one in found if not one.name.startswith("weights")]
    for field in _FOLLOWING_FIELDS:
        found = found or list(_of_field(field, earlier, now))
    # An engine's shape follows from the rest, as does that of a rank's shard.
    is_implied = found and (now.parts or earlier.spec.ranks != now.spec.ranks)
    if not is_implied and layer_groups(earlier.spec) != layer_groups(now.spec):
        found.append(_difference("shape", _shape(earlier.spec), _shape(now.spec)))
    for field in (*_FIELDS, *_FOLLOWING_FIELDS):
        if not found and getattr(earlier.spec, field) != getattr(now.spec, field):
            found.append(KeyDifference(name=f"something else in {field}"))
    return found


def _of_field(field: str, earlier: Keyed, now: Keyed) -> Iterator[KeyDifference]:
    values = getattr(earlier.spec, field), getattr(now.spec, field)
    if values[0] == values[1]:
        return
    names = [part.name for part in now.parts or () if part.field == field]
    if names and earlier.parts:
        yield from _named(field, earlier, now)
    elif len(names) > 1:
        yield KeyDifference(name=" or ".join(names))
    else:
        yield _difference(names[0] if names else _NAMES.get(field, field), *values)


def _named(field: str, earlier: Keyed, now: Keyed) -> list[KeyDifference]:
    return _by_name(earlier.parts or (), now.parts or (), field)


def _by_name(earlier: Sequence[KeyPart], now: Sequence[KeyPart], field: str) -> list[KeyDifference]:
    theirs, ours = ({p.name: p.value for p in side if p.field == field} for side in (earlier, now))
    return [
        _difference(name, theirs.get(name, ""), ours.get(name, ""))
        for name in ours | theirs
        if theirs.get(name, "") != ours.get(name, "")
    ]


def leading_item(prompt: Prompt) -> Media | None:
    """An engine may put a request's salt and adapter into an item of media at the first token."""
    return prompt.media[0] if prompt.media and prompt.media[0].start == 0 else None


def media_differences(
    earlier: Prompt,
    now: Prompt,
    earlier_parts: Sequence[KeyPart] | None,
    parts: Sequence[KeyPart],
) -> list[KeyDifference]:
    """`earlier_parts` are those of a request with the same leading item, if one is known."""
    position = earlier.common(now)
    if position == 0 and (item := leading_item(earlier)) != leading_item(now):
        if item is not None and earlier_parts is None and item.end == 1:
            return [KeyDifference(name="salt or adapter")]
        if named := _by_name(earlier_parts or (), parts, "media"):
            return named
    number = earlier.media.common(now.media)
    items = (side.media[number] if number < len(side.media) else None for side in (earlier, now))
    shown = (_hash_text(item.hash) if item and item.start == position else "" for item in items)
    return [_difference(f"image or other media at token {position}", *shown)]


def _hash_text(name: bytes) -> str:
    return name.decode() if name.isascii() and name.decode().isprintable() else name.hex()


def _shape(spec: ModelSpec) -> str:
    return f"{spec.layers} layers, {block_bytes(spec)} bytes a block"


def _difference(name: str, earlier: object, now: object) -> KeyDifference:
    texts = [str(value) or "none" for value in (earlier, now)]
    short = [text[:_SHOWN_CHARACTERS] for text in texts]
    earlier, now = short if short[0] != short[1] else texts
    return KeyDifference(name=name, earlier=earlier, now=now)
