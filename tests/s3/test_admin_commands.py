"""kvtier-admin's deletes and imports, where other daemons share the bucket."""

import json

import pytest

import kvtier
from kvtier.core.owners import user_metadata
from kvtier.wire.v1 import admin_pb2 as pb
from tests.support.daemon import wait_until
from tests.support.kv import CHUNK, SPEC, restore, save, tokens_for


def exported(daemon):
    found, token = set(), None
    while token != "":
        page = daemon.call(pb.ExportHistoriesRequest(page_token=token), pb.ExportHistoriesResponse)
        found |= {(one["id"], one["is_branch"]) for one in page["histories"]}
        token = page["next_page_token"]
    return sorted(found)


def make_branch(winner, loser, name):
    winner.save(name, [1], wait_for_s3=True)
    assert loser.history(name) == [1]
    winner.save(name, [1, 2], wait_for_s3=True)
    with pytest.raises(kvtier.Conflict, match="branch"):
        loser.save(name, [1, 3], wait_for_s3=True)


def test_a_users_sessions_go_from_here_and_from_the_bucket(node, admin_of):
    a, b = node(), node()
    admin, user = admin_of(b), 'a"n\u00f1'
    for side, cache in (("a", a.cache(SPEC)), ("b", b.cache(SPEC))):
        cache.save(f"{side}/hers", [1], metadata=user_metadata(user), wait_for_s3=True)
        long = json.dumps({"user": user, "more": "x" * 2**17}, ensure_ascii=False).encode()
        cache.save(f"{side}/long", [1], metadata=long, wait_for_s3=True)
        for name, metadata in [("his", user_metadata(user + "a")), ("odd", b'{"user": "\\x"}')]:
            cache.save(f"{side}/{name}", [1], metadata=metadata, wait_for_s3=True)
    assert admin.ids("--user", user) == ["b/hers", "b/long"]
    assert "must not be empty" in admin("delete", "--user", "", "--yes").code
    assert len(admin.json("delete", "--user", user, "--dry-run")["ids"]) == 4
    assert admin.json("delete", "--user", user, "--yes")["sessions"] == 4
    assert [name for name, _ in exported(b)] == ["a/his", "a/odd", "b/his", "b/odd"]


def test_a_prefix_reaches_what_only_the_bucket_has(node, bucket, admin_of):
    a, b = node(policy="lru"), node()
    admin, theirs, ours = admin_of(b), a.cache(SPEC), b.cache(SPEC)
    doomed = ["ann/branched", "ann/kv", "ann/ours", *(f"ann/{number}" for number in range(34))]
    make_branch(theirs, ours, doomed[0])
    save(theirs, doomed[1], tokens_for(1, 600))
    ours.save(doomed[2], [1])
    for name in (*doomed[3:], "anna"):
        theirs.save(name, [1])
    a.flush()
    assert len(bucket.chunks()) == 3

    assert sorted(admin.json("delete", "--prefix", "ann/", "--dry-run")["ids"]) == sorted(doomed)
    assert admin.json("delete", "--prefix", "ann/", "--yes")["sessions"] == len(doomed)
    assert admin.json("delete", "--prefix", "ann/", "--yes")["sessions"] == 0
    assert bucket.chunks() == []
    a.flush()
    assert admin_of(a).ids() == ["anna"]
    assert exported(a) == [("anna", False)]


def test_a_tenants_kv_leaves_the_bucket_and_every_daemon(node, bucket, admin_of):
    running, stopped, asked = (node(policy="lru") for _ in range(3))
    prompts = {daemon: tokens_for(at, CHUNK) for at, daemon in enumerate((running, stopped))}
    caches = {daemon: daemon.cache(SPEC) for daemon in prompts}
    for daemon, tokens in prompts.items():
        save(caches[daemon], None, tokens)
        save(caches[daemon], f"chat{tokens[0]}", tokens[::-1])
        daemon.flush()
    assert (stopped.stop(), len(bucket.chunks())) == (0, 4)

    done = admin_of(asked, "--tenant", "default").json("delete", "--all", "--yes")
    assert (done["sessions"], bucket.chunks()) == (2, [])
    stopped.start()
    for daemon, tokens in prompts.items():
        daemon.flush()
        status = daemon.status()
        assert (status["chunks"], status["history"]["sessions"]) == (0, 0)
        assert daemon.cache(SPEC).lookup(tokens) == 0

    save(caches[running], None, prompts[running])
    running.flush()
    got = restore(asked.cache(SPEC), None, prompts[running], tokens=prompts[running])
    assert got.by_tier == {"s3": CHUNK}


def test_a_delete_that_s3_misses_fails_and_can_be_repeated(node, proxy, admin_of):
    a, b = node(), node(s3_endpoint=proxy.endpoint)
    a.cache(SPEC).save("ann/theirs", [1], wait_for_s3=True)
    b.cache(SPEC).save("ann/ours", [1], wait_for_s3=True)
    admin = admin_of(b)
    proxy.fail("403")
    assert "S3" in admin("delete", "--prefix", "ann/", "--yes").code
    assert "Stopped after 1 sessions" in admin.errors
    proxy.heal()
    wait_until(lambda: admin("delete", "--prefix", "ann/", "--yes").code == 0)
    assert exported(b) == []


def test_an_import_undoes_nothing_that_another_daemon_did(node, admin_of, tmp_path):
    a, b = node(), node()
    theirs, ours, backup = a.cache(SPEC), b.cache(SPEC), tmp_path / "backup"
    make_branch(theirs, ours, "deleted")
    theirs.save("cut", [1, 2], wait_for_s3=True)
    assert ours.history("cut") == [1, 2]
    assert admin_of(b).json("export", backup)["exported"] == 3
    theirs.delete("deleted")
    theirs.save("cut", [1], replace=True, wait_for_s3=True)

    # One has stale copies, and the other is new to the bucket.
    for daemon in (b, node()):
        report = json.loads(admin_of(daemon)("import", backup, "--branches", "--json").output)
        left = sorted((one["id"].partition("-")[0], one["reason"]) for one in report["left"])
        assert left == [("cut", "shorter"), ("deleted", "deleted"), ("deleted~branch", "deleted")]
        assert (exported(daemon), daemon.cache(SPEC).history("cut")) == ([("cut", False)], [1])

    assert admin_of(b).json("import", backup, "--replace")["imported"] == 2
    b.flush()
    assert [theirs.history(name) for name in ("cut", "deleted")] == [[1, 2], [1, 2]]
