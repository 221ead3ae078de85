"""Two whole nodes in this process, so that their coverage guides a fuzzer.

The bucket is a dict, and the directory a stand-in that speaks Valkey's protocol on loopback.
"""

import asyncio
import contextlib
import gc
import logging
import socket
import tempfile
import threading
import time
from collections import defaultdict
from unittest import mock

import kvtier
from kvtier.remote.peers import client as peer_client
from kvtier.server.assembly import bucket as bucket_link
from kvtier.server.assembly import node
from kvtier.server.assembly.services import build_daemon
from kvtier.server.config.security import load_security, parse_addresses
from kvtier.server.config.settings import Settings
from tests.support.daemon import wait_until
from tests.support.dict_bucket import DictBucket


def encode_reply(value):
    match value:
        case None:
            return b"$-1\r\n"
        case int():
            return b":%d\r\n" % value
        case bytes():
            return b"$%d\r\n%s\r\n" % (len(value), value)
        case str():
            return f"{value}\r\n".encode()
    return b"*%d\r\n%s" % (len(value), b"".join(map(encode_reply, value)))


class Directory:
    """Nothing in it expires. `reply` turns each command's true result into what is sent."""

    def __init__(self):
        self.strings, self.sets = {}, defaultdict(dict)
        self.reply = lambda command, value: encode_reply(value)

    def _run(self, name, key=b"", *rest):
        match name:
            case b"TIME":
                return [b"%d" % time.time(), b"0"]
            case b"MGET":
                return [self.strings.get(one) for one in (key, *rest)]
            case b"SET":
                self.strings[key] = rest[0]
            case b"DEL":
                return int(bool(self.strings.pop(key, None) or self.sets.pop(key, None)))
            case b"ZADD":
                is_new = rest[-1] not in self.sets[key]
                self.sets[key][rest[-1]] = float(rest[-2])
                return int(is_new)
            case b"ZRANGE":
                return sorted(self.sets[key], key=self.sets[key].get, reverse=b"REV" in rest)
            case b"ZCARD":
                return len(self.sets[key])
        return "+OK"

    async def serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            while line := await reader.readline():
                command = [
                    (await reader.readexactly(int((await reader.readline())[1:]) + 2))[:-2]
                    for _ in range(int(line[1:]))
                ]
                value = self._run(*command)
                writer.write(data := self.reply(command, value))
                # Rather than have the node wait for the rest of a reply that was cut short.
                if isinstance(data, bytearray):
                    return


class Nodes(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.directory, self.daemons, self.clients = Directory(), [], []
        self._jobs, self._tracebacks, self._cleanup = [], [], contextlib.ExitStack()
        bucket, dial = DictBucket(), peer_client.try_addresses

        def dial_only_these(address, *more):
            """A lie may name any host. It is parsed as usual, but neither looked up nor called."""
            if (address.host, address.port) not in self.bulk_addresses:
                socket.getaddrinfo(address.host, address.port, flags=socket.AI_NUMERICHOST)
                raise ConnectionRefusedError
            return dial(address, *more)

        self.enter_context(mock.patch.object(bucket_link, "Bucket", lambda *_: bucket))
        self.enter_context(mock.patch.object(peer_client, "try_addresses", dial_only_these))
        self.services, build = [], node.NodeService
        keep = lambda *parts: self.services.append(build(*parts)) or self.services[-1]  # noqa: E731
        self.enter_context(mock.patch.object(node, "NodeService", keep))
        handler = logging.Handler()
        handler.emit = lambda one: one.exc_info and self._tracebacks.append(handler.format(one))
        logging.getLogger().addHandler(handler)
        self.callback(logging.getLogger().removeHandler, handler)
        self.callback(gc.unfreeze)
        sockets = self.enter_context(tempfile.TemporaryDirectory(prefix="kvtier-"))
        self._loop, self.bulk_addresses = asyncio.new_event_loop(), []
        self._loop.add_signal_handler = lambda *_: None
        thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        thread.start()
        self.callback(self._loop.close)
        self.callback(thread.join)
        self.callback(self._loop.call_soon_threadsafe, self._loop.stop)
        self.callback(lambda: self.run(self._stop()))
        self.run(self._start(folder, sockets))
        self.clients = [self.enter_context(kvtier.Client(d.addresses[0])) for d in self.daemons]
        self.fleets = [daemon.core.fleet for daemon in self.daemons]
        wait_until(lambda: not any(fleet.directory.note for fleet in self.fleets))
        (other,), (first,) = (self.run(fleet.members.others(0.0)) for fleet in self.fleets)
        self.members = [first, other]
        self.bulk_addresses = [(one.bulk_host, one.bulk_port) for one in self.members]

    def run(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result(60)

    async def _start(self, folder, sockets):
        self._server = await asyncio.start_server(self.directory.serve, "127.0.0.1", 0)
        url = f"redis://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        for name in "ab":
            (folder / name).mkdir()
            settings = Settings(
                data_dir=folder / name,
                listen=f"unix://{sockets}/{name}",
                s3="s3://bucket",
                directory=url,
                write_delay="1h",
                s3_poll="1h",
                host_memory="8MiB",
                disk_size="0",
                policy="lru",
                node_timeout="1h",
            )
            addresses = parse_addresses(settings.listen)
            access = load_security(settings, addresses)
            daemon = await build_daemon(settings, None, addresses, access, self._cleanup)
            self.daemons.append(daemon)
            self._jobs += [asyncio.ensure_future(job()) for job in daemon.jobs]

    async def _stop(self):
        for daemon in self.daemons:
            for on_stop in daemon.on_stop:
                await on_stop()
            await daemon.endpoints.stop(0)
        self._server.close()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.wait(others)
        await asyncio.to_thread(self._cleanup.close)

    def check(self):
        """No background work has ended, and nothing was raised that nobody expected."""
        assert not self._tracebacks, self._tracebacks[0]
        for job in self._jobs:
            assert not job.done(), job.result()
