"""The parts of a daemon that is a node of a fleet."""

import contextlib
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from kvtier.core.errors import Unavailable
from kvtier.eventloop.periodic import every
from kvtier.policy.index import TierState
from kvtier.policy.placement import PlacementIndex
from kvtier.remote.fleet.announcer import Announcer
from kvtier.remote.fleet.consistency import FleetConsistency
from kvtier.remote.fleet.directory import Directory
from kvtier.remote.fleet.estimates import Estimator
from kvtier.remote.fleet.handoffs import BareHandoffs
from kvtier.remote.fleet.homes import HomeSessions
from kvtier.remote.fleet.members import Members
from kvtier.remote.fleet.notices import Notices
from kvtier.remote.fleet.ranking import Ranker
from kvtier.remote.fleet.secret_refresh import SecretRefresher
from kvtier.remote.histories.consistency import Consistency, EventualConsistency
from kvtier.remote.histories.sync import BucketSync
from kvtier.remote.peers.answers import Responder
from kvtier.remote.peers.client import ASK_SECONDS, PeerClient
from kvtier.remote.peers.early_fetch import EarlyFetcher
from kvtier.remote.peers.finder import PeerFinder
from kvtier.remote.peers.handover import Handover
from kvtier.remote.peers.locator import FleetLocator
from kvtier.remote.peers.source import PeerSource
from kvtier.remote.s3.backend import S3Backend
from kvtier.remote.s3.locator import BucketLocator
from kvtier.server.assembly.bucket import RemoteParts
from kvtier.server.auth.tls import ServerTls
from kvtier.server.config.settings import Settings
from kvtier.server.fleet.joining import directory_url
from kvtier.server.fleet.peer_server import PeerServer
from kvtier.transfer.session_chunks import SessionChunks
from kvtier.wire.deadline import Deadline
from kvtier.wire.nixl.staging import Staging
from kvtier.wire.security.tls import socket_context
from kvtier.wire.security.watched import Watched


class Fleet(NamedTuple):
    """What the listeners and the node's services are built on."""

    directory: Directory
    members: Members
    estimator: Estimator
    ranker: Ranker
    handover: Handover
    server: PeerServer
    on_forgotten: Callable[[], None]


class FleetLink:
    def __init__(
        self, settings: Settings, tls: Watched[ServerTls] | None, cleanup: contextlib.ExitStack
    ) -> None:
        self._directory = directory = Directory(directory_url(settings))
        self._peers = PeerClient(
            lambda: directory.secret,
            lambda: tls.value.peer if tls else socket_context(is_server=False),
            Staging() if settings.nixl else None,
        )
        cleanup.callback(self._peers.close)

    def open(
        self, state: TierState, placement: PlacementIndex, counters: Counter[str], s3: S3Backend
    ) -> PeerSource:
        return PeerSource(state, placement, counters, self._peers, s3.find_indexed)

    def join(
        self,
        alone: RemoteParts,
        make_sync: Callable[[Consistency], BucketSync],
        eventual: EventualConsistency,
        bucket: BucketLocator,
        chunks: SessionChunks,
    ) -> RemoteParts:
        directory, peers, sessions = self._directory, self._peers, alone.sync.sessions
        calls, puller, outbox = eventual.calls, eventual.puller, eventual.outbox
        namespaces, cache = bucket.namespaces, bucket.cache
        (source,) = (one for one in cache.sources if isinstance(one, PeerSource))
        members = Members(directory, f"{puller.state.record.writer:016x}")
        notices = Notices(directory, members, peers)
        homes = HomeSessions(notices.moved)
        announcer = Announcer(sessions, namespaces, cache, directory)
        sync = make_sync(
            FleetConsistency(
                calls,
                puller,
                outbox,
                eventual,
                directory,
                announcer,
                homes,
                notices,
                cache.counters,
            )
        )
        finder = PeerFinder(
            sessions, namespaces, cache, chunks, puller, directory, members, peers, source
        )
        early = EarlyFetcher(
            sessions,
            namespaces,
            cache,
            puller.histories,
            bucket,
            directory,
            members,
            peers,
            source,
            finder,
        )
        handoffs = BareHandoffs(announcer, directory, members, peers, puller, outbox, chunks)
        locator = FleetLocator(
            bucket,
            calls,
            namespaces,
            finder,
            early,
            source,
            announcer,
            homes,
            notices,
            outbox,
            handoffs,
        )
        estimator = Estimator(sync, namespaces, cache)
        ranker = Ranker(directory, members, peers, estimator, cache.costs)
        handover = Handover(
            sync, namespaces, cache, directory, members, peers, ranker, finder, source, announcer
        )
        responder = Responder(
            sessions,
            namespaces,
            cache,
            chunks,
            puller,
            locator,
            estimator,
            handover,
            homes,
            handoffs,
        )
        secret = SecretRefresher(calls, directory)

        async def check(deadline: Deadline) -> None:
            await directory.check(deadline.within(ASK_SECONDS))

        async def read_secret(deadline: Deadline) -> None:
            if not calls.is_down:
                with contextlib.suppress(Unavailable):
                    await calls.need(secret.read(), deadline)

        async def maintain() -> None:
            if directory.note:
                homes.clear()
            source.age()
            peers.close_idle()
            secret.start_if_due()

        def on_forgotten() -> None:
            homes.clear()
            announcer.rebuild()

        server = PeerServer(directory, members, responder, cache, source)
        return RemoteParts(
            sync,
            locator,
            [check, *alone.starts, read_secret],
            [*alone.jobs, announcer.run, announcer.run_rebuilds, every(1.0, maintain)],
            Fleet(directory, members, estimator, ranker, handover, server, on_forgotten),
        )
