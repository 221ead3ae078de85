"""A fault in the daemon's own background work ends it, but costs nothing that it holds."""

import asyncio
import gc
import sys

import pytest

from kvtier import Conflict
from kvtier.eventloop.tasks import shielded
from tests.support.kv import SPEC, restore, save, tokens_for

_FAULTY = """
from pathlib import Path
from kvtier.cli import serve
from kvtier.history.sessions import Sessions

async def write_hints(sessions, real=Sessions.write_hints):
    if Path({switch!r}).exists():
        Path({switch!r}).unlink()
        raise ZeroDivisionError
    await real(sessions)

Sessions.write_hints = write_hints
serve.main()
"""


def test_kv_in_memory_reaches_the_disk_before_the_exit(make_daemon):
    daemon, tokens = make_daemon(write_delay="1h", policy="lru"), tokens_for(1, 600)
    switch = daemon.folder / "switch"
    daemon.command = [sys.executable, "-c", _FAULTY.format(switch=str(switch)), "serve"]
    save(daemon.start().cache(SPEC), "chat", tokens)
    switch.touch()
    assert daemon.process.wait(60) == 1
    assert "background work failed" in daemon.log and "ZeroDivisionError" in daemon.log
    (daemon.folder / "log").write_text("")
    assert restore(daemon.start().cache(SPEC), "chat", tokens).by_tier == {"disk": 600}


@pytest.mark.parametrize(("error", "is_logged"), [(Conflict, False), (ZeroDivisionError, True)])
def test_work_that_was_given_up_logs_only_a_fault(caplog, error, is_logged):
    async def work(ended):
        await asyncio.sleep(0.01)
        ended.set()
        raise error("late")

    async def run():
        ended = asyncio.Event()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(shielded(work(ended)), 0.001)
        await ended.wait()
        await asyncio.sleep(0.01)

    asyncio.run(run())
    gc.collect()
    assert bool(caplog.records) == is_logged
