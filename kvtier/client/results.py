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
        """0 for a bare prefix."""
        return int(self)


@dataclass(frozen=True)
class Restored:
    ready: int
    """How many leading tokens now have valid KV: `start + loaded + recomputed`."""
    loaded: int
    recomputed: int
    by_tier: dict[str, int]
    """The loaded tokens, by the tier that they came from."""
    version: int
    """The session's version, or 0 if it has no history or the daemon is down."""
    snapshot_at: tuple[int, ...] = ()
    """For a model with recurrent state: the positions past the hit that are worth a snapshot."""


@dataclass(frozen=True)
class RestorePlan:
    """Times are predictions, until all of the prompt is ready."""

    stored: int
    """How many leading tokens are stored, or lie before `start`."""
    prefix: int
    """How many of those an engine that takes only a prefix should load."""
    prefix_seconds: float
    load_seconds: float
    """Loading all that is stored, and computing the rest."""
    recompute_seconds: float
    split_seconds: float
    """What `restore` does when it is given `prefill`."""
    snapshot_at: tuple[int, ...] = ()
    """As in `Restored`."""


@dataclass(frozen=True)
class SessionInfo:
    version: int
    tokenizer: str
    tokens: list[int] | None
    """None if the history was written with another tokenizer."""
    media: list[tuple[int, int, bytes]]
    metadata: bytes
