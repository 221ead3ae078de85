"""The callers and the engine, which share this process, and the figures."""

import asyncio
import contextlib
import io
import json
import secrets
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
from aiohttp import web
from aiohttp.test_utils import TestServer

from kvtier.core.owners import SECRET_VARIABLE
from kvtier_bench.daemon import launch, private_folder
from kvtier_bench.errors import require
from kvtier_bench.peers.processes import free_ports, spawn
from kvtier_bench.peers.processor import family, used_seconds
from kvtier_bench.report import Progress

_CHAT = "/v1/chat/completions"
_CHUNK = (
    b'data: {"id":"chatcmpl-0123456789abcdef0123456789abcdef","object":"chat.completion.chunk",'
    b'"created":1790000000,"model":"mock","choices":[{"index":0,"delta":{"content":" word"},'
    b'"logprobs":null,"finish_reason":null,"token_ids":null}]}\n\n'
)
_END = b'data: {"choices":[],"usage":{"prompt_tokens":9,"completion_tokens":9}}\n\ndata: [DONE]\n\n'
_CALLER = b'{"caller": '


class Load(NamedTuple):
    callers: int
    turns: int
    chunks: int
    has_large_bodies: bool


class _Traffic:
    def __init__(self, http: aiohttp.ClientSession) -> None:
        self.url = ""
        self._http = http
        self._wanted: defaultdict[int, asyncio.Queue[bool]] = defaultdict(asyncio.Queue)
        """By caller: whether its stream is to have another chunk."""

    async def engine(self, request: web.Request) -> web.StreamResponse:
        head = await request.content.read(32)
        while await request.content.readany():
            pass
        if not head.startswith(_CALLER[:-1]):
            return web.json_response({"count": 9})
        wanted = self._wanted[int(head.partition(b":")[2].partition(b",")[0])]
        stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await stream.prepare(request)
        while await wanted.get():
            await stream.write(_CHUNK)
        await stream.write_eof(_END)
        return stream

    async def turn(self, caller: int, messages: list[Any], more: Iterator[object]) -> list[float]:
        """A stream with one chunk, and another for each of `more`. Gives when each came."""
        wanted, times = self._wanted[caller], []
        wanted.put_nowait(True)
        body = {"caller": caller, "messages": messages, "stream": True}
        async with self._http.post(self.url + _CHAT, json=body) as answer:
            require(answer.ok, f"a request got the status {answer.status}")
            while b"word" in await answer.content.readuntil(b"\n\n"):
                times.append(time.monotonic())
                wanted.put_nowait(next(more, None) is not None)
            await answer.read()
        require(bool(times), "a stream had no chunk")
        return times

    async def conversation(self, caller: int, turns: int, chunks: int) -> None:
        messages = []
        for _ in range(turns):
            messages.append({"role": "user", "content": secrets.token_hex(4) + " word" * 49})
            times = await self.turn(caller, messages, iter(range(chunks - 1)))
            require(len(times) == chunks, "a stream has lost chunks")
            messages.append({"role": "assistant", "content": " word" * 50})

    async def longest_pause_seconds(self, body: bytes) -> float:
        """That of a stream, while another caller sends this."""

        async def send() -> None:
            async with self._http.post(self.url + _CHAT, data=io.BytesIO(body)) as answer:
                require(answer.status in (200, 400), f"a body got the status {answer.status}")

        def meanwhile() -> Iterator[object]:
            sending = asyncio.create_task(send())
            while not sending.done():
                yield True
            sending.result()
            yield True

        times = await self.turn(0, [{"role": "user", "content": "hi"}], meanwhile())
        return max(later - earlier for earlier, later in pairwise(times))


def _bodies(share: float) -> Iterator[bytes]:
    """Each has that share of one of the limits on a body."""

    def repeated(item: str, count: int) -> str:
        return ",".join([item] * int(count * share - 16))

    text = "é" * int(2**24 * share - 64)
    for messages in (
        repeated('{"role":"user","content":"a"}', 2**16),
        repeated("1", 2**21),
        f'{{"content":[{repeated("1.5e-300", 2**21)}]}}',
        f'{{"content":[{repeated("[]", 2**20)}]}}',
        f'{{"content":[{repeated("9" * 639, 2**25 // 640)}]}}',
        f'{{"content":"{text}"}}',
    ):
        yield f'{{"messages":[{messages}]}}'.encode()


async def _rates(traffic: _Traffic, load: Load, pid: int) -> tuple[float, float]:
    """Requests and chunks, per second of the processor time of `pid` and its children."""

    async def seconds(turns: int, chunks: int) -> float:
        pids = family(pid)
        before = used_seconds(pids)
        await asyncio.gather(*(traffic.conversation(n, turns, chunks) for n in range(load.callers)))
        return used_seconds(pids) - before

    await seconds(2, 1)
    return (
        load.callers * load.turns / await seconds(load.turns, 1),
        load.callers * load.chunks / await seconds(1, load.chunks),
    )


async def measure(load: Load, processes: int, folder: Path, progress: Progress) -> dict[str, Any]:
    key, (proxy_port, port), rates = secrets.token_hex(16), free_ports(2), []
    async with contextlib.AsyncExitStack() as cleanup:
        daemon = cleanup.enter_context(launch(folder, host_memory="16MiB", disk_size=0))
        config = cleanup.enter_context(private_folder(folder)) / "gateway.toml"
        http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), headers={"X-Api-Key": key}
        )
        traffic, app = _Traffic(await cleanup.enter_async_context(http)), web.Application()
        app.router.add_route("*", "/{path:.*}", traffic.engine)
        engine = await cleanup.enter_async_context(TestServer(app))
        config.write_text(
            f'port = {port}\nprocesses = {processes}\nkeys = {{{key} = "acme"}}\n[[backends]]\n'
            f'model = "mock"\nurl = "{engine.make_url("")}"\nslots = {load.callers + 2}\n'
            f"daemon = {json.dumps(daemon.address)}\n"
        )
        for name, at, arguments in (
            ("the bare proxy", proxy_port, [f"{__package__}.proxy", proxy_port, engine.port]),
            ("the gateway", port, ["kvtier", "gateway", config]),
        ):
            progress(name)
            command, secret = [sys.executable, "-P", "-m", *arguments], {SECRET_VARIABLE: key}
            server = cleanup.enter_context(spawn(name, command, secret))
            await asyncio.to_thread(server.wait_for_port, at)
            traffic.url = f"http://127.0.0.1:{at}"
            rates.append(await _rates(traffic, load, server.pid))
        figures: dict[str, Any] = {
            f"{name}_per_core_second": {"gateway": ours, "bare_proxy": bare, "ratio": ours / bare}
            for name, bare, ours in zip(("requests", "chunks"), *rates, strict=True)
        }
        if load.has_large_bodies:
            progress("large bodies")
            figures["longest_pause_seconds"] = {
                f"bodies_at_1/{part}_of_the_limits": [
                    await traffic.longest_pause_seconds(body) for body in _bodies(1 / part)
                ]
                for part in (1, 16, 64)
            }
    return figures
