"""The chunks that would hold a prompt, stored or not. A session remembers its history's keys."""

from itertools import count, repeat, takewhile

from kvtier.core.chunks import ChunkInfo
from kvtier.core.errors import InvalidArgument
from kvtier.core.limits import MAX_CHUNKS
from kvtier.core.namespace import Namespace
from kvtier.core.prompt import Prompt
from kvtier.history.session import Chain, Session
from kvtier.policy.index import PrefixIndex
from kvtier.transfer.base import Target


def check_chunk_count(namespace: Namespace, tokens: int) -> None:
    if tokens > MAX_CHUNKS * namespace.spec.chunk_tokens:
        raise InvalidArgument(
            f"{tokens} tokens make more than {MAX_CHUNKS} chunks, which is the limit; "
            "raise chunk_tokens"
        )


def common_tokens(target: Target) -> int:
    """How much of the prompt is its session's history."""
    return target.prompt.common(target.session.history.prompt) if target.session else 0


def history_keys(namespace: Namespace, session: Session, end: int, first: int = 0) -> list[bytes]:
    """The keys of the history's whole chunks before the token `end`, from number `first` on."""
    return known_keys(namespace, session, end)[first : end // namespace.spec.chunk_tokens]


def known_keys(namespace: Namespace, session: Session, end: int) -> list[bytes]:
    """The session's own list, which reaches at least as far. It is not to be changed."""
    keys = session.chunk_keys.setdefault(namespace.key, [])
    prompt, size = session.history.prompt, namespace.spec.chunk_tokens
    prompt.extend_keys(keys, namespace.key, size, min(end, len(prompt), MAX_CHUNKS * size))
    return keys


def prompt_keys(target: Target, common: int, end: int) -> list[bytes]:
    """The same for the prompt, given its `common_tokens`."""
    extend_keys(keys := list[bytes](), target, common, end)
    return keys


def extend_keys(keys: list[bytes], target: Target, common: int, end: int) -> None:
    """Make the leading keys of the prompt reach to `end`."""
    namespace, prompt, session = target
    if session is not None:
        keys += history_keys(namespace, session, min(common, end), len(keys))
    prompt.extend_keys(keys, namespace.key, namespace.spec.chunk_tokens, min(end, len(prompt)))


def indexed_keys(index: PrefixIndex, namespace: Namespace, prompt: Prompt) -> list[bytes]:
    """Of the prompt's leading whole chunks that the index has. It hashes little beyond them."""
    size, keys, wanted = namespace.spec.chunk_tokens, list[bytes](), 0
    while len(keys) == wanted and all(map(index.get, keys[-1:])):
        wanted = 2 * wanted + 1
        prompt.extend_keys(keys, namespace.key, size, min(len(prompt), wanted * size))
    return list(takewhile(index.get, keys))


def exact_key(namespace: Namespace, session: Session, end: int) -> bytes:
    """The key of the history's chunk that would end at `end`."""
    at, size = (end - 1) // namespace.spec.chunk_tokens, namespace.spec.chunk_tokens
    if end % size == 0 and at < len(keys := known_keys(namespace, session, end)):
        return keys[at]
    start = at * size
    parent = known_keys(namespace, session, start)[at - 1] if at else namespace.key
    return session.history.prompt.key(parent, start, end)


def fits(namespace: Namespace, session: Session, chain: Chain) -> bool:
    is_within = 0 < chain.tokens <= len(session.history.prompt)
    return is_within and chain.proof == exact_key(namespace, session, chain.tokens)


def proven_chain(namespace: Namespace, session: Session) -> Chain:
    """The session's chain if it fits the history, or else an empty one."""
    chain = session.chains.get(namespace.key, Chain())
    return chain if fits(namespace, session, chain) else Chain()


def chunk_info(namespace: Namespace, key: bytes, parent: bytes, at: int, tokens: int) -> ChunkInfo:
    start = at * namespace.spec.chunk_tokens
    return ChunkInfo(key, parent, namespace.key, start, tokens, namespace.size_bytes(tokens))


def whole_infos(
    namespace: Namespace, keys: list[bytes], first: int = 0, end: int | None = None
) -> list[ChunkInfo]:
    size = namespace.spec.chunk_tokens
    parents = keys[first - 1 : end] if first else [namespace.key, *keys[:end]]
    alike = repeat(size), repeat(namespace.size_bytes(size))
    starts = count(first * size, size)
    rows = zip(keys[first:end], parents, repeat(namespace.key), starts, *alike, strict=False)
    return list(map(tuple.__new__, repeat(ChunkInfo), rows))


def tail_info(namespace: Namespace, keys: list[bytes], chain: Chain) -> ChunkInfo:
    """The chunk that the chain ends in. `keys` are the history's."""
    at = max(chain.tokens - 1, 0) // namespace.spec.chunk_tokens
    parent = keys[at - 1] if 0 < at <= len(keys) else namespace.key
    return chunk_info(namespace, chain.tail, parent, at, chain.tail_tokens)


def whole_chunks(target: Target, end: int) -> list[ChunkInfo]:
    """The whole chunks that would hold the prompt up to `end`."""
    end += -end % target.namespace.spec.chunk_tokens
    return whole_infos(target.namespace, prompt_keys(target, common_tokens(target), end))


def own_chunks(target: Target) -> list[ChunkInfo]:
    """The chunks that the session has saved and the prompt can use."""
    namespace, _, session = target
    if session is None or not (chain := proven_chain(namespace, session)).tokens:
        return []
    keys = history_keys(namespace, session, chain.tokens - 1)
    infos = *whole_infos(namespace, keys), tail_info(namespace, keys, chain)
    common = common_tokens(target)
    return [info for info in infos if info.start < common]
