"""How a request ends, other than with its engine's answer."""

import math

import kvtier


class Refusal(Exception):
    def __init__(
        self, status: int, code: str, message: str, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.retry_after = None if retry_after is None else max(1, math.ceil(retry_after))

    @classmethod
    def of(cls, error: kvtier.Error) -> "Refusal":
        if isinstance(error, kvtier.Overloaded):
            return cls(429, "overloaded", str(error), error.retry_after)
        if isinstance(error, kvtier.PermissionDenied):
            return cls(403, "permission_denied", str(error))
        if isinstance(error, kvtier.InvalidArgument):
            return invalid(str(error))
        # The message would show a caller the daemons' addresses.
        return cls(503, "storage_unavailable", "the service's storage does not answer", 1)

    @property
    def body(self) -> dict[str, object]:
        """In a form that both OpenAI's and Anthropic's clients read."""
        error: dict[str, object] = {"message": str(self), "type": self.code, "code": self.code}
        if self.retry_after is not None:
            error["retry_after"] = self.retry_after
        return {"type": "error", "error": error}


def invalid(message: str) -> Refusal:
    return Refusal(400, "invalid_request", message)


class EngineLost(Exception):
    """An engine has died or gone silent, or its connection has broken."""


class CallerLeft(Exception):
    """The caller has hung up, or has stopped reading."""
