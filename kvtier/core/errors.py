"""The errors that callers see."""


class Error(Exception):
    """The base of every kvtier error. Raised as itself for a stored history that is damaged."""


class InvalidArgument(Error, ValueError):
    """An argument is wrong. The message names it, and nothing was stored."""


class SessionNotFound(Error, LookupError):
    """No history is stored under this session id, or it was deleted after a save's `began_at`."""


class Conflict(Error):
    """The call disagrees with the stored history: in its tokens, version or tokenizer."""


class Unavailable(Error):
    """The daemon, or the storage behind it, did not answer in time. A retry is safe."""


class Overloaded(Error):
    """A quota or a queue is full, or the gate is closed. Try again after `retry_after` seconds."""

    retry_after: float

    def __init__(self, message: str, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class OverPlan(Overloaded):
    """The tenant is beyond its plan's rate, or else its concurrency, however idle the service."""

    def __init__(self, message: str, retry_after: float = 1.0, is_rate: bool = False) -> None:
        super().__init__(message, retry_after)
        self.is_rate = is_rate


class PermissionDenied(Error):
    """The token is missing or unknown, or its role may not do this."""


class Damaged(Error):
    """What the daemon has stored does not read back."""


class StartupError(Error):
    """The daemon can't start. The message says what the operator must change."""
