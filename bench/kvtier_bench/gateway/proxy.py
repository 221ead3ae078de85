"""The limit: the gateway's HTTP library, and nothing else. It takes its port and the engine's."""

import sys

import aiohttp
from aiohttp import web


async def _make_app(engine_port: str) -> web.Application:
    engine = aiohttp.ClientSession(
        f"http://127.0.0.1:{engine_port}", connector=aiohttp.TCPConnector(limit=0)
    )

    async def copy(request: web.Request) -> web.StreamResponse:
        async with engine.post(request.path, data=await request.read()) as answer:
            stream = web.StreamResponse()
            await stream.prepare(request)
            async for data in answer.content.iter_any():
                await stream.write(data)
        return stream

    app = web.Application(client_max_size=2**25)
    app.router.add_post("/{path:.*}", copy)
    return app


if __name__ == "__main__":
    web.run_app(_make_app(sys.argv[2]), host="127.0.0.1", port=int(sys.argv[1]), access_log=None)
