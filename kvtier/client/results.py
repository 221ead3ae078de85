"""What the client's calls return."""

from dataclasses import dataclass


class Saved(int):
    """The session's version after a save, as an int. It also says how much KV is stored."""

    stored: int
    """How many leading tokens are known to have stored KV. Fewer than given is no error."""

    def __new__(cls, version: int, stored: int = 0) -> "Saved":
        saved = super().__new__(cls, version)
        saved.stored = stored
        return saved

    @property
    def version(self) -> int:
        """The same number as a plain int. It is 0 for a bare prefix."""
        return int(self)


@dataclass(frozen=True)
class Restored:
    """What a restore has done."""

    ready: int
    """How many leading tokens now have valid KV: `start + loaded + recomputed`."""
    loaded: int
    """How many tokens came from kvtier."""
    recomputed: int
    """How many tokens `prefill` computed."""
    by_tier: dict[str, int]
    """The loaded tokens, by the tier that they came from."""
    version: int
    """The session's version, or 0 if it has no history or the daemon is down."""
    snapshot_at: tuple[int, ...] = ()
    """For a model with recurrent state: the positions past the hit that are worth a snapshot."""


@dataclass(frozen=True)
class RestorePlan:
    """What `Cache.plan` predicts. Times are in seconds, until all of the prompt is ready."""

    stored: int
    """How many leading tokens are stored, or lie before `start`."""
    prefix: int
    """How many of those an engine that takes only a prefix should load."""
    prefix_seconds: float
    """Loading `prefix`, and computing the rest."""
    load_seconds: float
    """Loading all that is stored, and computing the rest."""
    recompute_seconds: float
    """Computing all of it."""
    split_seconds: float
    """What `restore` does when it is given `prefill`."""
    snapshot_at: tuple[int, ...] = ()
    """As in `Restored`."""


@dataclass(frozen=True)
class SessionInfo:
    """A session's history, as `Cache.session` gives it."""

    version: int
    """It goes up with each change of the history."""
    tokenizer: str
    """The vocabulary that the history is written in."""
    tokens: list[int] | None
    """The token ids, or None if the history was written with another tokenizer."""
    media: list[tuple[int, int, bytes]]
    """The `(start, end, hash)` of each image or other input."""
    metadata: bytes
    """The bytes that were saved with it. They can be read under any tokenizer."""
