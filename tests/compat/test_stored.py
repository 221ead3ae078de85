"""What each release stored opens whole, with exact bytes, and can be written to."""

import contextlib
import json
import re
import shutil

import pytest

import kvtier
from kvtier.history.database import Database
from kvtier.history.records import read_session
from kvtier.remote.fleet.secret import agree_on_secret
from kvtier.tiers.s3.uses import NOTES, read_note
from tests.compat import engines
from tests.compat.stored import TOKENS, cache_of, digest, load, media_of
from tests.support.kv import SPEC, restore, save, tokens_for


def admin(daemon, *arguments):
    return daemon.admin_json("--token", TOKENS["default"], *arguments)


def entries(site, *places):
    return [entry for entry in site.expected["entries"] if {*places} & {*entry["where"]}]


def check_history(daemon, entry):
    info = cache_of(daemon, entry).session(entry["id"])
    found = info.tokens, info.media, info.metadata.decode(), info.version
    assert found == (entry["tokens"], media_of(entry), entry["metadata"], entry["version"])


def check(daemon, entry, tier):
    if entry["id"]:
        check_history(daemon, entry)
    got, tensors = load(daemon, entry)
    if entry["has_kv"] and entry["kv_tokens"]:
        assert got.by_tier == {tier: entry["kv_tokens"]}, f"{entry['id']!r:.40} misses"
        assert digest(tensors) == entry["sha256"], f"{entry['id']!r:.40} has wrong bytes"
    else:
        assert got.ready == 0, f"the KV of {entry['id']!r} has come back"


def check_gone(daemon, entry):
    cache = cache_of(daemon, entry)
    with pytest.raises(kvtier.SessionNotFound):
        cache.history(entry["id"])
    assert cache.lookup(entry["tokens"]) == 0


def check_engines(site, daemon, tier):
    before = daemon.counter(f"hit_tokens.{tier}")
    with engines.sglang_engine(daemon) as engine:
        assert engine.prefetch(engines.PAGES) == len(engines.PAGES)
    assert engines.run_vllm(daemon) == site.expected.get("vllm_tokens", 256)
    daemon.assert_idle()
    assert daemon.counter(f"hit_tokens.{tier}") >= before + 32


def check_log(daemon):
    """What a daemon can't read and does without, it only warns of."""
    assert (
        re.findall(r"(?:WARNING|ERROR) (?!the gate is still|.* root file system).*", daemon.log)
        == []
    )


def write_on(daemon, sessions):
    """Appends to each history, and saves new KV. Returns the entries as they should be now."""
    grown = {}
    for entry in sessions:
        if (name := (entry["tenant"], entry["id"])) not in grown and entry["id"]:
            tokens = [*entry["tokens"], 7]
            version = cache_of(daemon, entry).save(entry["id"], tokens, media=media_of(entry))
            assert version > entry["version"]
            grown[name] = {"tokens": tokens, "version": version}
    save(daemon.cache(SPEC), "new", tokens_for(1, 600))
    daemon.flush()
    return [entry | grown.get((entry["tenant"], entry["id"]), {}) for entry in sessions]


def check_written_on(daemon, sessions, tier):
    for entry in sessions:
        check(daemon, entry, tier)
    assert restore(daemon.cache(SPEC), "new", tokens_for(1, 600)).by_tier == {tier: 600}
    daemon.assert_sound()


def check_hints(daemon, sessions):
    """No call shows them."""
    assert daemon.stop() == 0
    path = daemon.settings["data_dir"] / "sessions"
    with contextlib.closing(Database(path, 2**20)) as database:
        for entry in filter(lambda entry: entry["hints"], sessions):
            found = read_session(database, entry["tenant"], entry["id"])
            assert {"priority": found.priority, "kv_ttl": found.kv_ttl_seconds} == entry["hints"]


def test_the_data_folder_alone(site):
    daemon = site.daemon(has_folder=True, has_bucket=False).start()
    expected, sessions = site.expected, entries(site, "folder")
    assert admin(daemon, "gate")["gate"] == "closed"
    plan = cache_of(daemon, sessions[0]).plan(sessions[0]["id"])
    assert plan.recompute_seconds == pytest.approx(expected["prefill_seconds"], rel=0.1)
    for entry in sessions:
        check(daemon, entry, "disk")
    for entry in (*expected["deleted"], expected["deleted_late"]):
        check_gone(daemon, entry)
    check(daemon, expected["invalidated_late"] | {"has_kv": False}, "disk")
    check_engines(site, daemon, "disk")
    daemon.assert_sound()
    check_log(daemon)

    sessions = write_on(daemon, sessions)
    check_written_on(daemon.restart(), sessions, "disk")
    check_hints(daemon, sessions)


def test_the_bucket_alone(site):
    assert sum(len(read_note(site.bucket, one.key)) for one in site.bucket.list(NOTES))
    assert agree_on_secret(site.bucket).fleet == site.expected["fleet"]
    daemon = site.daemon(has_folder=False, has_bucket=True).start()
    sessions = entries(site, "bucket")
    for entry in sessions:
        check(daemon, entry, "s3")
    for entry in site.expected["deleted"]:
        check_gone(daemon, entry)
    check_engines(site, daemon, "s3")
    check_log(daemon)

    sessions = write_on(daemon, sessions)
    another = site.daemon(has_folder=False, has_bucket=True).start()
    check_written_on(another, sessions, "s3")
    check_hints(another, sessions)


def test_the_folder_goes_on_with_its_bucket(site, tmp_path):
    expected, sessions = site.expected, entries(site, "folder", "bucket")
    daemon = site.daemon(has_folder=True, has_bucket=True).start()
    assert daemon.status()["history"]["s3_pending"] <= 2, "it takes the bucket for another"
    for entry in sessions:
        check(daemon, entry, "disk" if "folder" in entry["where"] else "s3")
    sessions = write_on(daemon, sessions)
    assert daemon.counter("history_conflicts") == 0

    another = site.daemon(has_folder=False, has_bucket=True).start()
    # The queue that survives a crash has histories and their deletes, but no KV.
    check_written_on(another, [entry for entry in sessions if "bucket" in entry["where"]], "s3")
    for entry in filter(lambda entry: entry["id"], sessions):
        check_history(another, entry)
    with pytest.raises(kvtier.SessionNotFound):
        cache_of(another, expected["deleted_late"]).history(expected["deleted_late"]["id"])
    check(another, expected["invalidated_late"] | {"has_kv": False}, "s3")
    admin(another, "export", tmp_path / "now.jsonl")
    rows = map(json.loads, (tmp_path / "now.jsonl").read_text().splitlines())
    branches = [{"id": row["id"], "tokens": row["tokens"]} for row in rows if row.get("branch")]
    assert branches == expected["branches"]


def test_the_backup_and_the_trace(site):
    daemon = site.daemon(has_folder=False, has_bucket=False).start()
    admin(daemon, "import", site.folder / "backup.jsonl.gz", "--branches")
    for entry in filter(lambda entry: entry["id"], entries(site, "bucket")):
        check_history(daemon, entry)
    for branch in site.expected["branches"]:
        (found,) = admin(daemon, "sessions", "--prefix", f"{branch['id']}~branch-")["sessions"]
        check_history(
            daemon,
            site.expected["deleted"][0] | branch | {"id": found["id"], "version": found["version"]},
        )

    trace = site.folder / "trace.jsonl"
    rows = [json.loads(line) for line in trace.read_text().splitlines()]
    replay = admin(daemon, "simulate", trace, "--block-tokens", "256", "--capacity-blocks", "99")
    assert replay["requests"] == sum(row["block_tokens"] == 256 for row in rows) > 0
    assert replay["hit_tokens"] > 0


def test_the_check_sees_a_miss_a_wrong_byte_and_a_wrong_history(site):
    entry = site.expected["entries"][0]
    daemon = site.daemon(has_folder=True, has_bucket=False).start()
    with pytest.raises(AssertionError, match="wrong bytes"):
        check(daemon, entry | {"sha256": "0" * 64}, "disk")
    with pytest.raises(AssertionError):
        check_history(daemon, entry | {"tokens": entry["tokens"][:-1]})
    assert daemon.stop() == 0
    shutil.rmtree(site.data_dir / "kv")
    with pytest.raises(AssertionError, match="misses"):
        check(daemon.start(), entry, "disk")
