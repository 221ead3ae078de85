"""Objects that each live in a process of their own, and are called through a pipe."""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from typing import Any

import kvtier
from kvtier_bench.daemon import TIMEOUT_SECONDS
from kvtier_bench.errors import BenchError, require

# Forks of a process that has done the imports, and has no gRPC threads.
_FORKS = multiprocessing.get_context("forkserver")


def preload(modules: list[str]) -> None:
    """Before the first `start`. All actors then share one import of these."""
    _FORKS.set_forkserver_preload(modules)


class Actor:
    """It may be handed to another actor, which then makes the calls."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def send(self, method: str, *arguments: object) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` says why.
            self._pipe.send((method, arguments))

    def has_answered(self) -> bool:
        return self._pipe.poll()

    def receive(self) -> Any:
        require(self._pipe.poll(TIMEOUT_SECONDS), "a worker's process does not answer")
        try:
            answer = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise BenchError("a worker's process has died") from None
        if isinstance(answer, BenchError):
            raise answer
        return answer

    def call(self, method: str, *arguments: object) -> Any:
        self.send(method, *arguments)
        return self.receive()


def call_all(actors: Sequence[Actor], method: str, *arguments: object) -> list[Any]:
    """They work at once."""
    for actor in actors:
        actor.send(method, *arguments)
    return [actor.receive() for actor in actors]


@contextlib.contextmanager
def start(make: Callable[..., object], each: Sequence[tuple[Any, ...]]) -> Iterator[list[Actor]]:
    """An actor for each tuple of arguments to `make`. Leaving kills them."""
    with contextlib.ExitStack() as cleanup:
        actors = []
        for arguments in each:
            ours, theirs = _FORKS.Pipe()
            process = _FORKS.Process(target=_serve, args=(theirs, make, arguments))
            with theirs:
                process.start()
            actors.append(Actor(cleanup.enter_context(ours)))
            cleanup.callback(process.join)
            cleanup.callback(process.kill)
        for actor in actors:
            actor.receive()
        yield actors


def _serve(pipe: Connection, make: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    with contextlib.suppress(EOFError, ConnectionError, KeyboardInterrupt):
        try:
            target = make(*arguments)
            pipe.send(None)
            while True:
                method, arguments = pipe.recv()
                pipe.send(getattr(target, method)(*arguments))
        except (BenchError, kvtier.Error) as error:
            pipe.send(BenchError(str(error)))
