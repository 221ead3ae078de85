"""Joins a service's methods to gRPC, behind the checks that every call must pass.

`GetHistory` is served by `get_history(request, call)`. A method that takes a stream gets an async
iterator of requests, and one that returns a stream gets a third argument, which sends bytes.
"""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator, Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import Message

from kvtier.core.errors import Error, PermissionDenied, Unavailable
from kvtier.server.auth.access import Access
from kvtier.server.auth.certificates import names_in_grpc
from kvtier.server.auth.tokens import ANYONE, Caller, Role
from kvtier.server.net.workers import WorkerRegistry
from kvtier.server.rpc.decoding import decode_request
from kvtier.wire.deadline import Deadline
from kvtier.wire.status import to_status

_DEFAULT_SECONDS = 3600.0
_CACHED_HANDLERS = 4096
# Any other service is for admins.
_OPEN_TO_WORKERS = ("Cache", "Transfer", "Pages", "Admission", "Locator")

OnCall = Callable[[str, str, float], None]
"""Is told each call's path, the name of its status code, and its seconds."""


class Call(NamedTuple):
    caller: Caller
    deadline: Deadline
    """A little before the caller's, so that a shorter answer still reaches it."""

    @property
    def tenant(self) -> str:
        return self.caller.tenant


def _fail(context: Any, error: Error) -> str:
    """Returns the name of the status code."""
    # Not `abort`, whose exception would keep the call's tokens alive until a collection.
    code, details, metadata = to_status(error)
    context.set_code(code)
    context.set_details(details)
    context.set_trailing_metadata(metadata)
    return code.name


def _refusal(error: Error, path: str, on_call: OnCall) -> Any:
    """Answers without reading the request, so that a stranger can't fill the daemon's memory."""

    async def refuse(_: object, context: Any) -> None:
        on_call(path, _fail(context, error), 0.0)

    return grpc.stream_stream_rpc_method_handler(refuse)


@contextlib.asynccontextmanager
async def _until_revoked(caller: Caller) -> AsyncIterator[None]:
    """Not a plain cancellation, after which gRPC would send no status."""
    scope = asyncio.timeout(None)
    try:
        async with scope:
            caller.streams.add(scope)
            try:
                yield
            finally:
                caller.streams.discard(scope)
    except TimeoutError:
        if not scope.expired():
            raise
        raise Unavailable("the caller's rights have changed, so this call has ended") from None


def _handler(
    descriptor: MethodDescriptor,
    method: Callable[..., Any],
    identify: Callable[[Any], Caller],
    workers: WorkerRegistry,
    on_end: Callable[[str, float], None],
) -> Any:
    """`identify` takes a call's context, and raises unless its caller may make the call."""
    names_lease = "lease" in descriptor.input_type.fields_by_name
    takes_stream, gives_stream = descriptor.client_streaming, descriptor.server_streaming

    def decode(data: bytes, caller: Caller) -> Message:
        request: Any = decode_request(descriptor.input_type, data)
        if names_lease:
            request.lease.connection = workers.own(caller, request.lease.connection)
        return request  # type: ignore[no-any-return]

    async def decode_all(stream: AsyncIterator[bytes], caller: Caller) -> AsyncIterator[Message]:
        async for data in stream:
            yield decode(data, caller)

    async def answer(data: Any, context: Any, call: Call) -> bytes | None:
        request = (decode_all if takes_stream else decode)(data, call.caller)
        if not gives_stream:
            response: Message = await method(request, call)
            return response.SerializeToString()
        # If these went with a first message that stalls, gRPC could never send a status.
        with contextlib.suppress(grpc.aio.InternalError):  # The caller has gone.
            await context.send_initial_metadata(())
            await method(request, call, context.write)
        return None

    async def handle(data: Any, context: Any) -> bytes | None:
        left_seconds = context.time_remaining()
        if left_seconds is None:
            left_seconds = _DEFAULT_SECONDS
        deadline = Deadline.after(max(0.0, 0.8 * left_seconds, left_seconds - 0.5))
        began_at, code = time.monotonic(), "OK"
        try:
            call = Call(identify(context), deadline)
            if not (takes_stream or gives_stream):
                return await answer(data, context, call)
            async with _until_revoked(call.caller):
                return await answer(data, context, call)
        except Error as error:
            code = _fail(context, error)
        except BaseException as error:
            code = "UNKNOWN" if isinstance(error, Exception) else "CANCELLED"
            raise
        finally:
            on_end(code, time.monotonic() - began_at)
        return None if gives_stream else b""

    kinds = ("stream" if is_stream else "unary" for is_stream in (takes_stream, gives_stream))
    return getattr(grpc, f"{'_'.join(kinds)}_rpc_method_handler")(handle)


class GuardedService(grpc.GenericRpcHandler):
    def __init__(
        self,
        descriptor: ServiceDescriptor,
        service: object,
        access: Access,
        workers: WorkerRegistry,
        on_call: OnCall,
    ) -> None:
        self._access = access
        self._workers = workers
        self._on_call = on_call
        self._role = Role.WORKER if descriptor.name in _OPEN_TO_WORKERS else Role.ADMIN
        self._methods = {
            f"/{descriptor.full_name}/{method.name}": (
                method,
                getattr(service, re.sub(r"(?<=.)([A-Z])", r"_\1", method.name).lower()),
            )
            for method in descriptor.methods
        }
        self._handler = lru_cache(_CACHED_HANDLERS)(self._make_handler)

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        if (path := handler_call_details.method) not in self._methods:
            return None
        try:
            caller = self._by_token(handler_call_details.invocation_metadata)
        except PermissionDenied as error:
            return _refusal(error, path, self._on_call)
        return self._handler(path, caller, id(caller))

    def _make_handler(self, path: str, caller: Caller, _: int) -> Any:
        """Cached by the caller's id too, since equal callers are revoked one by one."""

        def confirm(context: Any) -> Caller:
            # A request may come long after its headers.
            return self._by_token(context.invocation_metadata()) if caller.is_revoked else caller

        identify = confirm if self._access.certificates is None else self._by_certificate
        return _handler(*self._methods[path], identify, self._workers, partial(self._on_call, path))

    def _by_token(self, metadata: Any) -> Caller:
        authorization = str(dict(metadata or ()).get("authorization", ""))
        caller = self._access.tokens.authenticate(authorization)
        if caller.role < self._role:
            needed = "a worker's" if self._role is Role.WORKER else "an admin's"
            role = caller.role.name.lower()
            raise PermissionDenied(f"this needs {needed} token, not a {role} token")
        return caller

    def _by_certificate(self, context: Any) -> Caller:
        if context.peer().startswith("unix:"):
            return ANYONE
        assert self._access.certificates is not None
        caller = self._access.certificates.find(names_in_grpc(context.auth_context()))
        if caller.role < self._role:
            raise PermissionDenied(
                f"this needs the {self._role.name.lower()} role, and this certificate has the "
                f"{caller.role.name.lower()} role; name it in the daemon's tls_client_roles"
            )
        return caller
