"""A player that has the daemon to itself: it also administers, breaks and restarts it."""

import contextlib
import shutil
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvtier
from kvtier.core.spec import state_bytes
from kvtier.memory.pages import whole_pages
from kvtier.memory.tokens import unpack_tokens
from kvtier.tiers.disk.record import BLOCK_BYTES, blocks_for
from kvtier.wire.v1 import admin_pb2 as pb
from tests.model import faults
from tests.model.model import CHUNK, History, Name, Prompt
from tests.model.player import Player
from tests.model.world import PAGE_SPEC, SPECS
from tests.support.daemon import wait_until
from tests.support.damage import flip_row

_FOREVER = 1e6


class Owner(Player):
    def __init__(self, world, seed):
        super().__init__(world, seed, is_alone=True)
        self.daemon = world.daemon
        self.backup = []

    def deck(self):
        """One round: every kind of step that the setup allows, in a random order."""
        setup = self.world.setup
        steps = self.calls() * 4 + [self.move] * 8 + [self.flush] * 4
        steps += [self.export, self.import_, self.list_] * 2
        steps += [self.invalidate, self.admit, self.session_ttl, self.daemon_ttl]
        steps += [self.restart, self.kill, self.kill_in_a_call, self.damage_history]
        kinds = [faults.unwritable_files]
        kinds += [faults.full_pool] * (setup.host_memory == "1MiB")
        kinds += [faults.failing_disk, faults.flipped_bytes] * (setup.disk_size != "0")
        kinds += [faults.failing_s3] * setup.has_s3
        steps += [self.lose_data_folder] * setup.has_s3 + list(map(self._episode, kinds))
        return self.rng.sample(steps, len(steps))

    def play(self, rounds, left_out=()):
        steps = [step for _ in range(rounds) for step in self.deck()]
        for step in (*steps, self.recover, self.tour, self.delete_all):
            if step.__name__ not in left_out:
                self.step(step)
                self.check_integrity()

    def check_integrity(self):
        wait_until(lambda: not (status := self.world.status()).leases + status.leased_bytes)
        found = self.world.admin(pb.VerifyRequest(), pb.VerifyResponse)
        assert not found.problems, list(found.problems)
        assert found.sessions == len(self.model.histories)

    def flush(self, *_):
        self.world.admin(pb.FlushRequest(), pb.FlushResponse)
        setup = self.world.setup
        self.model.flushed(to_s3=setup.has_s3 and setup.policy == "lru" and not self.fault)

    def invalidate(self, name, spec):
        spec = self.rng.choice([spec, spec, PAGE_SPEC])
        old, prompt = self.cache(name, spec), self.prompt(name)
        self.lookup(name, spec, prompt)
        has_kv = spec is not PAGE_SPEC and prompt
        kv, snapshots = self.to_save(name, spec, prompt, len(prompt)) if has_kv else (None, None)
        self.world.admin(pb.InvalidateRequest(model=spec.name), pb.InvalidateResponse)
        self.world.weights[spec.name] += 1
        claims = [claim for claim in self.model.claims if claim.spec.name == spec.name]
        self.model.invalidate(spec.name)
        if has_kv:
            # A worker that still has the old weights.
            with warnings.catch_warnings(action="ignore"):
                assert old.save(None, prompt.tokens, kv, snapshots=snapshots).stored == 0
                assert old.lookup(self.model.history(name).prompt.tokens, session_id=name.id) == 0
        for claim in claims:
            self.lookup(claim.name, claim.spec, claim.prompt)

    def export(self, *_):
        self.backup, found, token = [], {}, None
        while token != "":
            request = pb.ExportHistoriesRequest(page_token=token)
            page = self.world.admin(request, pb.ExportHistoriesResponse)
            assert not page.problems
            for stored in page.histories:
                if not stored.is_branch and _name(stored) not in found:
                    found[_name(stored)] = _history(stored)
                    self.backup.append(stored)
            token = page.next_page_token
        assert found == self.model.histories

    def import_(self, *_):
        replace, outcomes = self.rng.random() < 0.5, []
        request = pb.ImportHistoriesRequest(histories=self.backup, replace=replace)
        done = self.world.admin(request, pb.ImportHistoriesResponse)
        for stored in self.backup:
            old, new = self.model.history(_name(stored)), _history(stored)
            if replace:
                new = self.model.revised(_name(stored), new, replace=True)
                outcomes.append(new != old)
                self.model.write(_name(stored), new)
            else:
                # The backup is this daemon's, so whatever differs from it has happened since.
                is_held = old.version and old.tokenizer == new.tokenizer
                is_held = is_held and old.prompt.common(new.prompt) == len(new.prompt)
                is_held = is_held and (old.prompt != new.prompt or old.metadata == new.metadata)
                outcomes.append(False if is_held else None)
            self.check_history(_name(stored))
        counts = done.imported, done.unchanged, len(done.left)
        assert counts == tuple(map(outcomes.count, (True, False, None)))

    def list_(self, name, spec):
        page = self.world.admin(pb.ListSessionsRequest(tenant=name.tenant), pb.ListSessionsResponse)
        found = {_name(one): (one.version, one.tokens) for one in page.sessions}
        own = {key: one for key, one in self.model.histories.items() if key.tenant == name.tenant}
        assert found == {key: (one.version, len(one.prompt)) for key, one in own.items()}
        for key in own:
            self._check_replaced(key)
        if name in own:
            request = pb.ExplainSessionRequest(session=name.id, tenant=name.tenant)
            explained = self.world.admin(request, pb.ExplainSessionResponse)
            assert explained.session.version == own[name].version

    def recover(self, *_):
        for name in list(self.model.histories):
            if versions := self._check_replaced(name):
                version = self.rng.choice(versions)
                request = pb.RecoverReplacedRequest(
                    tenant=name.tenant, session=name.id, version=version
                )
                self.world.admin(request, pb.RecoverReplacedResponse)
                old = self.model.past[name][version]
                self.model.write(name, self.model.revised(name, old, replace=True))
                self.check_history(name)
                self._check_replaced(name)
                self.seen["recovered"] += 1

    def _check_replaced(self, name):
        """All that saves have replaced can be read, and nothing from before a delete."""
        at = {"tenant": name.tenant, "session": name.id}
        listed = self.world.admin(pb.ListReplacedRequest(**at), pb.ListReplacedResponse)
        versions, past = [one.version for one in listed.histories], self.model.past[name]
        owed = self.model.replaced.get(name, set())
        assert owed <= set(versions) <= set(past), f"{versions} are kept, where {owed} are replaced"
        for version in versions:
            request = pb.ReadReplacedRequest(**at, version=version)
            found = self.world.admin(request, pb.ReadReplacedResponse).history
            assert _history(found) == past[version]
        return versions

    def admit(self, name, spec):
        """Tickets are given up to the slots, whatever else goes on, and all come back."""
        cache, slots = self.workers.cache("ann", SPECS[3]), self.rng.randint(1, 3)
        cache.report(slots=slots)
        with contextlib.ExitStack() as tickets:
            for _ in range(slots):
                tickets.enter_context(cache.admit(name.id, 100))
            self.step(self.save)
            with pytest.raises(kvtier.Overloaded):
                cache.admit(name.id, 100, timeout=0)

    def session_ttl(self, name, spec):
        name, history = self._any_session()
        cache = self.workers.cache(name.tenant, SPECS[3 * (history.tokenizer == "letters")])
        tokens, media = history.prompt.tokens, history.prompt.media
        claims = [claim.ownerless() for claim in self.model.claims_of(name)]
        cache.save(name.id, tokens, media=media, kv_ttl=0.05)
        self.model.drop(name)
        request = pb.ShowSessionRequest(session=name.id, tenant=name.tenant)
        for claim in claims:
            ceiling = self.model.ceiling(name, claim.spec, claim.prompt)
            look = self.workers.cache(name.tenant, claim.spec).lookup
            wait_until(lambda look=look, most=ceiling: look(tokens, media=media) <= most)
        # What others share stays, so it can't show that the time has come.
        time.sleep(0.4)
        cache.save(name.id, tokens, media=media, kv_ttl=_FOREVER)
        assert self.world.admin(request, pb.SessionDetail).session.version == history.version

    def daemon_ttl(self, name, spec):
        """For one run of the daemon, all that is idle expires."""
        setting = self.rng.choice(["kv_ttl", "kv_ttl", "history_ttl"])
        self.log.append(f"  {setting}")
        self._stop()
        self.daemon.start(**{setting: "200ms"})
        self.model.lose_kv()
        if setting == "kv_ttl":
            wait_until(lambda: not self.world.status().tiers["disk"].chunks)
        else:
            wait_until(lambda: not self.world.status().history.sessions)
            for name in list(self.model.histories):
                self.model.write(name, History())
        self._stop()
        self._start(**{setting: "never"})

    def restart(self, *_):
        self._stop()
        self._start()

    def kill(self, *_):
        if self.rng.random() < 0.5:
            self.flush()
        self.step(self.rng.choice([self.save, self.save, self.drop]))
        self._kill()
        self._start(was_killed=True)

    def kill_in_a_call(self, name, spec):
        prompt, old = self.prompt(name), self.model.history(name)
        cache, (kv, snapshots) = (
            self.cache(name, spec),
            self.to_save(name, spec, prompt, len(prompt)),
        )
        is_delete, new = self.rng.random() < 0.25, History()
        with ThreadPoolExecutor(1) as thread:
            if is_delete:
                call = thread.submit(cache.delete, name.id, timeout=3)
            else:
                new = History(0, spec.tokenizer, prompt, None)
                new = self.model.revised(name, new, replace=True)
                options = {"media": prompt.media, "replace": True, "timeout": 3}
                options["snapshots"] = snapshots
                call = thread.submit(cache.save, name.id, prompt.tokens, kv, **options)
            time.sleep(self.rng.uniform(0, 0.01))
            self.daemon.kill()
            error = call.exception()
        assert error is None or isinstance(error, kvtier.Unavailable), error
        self.model.doubt(name)
        self.model.claim(name._replace(id=None), spec, prompt)
        self.model.killed()
        self.daemon.start()
        self._reconnect()
        found = self.read(name)
        assert found == new or (error and found == old), f"{name} is {found}"
        self.model.write(name, found)
        self._check_all(was_killed=True)

    def lose_data_folder(self, *_):
        """All that is left is the bucket."""
        self._stop()
        shutil.rmtree(self.daemon.data_dir)
        self.world.has_gaps = True
        self.model.replaced.clear()
        self.model.lost_disk()
        self._start()

    def damage_history(self, name, spec):
        """A flipped byte in a session's rows is an error, until it is deleted or replaced."""
        prompt = self.prompt(name)
        self.delete(name, spec)
        new = History(1, spec.tokenizer, prompt)
        self.store(name, spec, prompt, len(prompt), new, {"media": prompt.media}, way="save")
        table = self.rng.choice(["sessions", "attachments", *["tokens"] * bool(prompt)])
        self.log.append(f"  {name} in {table}")
        self._stop()
        flip_row(self.daemon, table, *name)
        self.daemon.start()
        self._reconnect()
        if self.world.setup.has_s3 and table != "sessions":
            self._check_all()
            return
        cache = self.workers.cache(name.tenant, SPECS[0])
        with pytest.raises(kvtier.Error, match="damaged"):
            cache.history(name.id)
        (problem,) = self.world.admin(pb.VerifyRequest(), pb.VerifyResponse).problems
        assert name.id in problem
        self.model.lose_kv()
        if not self.world.is_roomy or self.world.has_gaps:
            # Without all of a history, only KV that leads to its last chunk can be found.
            self.model.doubt(name)
        with self.forgetting(name, History()):
            if self.rng.random() < 0.5:
                assert cache.delete(name.id)
            else:
                assert cache.save(name.id, [], replace=True) == 1
                assert cache.delete(name.id)
        self._check_all()

    def tour(self, name, spec):
        """A new session comes back from each tier, and is then recomputed, whatever luck gave."""
        prompt = Prompt(tuple(self.rng.choices(range(100), k=2 * CHUNK + 1)))
        self.delete(name, spec)
        self.is_on_gpu = True
        self.store(name, spec, prompt, len(prompt), History(1, spec.tokenizer, prompt), {}, "save")
        for tier in self.world.tiers:
            self.move(name, spec, tier)
            self.load(name, spec)
        self.drop(name, spec)
        self.load(name, spec, way="prefill")
        self.is_on_gpu = False

    def delete_all(self, *_):
        """Nothing may be left that no session or bare prefix accounts for."""
        for name in list(self.model.histories):
            self.delete(name, SPECS[0])
        self.check_snapshots_left()
        for model in {claim.spec.name for claim in self.model.claims}:
            self.world.admin(pb.InvalidateRequest(model=model), pb.InvalidateResponse)
        self.flush()
        self.check_integrity()
        status = self.world.status()
        assert (status.chunks, status.history.used_bytes) == (0, 0), status

    def check_snapshots_left(self):
        """No lookup finds a deleted session's snapshot in mid-chunk, but it would take room."""
        size_bytes, most = state_bytes(SPECS[-1]), self.model.snapshots_left()
        footprints = {"gpu": whole_pages(size_bytes), "host": whole_pages(size_bytes)}
        footprints["disk"] = blocks_for(size_bytes) * BLOCK_BYTES
        for name, tier in self.world.status().tiers.items():
            left = tier.snapshot_bytes // footprints.get(name, 1)
            # A snapshot may be on both GPUs.
            assert left <= most * (1 + (name == "gpu")), f"{left} snapshots are left in {name}"

    def _episode(self, kind):
        def episode(*_):
            with kind(self.world, self.rng) as (what, fault):
                self.log.append(f"  {what}")
                hides_kv = fault.hides_kv and (self.world.has_gaps or not fault.is_in_s3)
                self.fault = fault._replace(hides_kv=hides_kv)
                calls = [*self.calls(), self.move, self.move, self.flush]
                is_slow = kind is faults.full_pool or "silence" in what
                first = [] if is_slow else [self.turn]
                for call in first + self.rng.choices(calls, k=1 if is_slow else 5):
                    self.step(call)
            self.log.append("healed")
            wait_until(self._is_healed, 60)
            if fault.loses_kv or (fault.is_in_s3 and self.world.has_gaps):
                self.model.lose_kv()
            self.fault = None

        episode.__name__ = kind.__name__
        return episode

    def _is_healed(self):
        """The check drops damaged chunks as it finds them."""
        with contextlib.suppress(kvtier.Unavailable):
            self.flush()
            problems = self.world.admin(pb.VerifyRequest(), pb.VerifyResponse).problems
            assert all("is damaged or can't be read" in one for one in problems), problems
            return not problems
        return False

    def _any_session(self):
        while not self.model.histories:
            self.step(self.save)
        return self.rng.choice(list(self.model.histories.items()))

    def _stop(self):
        self.world.keep_counters()
        assert self.daemon.stop() == 0
        self.model.flushed(to_s3=self.world.setup.has_s3 and self.world.setup.policy == "lru")

    def _kill(self):
        self.world.keep_counters()
        self.daemon.kill()
        self.model.killed()

    def _start(self, *, was_killed=False, **settings):
        self.daemon.start(**settings)
        self._reconnect()
        self._check_all(was_killed=was_killed)

    def _reconnect(self):
        def is_back():
            with contextlib.suppress(kvtier.Unavailable):
                self.world.status()
                return all(client.locate("any") for client in self.workers.clients.values())
            return False

        wait_until(is_back)

    def _check_all(self, *, was_killed=False):
        """After a start: every history is whole, and all KV that is owed comes back."""
        self.model.restarted()
        if not self.world.is_roomy:
            self.model.lose_kv()
        if self.world.has_gaps:
            # A start keeps no chunk on disk whose parent is not there.
            self.model.lost_disk()
        for name in self.names:
            self.check_history(name)
        owed = [claim for claim in self.model.claims if claim.floor]
        for claim in owed:
            self.lookup(claim.name, claim.spec, claim.prompt)
        self.open_leases += 1
        for claim in self.rng.sample(owed, min(3, len(owed))):
            if claim.spec is not PAGE_SPEC:
                self.load(claim.name, claim.spec, claim.prompt)
        self.open_leases -= 1
        for claim in self.model.claims:
            # A delete spares only the sharing that the daemon knows of.
            if was_killed or self.world.has_gaps or claim.name.id is None:
                claim.lower(0)


def _name(stored):
    return Name(stored.tenant, stored.id)


def _history(stored):
    media = tuple((item.start, item.end, item.hash) for item in stored.media)
    prompt = Prompt(tuple(unpack_tokens(stored.ids)), media)
    return History(stored.version, stored.tokenizer, prompt, stored.metadata)
