"""Without --replace, an import undoes nothing that has happened since its backup."""

import dataclasses
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

import kvtier
from kvtier.cli.backup.jsonl import read_backup, write_backup
from kvtier.wire.v1 import admin_pb2 as pb
from kvtier.wire.v1.backup_pb2 import StoredHistory
from tests.support.daemon import Daemon
from tests.support.damage import flip_row
from tests.support.kv import SPEC


class Site:
    """A daemon, and the session that a test has in it."""

    def __init__(self, daemon, admin, session, folder):
        self.daemon, self.admin, self.cache = daemon, admin, daemon.cache(SPEC)
        self.session, self._folder = session, folder

    def become(self, *states):
        """Each is tokens and metadata, or None for a delete."""
        for state in states:
            if state is None:
                self.cache.delete(self.session)
            else:
                self.cache.save(self.session, state[0], metadata=state[1], replace=True)

    def state(self):
        with suppress(kvtier.SessionNotFound):
            info = self.cache.session(self.session)
            return info.tokens, info.metadata
        return None

    def export(self, name):
        self.admin.text("export", self._folder / name)
        return self._folder / name

    def load(self, path, *flags):
        """What became of the session, and the exit code."""
        code, output = self.admin("import", path, "--json", "--session", self.session, *flags)
        report = json.loads(output)
        assert bool(report["conflicts"]) == bool(code)
        done = [word for word in ("imported", "unchanged") for _ in range(report[word])]
        return *done, *(one["reason"] for one in report["left"]), code


@pytest.fixture(scope="module")
def daemons():
    with closing(Daemon()) as first, closing(Daemon()) as second:
        yield first.start(), second.start()


@pytest.fixture
def sites(daemons, admin_of, session, tmp_path):
    return [Site(daemon, admin_of(daemon), session, tmp_path) for daemon in daemons]


OLD = [([1], b""), ([1, 2], b""), ([1, 2, 3], b"old")]
SINCE = {
    "nothing": ([], ("unchanged", 0)),
    "longer": ([([1, 2, 3, 4], b"new")], ("unchanged", 0)),
    "shorter": ([([1, 2], b"new")], ("shorter", 1)),
    "emptied": ([([], b"old")], ("shorter", 1)),
    "diverging": ([([1, 9, 9, 9], b"old")], ("diverges", 1)),
    "metadata": ([([1, 2, 3], b"new")], ("metadata", 0)),
    "no metadata": ([([1, 2, 3], b"")], ("metadata", 0)),
    "deleted": ([None], ("deleted", 0)),
    "deleted and begun again": ([None, ([1], b"new")], ("deleted", 0)),
}
each_change = pytest.mark.parametrize("change", SINCE)


@each_change
@pytest.mark.parametrize("is_restored", [False, True])
def test_what_happened_after_the_backup_stands(sites, change, is_restored):
    (states, outcome), site = SINCE[change], sites[is_restored]
    sites[0].become(*OLD)
    backup = sites[0].export("backup")
    if is_restored:
        assert site.load(backup) == ("imported", 0)
    site.become(*states)
    assert site.load(backup) == outcome
    assert site.state() == (OLD + states)[-1]
    assert site.load(backup, "--replace") == ("imported" if states else "unchanged", 0)
    assert site.state() == OLD[-1]


@pytest.mark.parametrize("change", ["longer", "shorter", "diverging", "metadata"])
@pytest.mark.parametrize("order", ["old first", "new first", "joined"])
def test_two_backups_end_as_the_newer_in_any_order(sites, tmp_path, change, order):
    source, target = sites
    source.become(*OLD)
    old = source.export("old")
    source.become(*SINCE[change][0])
    new = source.export("new")
    (joined := tmp_path / "joined").write_bytes(old.read_bytes() + new.read_bytes())
    for path in {"old first": [old, new], "new first": [new, old], "joined": [joined]}[order] * 2:
        target.load(path)
        assert target.state()  # A read is no change.
    assert target.state() == source.state()


def test_a_newer_backup_of_a_session_that_was_begun_again_extends_the_older(sites):
    source, target = sites
    source.become(*OLD)
    target.load(source.export("old"))
    source.become(None, ([1, 2, 3, 4], b"new"))
    assert target.load(source.export("new")) == ("imported", 0)
    assert target.state() == source.state()


@pytest.mark.parametrize("is_restored", [False, True])
def test_a_save_stands_against_an_earlier_backup_of_a_higher_version(sites, is_restored):
    source, target = sites
    source.become(OLD[0])
    if is_restored:
        target.load(source.export("old"))
    source.become(*OLD[1:])
    backup = source.export("new")
    target.become(([1], b"ours"))
    assert (target.load(backup), target.state()) == (("shorter", 1), ([1], b"ours"))


def test_a_later_backup_extends_a_saved_history_and_replaces_none(sites):
    source, target = sites
    target.become(OLD[0])
    source.become(*OLD)
    assert (target.load(source.export("one")), target.state()) == (("imported", 0), OLD[-1])
    target.become(([1, 2, 3, 4], b"ours"))
    source.become(([7], b""), ([8], b""), ([9], b""))
    assert target.load(source.export("two")) == ("diverges", 1)


@pytest.mark.parametrize("change", ["shorter", "deleted"])
def test_a_backup_of_a_restored_copy_is_as_old_as_the_first(sites, change):
    source, copy = sites
    source.become(*OLD)
    backup = source.export("first")
    source.become(*SINCE[change][0])
    copy.load(backup)
    assert source.load(copy.export("second")) == SINCE[change][1]


def test_a_delete_before_the_restore_keeps_out_a_session_and_its_branches(sites, tmp_path):
    source, target = sites
    source.become(*OLD)
    (row,) = (one for one in read_backup(source.export("one")) if one.id == source.session)
    branch = StoredHistory()
    branch.CopyFrom(row)
    branch.is_branch = True
    write_backup(tmp_path / "both", [row, branch])
    target.become(None)
    assert target.load(tmp_path / "both", "--branches") == ("deleted", "deleted", 0)
    assert target.admin.ids("--prefix", target.session) == []


def test_a_session_made_after_a_delete_is_restored(sites):
    source, target = sites
    target.become(OLD[0], None)
    source.become(*OLD)
    assert (target.load(source.export("backup")), target.state()) == (("imported", 0), OLD[-1])


def test_the_report_says_what_was_left_and_why(sites):
    site = sites[0]
    site.become(*OLD)
    backup = site.export("backup")
    site.become(None)
    text = site.admin.text("import", backup, "--session", site.session)
    assert f"{site.session} default it was deleted after the backup" in text
    assert text.endswith("Imported 0 histories; 0 were there already; 1 were left.\n")
    assert "no session 'absent'" in site.admin("import", backup, "--session", "absent").code


def test_an_id_that_two_tenants_have_needs_the_tenant(sites, admin_of, tmp_path):
    site, path = sites[0], tmp_path / "backup"
    row = {"id": site.session, "tokenizer": "t", "ids": bytes(8), "version": 1}
    write_backup(path, [StoredHistory(tenant=one, **row) for one in ("default", "acme")])
    site.become(*OLD)
    before, command = site.state(), ("import", path, "--replace", "--session", site.session)
    assert "choose one with --tenant" in site.admin(*command).code
    assert admin_of(site.daemon, "--tenant", "acme").json(*command)["imported"] == 1
    assert site.state() == before


def test_another_tokenizers_history_stays(sites):
    site = sites[0]
    site.become(*OLD)
    backup = site.export("backup")
    other = site.daemon.cache(dataclasses.replace(SPEC, tokenizer="other"))
    other.save(site.session, OLD[-1][0], replace=True)
    assert site.load(backup) == ("diverges", 1)


def test_a_restart_forgets_nothing_and_damage_stops_no_other(make_daemon, admin_of, tmp_path):
    def rows(version):
        ids, times = bytes(4 * version), {"created_at": 1.0, "used_at": version}
        return [
            StoredHistory(
                tenant="default", id=name, tokenizer="t", ids=ids, version=version, **times
            )
            for name in ("damaged", "deleted", "sound")
        ]

    daemon = make_daemon().start()
    admin = admin_of(daemon)
    for version in (1, 2):
        write_backup(tmp_path / str(version), rows(version))
    admin.text("import", tmp_path / "1")
    admin.text("delete", "deleted")
    daemon.kill()
    flip_row(daemon, "tokens", "default", "damaged")
    daemon.start()
    report = json.loads(admin("import", tmp_path / "2", "--json").output)
    assert [(one["id"], one["reason"]) for one in report["left"]] == [
        ("damaged", "damaged"),
        ("deleted", "deleted"),
    ]
    assert (report["imported"], daemon.show("sound")["session"]["tokens"]) == (1, 2)
    assert admin.json("import", tmp_path / "2", "--replace")["imported"] == 2
    daemon.assert_sound()


def test_a_save_or_a_delete_that_races_with_an_import_wins(sites):
    daemon, cache, rng = sites[0].daemon, sites[0].cache, random.Random(1)
    for round_ in range(8):
        names = [f"race-{round_}-{number}" for number in range(32)]
        for saved in [cache.submit_save(name, []) for name in names[:16]]:
            saved.result()
        row = {"tenant": "default", "tokenizer": SPEC.name, "version": 9, "used_at": time.time()}
        histories = [StoredHistory(id=name, ids=bytes(12), **row) for name in names]
        request = pb.ImportHistoriesRequest(histories=histories)

        def act(name, delay):
            time.sleep(delay)
            return (
                cache.delete(name) if name[-1] in "02468" else cache.save(name, [0], replace=True)
            )

        with ThreadPoolExecutor(len(names)) as threads:
            acts = threads.map(act, names, [rng.uniform(0, 0.03) for _ in names])
            daemon.call(request, pb.ImportHistoriesResponse)
            list(acts)
        found = sites[0].admin.json("sessions", "--prefix", f"race-{round_}-")["sessions"]
        assert {one["id"]: one["tokens"] for one in found} == dict.fromkeys(names[1::2], 1)
