"""The disk's write budget, on a daemon."""

import re
import shutil

import pytest

from kvtier.cli.reports import show_status
from kvtier.core.errors import StartupError
from kvtier.server.config.settings import Settings, load_settings
from kvtier.wire.v1 import admin_pb2 as pb
from tests.support.core import in_core
from tests.support.daemon import wait_until
from tests.support.kv import CHUNK, SPEC, restore, save, tokens_for

CHUNK_BYTES = 64 * 2**10
# A burst is a third of it: 15 chunks with their headers, and the start of one more, which passes.
BUDGET = "3MiB"


def save_many(daemon, seeds):
    cache = daemon.cache(SPEC)
    for seed in seeds:
        save(cache, f"chat-{seed}", tokens_for(seed, 4 * CHUNK))
    return cache


def disk_chunks(daemon):
    return daemon.status()["tiers"]["disk"]["chunks"]


@pytest.mark.parametrize(
    "settings",
    [{"policy": "learned"}, {"policy": "lru", "host_memory": "0"}, {"policy": "threshold"}],
    ids=str,
)
def test_the_budget_holds_through_flushes_restarts_and_crashes(make_daemon, settings):
    daemon = make_daemon(disk_writes_per_day=BUDGET, write_delay="0", **settings).start()
    cache = save_many(daemon, range(20))
    daemon.flush()
    written = disk_chunks(daemon)
    assert 12 <= written <= 16
    assert daemon.counter("over_budget_bytes.disk") == (80 - written) * CHUNK_BYTES
    assert daemon.log.count("disk_writes_per_day") == 1
    assert cache.history("chat-19") == tokens_for(19, 4 * CHUNK)

    daemon.kill()
    save_many(daemon.start(), range(20, 30))
    cache = save_many(daemon.restart(), range(30, 40))
    daemon.flush()
    assert written <= disk_chunks(daemon) <= 16
    assert restore(cache, "chat-0", tokens_for(0, 4 * CHUNK)).by_tier == {"disk": 4 * CHUNK}
    daemon.assert_sound()


def test_a_move_is_charged_but_not_held_back_and_a_larger_budget_counts_at_once(make_daemon):
    daemon = make_daemon(disk_writes_per_day=BUDGET, write_delay="1h").start()
    cache, tokens = daemon.cache(SPEC), tokens_for(99, 40 * CHUNK)
    save(cache, "long", tokens)
    daemon.move("long", "disk")
    save_many(daemon, [1])
    daemon.flush()
    assert disk_chunks(daemon) == 40
    shown = daemon.status()["tiers"]["disk"]["write_budget"]
    assert (shown["bytes_per_day"], shown["burst_bytes"]) == (3 * 2**20, 2**20)
    assert shown["left_bytes"] < 2**20 - 39 * CHUNK_BYTES
    report = daemon.admin("status").stdout
    assert "3 MiB a day, with 0 B of 1 MiB left" in report and "declined 9% of the KV" in report
    assert restore(cache, "long", tokens).by_tier == {"disk": len(tokens)}

    save_many(daemon.restart(disk_writes_per_day="1GiB", write_delay="0"), [2])
    wait_until(lambda: disk_chunks(daemon) == 44)


@pytest.mark.parametrize(
    ("hours", "asked_tib", "advice"),
    [(0.001, 2, "12 TiB"), (20, 9, "9 TiB"), (2400, 20, None)],
    ids=["a burst at the start", "a busy day", "a busy hour after quiet months"],
)
def test_status_names_a_budget_that_would_have_done(capsys, hours, asked_tib, advice):
    tib = 2**40
    status = pb.Status(uptime_seconds=hours * 3600)
    status.tiers["disk"].write_budget.CopyFrom(
        pb.WriteBudgetStatus(bytes_per_day=3 * tib, burst_bytes=tib)
    )
    status.counters["over_budget_bytes.disk"] = tib
    status.counters["written_bytes.disk"] = (asked_tib - 1) * tib
    show_status(status)
    found = re.search(r"disk_writes_per_day of (.*) or more", capsys.readouterr().out)
    assert (found and found[1]) == advice


def test_a_shutdown_spends_what_is_left_and_no_more(make_daemon):
    daemon = make_daemon(disk_writes_per_day=BUDGET, write_delay="1h").start()
    save_many(daemon, range(20))
    cache = daemon.restart().cache(SPEC)
    assert disk_chunks(daemon) == 16
    assert restore(cache, "chat-0", tokens_for(0, 4 * CHUNK)).by_tier == {"disk": 4 * CHUNK}


@pytest.mark.parametrize(("value", "drives"), [(None, 3), ("auto", 3), ("unlimited", None)])
def test_the_default_goes_by_the_drive_and_can_be_turned_off(tmp_path, value, drives):
    sizes = {"host_memory": "1MiB", "disk_size": "8MiB"}
    settings = Settings(data_dir=tmp_path, disk_writes_per_day=value, **sizes)

    async def budgets(core):
        return [budget.bytes_per_day for budget in core.cache.placement.budgets.values()]

    assert in_core(settings, budgets) == (
        [drives * shutil.disk_usage(tmp_path).total] if drives else []
    )


@pytest.mark.parametrize("value", ["off", "-1", "nan"])
def test_a_wrong_budget_is_refused(value):
    with pytest.raises(StartupError, match=r"disk_writes_per_day.*like 10TB, or unlimited"):
        load_settings(None, {"disk_writes_per_day": value})
