"""What the store promises, with no tiers, chunk keys or I/O.

Histories are known exactly. KV is known between two bounds: a floor, which a hit must reach, and a
ceiling, past which only KV that should be forgotten could serve.
"""

import zlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import kvtier

CHUNK, TAIL_BLOCK = 64, 16


def whole(tokens, unit=CHUNK):
    return tokens - tokens % unit


@dataclass(frozen=True)
class Prompt:
    tokens: tuple = ()
    media: tuple = ()

    def __len__(self):
        return len(self.tokens)

    def __repr__(self):
        return f"<{len(self)} tokens {zlib.crc32(str(self.tokens).encode()):x} {self.media}>"

    @cached_property
    def marks(self):
        """What decides the KV at each position: the token, or the image that lies there."""
        marks = list(self.tokens)
        for start, end, name in self.media:
            marks[start:end] = [zlib.crc32(b"%d %d %s" % (start, end, name))] * (end - start)
        return marks

    def common(self, other):
        pairs = enumerate(zip(self.marks, other.marks, strict=False))
        return next((at for at, (a, b) in pairs if a != b), min(len(self), len(other)))

    def cut(self, count):
        """An image that is cut short becomes another image."""
        kept = ((start, min(end, count), name) for start, end, name in self.media if start < count)
        return Prompt(self.tokens[:count], tuple(kept))


class Name(NamedTuple):
    tenant: str
    id: str | None
    """None is a bare prefix."""


class History(NamedTuple):
    version: int = 0
    tokenizer: str = ""
    prompt: Prompt = Prompt()
    metadata: bytes = b""


@dataclass(eq=False)
class Claim:
    """KV of this prompt may be stored. Each floor is a count of leading tokens that must be.

    With recurrent state a floor is the position of a snapshot, so it holds whole or not at all.
    """

    name: Name
    spec: kvtier.ModelSpec
    prompt: Prompt
    floor: int = 0
    floor_on_disk: int = 0
    floor_in_s3: int = 0
    is_outgrown: bool = False
    """A bare prefix's tail may have given way to a whole chunk, whose marks a restart loses."""

    def within(self, floor, tokens):
        return 0 if self.spec.state and floor > tokens else min(floor, tokens)

    def lower(self, tokens):
        self.floor = self.within(self.floor, tokens)
        self.lower_durable(tokens)

    def lower_durable(self, tokens):
        self.floor_on_disk = self.within(self.floor_on_disk, tokens)
        self.floor_in_s3 = self.within(self.floor_in_s3, tokens)

    def ownerless(self):
        return Claim(self.name._replace(id=None), self.spec, self.prompt)


@dataclass
class Model:
    histories: dict = field(default_factory=dict)
    claims: list = field(default_factory=list)
    undeleted: list = field(default_factory=list)
    """Claims that ended since the last flush. A kill may leave their KV behind."""
    snapshots: set = field(default_factory=set)
    """The tenant, spec and prefix of each that was ever saved for anyone to hit."""
    past: dict = field(default_factory=dict)
    """For each session, its earlier histories since it was last deleted, by version."""
    replaced: dict = field(default_factory=dict)
    """The versions among those that lost tokens. An admin must be able to recover them."""

    def history(self, name):
        return self.histories.get(name, History())

    def revised(self, name, new, *, if_version=None, replace=False):
        """The history after a save, or None for a conflict. `new.version` is the least to give."""
        old = self.history(name)
        if new.metadata is None:
            new = new._replace(metadata=old.metadata)
        if new[1:] == old[1:]:
            return old
        if if_version not in (None, old.version):
            return None
        if old.version and if_version is None and not replace:
            common = old.prompt.common(new.prompt)
            if new.tokenizer != old.tokenizer or common < min(len(old.prompt), len(new.prompt)):
                return None
            if len(new.prompt) < len(old.prompt):
                return old
        return new._replace(version=max(old.version + 1, new.version))

    def write(self, name, new):
        """Version 0 deletes the session."""
        old = self.history(name)
        kept = old.prompt.common(new.prompt) if old.tokenizer == new.tokenizer else 0
        for claim in self.claims_of(name):
            if kept < len(old.prompt):
                self.undeleted.append(claim.ownerless())
                claim.lower(whole(kept, claim.spec.block_tokens))
                claim.lower_durable(whole(kept))
            claim.prompt = new.prompt
        if not kept and old.prompt:
            self.drop(name)
        self.past.setdefault(name, {})[old.version] = old
        if kept < len(old.prompt):
            self.replaced.setdefault(name, set()).add(old.version)
        self.histories[name] = new
        if not new.version:
            for by_name in (self.histories, self.past, self.replaced):
                by_name.pop(name, None)

    def drop(self, name):
        self.undeleted += [claim.ownerless() for claim in self.claims_of(name)]
        self.claims = [claim for claim in self.claims if claim.name != name]

    def doubt(self, name):
        """A call on the session broke off, so its KV may be there or not, with an owner or not."""
        for claim in self.claims_of(name):
            claim.lower(0)
            self.claims.append(claim.ownerless())

    def claims_of(self, name):
        return [claim for claim in self.claims if claim.name == name]

    def claim(self, name, spec, prompt):
        """A save is about to store KV."""
        if name.id is not None:
            for claim in self.claims_of(name):
                if claim.spec == spec:
                    # The short last chunk is deleted before the one that replaces it is written.
                    claim.lower_durable(whole(claim.floor_on_disk))
                    claim.floor_in_s3 = whole(claim.floor_in_s3)
                    if spec.state:  # The new snapshots may thin out the old.
                        claim.lower(0)
                    self.undeleted.append(claim.ownerless())
                    return claim
            prompt = self.history(name).prompt
        else:
            self._outgrow(name, spec, prompt)
        self.claims.append(Claim(name, spec, prompt))
        return self.claims[-1]

    def _outgrow(self, name, spec, prompt):
        for claim in self.claims_of(name):
            common, start = claim.prompt.common(prompt), whole(claim.floor)
            if claim.spec != spec or common <= start:
                continue
            if spec.state and claim.floor > start:
                claim.lower(0)
            elif not spec.state:
                claim.is_outgrown |= len(prompt) >= start + CHUNK

    def restarted(self):
        for claim in self.claims:
            if claim.is_outgrown:
                claim.lower(whole(claim.floor))

    def floor(self, name, spec, prompt, *, is_own_only=False):
        """A session matches its own KV to the token, and anyone's in whole chunks.

        A prompt with no KV of its own also gets a bare prefix's tail, or its snapshot in mid-chunk.
        """
        floors = [0]
        gets_tails = not is_own_only and (name.id is None or not self.history(name).version)
        for claim in self._claims_in(name.tenant, spec):
            common = claim.within(claim.floor, claim.prompt.common(prompt))
            if claim.name == name and name.id is not None:
                floors.append(whole(common, spec.block_tokens))
            elif gets_tails and claim.name.id is None and common >= whole(claim.floor):
                floors.append(common if spec.state else whole(common, TAIL_BLOCK))
            elif name.id is None or not is_own_only:
                floors.append(claim.within(common, whole(common)))
        return max(floors)

    def ceiling(self, name, spec, prompt):
        """A chunk may stay for as long as anyone shares its first token."""
        commons = (claim.prompt.common(prompt) for claim in self._claims_in(name.tenant, spec))
        common = max(commons, default=0)
        return common if spec.state else min(len(prompt), whole(common + CHUNK - 1))

    def snapshots_left(self):
        """The most that may be stored once no session is left: those of bare prefixes."""
        return sum(
            self.ceiling(Name(tenant, None), spec, prefix) == len(prefix)
            for tenant, spec, prefix in self.snapshots
        )

    def _claims_in(self, tenant, spec):
        return (c for c in self.claims if (c.name.tenant, c.spec) == (tenant, spec))

    def invalidate(self, model):
        self.claims = [claim for claim in self.claims if claim.spec.name != model]
        self.undeleted = [claim for claim in self.undeleted if claim.spec.name != model]

    def lose_kv(self):
        """Any KV may be gone."""
        for claim in self.claims:
            claim.lower(0)

    def flushed(self, *, to_s3):
        self.undeleted = []
        for claim in self.claims:
            claim.floor_on_disk = claim.floor
            claim.floor_in_s3 = claim.floor if to_s3 else claim.floor_in_s3

    def killed(self):
        """Which session ends where is a hint, and the latest hints are lost."""
        self.claims += self.undeleted
        self.undeleted = []
        for claim in self.claims:
            claim.floor = max(claim.floor_on_disk, claim.floor_in_s3)

    def lost_disk(self):
        for claim in self.claims:
            claim.floor, claim.floor_on_disk = claim.floor_in_s3, 0
