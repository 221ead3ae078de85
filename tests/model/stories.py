"""What two daemons on one bucket promise of a session, with no versions, clocks or I/O.

A story is a few calls on one session. They draw from so few values that old ones come back. The
daemons may be stale, so the history is not known exactly. But the last acknowledged write stands
or is kept as a branch, and a deleted history never returns.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

X, Y, LONGER, SHORTER = (1, 2, 3), (1, 5), (1, 2, 3, 4), (1,)


class Call(NamedTuple):
    daemon: str
    kind: str
    """append, replace or if_version, which are saves; or delete, restore or history."""
    tokens: tuple = ()
    metadata: bytes | None = None
    waits: bool = False

    def __repr__(self):
        words = (self.daemon, self.kind, list(self.tokens), self.metadata, self.waits and "waits")
        return " ".join(str(word) for word in words if word)

    @property
    def is_save(self):
        return bool(self.tokens)


class Stored(NamedTuple):
    tokens: tuple
    metadata: bytes


def random_call(rng):
    daemon = rng.choice("AB")
    kind = rng.choice(["append", "replace"] * 3 + ["if_version", "delete", "restore", "history"])
    if kind in ("delete", "restore", "history"):
        return Call(daemon, kind)
    tokens, metadata = rng.choice([X, X, X, Y, Y, LONGER, SHORTER]), None
    # An append that is shorter than the history sets no metadata.
    if kind != "append" or tokens in (Y, LONGER):
        metadata = rng.choice([None, None, b"1", b"2"])
    return Call(daemon, kind, tokens, metadata, rng.random() < 0.4)


def undos():
    """A saves, B changes or deletes that, and A saves the same again."""
    for first, other in (
        (Call("A", "replace", X), Call("B", "replace", Y)),
        (Call("A", "replace", X), Call("B", "append", LONGER)),
        (Call("A", "replace", X, b"1"), Call("B", "replace", X, b"2")),
        (Call("A", "append", Y, b"1"), Call("B", "append", Y, b"2")),
        (Call("A", "replace", X), Call("B", "delete")),
    ):
        for before in (None, Call("A", "restore")):
            for waits in (False, True):
                start = [first._replace(waits=True), other._replace(waits=other.is_save)]
                yield [*start, before, first._replace(waits=waits)]


@dataclass
class Story:
    id: str
    calls: list
    """None sits a round out."""
    writes: list = field(default_factory=list)
    """Each save and delete with its outcome: done, refused, or unknown."""
    log: list = field(default_factory=list)
    faults: list = field(default_factory=list)

    def saves_since_delete(self, daemon=None):
        """Those that came after the last acknowledged delete, on that daemon or on any."""
        saves = []
        for call, outcome in self.writes:
            if call.is_save:
                saves.append(call)
            elif outcome == "done" and daemon in (None, call.daemon):
                saves = []
        return saves

    def judge_read(self, daemon, found):
        """Until they have settled, only the daemon that took a delete is sure to know of it."""
        if found is not None and not _is_made_of(found, self.saves_since_delete(daemon)):
            self.faults.append(f"a deleted history is back on {daemon}: {found}")

    def judge_end(self, heads, branches):
        """After all has reached the bucket and both daemons."""
        head, saves = heads[0], self.saves_since_delete()
        self.log.append(f"ends as {heads}, with the branches {branches}")
        if len(set(heads)) > 1:
            self.faults.append("the daemons disagree")
        kept = [*filter(None, [head]), *branches]
        if not all(_is_made_of(stored, saves) for stored in kept):
            self.faults.append("a deleted history is back")
        for at, (call, outcome) in enumerate(self.writes):
            later = [one for one, its in self.writes[at + 1 :] if its != "refused"]
            if call.is_save and outcome == "done" and not _is_kept(call, later, kept):
                self.faults.append(f"an acknowledged save is lost: {call}")


def _is_made_of(stored, saves):
    metadata = {b"", *(save.metadata for save in saves)}
    return stored.tokens in {save.tokens for save in saves} and stored.metadata in metadata


def _is_kept(save, later, kept):
    """A later write may take the place of only what it names."""
    if any(call.kind == "delete" for call in later):
        return True
    if all(call.kind == "append" for call in later):
        kept = [one for one in kept if one.tokens[: len(save.tokens)] == save.tokens]
        if save.kind != "append":
            longer = {call.tokens for call in later}
            kept = [one for one in kept if one.tokens in {save.tokens, *longer}]
    if save.metadata is not None and all(call.metadata is None for call in later):
        kept = [one for one in kept if one.metadata == save.metadata]
    return bool(kept)
