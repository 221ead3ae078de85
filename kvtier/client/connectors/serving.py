"""What a serving engine's connector needs of a cache, beyond the public API."""

from typing import Unpack

from kvtier.client.arguments import Kv, SaveOptions, Tokens, check_save
from kvtier.client.cache import Cache
from kvtier.client.results import Saved


def save_interim(
    cache: Cache, session_id: str | None, tokens: Tokens, kv: Kv, **options: Unpack[SaveOptions]
) -> Saved:
    """`save` for a request that is still running. Its next save is not taken for a return."""
    save = check_save(cache._binding, session_id, tokens, kv, options)
    save.options.is_interim = True
    return cache._save(save)


def is_retired(cache: Cache) -> bool:
    """Whether a call has found the cache's KV invalidated, so that it will never hit again."""
    return cache._binding.is_retired


def silence_retirement(cache: Cache) -> None:
    """For an engine that makes a new cache after an `invalidate`, so its user need not."""
    cache._binding.warns_when_retired = False
