"""What befalls the soak's network, clocks and nodes. Each lasts as long as its context."""

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence

from kvtier_bench.network.site import Site
from kvtier_bench.network.switch import Impairment

MAX_SKEW_SECONDS = 300.0

Fault = Callable[[Site, random.Random], contextlib.AbstractContextManager[object]]
_Addresses = Sequence[str] | None
_Ends = Callable[[Site, random.Random], tuple[_Addresses, _Addresses]]


def _node(site: Site, rng: random.Random) -> list[str]:
    return [rng.choice(site.nodes).host.address]


def _two_sides(site: Site, rng: random.Random) -> tuple[_Addresses, _Addresses]:
    addresses = [node.host.address for node in rng.sample(site.nodes, len(site.nodes))]
    at = rng.randrange(1, len(addresses))
    return addresses[:at], addresses[at:]


def _node_and_all(site: Site, rng: random.Random) -> tuple[_Addresses, _Addresses]:
    return _node(site, rng), None


def _node_and_s3(site: Site, rng: random.Random) -> tuple[_Addresses, _Addresses]:
    return _node(site, rng), [site.s3.address]


def _node_and_directory(site: Site, rng: random.Random) -> tuple[_Addresses, _Addresses]:
    return _node(site, rng), [site.directory.address]


def _link(ends: _Ends, way: str = "both", delay_seconds: float = 0.0, loss: float = 1.0) -> Fault:
    @contextlib.contextmanager
    def fault(site: Site, rng: random.Random) -> Iterator[list[Impairment]]:
        near, far = ends(site, rng)
        pairs = {"out": [(near, far)], "in": [(far, near)], "both": [(near, far), (far, near)]}
        impairments = [Impairment(*pair, delay_seconds, loss) for pair in pairs[way]]
        with site.network.impaired(*impairments):
            yield impairments

    return fault


@contextlib.contextmanager
def _step_clock(site: Site, rng: random.Random) -> Iterator[str]:
    """It stays where it is put."""
    node, seconds = rng.choice(site.nodes), rng.uniform(-MAX_SKEW_SECONDS, MAX_SKEW_SECONDS)
    node.set_clock(seconds)
    yield f"{node.name} is {seconds:.0f} s ahead"


@contextlib.contextmanager
def _kill(site: Site, rng: random.Random) -> Iterator[str]:
    (node := rng.choice(site.nodes)).kill()
    yield node.name
    node.start()


FAULTS: dict[str, Fault] = {
    "slow-node": _link(_node_and_all, delay_seconds=0.15, loss=0.0),
    "lossy-node": _link(_node_and_all, loss=0.15),
    "isolate-node": _link(_node_and_all),
    "split-nodes": _link(_two_sides),
    "split-nodes-one-way": _link(_two_sides, "out"),
    "cut-s3": _link(_node_and_s3),
    "cut-to-s3": _link(_node_and_s3, "out"),
    "cut-from-s3": _link(_node_and_s3, "in"),
    "isolate-s3": _link(lambda site, _: ([site.s3.address], None)),
    "cut-directory": _link(_node_and_directory),
    "cut-to-directory": _link(_node_and_directory, "out"),
    "cut-from-directory": _link(_node_and_directory, "in"),
    "isolate-directory": _link(lambda site, _: ([site.directory.address], None)),
    "step-clock": _step_clock,
    "kill-node": _kill,
}
