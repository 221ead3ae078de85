import gzip
import json
from contextlib import closing

import pytest

import kvtier
from tests.support.daemon import Daemon
from tests.support.kv import SPEC, tokens_for

ODD_ID = "../x\0 \U0001f600\n"


@pytest.fixture(scope="module")
def backup(tmp_path_factory):
    path = tmp_path_factory.mktemp("backup") / "histories.jsonl"
    with closing(Daemon()) as source:
        cache = source.start().cache(SPEC)
        cache.save(ODD_ID, [])
        cache.save(ODD_ID, [1, 2, 2**32 - 1], media=[(0, 2, b"\0\xff")], metadata=b"\xff{}")
        cache.save("empty", [])
        cache.save("long", tokens_for(1, 400_000))
        for saved in [cache.submit_save(f"chat-{number}", [number]) for number in range(250)]:
            saved.result()
        for name in (path, path.with_suffix(".gz")):
            assert source.admin_json("export", name) == {"exported": 253, "problems": []}
    return path


@pytest.mark.parametrize("suffix", [".jsonl", ".gz"])
def test_a_backup_restores_every_history_and_is_harmless_twice(make_daemon, backup, suffix):
    daemon, path = make_daemon().start(), backup.with_suffix(suffix)
    assert path.stat().st_mode & 0o077 == 0
    assert daemon.admin_json("import", path) == {
        "imported": 253,
        "unchanged": 0,
        "conflicts": [],
        "left": [],
    }
    cache = daemon.cache(SPEC)
    assert cache.session(ODD_ID) == kvtier.SessionInfo(
        2, SPEC.name, [1, 2, 2**32 - 1], [(0, 2, b"\0\xff")], b"\xff{}"
    )
    assert cache.history("long") == tokens_for(1, 400_000)
    assert (cache.history("empty"), cache.history("chat-249")) == ([], [249])

    cache.save("chat-1", [1, 5])
    cache.save("chat-2", [9], replace=True)
    again = daemon.admin("import", path, "--json")
    assert again.returncode == 1
    assert json.loads(again.stdout) == {
        "imported": 0,
        "unchanged": 252,
        "conflicts": ["chat-2"],
        "left": [{"tenant": "default", "id": "chat-2", "reason": "diverges"}],
    }
    assert (cache.history("chat-1"), cache.history("chat-2")) == ([1, 5], [9])
    assert daemon.admin_json("import", path, "--replace")["imported"] == 2
    assert (cache.history("chat-1"), cache.history("chat-2")) == ([1], [2])


HEADER = '{"format": "kvtier-histories", "version": 1}\n'
ROW = '{"tenant": "default", "id": "ID", "tokenizer": "test/model", "tokens": [1, 2]}\n'
END = '{"histories": 1}\n'


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_backup_that_an_editor_saved_still_reads(daemon, session, tmp_path, encoding):
    text = "\r\n\r\n".join([HEADER, ROW.replace("ID", session), END])
    (tmp_path / "file").write_bytes(text.encode(encoding))
    assert daemon.admin_json("import", tmp_path / "file")["imported"] == 1
    assert daemon.cache(SPEC).history(session) == [1, 2]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((HEADER + ROW).encode(), "cut short"),
        (gzip.compress((HEADER + ROW + END).encode())[:-12], "can't read"),
        ((ROW + END).encode(), "line 1: this is not a file"),
        ((HEADER.replace("1", "2") + ROW + END).encode(), "upgrade kvtier"),
        ((HEADER + ROW + ROW.replace("[1,", "[-1,") + END).encode(), "line 3: tokens"),
        ((HEADER + ROW + ROW.replace("tokenizer", "x") + END).encode(), "line 3: the field"),
        ((HEADER + ROW + ROW.replace("default", "t" * 65) + END).encode(), "line 3: tenant"),
    ],
    ids=["no end", "cut gzip", "no header", "newer", "bad id", "no field", "bad tenant"],
)
def test_a_malformed_backup_imports_nothing(daemon, tmp_path, data, message):
    (tmp_path / "file").write_bytes(data)
    done = daemon.admin("import", tmp_path / "file")
    assert (done.returncode, message in done.stderr) == (1, True), done.stderr
    with pytest.raises(kvtier.SessionNotFound):
        daemon.cache(SPEC).history("ID")
