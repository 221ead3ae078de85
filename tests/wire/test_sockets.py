"""The socket layer alone: its blocking end against its event loop's end, on each kind of socket."""

import asyncio
import contextlib
import itertools
import os
import queue
import random
import select
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from kvtier.wire.address import TcpAddress
from kvtier.wire.deadline import Deadline
from kvtier.wire.security.tls import read_pem, socket_context
from kvtier.wire.sockets.base import IoVector
from kvtier.wire.sockets.blocking import connect, connect_unix, try_addresses
from kvtier.wire.sockets.listen import Acceptor, listen_tcp, listen_unix
from kvtier.wire.sockets.pool import SocketPool
from kvtier.wire.sockets.ring import accept_ring, offer_ring
from tests.support.daemon import wait_until
from tests.support.tls import Authority, read_identity
from tests.support.workers import within

# More than a socket holds.
LARGE = os.urandom(2**20) * 24


def later():
    return Deadline.after(30)


@pytest.fixture(scope="module")
def contexts(tmp_path_factory):
    authority = Authority(tmp_path_factory.mktemp("tls"))
    # So that a large transfer crosses many changes of key.
    server = socket_context(
        is_server=True, identity=read_identity(authority.issue("daemon")), rekey_bytes=2**20
    )
    return server, socket_context(is_server=False, authorities=read_pem("ca", authority.cert))


@pytest.fixture(params=["tcp", "tls", "unix", "ring"])
def serving(request, contexts, tmp_path):
    """Serves sockets with the coroutine that it is given, and gives the way to connect."""
    server_tls, client_tls = contexts if request.param == "tls" else (None, None)
    # Too long for a socket's address.
    path = tmp_path / ("x" * 120) / "sock"
    path.parent.mkdir()
    is_unix = request.param in ("unix", "ring")
    listening = [listen_unix(path)] if is_unix else listen_tcp(["127.0.0.1"], 0)
    loop, stop = asyncio.new_event_loop(), asyncio.Event()

    async def run(serve):
        async def greet(peer):
            if server_tls:
                await peer.start_tls(server_tls)
            if request.param == "ring":
                await offer_ring(peer)
            await serve(peer)

        acceptor = Acceptor(listening, greet, max_unauthenticated=8)
        await stop.wait()
        acceptor.close()
        await acceptor.wait_closed()

    def open_socket():
        if is_unix:
            opened = connect_unix(path, later())
            if request.param == "ring":
                accept_ring(opened, later())
                assert opened.ring is not None
        else:
            attempt = partial(connect, tls=client_tls, server_name="127.0.0.1")
            opened = try_addresses(TcpAddress(*listening[0].getsockname()), later(), attempt)
        return cleanup.enter_context(contextlib.closing(opened))

    def start(serve):
        thread = threading.Thread(target=loop.run_until_complete, args=(run(serve),))
        thread.start()
        cleanup.callback(thread.join)
        cleanup.callback(loop.call_soon_threadsafe, stop.set)
        return open_socket

    with contextlib.closing(loop), contextlib.ExitStack() as cleanup:
        yield start


async def echo(peer):
    while True:
        data = bytearray(int.from_bytes(await peer.receive(4)))
        await peer.transfer(IoVector.over([data], receive=True))
        await peer.transfer(IoVector.over([data], receive=False))


async def hang(peer):
    await asyncio.Event().wait()


def exchange(socket, data=b"hello"):
    socket.send(len(data).to_bytes(4) + data, later())
    assert socket.receive(len(data), later()) == data
    return socket


def test_every_byte_arrives_at_any_size(serving):
    socket = serving(echo)()
    for size_bytes in (0, 1, 2**14 + 1, 2**17, 2**17 + 1, len(LARGE)):
        exchange(socket, LARGE[:size_bytes])


def test_stretches_of_any_length_arrive_in_order(serving):
    socket, draw = serving(echo)(), random.Random(1)

    def cut(memory):
        steps = (draw.choice((1, 700, 2**14 - 1, 2**14, 40_000)) for _ in range(400))
        edges = [0, *itertools.accumulate(steps), len(memory)]
        return [memory[low:high] for low, high in itertools.pairwise(edges)]

    sent, received = memoryview(LARGE)[: 2**23], memoryview(bytearray(2**23))
    socket.transfer(IoVector.over([len(sent).to_bytes(4), *cut(sent)], receive=False), later())
    socket.transfer(IoVector.over(cut(received), receive=True), later())
    assert received == sent


def test_bytes_that_came_with_earlier_ones_need_no_wake_up(serving):
    socket = serving(echo)()
    assert socket.receive_now(9) == b""
    assert socket.ask(b"\0\0\0\3abc\0\0\0\1d", 1, later()) == b"a"
    assert socket.poll(select.POLLIN, 0) and socket.receive(3, later()) == b"bcd"
    assert socket.receive_now(9) == b""


def test_waits_end_at_the_deadline(serving):
    open_socket = serving(hang)
    with within(10), pytest.raises(TimeoutError):
        open_socket().receive(1, Deadline.after(0.02))
    with within(10), pytest.raises(TimeoutError):
        (full := open_socket()).send(LARGE, Deadline.after(0.05))
    wait_until(lambda: not full.try_send(LARGE))
    assert not full.is_closed


def test_an_end_of_file_is_an_error(serving):
    socket = serving(lambda peer: peer.send(b"abc"))()
    with pytest.raises(ConnectionError):
        socket.receive(4, later())
    assert socket.is_closed


def test_a_trickle_does_not_put_the_deadline_off_for_ever(serving):
    async def trickle(peer):
        while True:
            await peer.send(b"x")
            await asyncio.sleep(0.005)

    vector = IoVector.over([bytearray(2**20)], receive=True)
    with within(10), pytest.raises(TimeoutError):
        serving(trickle)().transfer(vector, Deadline.after(0.1), min_bytes_per_second=10_000)


def test_a_stream_of_messages_arrives_whole_before_its_end(serving):
    streams = queue.SimpleQueue()

    async def collect(peer):
        data = bytearray(await peer.receive(1))
        await peer.receive_until_closed(data.extend)
        streams.put(data)

    socket = serving(collect)()
    socket.send(LARGE[:100_000], later())
    socket.close()
    assert streams.get(timeout=30) == LARGE[:100_000]


def test_a_forked_child_keeps_no_socket(serving):
    socket = exchange(serving(echo)())
    if not (child := os.fork()):
        os._exit(0 if socket.is_closed else 1)
    assert os.waitpid(child, 0)[1] == 0
    exchange(socket)


def test_the_pool_reuses_a_socket_only_while_it_is_sound(serving):
    pool = SocketPool(max_busy=1, max_idle_per_destination=1)
    run = partial(pool.run, connect=serving(echo), work=exchange, deadline=later())
    first = run("a")
    assert run("a") is first and run("b") is not first
    with pytest.raises(ZeroDivisionError):
        run("a", work=lambda _: 1 / 0)
    assert first.is_closed
    (second := run("a")).shut_down()
    assert (third := run("a")) is not second
    pool.close_idle(3600)
    assert not third.is_closed
    pool.close()
    assert third.is_closed
    with pytest.raises(ConnectionAbortedError):
        run("a")


def test_the_pool_bounds_its_work_and_cancels_it_by_owner(serving):
    pool, began = SocketPool(max_busy=2, max_idle_per_destination=2), queue.SimpleQueue()

    def wait(socket):
        began.put(socket)
        socket.receive(1, later())

    run = partial(pool.run, None, serving(hang), wait)
    with ThreadPoolExecutor(2) as threads:
        first, second = (threads.submit(run, later(), owner) for owner in (1, 2))
        sockets = [began.get(timeout=30) for _ in range(2)]
        with pytest.raises(TimeoutError, match="busy"):
            run(Deadline.after(0.01))
        pool.cancel(1)
        assert isinstance(first.exception(10), OSError) and not second.done()
        pool.close()
        assert isinstance(second.exception(10), OSError)
    assert not pool.is_busy and all(socket.is_closed for socket in sockets)
