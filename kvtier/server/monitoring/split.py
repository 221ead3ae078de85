"""Where prompt tokens came from, by the counters that engines' outcomes move, or by their rates."""

from collections.abc import Mapping
from dataclasses import dataclass

from kvtier.core.units import format_duration
from kvtier.server.monitoring.keys import TIERS, labelled

SOURCES = ("engine", *TIERS, "connector", "computed")
_WORDS = {"engine": "engine's own cache", "connector": "another connector", "computed": "computed"}


@dataclass(frozen=True)
class Split:
    requests: float
    sources: Mapping[str, float]
    """Tokens, in the order of `SOURCES`. Those that have none are left out."""
    reasons: Mapping[str, float]
    """The computed ones, the commonest reason first."""
    saved_seconds: float
    """Of prefill, by kvtier's hits."""
    is_guessed: bool
    """Whether most of those seconds rest on a GPU's profile, since no prefill had been timed."""

    @classmethod
    def of(cls, counters: Mapping[str, float]) -> "Split":
        tokens, reasons = (labelled(counters, f"{kind}_tokens") for kind in ("prompt", "computed"))
        saved = labelled(counters, "prefill_saved_microseconds")
        return cls(
            counters.get("requests", 0),
            {source: tokens[source] for source in SOURCES if tokens.get(source)},
            {
                name: reasons[name]
                for name in sorted(reasons, key=lambda it: -reasons[it])
                if reasons[name]
            },
            sum(saved.values()) / 1e6,
            saved.get("guessed", 0) > saved.get("measured", 0),
        )

    @property
    def total(self) -> float:
        return sum(self.sources.values())

    @property
    def engine(self) -> float:
        return self.sources.get("engine", 0)

    @property
    def tiers(self) -> dict[str, float]:
        return {tier: self.sources[tier] for tier in TIERS if tier in self.sources}

    @property
    def kvtier(self) -> float:
        return sum(self.tiers.values())

    @property
    def connector(self) -> float:
        return self.sources.get("connector", 0)

    @property
    def computed(self) -> float:
        return self.sources.get("computed", 0)

    @property
    def saved_text(self) -> str:
        return format_duration(self.saved_seconds) + " (a guess)" * self.is_guessed

    def sentence(self) -> str:
        parts = [f"{self._share(self.engine)} from the engine's own cache"]
        by_tier = ", ".join(f"{tier} {self._share(count)}" for tier, count in self.tiers.items())
        parts.append(f"{self._share(self.kvtier)} from kvtier" + f" ({by_tier})" * bool(by_tier))
        if self.connector:
            parts.append(f"{self._share(self.connector)} from another connector")
        return (
            f"Of {self.total:,.0f} prompt tokens in {self.requests:,.0f} requests: "
            f"{', '.join(parts)}, and {self._share(self.computed)} computed. "
            f"Prefill saved by kvtier: {self.saved_text}."
        )

    def _share(self, tokens: float) -> str:
        return share(tokens, self.total)


def source_name(source: str) -> str:
    return _WORDS.get(source) or f"kvtier, {source}"


def share(part: float, whole: float) -> str:
    """Only nothing is 0%, and only all is 100%."""
    if not whole:
        return "-"
    text = f"{part / whole:.0%}"
    return "<1%" if text == "0%" and part else ">99%" if text == "100%" and part < whole else text
