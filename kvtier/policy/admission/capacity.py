"""What a model's workers can hold between them."""

import math
from collections.abc import Collection
from typing import NamedTuple


class WorkerCapacity(NamedTuple):
    """One worker's. A limit that it did not give is infinite."""

    slots: float = math.inf
    tokens: float = math.inf
    token_bytes: float = 0.0
    block_tokens: int = 1
    state_bytes: float = 0.0
    """What each request's recurrent state takes, whatever its length."""

    @property
    def state_tokens(self) -> int:
        """The same as tokens' worth. Without attention, the slots alone stand for the memory."""
        return math.ceil(min(self.state_bytes / self.token_bytes, 2**53)) if self.token_bytes else 0


class Capacity(NamedTuple):
    """KV is counted in tokens, since one model's workers may differ in dtype or sharding."""

    slots: float = math.inf
    tokens: float = math.inf
    largest_tokens: float = math.inf
    """The most that one request can hold, since it runs on one worker."""
    token_bytes: float = 0.0
    block_tokens: int = 1
    state_tokens: int = 0
    """What each holder takes beside its tokens."""

    @classmethod
    def of(cls, offers: Collection[WorkerCapacity]) -> "Capacity":
        if not offers:
            return cls(0, 0)
        tokens = sum(offer.tokens for offer in offers)
        weights = [offer.tokens if 0 < tokens < math.inf else 1.0 for offer in offers]
        weighted = sum(w * offer.token_bytes for w, offer in zip(weights, offers, strict=True))
        return cls(
            sum(offer.slots for offer in offers),
            tokens,
            max(offer.tokens - offer.state_tokens for offer in offers),
            weighted / sum(weights),
            max(offer.block_tokens for offer in offers),
            max(offer.state_tokens for offer in offers),
        )

    def rounded(self, tokens: int) -> int:
        return tokens + -tokens % self.block_tokens

    def share(self, slots: float, tokens: float) -> float:
        """Of whichever limit binds."""
        if not (self.slots and self.tokens):
            return math.inf if slots else 0.0
        return max(slots / self.slots, (tokens + slots * self.state_tokens) / self.tokens)
