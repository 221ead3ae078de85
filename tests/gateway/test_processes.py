"""`kvtier gateway` itself, on several processes. Each request has a connection of its own."""

import asyncio
import contextlib
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
from collections import Counter

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from kvtier.cli.serve import app
from kvtier.core.owners import SECRET_VARIABLE
from kvtier.gateway.config import ConfigFile
from kvtier.gateway.processes.shared import SharedMemory
from tests.gateway import rig
from tests.gateway.rig import CHAT, chat, closed_gate, until
from tests.support.monitoring import gateway_alerts
from tests.support.tls import free_port

RESPONSES = "/v1/responses"
BACKEND = '[[backends]]\nmodel = "m"\nurl = "http://127.0.0.1:1"\n'


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f'"{key}" = {toml(one)}' for key, one in value.items()) + "}"
    return f"[{', '.join(map(toml, value))}]" if isinstance(value, list) else json.dumps(value)


class Command:
    def __init__(self, folder, config, client):
        self.file, self._config, self._client = folder / "gateway.toml", config, client
        self.write()

    def write(self, **changes):
        lines = (f"{key} = {toml(one)}\n" for key, one in (self._config | changes).items())
        self.file.with_suffix(".new").write_text("".join(lines))
        self.file.with_suffix(".new").replace(self.file)

    async def metrics(self):
        answer = await self._client.get("/metrics", headers={"X-Api-Key": "watch"})
        families = text_string_to_metric_families(await answer.text())
        return [sample for family in families for sample in family.samples]

    async def values(self, name, **labels):
        found = (it for it in await self.metrics() if it.name == f"kvtier_gateway_{name}")
        return [it.value for it in found if labels.items() <= it.labels.items()]

    async def until(self, name, total, **labels):
        async with asyncio.timeout(120):
            while sum(await self.values(name, **labels)) != total:
                await asyncio.sleep(0.02)


@contextlib.asynccontextmanager
async def running(folder, *backends):
    settings = {"port": (port := free_port()), "monitor_key": "watch"}
    async with rig.behind(folder, port, backends, settings) as (it, config):
        it.client.headers["Connection"] = "close"
        command = Command(folder, config, it.client)
        # As conftest.py does, so that a loaded machine turns no daemon into a dead one.
        (folder / "sitecustomize.py").write_text(
            "from kvtier.gateway import backends\n"
            "backends._CALL_SECONDS = backends._CONNECT_SECONDS = 120\n"
        )
        path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        with (folder / "err").open("w") as err:
            command.process = process = subprocess.Popen(
                [sys.executable, "-P", "-m", "kvtier", "gateway", command.file, "--processes=2"],
                env=os.environ | {SECRET_VARIABLE: rig.SECRET, "PYTHONPATH": path},
                stderr=err,
            )
        try:
            await until(lambda: "listening" in (folder / "err").read_text() or process.poll())
            yield it, command
        finally:
            await it.finish()
            process.kill()
            process.wait()
            print(text := (folder / "err").read_text())
    assert "Traceback" not in text


async def they_act_as_one(it, command, daemon, model):
    opened = {}
    while len(opened) < 12 or not all((await command.values("cpu_seconds_total"))[1:]):
        answer = await it.post(text := f"opening {len(opened)}", key="guest")
        opened[text] = (await it.logged(answer))["session_id"]
    assert daemon.model(model)["capacity_slots"] == 8
    with closed_gate(daemon):
        for text, session_id in opened.items():
            answer = await it.post(key="guest", messages=chat(text, "a", "b"))
            assert (answer.status, (await it.logged(answer))["session_id"]) == (200, session_id)
    # A turn that another process has counted is not counted again.
    counted = [body for engine in it.engines for body in engine.counted]
    assert sum("messages" in body for body in counted) == len(opened)
    assert await command.values("requests_total", tenant="guest") == [2 * len(opened)]

    held = [it.post("hold", session="s") for _ in range(8)]
    await command.until("running_requests", 8)
    waiter = await it.post(stream=True)
    assert await command.values("waiting_requests") == [1]
    waiter.close()
    for post in held:
        post.cancel()
    await command.until("running_requests", 0)
    await until(lambda: not daemon.tickets_of("acme"))


async def large_json_goes_to_the_main_process(it, command, daemon):
    async def served_by_main(path, **body):
        before = await command.values("cpu_seconds_total")
        answer = await it.post(path=path, **body)
        text, line = await answer.text(), await it.logged(answer)
        assert answer.status == line["status"] == 200
        return text if (await command.values("cpu_seconds_total"))[0] > before[0] else None

    many = [{"role": "user", "content": [0] * 2**16}]
    assert not await served_by_main(CHAT)
    assert (await served_by_main(CHAT, messages=many, stream=True)).endswith("[DONE]\n\n")
    assert await served_by_main("/tokenize", messages=many)
    sent = json.loads(await served_by_main(CHAT, session="né", padding="x" * 2**22))
    assert rig.owner_of(sent)[:2] == ("né", "acme")
    large = json.loads(await served_by_main(RESPONSES, input=many))
    assert await served_by_main(RESPONSES, input="short", previous_response_id=large["id"])
    bad = b'{"messages": [%s1]}' % (b"1," * 2**20)
    answer = await it.client.post(CHAT, data=io.BytesIO(bad), headers={"X-Api-Key": "acme"})
    assert (answer.status, (await it.logged(answer))["error"]) == (400, "invalid_request")

    stream = await it.post(messages=[*many, *chat("hold")], stream=True)
    stream.close()
    assert (await it.logged(stream))["status"] == 499
    queued = await it.sent(path=RESPONSES, input="hold", background=True)
    await command.until("running_requests", 1)
    assert (await it.call("POST", f"{RESPONSES}/{queued['id']}/cancel"))[0] == 200
    await until(lambda: not daemon.tickets_of("acme"))


async def keys_follow_the_file(it, command):
    async def until_all_take(key, refusing):
        """Each front shows in the metrics that it has served, and none has answered wrongly."""
        before = await command.values("cpu_seconds_total")
        while True:
            statuses = [(await it.call("GET", "/v1/models", one))[0] for one in (key, refusing)]
            now = await command.values("cpu_seconds_total")
            if statuses != [200, 401]:
                before = now
            elif all(a > b for a, b in zip(now[1:], before[1:], strict=True)):
                return

    command.process.send_signal(signal.SIGHUP)
    command.write(keys={"new": "acme", "acme": "acme"})
    await until_all_take("new", refusing="guest")
    command.file.write_text("[")
    await command.until("stale_keys", 1)

    for front in (fronts := psutil.Process(command.process.pid).children()):
        front.kill()
    await until(lambda: not any(front.is_running() for front in fronts))
    await command.until("process_restarts_total", 2)
    assert [(await it.post(key=key)).status for key in ("new", "guest")] == [200, 401]


async def test_several_processes_are_one_gateway(tmp_path, daemon, backend):
    """One test, since their start is most of its cost."""
    async with running(tmp_path, *[backend | {"slots": 4}] * 2) as (it, command):
        await they_act_as_one(it, command, daemon, backend["model"])
        await large_json_goes_to_the_main_process(it, command, daemon)
        await keys_follow_the_file(it, command)

        queries = " ".join(rule["expr"] for rule in gateway_alerts().values())
        exported = {sample.name for sample in await command.metrics()}
        assert set() < set(re.findall(r"kvtier_gateway_\w+", queries)) <= exported

        stream = await it.post("hold", stream=True)
        fronts = psutil.Process(command.process.pid).children()
        for process in (command.process, *fronts):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
        await until(lambda: sum(front.is_running() for front in fronts) == 1)
        for engine in it.engines:
            engine.go.set()
        assert (await stream.text()).endswith("[DONE]\n\n")
        await until(lambda: command.process.poll() is not None)
        assert command.process.returncode == 0
        assert (await it.logged(stream))["status"] == 200
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    logged = Counter(line["request_id"] for line in lines if line["route"] == CHAT)
    assert set(logged.values()) == {1}


def test_a_port_that_another_gateway_has_is_refused(tmp_path):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as theirs:
        (tmp_path / "file").write_text(BACKEND)
        port = f"--port={theirs.getsockname()[1]}"
        ran = CliRunner().invoke(app, ["gateway", str(tmp_path / "file"), port])
    assert ran.exit_code == 1 and "already in use" in ran.output


@pytest.mark.parametrize("mistake", ["", "[", BACKEND, 'keys = {hidden = ""}\n' + BACKEND, None])
def test_a_mistake_in_the_file_leaves_the_keys_as_they_were(tmp_path, caplog, mistake):
    (path := tmp_path / "file").write_text('keys = {old = "acme"}\n' + BACKEND)
    file = ConfigFile(path, {"port": 1})
    path.unlink() if mistake is None else path.write_text(mistake)
    assert (file.reload(), file.is_refused, file.config.keys) == (False, True, {"old": "acme"})
    path.write_text('keys = {}\nmonitor_key = "new"\npatience_seconds = 1\n' + BACKEND)
    assert (file.reload(), file.reload(), file.is_refused) == (True, False, False)
    config = file.config
    assert (config.keys, config.monitor_key, config.patience_seconds) == ({}, "new", 30)
    assert "restart to change patience_seconds\n" in caplog.text and "hidden" not in caplog.text


def test_the_shared_table_forgets_the_oldest_of_a_bucket_and_takes_no_value_for_a_key():
    keys = [(number << 64).to_bytes(16) for number in range(1, 11)]
    with contextlib.closing(SharedMemory(1)) as shared, shared.table() as table:
        for key in keys[:9]:
            table.put(key, bytes(16))
            table.put(key, keys[9])
        assert [table.get(key) for key in keys] == [None, *[keys[9]] * 8, None]
