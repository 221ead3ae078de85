"""How far a session could be restored, by what the index knows. For operators and routers."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import NamedTuple

from kvtier.core.snapshots import weights_of
from kvtier.policy.index import Chunk, PrefixIndex
from kvtier.policy.placement import PlacementIndex
from kvtier.transfer.base import Piece, Target
from kvtier.transfer.matching import stored_prefix
from kvtier.transfer.snapshots import candidates

_ALL_TIERS = -1


class Reach(NamedTuple):
    tokens: int
    bytes_by_tier: Counter[str]
    """What a restore would read, each chunk from the fastest tier that has it."""
    attended: int
    """No snapshot past this position can be used, for want of attention KV."""


def by_model(targets: Iterable[Target]) -> list[list[Target]]:
    """The parts of a model with recurrent state together, state first. Any other stands alone."""
    found: defaultdict[tuple[str, ...], list[Target]] = defaultdict(list)
    for target in targets:
        found[weights_of(target.namespace.spec)].append(target)
    models = []
    for parts in found.values():
        parts.sort(key=lambda part: not part.namespace.is_state)
        models += [parts] if parts[0].namespace.is_state else [[part] for part in parts]
    return models


def position(snapshot: Chunk) -> int:
    return snapshot.info.start + snapshot.info.tokens


def stored_snapshots(index: PrefixIndex, target: Target) -> list[Chunk]:
    """All that the prompt could use, in order."""
    infos = candidates(target, 0, len(target.prompt))
    return index.stored_among(info.key for info in infos)[::-1]


def reach(placement: PlacementIndex, parts: Sequence[Target], tiers: int = _ALL_TIERS) -> Reach:
    """Of one of `by_model`, from the tiers that have these bits."""
    attended, pieces = len(parts[0].prompt), list[Piece]()
    states: list[dict[int, Chunk]] = []
    for part in parts:
        if part.namespace.is_state:
            snapshots = stored_snapshots(placement.index, part)
            states.append({position(one): one for one in snapshots if one.tiers & tiers})
            continue
        held = [*takewhile(lambda one: one.tiers & tiers, stored_prefix(placement.index, part))]
        pieces += held
        # An engine that pauses in mid-block keeps that block in the snapshot.
        spare = part.namespace.spec.block_tokens - 1 if states else 0
        attended = min(attended, (held[-1].end if held else 0) + spare)
    tokens = attended
    if states:
        common = set(states[0]).intersection(*states)
        tokens = max((at for at in common if at <= attended), default=0)
        pieces += [Piece((state[tokens],), 0, tokens) for state in states if tokens]
    sizes = Counter[str]()
    for piece in pieces:
        if piece.first < tokens and (tier := placement.fastest(piece.chunks[0])):
            share = (min(piece.end, tokens) - piece.first) / (piece.end - piece.first)
            sizes[tier.name] += round(piece.size_bytes * share)
    return Reach(tokens, sizes, attended)
