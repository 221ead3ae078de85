"""One gRPC call, which ends at its deadline even if the peer reads nothing.

gRPC ends a send only when its write to the socket has ended, whatever the deadline. Its Python
stubs wait for the send and the status together, so a full socket holds them for good. This goes
one layer down, to the batches of operations that the stubs are made of, and waits for the status
alone. It is the only module that does.
"""

import enum
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Self, TypeVar

import grpc
from grpc._cython import cygrpc as core  # type: ignore[attr-defined]

from kvtier.threads.interrupts import unlock, using
from kvtier.threads.primitives import cancellable
from kvtier.wire.deadline import Deadline
from kvtier.wire.forks import no_fork
from kvtier.wire.rpc.reaper import reaper
from kvtier.wire.status import CODES_BY_NUMBER, Status

Result = TypeVar("Result")
Metadata = tuple[tuple[str, str], ...] | None

# What a child inherited belongs to the parent: it is kept, so that nothing closes it.
_inherited: list[object] = []
_idle_channels: dict[int, grpc.Channel] = {}
"""By process id."""


def keep_grpc_running() -> None:
    """From now on, by a channel that never connects.

    gRPC starts with its first channel, and aborts the process if it is out of file descriptors
    then. It stops behind its last, on a thread whose locks a forked child would wait for.
    """

    def start() -> None:
        _idle_channels[os.getpid()] = grpc.insecure_channel("unix:/dev/null")

    if os.getpid() not in _idle_channels:
        no_fork.run(start)


class _Batch(enum.Enum):
    SEND = enum.auto()
    RECEIVE = enum.auto()
    STATUS = enum.auto()
    # These two are empty, so they end at once.
    WAKE = enum.auto()
    PROBE = enum.auto()


class GrpcConnection:
    """One gRPC channel. It closes when the last call that uses it drops it."""

    def __init__(self, channel: grpc.Channel, tls: object) -> None:
        self.pid = os.getpid()
        self.tls = tls
        """The files that it was made from."""
        self.channel: Any = channel

    def __del__(self) -> None:
        if hasattr(self, "channel"):
            if self.pid == os.getpid():
                no_fork.run(self.channel.close)
            else:
                _inherited.append(self.channel)


class ClientCall:
    """For one thread, inside `run`. Any thread may `cancel`."""

    def __init__(
        self,
        connect: Callable[[], GrpcConnection],
        path: bytes,
        metadata: Metadata,
        deadline: Deadline,
        open_calls: set["ClientCall"],
    ) -> None:
        self._connect, self._path, self._metadata = connect, path, metadata
        self._deadline, self._open_calls = deadline, open_calls
        self.connection: GrpcConnection | None = None
        self._call: Any = None
        self._status: Any = None
        self._is_over = False
        self._is_cancelled = False
        self._was_interrupted = False

    def run(self, work: Callable[["ClientCall"], Result]) -> Result:
        """The main thread hands the work to another, if one can be had.

        A signal that comes while gRPC waits is handled as gRPC takes the batch that has ended.
        An interrupt there loses the batch, and the call then keeps its socket open for good.
        """
        cancel = partial(no_fork.run, self.cancel)
        return cancellable(partial(using, self, work), cancel, "kvtier-grpc")

    def __enter__(self) -> Self:
        # With GRPC_ENABLE_FORK_SUPPORT, a child would wait for good for the calls it inherits.
        no_fork.enter(self, None if core.is_fork_support_enabled() else self._wake)
        self._open_calls.add(self)
        self.connection = self._connect()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def begin(self, request: bytes | None, *, has_one_reply: bool) -> None:
        """Without a `request`, `send` brings them."""
        sends = [core.SendInitialMetadataOperation(self._metadata, 0)]
        if request is not None:
            sends += [core.SendMessageOperation(request, 0), core.SendCloseFromClientOperation(0)]
        self._status = core.ReceiveStatusOnClientOperation(0)
        ends = [core.ReceiveInitialMetadataOperation(0), self._status]
        if has_one_reply:
            self._reply = core.ReceiveMessageOperation(0)
            ends.append(self._reply)
        self._guarded(self._begin, ((sends, _Batch.SEND), (ends, _Batch.STATUS)))
        if self._is_cancelled:
            self.cancel()
        if request is None:
            self._guarded(self._wait, _Batch.SEND)

    def send(self, request: bytes | None) -> bool:
        """None says that there are no more. Returns whether the call goes on."""
        if request is None:
            return self._step(core.SendCloseFromClientOperation(0), _Batch.SEND)
        return self._step(core.SendMessageOperation(request, 0), _Batch.SEND)

    def receive(self) -> bytes | None:
        """The next of many replies, or None after the last."""
        receive = core.ReceiveMessageOperation(0)
        return receive.message() if self._step(receive, _Batch.RECEIVE) else None

    def failure(self) -> Status | None:
        """Wait for the end of the call."""
        self._guarded(self._wait, _Batch.STATUS)
        status = self._status
        code = CODES_BY_NUMBER.get(status.code(), grpc.StatusCode.UNKNOWN)
        if code is grpc.StatusCode.OK:
            return None
        return Status(code, status.details() or "", dict(status.trailing_metadata() or ()))

    def reply(self) -> bytes:
        """The one reply of a call that did not fail."""
        return self._reply.message() or b""

    def cancel(self) -> None:
        """Even before the call has begun."""
        self._is_cancelled = True
        if (call := self._call) is not None:
            self._guarded(call.cancel, core.StatusCode.cancelled, "the caller gave up")

    def close(self) -> None:
        if self._call is not None and not self._is_over:
            self.cancel()
        if self._call is not None and not self._guarded(_drain, self._call):
            self._hide_from_forks()
            call, self._call = self._call, None
            reaper.add(partial(_free, call, self.connection, self._was_interrupted))
        self._call = self.connection = None
        self._open_calls.discard(self)
        no_fork.leave(self)

    def _begin(self, batches: object) -> None:
        assert self.connection is not None
        self._call = self.connection.channel._channel.segregated_call(
            core.PropagationConstants.GRPC_PROPAGATE_DEFAULTS,
            self._path,
            None,
            time.time() + self._deadline.left_seconds,
            self._metadata,
            None,
            batches,
        )

    def _step(self, operation: object, batch: _Batch) -> bool:
        if self._is_over or not self._guarded(self._call.operate, (operation,), batch):
            return False
        return self._guarded(self._wait, batch)

    def _wait(self, batch: _Batch) -> bool:
        """Whether the batch ended. Only a send can outlast the status, and is not waited for."""
        while batch is _Batch.RECEIVE or not self._is_over:
            ended = self._call.next_event().tag
            if ended is _Batch.STATUS:
                self._is_over = True
            elif ended is _Batch.WAKE:
                no_fork.enter(self, self._wake)
            if ended is batch:
                return True
        return False

    def _wake(self) -> None:
        if (call := self._call) is not None:
            self._guarded(call.operate, (), _Batch.WAKE)

    def _guarded(self, work: Callable[..., Result], *arguments: object) -> Result:
        try:
            return work(*arguments)
        except BaseException as error:
            self._was_interrupted = True
            unlock(error)
            self._hide_from_forks()
            raise

    def _hide_from_forks(self) -> None:
        """So that no forked child waits for this call."""
        if self.connection is not None:
            core.fork_unregister_channel(self.connection.channel)


def _drain(call: Any) -> bool:
    """Take the batches that have ended, without waiting. gRPC frees the call with the last."""
    while call.operate((), _Batch.PROBE):
        if call.next_event().tag is _Batch.PROBE:
            return False
        while call.next_event().tag is not _Batch.PROBE:
            pass
    return True


def _free(call: Any, kept_open: GrpcConnection | None, was_interrupted: bool) -> bool:
    # gRPC loses a batch whose end meets an interrupt, and then the call is never drained.
    return _drain(call) or was_interrupted
