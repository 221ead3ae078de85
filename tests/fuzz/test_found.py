"""The kinds of fault that fuzzing has found, each on plain inputs."""

import hashlib
import math

import pytest

from kvtier import _native
from kvtier.cli.backup.jsonl import read_backup
from kvtier.core.errors import Damaged, InvalidArgument, StartupError
from kvtier.core.limits import check_number
from kvtier.core.prompt import Prompt
from kvtier.history.backup.exports import check_stored
from kvtier.history.session import History
from kvtier.planning.inputs.cells import Column
from kvtier.planning.inputs.text import RowError
from kvtier.planning.inputs.times import read_times
from kvtier.planning.inputs.trace import read_trace
from kvtier.remote.histories.heads import Heads, folder
from kvtier.server.config.settings import load_settings
from kvtier.tiers.bucket.sealed import seal
from kvtier.wire.v1.backup_pb2 import StoredHistory
from kvtier.wire.v1.records_pb2 import HeadRecord
from tests.fuzz.targets.files import BACKUP, TRACE
from tests.fuzz.targets.s3 import DictBucket


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"version":1', '"version":"1"', "line 1: version must be an integer, not '1'"),
        ('"version":3', '"version":"3"', "line 2: version must be an integer, not '3'"),
        ('"version":3', '"version":' + "9" * 5000, "line 2: a number has too many digits"),
        ('"default"', "null", "line 2: tenant must not be null"),
        ("false", '"no"', "line 2: branch must be true or false, not 'no'"),
        ('[4,6,"00ff"]', "[4,6]", "line 2: media must be a list of"),
        ('[[4,6,"00ff"]]', "7", "line 2: media must be a list of"),
        ('"e30="', "null", "line 2: metadata must be a string in base64"),
        ("[1,2,3,4,5,6]", "[" * 5000, "line 2: the JSON is nested too deeply"),
    ],
    ids=lambda text: text[:24],
)
def test_a_backup_names_a_field_of_the_wrong_kind(tmp_path, old, new, words):
    (path := tmp_path / "backup").write_text(BACKUP.replace(old, new))
    with pytest.raises(InvalidArgument, match=words):
        list(read_backup(path))


def test_no_import_leaves_a_version_that_cannot_grow():
    stored = StoredHistory(tenant="t", id="s", tokenizer="words", version=2**64 - 1)
    with pytest.raises(InvalidArgument, match="version must be at most"):
        check_stored(stored)


@pytest.mark.parametrize("value", [10**400, -(10**400), math.nan], ids=["huge", "-huge", "nan"])
def test_a_number_that_no_float_holds_is_refused(value):
    with pytest.raises(InvalidArgument, match="priority must be 0 or more"):
        check_number("priority", value)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"# caf\xe9", "is not UTF-8 text"),
        (b"a = " + b"[" * 5000, "is nested too deeply"),
        (b"a = " + b"9" * 5000, "has a number with too many digits"),
        ("a =\xa01".encode(), r"line 1, column 4\); replace its no-break spaces"),
    ],
    ids=["latin-1", "deep", "digits", "no-break space"],
)
def test_a_settings_file_that_the_parser_gives_up_on(tmp_path, data, words):
    (path := tmp_path / "kvtier.toml").write_bytes(data)
    with pytest.raises(StartupError, match=f"kvtier.toml.*{words}"):
        load_settings(path, {})


def test_spaces_around_a_stop_reason_make_no_other_reason(tmp_path):
    (path := tmp_path / "trace").write_text(TRACE.replace('"end"', '" end "'))
    assert [request.stop for request in read_trace(path)] == ["end", None, None]


@pytest.mark.parametrize("rest", ["9" * 40, "15" + " (" * 500_000], ids=["digits", "megabyte"])
def test_a_time_that_dateutil_cannot_cope_with(rest):
    with pytest.raises(RowError, match="which is not a time"):
        read_times(Column("time", ["2024-01-31 18:" + rest], [2]), None, None)


def _no_attachments(head):
    head.parts[0].inline, head.parts[0].sha256 = b"\xff", hashlib.sha256(b"\xff").digest()


@pytest.mark.parametrize(
    "spoil",
    [
        lambda head: head.ClearField("parts"),
        lambda head: head.parts.append(head.parts[1]),
        lambda head: setattr(head, "tokens", 3),
        lambda head: setattr(head, "id", "another"),
        lambda head: setattr(head, "version", 0),
        lambda head: setattr(head, "changed_at", math.nan),
        _no_attachments,
    ],
)
def test_a_head_with_a_right_checksum_and_wrong_contents_is_damaged(spoil):
    heads, name = Heads(bucket := DictBucket()), folder("t", "s") + "head"
    head = HeadRecord(tenant="t", id="s", version=1, tokenizer="words", tokens=2)
    heads.write(head, history := History(1, "words", Prompt(bytes(8)), b"notes"), "", [])
    assert heads.history(heads.read("t", "s")[0]) == history
    spoil(head)
    bucket[name] = seal(name, head)
    with pytest.raises(Damaged):
        heads.history(heads.read("t", "s")[0])


def test_no_address_or_size_can_overflow_in_a_copy_descriptor():
    shape, top = _native.Shape(1, 2, 16, 2, 0, 16, 2), 2**63 - 1
    with pytest.raises(ValueError, match="a part has no memory"):
        _native.Layout([(0, top, 0, shape)], [], 2, 1)
    layout, slot = _native.Layout([(0, 4096, 0, shape)], [], 2, 1), (0, 2, 0, 2, [(8, 32)])
    with pytest.raises(ValueError, match="the pool has no memory"):
        _native.cut_direct(layout, [slot], top, 64, 0, 1)
    with pytest.raises(ValueError, match="the pool has no memory"):
        _native.cut_staged(layout, [(slot, 0, 32)], top, 64, 0, 1)
    with pytest.raises(ValueError, match="a slot is too large"):
        layout.check_slots([(0, 2**58, 0, 2, [(0, 2**62)])], top)
