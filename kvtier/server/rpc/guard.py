"""Joins a service's methods to gRPC, behind the checks that every call must pass.

`GetHistory` is served by `get_history(request, call)`. A method that takes a stream gets an async
iterator of requests, and one that returns a stream gets a third argument, which sends bytes.
"""

import asyncio
import contextlib
import re
import time
from collections.abc import AsyncIterator, Callable, Iterable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from kvtier.core.errors import Error, InvalidArgument, PermissionDenied, Unavailable
from kvtier.core.limits import MAX_PARSED_BYTES, check_tenant
from kvtier.core.rope import Buffer
from kvtier.server.auth.access import Access
from kvtier.server.auth.certificates import names_in_grpc
from kvtier.server.auth.tokens import ANYONE, Caller, Role
from kvtier.server.net.workers import WorkerRegistry
from kvtier.server.rpc.decoding import decode_request
from kvtier.server.rpc.long_prompts import has_prompt, split_ids
from kvtier.wire.deadline import LONGEST_SECONDS, Deadline
from kvtier.wire.status import to_status

_DEFAULT_SECONDS = 3600.0
_CACHED_HANDLERS = 4096
# Any other service is for admins.
_OPEN_TO_WORKERS = (
    "Cache",
    "Transfer",
    "Pages",
    "Ranks",
    "Events",
    "Admission",
    "Locator",
    "Outcomes",
)

OnCall = Callable[[str, str, float], None]
"""Is told each call's path, the name of its status code, and its seconds."""


class Call(NamedTuple):
    caller: Caller
    deadline: Deadline
    """A little before the caller's, so that a shorter answer still reaches it."""
    ids: Buffer = b""
    """Those of a long prompt, which its request then lacks."""

    @property
    def tenant(self) -> str:
        return self.caller.tenant

    def tenant_for(self, named: str) -> str:
        """The tenant that a request names, or else the caller's own."""
        if named in ("", self.tenant):
            return self.tenant
        if self.caller.role < Role.TRUSTED:
            raise PermissionDenied("it takes the trusted role to act for another tenant")
        return check_tenant(named)


def deadline_within(left_seconds: float) -> Deadline:
    """A call's, whose caller waits this long."""
    return Deadline(time.monotonic() + max(0.0, 0.8 * left_seconds, left_seconds - 0.5))


class Method:
    """One method of a service, as gRPC and the call sockets both serve it."""

    def __init__(
        self, descriptor: MethodDescriptor, service: Any, workers: WorkerRegistry, on_call: OnCall
    ) -> None:
        self.path = f"/{descriptor.containing_service.full_name}/{descriptor.name}"
        is_open = descriptor.containing_service.name in _OPEN_TO_WORKERS
        self.role = Role.WORKER if is_open else Role.ADMIN
        self.takes_stream: bool = descriptor.client_streaming
        self.gives_stream: bool = descriptor.server_streaming
        self.serve = getattr(service, re.sub(r"(?<=.)([A-Z])", r"_\1", descriptor.name).lower())
        self.on_end = partial(on_call, self.path)
        self._input = descriptor.input_type
        self._names_lease = "lease" in self._input.fields_by_name
        self._has_prompt = has_prompt(self._input)
        self._workers = workers

    def decode(self, data: bytes | memoryview, caller: Caller) -> Message:
        # Parsing can take 16 times a request's size in memory, before any other limit is seen.
        if len(data) > MAX_PARSED_BYTES and self.role is Role.WORKER:
            raise InvalidArgument(
                f"the request has {len(data)} bytes besides its prompt's ids; the limit is "
                f"{MAX_PARSED_BYTES}"
            )
        request: Any = decode_request(self._input, data)
        if self._names_lease:
            lease = request.lease
            lease.connection = self._workers.own(caller, lease.connection)
        return request  # type: ignore[no-any-return]

    def decode_call(self, data: Buffer, call: Call) -> tuple[Message, Call]:
        """`decode` for a call's only request. A long prompt's ids move to the call."""
        if self._has_prompt:
            data, ids = split_ids(data)
            call = call._replace(ids=ids) if ids else call
        return self.decode(data, call.caller), call


def _fail(context: Any, error: Error) -> str:
    """Returns the name of the status code."""
    # Not `abort`, whose exception would keep the call's tokens alive until a collection.
    code, details, metadata = to_status(error)
    context.set_code(code)
    context.set_details(details)
    context.set_trailing_metadata(metadata)
    return code.name


def _refusal(error: Error, method: Method) -> Any:
    """Answers without reading the request, so that a stranger can't fill the daemon's memory."""

    async def refuse(_: object, context: Any) -> None:
        method.on_end(_fail(context, error), 0.0)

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


def _handler(method: Method, identify: Callable[[Any], Caller]) -> Any:
    """`identify` takes a call's context, and raises unless its caller may make the call."""
    takes_stream, gives_stream = method.takes_stream, method.gives_stream

    async def decode_all(stream: AsyncIterator[bytes], caller: Caller) -> AsyncIterator[Message]:
        async for data in stream:
            yield method.decode(data, caller)

    async def answer(data: Any, context: Any, call: Call) -> bytes | None:
        request, call = (
            (decode_all(data, call.caller), call)
            if takes_stream
            else method.decode_call(data, call)
        )
        if not gives_stream:
            response: Message = await method.serve(request, call)
            return response.SerializeToString()
        # If these went with a first message that stalls, gRPC could never send a status.
        with contextlib.suppress(grpc.aio.InternalError):  # The caller has gone.
            await context.send_initial_metadata(())
            await method.serve(request, call, context.write)
        return None

    async def handle(data: Any, context: Any) -> bytes | None:
        left_seconds = context.time_remaining()
        if left_seconds is None:
            left_seconds = _DEFAULT_SECONDS
        deadline = deadline_within(min(left_seconds, LONGEST_SECONDS))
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
            method.on_end(code, time.monotonic() - began_at)
        return None if gives_stream else b""

    kinds = ("stream" if is_stream else "unary" for is_stream in (takes_stream, gives_stream))
    return getattr(grpc, f"{'_'.join(kinds)}_rpc_method_handler")(handle)


class GuardedMethods(grpc.GenericRpcHandler):
    def __init__(self, methods: Iterable[Method], access: Access) -> None:
        self._access = access
        self._methods = {method.path: method for method in methods}
        self._handler = lru_cache(_CACHED_HANDLERS)(self._make_handler)

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> Any:
        if (method := self._methods.get(handler_call_details.method)) is None:
            return None
        try:
            caller = self._by_token(method.role, handler_call_details.invocation_metadata)
        except PermissionDenied as error:
            return _refusal(error, method)
        return self._handler(method, caller, id(caller))

    def _make_handler(self, method: Method, caller: Caller, _: int) -> Any:
        """Cached by the caller's id too, since equal callers are revoked one by one."""

        def confirm(context: Any) -> Caller:
            # A request may come long after its headers.
            if caller.is_revoked:
                return self._by_token(method.role, context.invocation_metadata())
            return caller

        if self._access.certificates is None:
            return _handler(method, confirm)
        return _handler(method, partial(self._by_certificate, method.role))

    def _by_token(self, role: Role, metadata: Any) -> Caller:
        authorization = str(dict(metadata or ()).get("authorization", ""))
        caller = self._access.tokens.authenticate(authorization)
        if caller.role < role:
            needed = "a worker's" if role is Role.WORKER else "an admin's"
            held = caller.role.name.lower()
            raise PermissionDenied(f"this needs {needed} token, not a {held} token")
        return caller

    def _by_certificate(self, role: Role, context: Any) -> Caller:
        if context.peer().startswith("unix:"):
            return ANYONE
        assert self._access.certificates is not None
        caller = self._access.certificates.find(names_in_grpc(context.auth_context()))
        if caller.role < role:
            raise PermissionDenied(
                f"this needs the {role.name.lower()} role, and this certificate has the "
                f"{caller.role.name.lower()} role; name it in the daemon's tls_client_roles"
            )
        return caller
