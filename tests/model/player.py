"""A worker's calls, each made on the daemon and on the model."""

import contextlib
import hashlib
import random
from collections import Counter

import numpy as np
import pytest

import kvtier
from kvtier.client.connectors.pages import PageKeys, Spans
from kvtier.wire.v1 import admin_pb2 as pb
from tests.model.model import CHUNK, TAIL_BLOCK, History, Model, Name, Prompt, whole
from tests.model.state import State, positions
from tests.model.world import PAGE_BYTES, PAGE_SPEC, ROUTES, SPECS, TENANTS, Workers
from tests.support.daemon import wait_until
from tests.support.kv import POISON

_LONGEST = 10 * CHUNK


class Player:
    """Owns a few sessions. With two token ids to choose from, all players share prefixes."""

    def __init__(self, world, seed, *, is_alone):
        self.world, self.rng, self.is_alone = world, random.Random(seed), is_alone
        self.model, self.workers = Model(), Workers(world)
        # The tenants use the same ids.
        self.names = [Name(tenant, f"{seed}-{n}") for n in range(4) for tenant in TENANTS]
        self.fault = None
        self.is_on_gpu = False
        self.route = None
        """The transport of the latest `cache`."""
        self.open_leases = 0
        self.seen = Counter()
        self.log = []

    def calls(self):
        """Each comes as often as it should be made."""
        calls = [self.save] * 10 + [self.restore] * 8 + [self.save_bare, self.ask] * 2
        return [*calls, self.turn, self.drop, self.delete, self.pages, self.pages]

    def step(self, call):
        name = self.rng.choice(self.names)
        spec, history = self.spec_for(name), self.model.history(name)
        self.log.append(f"{call.__name__} {name} {spec.name}/{spec.rank}, with {history}")
        self.seen[call.__name__] += 1
        if not self.world.is_roomy:
            self.model.lose_kv()
        try:
            call(name, spec)
        except kvtier.Error as error:
            self.log.append(f"  {error!r}")
            if not self.fault or not self.fault.excuses(call.__name__, history, error):
                raise
            self.seen["refused"] += 1
        self.check_history(name)

    def meanwhile(self):
        """Make other calls, while a lease is open."""
        if not self.open_leases and not self.fault and self.rng.random() < 0.5:
            self.open_leases += 1
            for call in self.rng.choices(self.calls(), k=2):
                self.step(call)
            self.open_leases -= 1
            return True
        return False

    def spec_for(self, name):
        """Mostly one that the session has KV for."""
        used = [claim.spec for claim in self.model.claims_of(name)]
        return self.rng.choice([*SPECS[:3], *SPECS, *used * 6])

    def cache(self, name, spec):
        self.route = route = "local" if self.is_on_gpu else self.rng.choice(["local", *ROUTES])
        self.log.append(f"  by {route}")
        self.seen[route] += 1
        return self.workers.cache(name.tenant, spec, route)

    def prompt(self, name):
        """The history or another session's; perhaps cut, and then continued."""
        rng = self.rng
        source = self.model.history(rng.choice([name] * 4 + self.names[:3])).prompt
        kept = len(source)
        if kept > _LONGEST - CHUNK or rng.random() < 0.35:
            kept = rng.randint(0, kept)
            kept = rng.choice([kept, whole(kept)])
        more = rng.choice([0, 1, -kept % CHUNK, *(rng.randint(1, 6 * CHUNK) for _ in range(3))])
        more = min(more, _LONGEST - kept)
        tokens, media = source.cut(kept).tokens, source.cut(kept).media
        if more > 1 and rng.random() < 0.2:
            start = rng.randrange(kept, kept + more - 1)
            media += ((start, rng.randint(start + 1, kept + more), rng.choice([b"cat", b"dog"])),)
        ids = rng.choice([[7] * more, rng.choices([7, 8], k=more)])
        return Prompt(tokens + tuple(ids), media)

    def memory(self, name, spec, prompt, **options):
        return self.world.memory(self.rng, name.tenant, spec, prompt, self.is_on_gpu, **options)

    def read(self, name):
        """The daemon's history of the session."""
        try:
            for spec in (SPECS[0], SPECS[3]):
                found = self.workers.cache(name.tenant, spec).session(name.id)
                if found.tokens is not None:
                    prompt = Prompt(tuple(found.tokens), tuple(found.media))
                    return History(found.version, found.tokenizer, prompt, found.metadata)
        except kvtier.Error as error:
            is_unknown = self.fault and self.fault.excuses("read", History(), error)
            if not is_unknown and not isinstance(error, kvtier.SessionNotFound):
                raise
        return History()

    def check_history(self, name):
        found, expected = self.read(name), self.model.history(name)
        assert found == expected, f"{name} is {found}, not {expected}"

    @contextlib.contextmanager
    def writing(self, name, new):
        """A call that fails leaves the old history or the new one."""
        try:
            yield
        except kvtier.Error:
            self.model.doubt(name)
            if self.read(name) == new:
                self.model.write(name, new)
            raise
        self.model.write(name, new)

    def floor(self, name, spec, prompt):
        if self.fault and self.fault.hides_kv:
            return 0
        # In S3, a session is searched for only as far as its own KV is known to reach.
        return self.model.floor(name, spec, prompt, is_own_only=self.world.has_gaps)

    def check_hit(self, name, spec, prompt, tokens, floor=None):
        floor = self.floor(name, spec, prompt) if floor is None else floor
        ceiling = self.model.ceiling(name, spec, prompt) if self.is_alone else len(prompt)
        assert floor <= tokens, f"a hit of {tokens} tokens of {prompt}, where {floor} are owed"
        assert tokens <= ceiling, f"a hit of {tokens} tokens of {prompt}, past the {ceiling} kept"
        self.seen["owed"] += floor

    def lookup(self, name, spec, prompt):
        def look():
            if spec is PAGE_SPEC:
                found = cache.find(spec, self._page_keys(prompt), 60)
                return [*found, False].index(False) * CHUNK
            return cache.lookup(prompt.tokens, session_id=name.id, media=prompt.media)

        cache = self.workers.cache(name.tenant, spec)
        if self.world.has_gaps:
            # A lookup gives a busy bucket only a second.
            with contextlib.suppress(AssertionError):
                wait_until(lambda: look() >= self.floor(name, spec, prompt))
        self.check_hit(name, spec, prompt, tokens := look())
        return tokens

    def must_store(self, name, size_bytes):
        """Whether a save has to find room for all of its KV, of which there is at most so much."""
        setup = self.world.setup
        if self.fault:
            return False
        if self.world.is_roomy:
            return True
        # Bob's quota is assured him, and leaves Ann as little as half of the smallest host tier.
        fits = not setup.has_plans or (name.tenant == "ann" and size_bytes <= 448 * 2**10)
        is_free = not self.open_leases and fits
        return self.is_alone and is_free and setup.host_memory != "0"

    def save(self, name, spec):
        rng, prompt, old = self.rng, self.prompt(name), self.model.history(name)
        count = rng.choice([len(prompt)] * 6 + [0, rng.randint(0, len(prompt))])
        metadata = rng.choice([None, None, b"", rng.randbytes(rng.randint(1, 40))])
        rule = rng.choice(
            [{}, {}, {"replace": True}, {"replace": True}, {"if_version": old.version}]
            if rng.random() < 0.9
            else [{"if_version": old.version + 1}, {"if_version": 0}]
        )
        hints = rng.choice([{}, {}, {"priority": 4}, {"expected_return": 5, "stop": "tool_call"}])
        if self.world.setup.has_s3 and not self.fault and rng.random() < 0.1:
            hints = {"wait_for_s3": True}
        new = self.model.revised(name, History(0, spec.tokenizer, prompt, metadata), **rule)
        options = {"media": prompt.media, "metadata": metadata} | rule | hints
        self.log.append(f"  {prompt}, KV of {count}, {options}")
        if new is None:
            with pytest.raises(kvtier.Conflict):
                self.cache(name, spec).save(name.id, prompt.tokens, **options)
            self.seen["conflict"] += 1
        else:
            self.store(name, spec, prompt, count, new, options)

    def turn(self, name, spec):
        """One GPU saves a prompt and then restores it, which its own pool can serve."""
        prompt = self.prompt(name)
        new = self.model.revised(name, History(0, spec.tokenizer, prompt, None), replace=True)
        self.is_on_gpu = True
        try:
            options = {"media": prompt.media, "replace": True}
            self.store(name, spec, prompt, len(prompt), new, options, way="save")
            self.load(name, spec)
        finally:
            self.is_on_gpu = False

    def save_bare(self, name, spec):
        prompt = self.prompt(name)
        name = name._replace(id=None)
        self.store(name, spec, prompt, len(prompt), History(), {"media": prompt.media})

    def store(self, name, spec, prompt, count, new, options, way=None):
        """Save the KV of `count` tokens, in one of the three ways. The history becomes `new`."""
        if spec.state:
            return self.store_state(name, spec, prompt, count, new, options)
        cache, model = self.cache(name, spec), self.model
        kv = self.memory(name, spec, prompt).filled().head(count) if count else None
        ways = ["save", "save", "submit_save", *["save_layers"] * bool(kv)]
        way = way or self.rng.choice(ways)
        self.log.append(f"  with {way}")
        self.seen[way] += 1
        # A remote worker sends nothing before `wait`, and nor does one without a whole block.
        stays_open = way == "save_layers" and self.route == "local" and count >= spec.block_tokens
        is_overtaken = False

        def finish(handle):
            with handle:
                for layer in self.rng.sample(range(spec.layers), spec.layers):
                    handle.layer_computed(layer)
                return handle.wait()

        try:
            with self.writing(name, new) if name.id else contextlib.nullcontext():
                saved = getattr(cache, way)(name.id, prompt.tokens, kv, **options)
                if way != "save" and not stays_open:
                    saved = saved.result() if way == "submit_save" else finish(saved)
        except kvtier.Error:
            model.claim(name._replace(id=None), spec, prompt)
            raise
        claim = model.claim(name, spec, prompt) if kv else None
        if stays_open:
            # Until it ends, the lease keeps what others let go of.
            held = model.claim(name._replace(id=None), spec, prompt)
            with saved as handle:
                is_overtaken = "wait_for_s3" not in options and self.meanwhile()
                saved = finish(handle)
            model.claims.remove(held)
            model.undeleted.append(held)
        assert saved.version == new.version and saved.stored <= count
        if kv and not is_overtaken and self.must_store(name, count * 2**10):
            is_all = prompt == new.prompt and count == len(prompt)
            is_all = is_all if name.id else count >= TAIL_BLOCK
            least = whole(count, spec.block_tokens if is_all else CHUNK)
            assert saved.stored >= least, f"{saved.stored} tokens are stored, not {least}"
            claim.floor = max(claim.floor, saved.stored)
            self.lookup(name, spec, prompt)
        return None

    def to_save(self, name, spec, prompt, count):
        """The `kv` and `snapshots` of a save of so many tokens."""
        memory = self.memory(name, spec, prompt).filled()
        places = positions(self.rng, count) if spec.state else []
        self.log += [f"  snapshots at {places}"] * bool(places)
        # An image that goes on past a snapshot is part of its key, so the prefix keeps it whole.
        self.model.snapshots |= {
            (
                name.tenant,
                spec,
                Prompt(prompt.tokens[:at], tuple(m for m in prompt.media if m[0] < at)),
            )
            for at in places
            if name.id is None or at % CHUNK == 0
        }
        return memory.head(count), State(memory).snapshots(places) or None

    def store_state(self, name, spec, prompt, count, new, options):
        cache, model = self.cache(name, spec), self.model
        kv, snapshots = self.to_save(name, spec, prompt, count) if count else (None, None)
        try:
            with self.writing(name, new) if name.id else contextlib.nullcontext():
                saved = cache.save(name.id, prompt.tokens, kv, snapshots=snapshots, **options)
        except kvtier.Error:
            model.claim(name._replace(id=None), spec, prompt)
            raise
        assert saved.version == new.version and saved.stored <= count
        if not count:
            return
        claim = model.claim(name, spec, prompt)
        is_last = (prompt, count) == (new.prompt, len(prompt)) if name.id else count >= TAIL_BLOCK
        if is_last and self.must_store(name, count * 2**10):
            assert saved.stored == count, f"{saved.stored} tokens are stored, not {count}"
            claim.floor = count
            self.lookup(name, spec, prompt)

    def restore(self, name, spec):
        rng, history = self.rng, self.model.history(name)
        given = self.prompt(name) if rng.random() < 0.3 else None
        if given is not None and rng.random() < 0.4:
            name, history = name._replace(id=None), History()
        if given is None and history.tokenizer != spec.tokenizer:
            with pytest.raises(kvtier.Conflict if history.version else kvtier.SessionNotFound):
                into = self.memory(name, spec, Prompt(), room=1)
                state = State(into).tensors if spec.state else None
                self.cache(name, spec).restore(name.id, into.arg or None, state=state)
            return
        prompt = history.prompt if given is None else given
        start = whole(rng.choice([0, 0, rng.randint(0, len(prompt))]), spec.block_tokens)
        limit = rng.choice([None, None, rng.randint(start, len(prompt))])
        way = rng.choice(["load", "load", "prefill", "restore_layers"])
        self.load(name, spec, given, start, limit, way)

    def load(self, name, spec, given=None, start=0, limit=None, way="load"):
        history = self.model.history(name)
        prompt = history.prompt if given is None else given
        self.log.append(f"  {way} {name.id} {prompt}, from {start} to {limit}")
        self.seen[way] += 1
        cache, into = self.cache(name, spec), self.memory(name, spec, prompt, room=5)
        into.prefill(0, start)
        end = len(prompt) if limit is None else limit
        options = {"start": start, "limit": limit}
        if given is not None:
            options |= {"tokens": given.tokens, "media": given.media}
        stored, floor = self.lookup(name, spec, prompt), self.floor(name, spec, prompt)
        if spec.state:
            return self.load_state(cache, name, into, options, way, range(start, end), floor)
        if way == "restore_layers":
            with cache.restore_layers(name.id, into.arg, **options) as handle:
                self.meanwhile()
                for layer in range(spec.layers):
                    handle.wait_layer(layer)
                got = handle.wait()
        else:
            prefill = into.prefill if way == "prefill" else None
            got = cache.restore(name.id, into.arg, prefill=prefill, **options)
        assert (got.version, got.ready) == (history.version, start + got.loaded + got.recomputed)
        assert sum(got.by_tier.values()) == got.loaded
        into.assert_holds(0, got.ready)
        self.seen.update(got.by_tier, recomputed=got.recomputed)
        if way == "prefill":
            assert got.ready == end
            return got
        owed = whole(min(floor, end), spec.block_tokens)
        assert got.recomputed == 0 and owed <= got.ready <= end, f"{got}, where {owed} are owed"
        promised = max(0, whole(min(stored, end), spec.block_tokens) - start)
        if not self.fault:
            self.seen.update(promised=promised, broken=max(0, promised - got.loaded))
        return got

    def load_state(self, cache, name, into, options, way, wanted, floor):
        state, start, end = State(into), wanted.start, wanted.stop
        prefill = state.prefill_from(start) if way == "prefill" else None
        got = cache.restore(
            name.id, into.arg or None, prefill=prefill, state=state.tensors, **options
        )
        version = self.model.history(name).version
        assert (got.version, got.ready) == (version, start + got.loaded + got.recomputed)
        if got.ready > start:
            state.assert_at(got.ready)
        owed = end if prefill else floor * (floor <= end)
        assert owed <= got.ready <= end, f"{got}, where {owed} are owed"
        self.seen.update(got.by_tier, recomputed=got.recomputed)
        self.seen[f"{cache.spec.name} loaded"] += got.loaded
        return got

    def ask(self, name, spec):
        """The calls that move no bytes to the worker."""
        cache, history, prompt = self.cache(name, spec), self.model.history(name), self.prompt(name)
        given = {"tokens": prompt.tokens, "media": prompt.media}
        if history.tokenizer == spec.tokenizer:
            assert cache.history(name.id) == list(history.prompt.tokens)
            if self.rng.random() < 0.5:
                prompt, given = history.prompt, {}
        else:
            with pytest.raises(kvtier.Conflict if history.version else kvtier.SessionNotFound):
                cache.history(name.id)
        self.lookup(name, spec, prompt)
        plan = cache.plan(name.id, **given)
        assert plan.prefix <= plan.stored
        self.check_hit(name, spec, prompt, plan.stored)
        self.check_hit(name, spec, prompt, cache.prefetch(name.id, **given))

    def drop(self, name, spec):
        with self.forgetting(name, self.model.history(name)) as existed:
            assert self.cache(name, spec).drop(name.id) == existed

    def delete(self, name, spec):
        with self.forgetting(name, History()) as existed:
            assert self.cache(name, spec).delete(name.id) == existed

    @contextlib.contextmanager
    def forgetting(self, name, new):
        """Yields whether the session exists, and then checks that its KV is gone."""
        claims = [claim.ownerless() for claim in self.model.claims_of(name)]
        with self.writing(name, new):
            yield name in self.model.histories
        self.model.drop(name)
        for claim in claims:
            self.lookup(name, claim.spec, claim.prompt)

    def move(self, name, spec, tier=None):
        if not self.world.tiers:
            return
        tier = tier or self.rng.choice(self.world.tiers)
        self.log.append(f"  to {tier}")
        request = pb.MoveSessionRequest(session=name.id, tenant=name.tenant, tier=tier)
        if name not in self.model.histories:
            with pytest.raises(kvtier.SessionNotFound):
                self.world.admin(request, pb.SessionDetail)
            return
        self.world.has_gaps |= tier == "s3"
        try:
            detail = self.world.admin(request, pb.SessionDetail)
        except kvtier.Overloaded as error:
            has_room = tier == "s3" or (tier == "disk" and self.world.is_roomy)
            assert "no room" in str(error) and (self.fault or not has_room), error
            return
        if self.fault or not self.is_alone:
            return
        placed = {(kv.model, kv.rank): kv for kv in detail.kv}
        for claim in self.model.claims_of(name):
            if tier == "s3":
                claim.floor_in_s3 = claim.floor
            if claim.floor and tier in ("disk", "s3"):
                kv = placed[claim.spec.name, claim.spec.rank]
                assert kv.tiers[tier] >= claim.floor and not kv.tiers.get("host"), kv
                if claim.spec == spec:
                    assert self.load(name, spec).by_tier.get(tier)

    def pages(self, name, spec):
        """Restore, save and restore pages that the caller keys, as SGLang does."""
        prompt, name = self.prompt(name), name._replace(id=None)
        pages, keys = self.cache(name, PAGE_SPEC), self._page_keys(prompt)
        if not keys.keys:
            return
        salt = self.world.salt(name.tenant, PAGE_SPEC)
        expected = np.array(
            [np.frombuffer(random.Random(b"%d%s" % (salt, key)).randbytes(PAGE_BYTES), np.uint8)
             for key in keys.keys]
        )  # fmt: skip

        def restore():
            into = np.full_like(expected, POISON)
            self.lookup(name, PAGE_SPEC, prompt)
            count = pages.restore(PAGE_SPEC, keys, _spans(into), 60)
            self.check_hit(name, PAGE_SPEC, prompt, count * CHUNK)
            assert np.array_equal(into[:count], expected[:count]), "wrong bytes in a page"
            self.seen["pages loaded"] += count

        restore()
        claim, cut = self.model.claim(name, PAGE_SPEC, prompt), self.rng.randint(1, len(expected))
        count = pages.save(PAGE_SPEC, PageKeys(keys.keys[:cut]), _spans(expected[:cut]), 60)
        if count == cut < len(expected):
            count += pages.save(PAGE_SPEC, keys.part(cut), _spans(expected[cut:]), 60)
        if self.must_store(name, sum(map(len, expected))):
            assert count == len(expected)
            claim.floor = count * CHUNK if self.world.is_roomy else 0
        restore()

    def _page_keys(self, prompt):
        ends = range(CHUNK, len(prompt) + 1, CHUNK)
        return PageKeys([hashlib.sha256(str(prompt.marks[:end]).encode()).digest() for end in ends])


def _spans(pages):
    return Spans([[page.ctypes.data] for page in pages], [PAGE_BYTES], pages)
