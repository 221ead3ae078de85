"""A low limit of open files slows calls down, and neither ends a worker nor shuts one out."""

import contextlib
import gc
import os
import resource
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import kvtier
from kvtier.wire.rpc import call_sockets
from kvtier.wire.rpc.channel import Channel
from kvtier.wire.sockets.base import short_name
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
