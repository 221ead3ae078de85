"""A low limit of open files slows calls down, and neither ends a worker nor shuts one out."""

import contextlib
import gc
import os
import resource
import signal
import socket
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import psutil

import kvtier
from kvtier.wire.address import parse_address
from kvtier.wire.deadline import Deadline
from kvtier.wire.rpc import call_sockets
from kvtier.wire.rpc.call import keep_grpc_running
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.sockets.base import short_name
from kvtier.wire.v1 import cache_pb2 as pb
from tests.support.daemon import BIN, wait_until
from tests.support.interrupts import interrupted
from tests.support.kv import SPEC
from tests.support.workers import run


def look_up_at_once(cache, count):
    """Each call holds its socket until all have one, or have turned to gRPC."""
    barrier = threading.Barrier(count)

    def together(original):
        def call(*arguments):
            # A client that another test has left open may call too, from a thread of its own.
            if threading.current_thread().name.startswith("burst"):
                barrier.wait(30)
            return original(*arguments)

        return call

    with (
        mock.patch.object(call_sockets, "_exchange", together(call_sockets._exchange)),
        mock.patch.object(Channel, "_call_grpc", together(Channel._call_grpc)),
        ThreadPoolExecutor(count, "burst") as threads,
    ):
        return list(threads.map(lambda _: cache.lookup([]), range(count)))


def limit_files(count, pid=0):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (count, hard))


def open_files(pid="self"):
    return len(os.listdir(f"/proc/{pid}/fd"))


def burst(address):
    limit_files(64)
    cache = kvtier.Client(address).cache(SPEC)
    print(look_up_at_once(cache, 70) == [0] * 70, open_files() < 32)


def test_a_burst_of_calls_leaves_a_worker_most_of_its_files(daemon):
    assert run(burst, daemon.address) == "True True"


def call_with_no_file_left(address):
    client = kvtier.Client(address, timeout=2)
    cache = client.cache(SPEC)
    limit_files(64)
    with contextlib.suppress(OSError):
        while True:
            os.dup(0)
    with mock.patch.object(call_sockets.CallSockets, "call", return_value=None):
        try:
            cache.lookup([])
        except kvtier.Unavailable:
            print("unavailable")


def test_a_worker_that_is_out_of_files_outlives_its_first_grpc_call(daemon):
    assert run(call_with_no_file_left, daemon.address) == "unavailable"


def test_idle_call_sockets_keep_no_one_out_of_the_daemon(make_daemon):
    daemon = make_daemon().start()
    limit_files(100, daemon.process.pid)
    assert look_up_at_once(daemon.cache(SPEC), 100) == [0] * 100
    wait_until(lambda: open_files(daemon.process.pid) < 75)
    assert daemon.cache(SPEC).save("chat", [1]) == 1


def test_a_daemon_that_is_out_of_files_says_so(make_daemon):
    daemon = make_daemon().start()
    limit_files(1, daemon.process.pid)
    daemon.client().cache(SPEC, timeout=0.2)
    wait_until(lambda: "the limit of open files (ulimit -Hn) is 1" in daemon.log)


def test_a_daemon_with_too_few_files_refuses_to_start(tmp_path):
    flags = ["--data-dir", tmp_path, "--listen", f"unix://{tmp_path}/sock"]
    command = ["prlimit", "--nofile=24", BIN / "kvtier", "serve", *flags]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1 and "at least 128 open files, but may have 24" in done.stderr


def test_an_interrupt_leaves_no_folder_open(tmp_path):
    def use():
        with short_name(tmp_path / "sock"):
            pass

    for point in range(1, interrupted(use, 0)[0] + 1):
        interrupted(use, point)
    gc.collect()
    assert str(tmp_path) not in map(os.path.realpath, Path("/proc/self/fd").iterdir())


def interrupt_calls_through_grpc(address):
    def interrupt_at(point):
        channel = Channel(parse_address(address))
        call = partial(channel.call, pb.ReportRequest(), pb.ReportResponse, Deadline.after(60))
        call()
        count, error = interrupted(call, point)
        call()
        channel.close()
        return count, error is not None

    keep_grpc_running()
    before = open_sockets()
    raised = [interrupt_at(point)[1] for point in range(1, interrupt_at(0)[0])]
    gc.collect()
    wait_until(lambda: open_sockets() == before)
    print(any(raised))


def open_sockets():
    return len(psutil.Process().net_connections("unix"))


def test_an_interrupt_at_any_point_of_a_grpc_call_leaves_no_socket_open(daemon):
    assert run(interrupt_calls_through_grpc, daemon.address) == "True"


def interrupt_a_call_that_is_never_answered(path):
    def interrupt_once_connected():
        held.append(listener.accept()[0])
        held[0].recv(1)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    held, listener = [], socket.create_server(path, family=socket.AF_UNIX)
    channel = Channel(parse_address(f"unix://{path}"))
    threading.Thread(target=interrupt_once_connected).start()
    try:
        channel.call(pb.ReportRequest(), pb.ReportResponse, Deadline.after(3600))
    except KeyboardInterrupt:
        print(channel.is_busy)


def test_an_interrupt_ends_a_grpc_call_that_waits():
    with tempfile.TemporaryDirectory() as folder:
        assert run(interrupt_a_call_that_is_never_answered, f"{folder}/sock") == "False"
