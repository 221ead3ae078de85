"""One soak of a fleet: traffic under faults, and then what must hold once they have ended."""

import contextlib
import random
import shutil
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple

from kvtier.memory.tokens import unpack_tokens
from kvtier.tiers.bucket import Bucket
from kvtier.tiers.s3.objects import CHUNKS
from kvtier.wire.deadline import Deadline
from kvtier.wire.v1 import admin_pb2 as pb
from kvtier.wire.v1.cluster_pb2 import ListNodesRequest, ListNodesResponse
from kvtier_bench.network.faults import FAULTS, MAX_SKEW_SECONDS
from kvtier_bench.network.site import S3_BYTES, S3_URL, Node, Site, insist, open_site
from kvtier_bench.network.switch import Impairment
from kvtier_bench.network.traffic import Caller, Talk
from kvtier_bench.report import Progress
from kvtier_bench.soak import checks
from kvtier_bench.soak.record import Over, Record, Violation

_CALLERS, _TALKS_EACH = 6, 5
_PAUSE_SECONDS = 0.5
_DEALERS = 2
_FAULT_SECONDS, _CALM_SECONDS = (2.0, 30.0), (2.0, 12.0)
_BRIEF_SECONDS = 60.0
"""A shorter run has shorter faults."""


class Plan(NamedTuple):
    seconds: float
    nodes: int
    seed: int
    faults: Sequence[str]


def run(plan: Plan, parent: Path, progress: Progress) -> dict[str, Any]:
    folder = Path(tempfile.mkdtemp(prefix="kvtier-fleet-soak-", dir=parent)).absolute()
    with (
        contextlib.closing(Record(folder / "events.jsonl")) as record,
        open_site(plan.nodes, plan.seed, folder) as site,
        site.network.impaired(Impairment(delay_seconds=0.002, loss=0.002)),
    ):
        soak = _Soak(plan, site, record, progress)
        with soak.guard():
            soak.play()
            soak.check_end(folder)
    if not record.violations:
        shutil.rmtree(folder)
    groups = ("faults", "calls", "conflicts", "hit_tokens", "longest_milliseconds", "bucket")
    return {
        "seed": plan.seed,
        "nodes": plan.nodes,
        "network": dict(site.network.counts),
        **{name: record.group(name) for name in groups},
        "violations": [{"kind": one.kind, "message": str(one)} for one in record.violations],
        "evidence": str(folder) if record.violations else "",
    }


class _Soak:
    def __init__(self, plan: Plan, site: Site, record: Record, progress: Progress) -> None:
        self._plan, self._site, self._record, self._progress = plan, site, record, progress
        self._rng = random.Random(plan.seed)
        self._talks = [Talk(f"talk-{number}") for number in range(_CALLERS * _TALKS_EACH)]
        self._is_ending = threading.Event()

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except Over:
            pass
        except Violation as violation:
            self._record.violate(violation)
        except Exception:  # noqa: BLE001
            self._record.violate(Violation("wrong answer", traceback.format_exc()))

    def _start(self, work: Callable[[random.Random], None]) -> threading.Thread:
        def guarded(rng: random.Random) -> None:
            with self.guard():
                work(rng)

        thread = threading.Thread(target=guarded, args=(random.Random(self._rng.random()),))
        thread.start()
        return thread

    def play(self) -> None:
        """Each fault is dealt at least once, and the clocks are wrong from the start."""
        nodes, plan = self._site.nodes, self._plan
        for number, node in enumerate(nodes):
            node.set_clock(MAX_SKEW_SECONDS * (2 * number / (len(nodes) - 1) - 1))
            node.start()
        self._wait_for_fleet()
        deck, end = self._rng.sample(plan.faults, len(plan.faults)), Deadline.after(plan.seconds)
        callers = [self._start(partial(self._call, number)) for number in range(_CALLERS)]
        dealers = [self._start(partial(self._deal, deck, end)) for _ in range(_DEALERS)]
        try:
            while any(dealer.is_alive() for dealer in dealers):
                self._record.sleep(0.5)
                for node in nodes:
                    node.check_alive()
        except BaseException:
            self._record.over.set()
            raise
        finally:
            self._is_ending.set()
            for thread in (*callers, *dealers):
                thread.join()

    def _call(self, number: int, rng: random.Random) -> None:
        caller, talks = Caller(self._site.nodes, self._record, rng), self._talks[number::_CALLERS]
        while not self._is_ending.is_set():
            caller.step(talks[int(len(talks) * rng.random() ** 2)])
            self._record.sleep(rng.expovariate(1 / _PAUSE_SECONDS))

    def _deal(self, deck: list[str], end: Deadline, rng: random.Random) -> None:
        record, scale = self._record, min(1.0, self._plan.seconds / _BRIEF_SECONDS)
        while deck or end.left_seconds:
            name = deck.pop() if deck else rng.choice(self._plan.faults)
            record.sleep(scale * rng.uniform(*_CALM_SECONDS))
            seconds = scale * rng.uniform(*_FAULT_SECONDS)
            self._progress(f"{name} for {seconds:.0f} s")
            with FAULTS[name](self._site, rng) as what:
                record.note(name, what=str(what))
                record.sleep(seconds)
            record.note(f"end of {name}", what=str(what))
            record.count(f"faults.{name}")

    def _wait_for_fleet(self) -> None:
        def sees_all(node: Node) -> bool:
            node.check_alive()
            listed = node.admin.call(ListNodesRequest(), ListNodesResponse)
            return not listed.note and len(listed.nodes) == len(self._site.nodes)

        for node in self._site.nodes:
            insist(self._record, f"{node.name} to list all nodes", partial(sees_all, node))

    def check_end(self, folder: Path) -> None:
        """Nothing is flushed first, since the nodes must catch up by themselves."""
        nodes, record = self._site.nodes, self._record
        self._progress("checking what must hold after the faults")
        self._wait_for_fleet()
        for node in nodes:
            insist(record, f"{node.name} to catch up", partial(_is_at_rest, node))
        caller = Caller(nodes, record, self._rng)
        for talk in self._talks:
            if len({caller.read(node, talk) for node in nodes}) > 1:
                raise Violation("lost history", f"the nodes disagree on {talk.name}")
        for giver, taker in permutations(nodes, 2):
            for tier in ("peer", "s3"):
                what = f"a hit by {tier} from {giver.name} on {taker.name}"
                insist(record, what, partial(caller.is_passed_on, giver, taker, tier))
        for node in nodes:
            node.admin.flush()
        for node in nodes:
            self._check_deletes(node)
            if problems := node.admin.call(pb.VerifyRequest(), pb.VerifyResponse).problems:
                raise Violation("unsound", f"{node.name}: {'; '.join(problems)}")
        with contextlib.closing(Bucket(S3_URL, self._site.endpoint)) as bucket:
            record.count("bucket.kv_bytes", sum(item.size_bytes for item in bucket.list(CHUNKS)))
        record.count("bucket.quota_bytes", S3_BYTES)
        if record["bucket.kv_bytes"] > S3_BYTES:
            raise Violation("leak", f"the bucket has {record['bucket.kv_bytes']} bytes of KV")
        checks.logs(folder)
        if not (record["hit_tokens.host"] and record["calls.save done"]):
            raise Violation("untested", "no conversation was saved and restored")

    def _check_deletes(self, node: Node) -> None:
        """An export has the node's own copies, and the bucket's histories and branches."""
        deleted = {(talk.name, life) for talk in self._talks for life in talk.deleted_at}
        token = None
        while token != "":
            request = pb.ExportHistoriesRequest(page_token=token)
            page = node.admin.call(request, pb.ExportHistoriesResponse)
            for one in page.histories:
                if one.ids and (one.id, unpack_tokens(one.ids)[0]) in deleted:
                    kind = "a branch" if one.is_branch else "a copy"
                    message = f"{node.name} exports {kind} of {one.id} from before its delete"
                    raise Violation("wrong answer", message)
            token = page.next_page_token


def _is_at_rest(node: Node) -> bool:
    status = node.admin.status()
    return not (status.history.s3_pending or status.leases or status.tiers["s3"].note)
