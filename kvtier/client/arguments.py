"""Checks a call's arguments on the calling thread, before anything is sent."""

import time
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, TypedDict

from kvtier.client.connection.binding import Binding
from kvtier.client.connection.prefill_reporter import MAX_TIMINGS
from kvtier.client.transfer.hybrid import HybridRestore
from kvtier.client.transfer.restore import Prefill, RestoreCall
from kvtier.client.transfer.save import SaveCall
from kvtier.core.errors import InvalidArgument
from kvtier.core.limits import (
    MAX_CHUNKS,
    MAX_TOKENS,
    check_count,
    check_metadata,
    check_name,
    check_number,
)
from kvtier.core.media import NO_MEDIA, PackedMedia
from kvtier.core.prompt import TOKEN_BYTES, Prompt
from kvtier.memory.media import repack_media
from kvtier.memory.tokens import pack_tokens
from kvtier.memory.views.paged import Paged
from kvtier.memory.views.snapshot import Snapshot
from kvtier.memory.views.view import View
from kvtier.wire.v1 import cache_pb2 as pb

Tokens = Any
"""Token ids: a sequence of ints, or a NumPy or torch array of them."""
Kv = Any
"""One (K, V) pair of tensors per layer, or a `kvtier.Paged`."""
State = Sequence[Any]
"""One tensor for each item of the spec's `state`."""
MediaList = Iterable[tuple[int, int, str | bytes]]
Prefills = Iterable[tuple[int, int, float]]
"""The `start`, `end` and seconds of each."""

# The year 5138 in seconds, and 1973 in milliseconds, which are thus refused.
_LATEST_UNIX_TIME = 1e11


class SaveOptions(TypedDict, total=False):
    """The keywords of every kind of save, which `Cache.save` describes."""

    snapshots: Mapping[int, State] | None
    media: MediaList | None
    metadata: bytes | None
    if_version: int | None
    replace: bool
    wait_for_s3: bool | None
    began_at: float | None
    output_tokens: int | None
    stop: str | None
    expected_return: float | None
    priority: float | None
    kv_ttl: float | None
    timeout: float | None


def check_session(session_id: object) -> str | None:
    return None if session_id is None else check_name("session id", session_id)


def check_prompt(
    tokens: Tokens, media: MediaList | None, earlier: PackedMedia = NO_MEDIA
) -> Prompt:
    """`earlier` are the media of the session's last save, which these may extend."""
    ids = pack_tokens(tokens)
    if media is None:
        return Prompt(ids)
    return Prompt(ids, repack_media(media, len(ids) // TOKEN_BYTES, earlier))


def check_optional_prompt(
    binding: Binding, session_id: str | None, tokens: Tokens | None, media: MediaList | None
) -> Prompt | None:
    if tokens is not None:
        return check_prompt(tokens, media, binding.link.prompts.media_of(session_id))
    if session_id is None:
        raise InvalidArgument("a session id of None needs tokens")
    if media is not None:
        raise InvalidArgument("media needs tokens; without them, the history's own media apply")
    return None


def check_prefills(prefills: Prefills) -> list[pb.Timing]:
    try:
        rows = [(start, end, seconds) for start, end, seconds in islice(prefills, MAX_TIMINGS + 1)]
    except (TypeError, ValueError):
        raise InvalidArgument("prefills must be a list of (start, end, seconds)") from None
    if len(rows) > MAX_TIMINGS:
        raise InvalidArgument(f"prefills has more than {MAX_TIMINGS} timings; report the latest")
    return [
        pb.Timing(
            start=(first := check_count("a start in prefills", start, 0, MAX_TOKENS - 1)),
            end=check_count("an end in prefills", end, first + 1, MAX_TOKENS),
            seconds=check_number("the seconds in prefills", seconds),
        )
        for start, end, seconds in rows
    ]


def _check_hints(options: SaveOptions) -> pb.Hints | None:
    hints = pb.Hints()
    if (output_tokens := options.get("output_tokens")) is not None:
        hints.output_tokens = check_count("output_tokens", output_tokens, 0, MAX_TOKENS)
    if (stop := options.get("stop")) is not None:
        hints.stop = check_name("stop", stop, may_be_empty=True)
    if (expected_return := options.get("expected_return")) is not None:
        hints.expected_return_seconds = check_number("expected_return", expected_return)
    if (priority := options.get("priority")) is not None:
        hints.priority = check_number("priority", priority, may_be_zero=False)
    if (kv_ttl := options.get("kv_ttl")) is not None:
        hints.kv_ttl_seconds = check_number("kv_ttl", kv_ttl, may_be_zero=False)
    return hints if hints.ListFields() else None


def _check_began_at(began_at: float | None) -> float | None:
    """Returns it on the monotonic clock. A clock that was set back makes it now."""
    if began_at is None:
        return None
    age_seconds = time.time() - check_number("began_at", began_at, high=_LATEST_UNIX_TIME)
    return time.monotonic() - max(0.0, age_seconds)


def _check_snapshots(binding: Binding, snapshots: object, tokens: int) -> dict[int, View]:
    if not isinstance(snapshots, Mapping):
        raise InvalidArgument(
            f"snapshots is a {type(snapshots).__name__}; expected a dict from a position to the "
            "state after so many tokens"
        )
    views, block = {}, binding.spec.block_tokens
    for key, tensors in snapshots.items():
        position = check_count("a snapshot's position", key, 1, tokens)
        if position % block:
            raise InvalidArgument(f"a snapshot is at {position}, inside a block of {block} tokens")
        if position > MAX_CHUNKS * binding.spec.chunk_tokens:
            raise InvalidArgument(
                f"a snapshot is at {position}, past the limit of {MAX_CHUNKS} chunks; "
                "raise chunk_tokens"
            )
        name = f"snapshots[{position}]"
        views[position] = binding.view(Snapshot(position, tensors), name, writable=False)
    return dict(sorted(views.items()))


def check_save(
    binding: Binding,
    session_id: str | None,
    tokens: Tokens,
    kv: Kv | None,
    options: SaveOptions,
) -> SaveCall:
    if unknown := options.keys() - SaveOptions.__optional_keys__:
        raise TypeError(f"a save got an unexpected keyword argument {min(unknown)!r}")
    deadline = binding.link.deadline(options.get("timeout"))
    metadata, if_version = options.get("metadata"), options.get("if_version")
    wait_for_s3 = options.get("wait_for_s3")
    if check_session(session_id) is None and (
        metadata is not None or if_version is not None or wait_for_s3
    ):
        raise InvalidArgument("metadata, if_version and wait_for_s3 need a session id")
    if session_id is None and options.get("kv_ttl") is not None:
        raise InvalidArgument("kv_ttl needs a session id")
    began_at = _check_began_at(options.get("began_at"))
    prompt = check_prompt(tokens, options.get("media"), binding.link.prompts.media_of(session_id))
    request = pb.SaveRequest(
        if_version=None if if_version is None else check_count("if_version", if_version),
        replace=bool(options.get("replace")),
        hints=_check_hints(options),
        metadata=None if metadata is None else check_metadata(metadata),
    )
    if wait_for_s3 is not None:
        request.needs_s3 = bool(wait_for_s3)
    view = None if kv is None else binding.view(kv, "kv", writable=False)
    kv_tokens = view.tokens if view else 0
    request.kv_start = kv._start if isinstance(kv, Paged) else 0
    # Nothing else tells a full block from one that lacks the KV of the last sampled token.
    if isinstance(kv, Paged) and kv._tokens is None:
        raise InvalidArgument(
            "kv is a kvtier.Paged without tokens=, so its last blocks may be unwritten; "
            "say how many tokens have KV, which the last sampled one has not"
        )
    if kv_tokens > len(prompt):
        raise InvalidArgument(
            f"kv holds {kv_tokens} tokens, but tokens has {len(prompt)}; "
            "pass only the KV of those tokens"
        )
    save = SaveCall(binding, session_id, prompt, view, kv_tokens, request, deadline, began_at)
    if (snapshots := options.get("snapshots")) is not None:
        save.snapshots = _check_snapshots(binding, snapshots, len(prompt))
    binding.outcomes.saving(prompt)
    return save


def check_restore(
    binding: Binding,
    session_id: str | None,
    into: Kv | None,
    state: State | None,
    tokens: Tokens | None,
    media: MediaList | None,
    prefill: Prefill | None,
    start: int,
    limit: int | None,
    timeout: float | None,
) -> RestoreCall:
    deadline = binding.link.deadline(timeout)
    prompt = check_optional_prompt(binding, check_session(session_id), tokens, media)
    if prefill is not None and not callable(prefill):
        raise InvalidArgument(f"prefill must be a function of (start, end), not {prefill!r}")
    if state is None and binding.state_spec is not None:
        raise InvalidArgument("the spec has recurrent state, so pass the tensors to fill as state=")
    state_view = None if state is None else binding.view(Snapshot(0, state), "state", writable=True)
    if state_view is not None and into is None and not binding.spec.layers:
        view, capacity_tokens = state_view, MAX_TOKENS
    else:
        view = binding.view(into, "into", writable=True)
        capacity_tokens = min(view.tokens, MAX_TOKENS)
    start = check_count(
        "start", start, 0, capacity_tokens if prompt is None else min(capacity_tokens, len(prompt))
    )
    if start % (block := binding.spec.block_tokens):
        raise InvalidArgument(f"start is {start}, which is inside a block of {block} tokens")
    if isinstance(into, Paged) and start < into._start:
        raise InvalidArgument(f"start is {start}, but into has no blocks before {into._start}")
    limit = capacity_tokens if limit is None else min(capacity_tokens, check_count("limit", limit))
    call = binding, session_id, prompt, view, start, limit, prefill, deadline
    return RestoreCall(*call) if state_view is None else HybridRestore(*call, state=state_view)
