"""Two daemons on one bucket with no directory. They play many stories at once, in rounds."""

import contextlib
import itertools
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import kvtier
from kvtier.memory.tokens import unpack_tokens
from kvtier.wire.address import parse_address
from kvtier.wire.deadline import Deadline
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.v1 import admin_pb2 as pb
from tests.model.stories import Stored, Story
from tests.model.world import faulty_command
from tests.support import s3
from tests.support.daemon import Daemon, wait_until
from tests.support.kv import SPEC, poisoned

_OUTAGES = {
    "fail": ("503", ()),
    "fail writes": ("503", ["PUT"]),
    "lose answers": ("lost answer", ["PUT", "GET"]),
}
EVENTS = (*_OUTAGES, *_OUTAGES, "flush", "flush", "heal", "heal", "heal", "restart", "kill")
"""What may happen to a daemon between two rounds. An outage of S3 is for that daemon alone."""


class Pair(contextlib.ExitStack):
    def __init__(self, endpoint, *, poll="1h", bug=None):
        super().__init__()
        self.seen = Counter()
        self._numbers = itertools.count()
        self._failing = set()
        self._threads = self.enter_context(ThreadPoolExecutor(8))
        self._proxies = {name: self.enter_context(s3.FaultyProxy(endpoint)) for name in "AB"}
        self._daemons, url = {}, s3.fresh_url()
        for name, proxy in self._proxies.items():
            daemon = Daemon(s3=url, s3_endpoint=proxy.endpoint, s3_poll=poll, disk_size=0)
            daemon.command = faulty_command(daemon, bug)
            self.callback(daemon.close)
            self._daemons[name] = daemon
        list(self._threads.map(Daemon.start, self._daemons.values()))
        self._caches = {name: daemon.cache(SPEC) for name, daemon in self._daemons.items()}

    def play(self, plots, events=None):
        """`events` gives, for a round, the (kind, daemon) of all that happens before it."""
        stories = [Story(f"story-{next(self._numbers)}", calls) for calls in plots]
        for at in range(max(map(len, plots))):
            for kind, name in (events or {}).get(at, ()):
                self._happen(kind, name)
                for story in stories:
                    story.log.append(f"({kind} {name})")
            playing = [story for story in stories if at < len(story.calls) and story.calls[at]]
            self.seen.update(self._threads.map(self._step, playing, itertools.repeat(at)))
        self._settle()
        branches = self._branches()
        for story, heads in zip(stories, self._threads.map(self._heads, stories), strict=True):
            story.judge_end(heads, branches[story.id])
            self.seen.update(stands=bool(heads[0]), branches=len(branches[story.id]))
        faulty = sorted((s for s in stories if s.faults), key=lambda story: len(story.writes))
        kinds = sorted({fault.partition(":")[0] for story in faulty for fault in story.faults})
        told = ["\n  ".join(["; ".join(story.faults), *story.log]) for story in faulty[:8]]
        assert not faulty, "\n".join(
            [f"{len(faulty)} of {len(stories)} went wrong: {kinds}", *told]
        )

    def _step(self, story, at):
        call, outcome = story.calls[at], "done"
        try:
            self._make(story, call)
        except (kvtier.Conflict, kvtier.SessionNotFound):
            outcome = "refused"
        except kvtier.Unavailable:
            outcome = "unknown"
        story.log.append(f"{call}: {outcome}")
        if call.is_save or call.kind == "delete":
            story.writes.append((call, outcome))
        return f"{call.kind} {outcome}"

    def _make(self, story, call):
        cache = self._caches[call.daemon]
        if call.kind == "delete":
            cache.delete(story.id)
        elif call.kind == "restore":
            cache.restore(story.id, poisoned(8))
        elif call.kind == "history":
            story.judge_read(call.daemon, self._read(call.daemon, story))
        else:
            options = {"metadata": call.metadata, "replace": call.kind == "replace"}
            if call.kind == "if_version":
                options["if_version"] = cache.session(story.id).version
            # It would wait for the end of the outage, which only a later round brings.
            waits = call.waits and call.daemon not in self._failing
            cache.save(story.id, list(call.tokens), wait_for_s3=waits, **options)

    def _read(self, name, story):
        with contextlib.suppress(kvtier.SessionNotFound):
            found = self._caches[name].session(story.id)
            return Stored(tuple(found.tokens), found.metadata)
        return None

    def _heads(self, story):
        """A read waits only a second for the bucket, so a busy one may have to be asked again."""
        with contextlib.suppress(AssertionError):
            wait_until(lambda: self._read("A", story) == self._read("B", story), 10)
        return [self._read(name, story) for name in "AB"]

    def _happen(self, kind, name):
        daemon = self._daemons[name]
        self.seen[kind] += 1
        if kind in _OUTAGES:
            fault, methods = _OUTAGES[kind]
            self._failing.add(name)
            self._proxies[name].fail(fault, methods=methods)
            self._flush(name)
        elif kind == "heal":
            self._failing.discard(name)
            self._proxies[name].heal()
        elif kind == "flush":
            wait_until(lambda: self._flush(name) or name in self._failing, 60)
        else:
            daemon.kill() if kind == "kill" else daemon.stop()
            self._caches[name] = daemon.start().cache(SPEC)

    def _flush(self, name):
        with contextlib.suppress(kvtier.Unavailable):
            self._daemons[name].flush()
            return True
        return False

    def _settle(self):
        self._failing.clear()
        for proxy in self._proxies.values():
            proxy.heal()
        for name in "ABAB":
            wait_until(lambda name=name: self._flush(name), 60)

    def _branches(self):
        branches, token = defaultdict(list), None
        with contextlib.closing(Channel(parse_address(self._daemons["A"].address))) as channel:
            while token != "":
                request = pb.ExportHistoriesRequest(page_token=token)
                page = channel.call(request, pb.ExportHistoriesResponse, Deadline.after(60))
                assert not page.problems
                for one in page.histories:
                    if one.is_branch:
                        branches[one.id].append(Stored(tuple(unpack_tokens(one.ids)), one.metadata))
                token = page.next_page_token
        return branches
