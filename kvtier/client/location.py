"""What `Client.locate` returns."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Location:
    """A node of the fleet, as `Client.locate` ranks it."""

    address: str
    """The node's daemon, as `Client` takes it."""
    seconds: float
    """The predicted time until the KV of all of the history is ready there. 0 if there is none."""
    tokens: int
    """How many leading tokens have KV in that node's own tiers."""
