"""A planted violation for each of the soak's checks. Whole soaks are in tests/services."""

import os
import random
import signal
import subprocess
import sys
from contextlib import closing, contextmanager

import numpy as np
import pytest
from kvtier_bench.errors import BenchError
from kvtier_bench.pure_kv import state_for
from kvtier_bench.soak import checks, leaks, node, run, traffic, workers
from kvtier_bench.soak.disk import small_disk
from kvtier_bench.soak.engine import Engine
from kvtier_bench.soak.faults import FAULTS, Fault
from kvtier_bench.soak.ledger import History, Ledger, Talk
from kvtier_bench.soak.orders import SPECS, Order
from kvtier_bench.soak.record import Record, Violation
from kvtier_bench.soak.rig import Rig

import kvtier
from tests.support.damage import flip, flip_history
from tests.support.kv import kv_for, poisoned, tokens_for

SPEC = SPECS["small"]


@contextmanager
def violation(kind, message):
    with pytest.raises(Violation, match=message) as raised:
        yield
    assert raised.value.kind == kind


@pytest.fixture
def record(tmp_path):
    with closing(Record(tmp_path / "events.jsonl")) as record:
        yield record


@pytest.fixture
def attach(record, tmp_path):
    """Gives the soak's view of a daemon of the tests."""

    def attach(daemon):
        places = {"data_dir": daemon.data_dir, "listen": daemon.address}
        places["disk_dirs"] = daemon.data_dir / "kv"
        return node.Node(places, tmp_path / "daemon.log", None, record)

    return attach


@pytest.fixture
def worker(daemon, record, tmp_path):
    worker = workers.Worker(0, workers.Route("local", daemon.address), tmp_path, record)
    yield worker
    worker.close()


@pytest.fixture
def cache(daemon):
    with kvtier.Client(daemon.address) as client:
        yield client.cache(SPEC, timeout=20)


@pytest.mark.parametrize("way", ["plain", "layers", "prefill"])
def test_one_wrong_bit_is_seen(cache, session, way):
    tokens, engine = tokens_for(len(way), 600), Engine({"small": cache})
    kv = kv_for(tokens, SPEC)
    kv[1][1].view(np.uint16)[1, 400, 3] ^= 1
    cache.save(session, tokens, kv)
    right = engine.answer(Order("restore", "small", session, tokens, way, end=400))
    assert (right.violation, right.by_tier) == (None, {"host": 400})
    wrong = engine.answer(Order("restore", "small", session, tokens, way, end=600))
    assert wrong.violation == "wrong byte" and "the first at 400" in wrong.message


@pytest.mark.parametrize("way", ["plain", "layers", "prefill"])
@pytest.mark.parametrize("model", ["hybrid", "recurrent"])
def test_a_snapshot_of_another_position_is_seen(daemon, session, model, way):
    spec, tokens = SPECS[model], tokens_for(len(way), 600)
    engine = Engine({model: (cache := daemon.cache(spec))})
    engine.answer(Order("save", model, session, tokens, end=600, snapshots=[400]))
    right = engine.answer(Order("restore", model, session, tokens, way, end=600))
    assert (right.violation, right.by_tier) == (None, {"host": 400})
    cache.save(session, tokens, snapshots={600: state_for(tokens[:599], spec)})
    wrong = engine.answer(Order("restore", model, session, tokens, way, end=600))
    assert wrong.violation == "wrong byte" and "not that at 600" in wrong.message


def test_a_write_outside_the_range_or_after_the_call_is_seen(cache, session, monkeypatch):
    tokens, engine = tokens_for(100, 600), Engine({"small": cache})
    engine.answer(Order("save", "small", session, tokens, end=600))
    order = Order("restore", "small", session, tokens, start=10, end=500)
    restore, given, stray = cache.restore, [], []

    def straying(session, into, *arguments, state):
        given.append(into)
        into[0][0][0, stray] = 0
        return restore(session, into, *arguments)

    monkeypatch.setattr(cache, "restore", straying)
    for stray[:] in ([9], [500]):
        assert "wrote outside" in engine.answer(order).message
    stray.clear()
    assert engine.answer(order).violation is None
    given[-1][0][0][0, 20] = 0
    assert "after its end" in engine.answer(order).message


def test_an_unanswered_save_may_land_until_another_has():
    first, lost, second = History(1, (1,)), History(2, (1, 2)), History(2, (1, 3))
    talk = Talk("talk", "small", first, [lost])
    talk.found(first)
    talk.found(lost)
    with violation("lost history", "has version 1 .* must have version 2"):
        talk.found(first)
    talk = Talk("talk", "small", first, [lost])
    talk.acknowledged(second)
    for wrong in (lost, History(), second._replace(metadata="other")):
        with violation("lost history", "talk has"):
            talk.found(wrong)


def test_what_a_killed_worker_had_acknowledged_still_counts(daemon, cache, worker, attach, record):
    talk = Talk("soak-talk", "small")
    caller = traffic.Caller(worker, attach(daemon), Ledger([]), random.Random(0), record)
    assert caller.save(talk, (), wait_for_s3=False)
    worker.restart()
    assert caller.read(talk)
    cache.delete(talk.name)
    with violation("lost history", "has version 0"):
        caller.read(talk)

    os.kill(worker.process.pid, signal.SIGKILL)
    with violation("crash", "exited with -9"):
        caller.read(talk)


def test_a_worker_that_does_not_answer_is_a_hang(daemon, worker, monkeypatch, tmp_path):
    order = Order("lookup", "small", None, [1])
    assert not worker.ask(order).error
    monkeypatch.setattr(workers, "HANG_SECONDS", 0.5)
    daemon.pause()
    try:
        with violation("hang", "no answer came"):
            worker.ask(order)
    finally:
        daemon.resume()
    assert "in lookup" in (tmp_path / f"{worker.name}.log").read_text()


def test_a_lease_that_stays_is_a_leak(daemon, cache, session, attach, monkeypatch):
    monkeypatch.setattr(node, "PATIENCE_SECONDS", 0.3)
    with cache.save_layers(session, tokens_for(200, 300), poisoned(300, SPEC)) as saving:
        with violation("leak", "leases"):
            checks.leases(attach(daemon))
        saving.close()
    daemon.assert_idle()
    checks.leases(attach(daemon))


def test_verify_may_find_only_the_damage_that_was_dealt(make_daemon, attach):
    daemon, tokens = make_daemon().start(), tokens_for(1, 600)
    cache, kv = daemon.cache(SPEC), kv_for(tokens, SPEC)

    def damage_a_chunk():
        cache.save("talk", tokens, kv)
        daemon.move("talk", "disk")
        flip(daemon.data_dir / "kv/extents.0", kv[0][0][0, 1].tobytes())

    damage_a_chunk()
    with violation("unsound", "disk tier is damaged"):
        checks.soundness(attach(daemon), has_flipped=False)
    damage_a_chunk()
    checks.soundness(attach(daemon), has_flipped=True)
    flip_history(daemon, "talk")
    with violation("unsound", "'talk' is damaged"):
        checks.soundness(attach(daemon), has_flipped=True)


@pytest.mark.parametrize(
    ("step", "field"),
    [
        ("b'x' * 2**20", "memory_bytes"),
        ("mmap.mmap(-1, 2**20); kept[-1].write(b'x' * 2**20)", "memory_bytes"),
        ("os.dup(0)", "descriptors"),
        ("threading.Timer(600, print); kept[-1].daemon = True; kept[-1].start()", "threads"),
        ("b'x' * 2**20 * (len(kept) < 10)", None),
    ],
)
def test_steady_growth_is_a_leak_and_warming_up_is_not(step, field):
    code = "import mmap, os, sys, threading\nkept = []\nfor _ in sys.stdin:\n"
    code += f"    kept.append(0); kept[-1] = {step}; print(flush=True)"
    pipes, samples = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}, []
    with subprocess.Popen([sys.executable, "-S", "-c", code], **pipes) as child:
        for _ in range(40):
            child.stdin.write(b"\n")
            child.stdout.readline()
            samples.append(leaks.sample(child.pid))
    if field is None:
        leaks.check("child", samples)
    else:
        with violation("leak", f"child grew in {field}"):
            leaks.check("child", samples)


def test_a_run_that_proves_nothing_fails(record, monkeypatch):
    record.count("hit_tokens.host")
    record.count("transport_tokens.local")
    assert checks.hits(record, ["host", "disk"], ["local", "bulk"]) == ["disk", "bulk"]

    monkeypatch.setitem(FAULTS, "toothless", Fault(lambda hand: False, "s3"))
    monkeypatch.setattr(run, "_RETRY_SECONDS", 0)
    rig = Rig(record, None, None, None, None, [], None, [])
    with violation("untested", "toothless did not bite"):
        run._Soak(run.Plan(0, 0, 2, 1, []), rig, print)._deal(["toothless"], 0, 0)


def test_a_traceback_in_a_log_is_a_crash(tmp_path):
    (tmp_path / "daemon.log").write_text("INFO serving\n")
    checks.logs(tmp_path)
    with (tmp_path / "worker.log").open("w") as log:
        subprocess.run([sys.executable, "-S", "-c", "1 / 0"], stderr=log)
    with violation("crash", "(?s)worker.log .*ZeroDivisionError"):
        checks.logs(tmp_path)


def test_only_a_small_empty_file_system_is_filled(tmp_path):
    with pytest.raises(BenchError, match="will be filled"), small_disk(tmp_path, tmp_path):
        pass
    assert list(tmp_path.iterdir()) == []
