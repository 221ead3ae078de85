"""What an operator may set about a policy."""

from dataclasses import dataclass, fields

from kvtier.core.errors import InvalidArgument


@dataclass(frozen=True, kw_only=True)
class PolicySettings:
    s3_dollars_per_put: float = 0.005 / 1000
    s3_dollars_per_get: float = 0.0004 / 1000
    s3_dollars_per_gb_month: float = 0.023
    dollars_per_hour: float = 3.0
    """What an hour of a worker's time is worth, to weigh S3's prices against."""
    min_idle_seconds: float = 5.0
    max_idle_seconds: float = 600.0
    """The bounds of the idle time-out."""

    keep_seconds: float = 60.0
    """This and the rest are the `threshold` policy's."""
    swap_seconds: float = 3600.0
    large_tokens: float = 8192
    cheap_seconds: float = 0.5

    def __post_init__(self) -> None:
        for field in fields(self):
            if not getattr(self, field.name) >= 0:
                raise InvalidArgument(
                    f"{field.name} must be 0 or more, not {getattr(self, field.name)}"
                )
        if not self.dollars_per_hour:
            raise InvalidArgument("dollars_per_hour must be more than 0")
        if self.min_idle_seconds > self.max_idle_seconds:
            raise InvalidArgument(
                f"min_idle_seconds ({self.min_idle_seconds}) must not be more than "
                f"max_idle_seconds ({self.max_idle_seconds})"
            )
