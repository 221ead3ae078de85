"""After a delete, the data folder's bytes neither hold the session nor give it away."""

import contextlib
import shutil

import numpy as np
import pytest

from kvtier.core.errors import Damaged
from kvtier.history import records
from kvtier.history.database import Database
from tests.support.daemon import wait_until
from tests.support.damage import flip_history
from tests.support.format_1 import found_in
from tests.support.kv import CHUNK, SPEC, restore, save, tokens_for

NAME, METADATA, TOKENS = "ann@example.com", b"a diagnosis", tokens_for(1, 5 * CHUNK)
NEEDLES = NAME.encode(), METADATA, np.array(TOKENS[8:16], "<u4").tobytes()


def keys_of(daemon):
    data = (daemon.data_dir / "sessions/keys").read_bytes()
    return [data[at : at + 32] for at in range(0, len(data), 32)]


@pytest.mark.parametrize("way", ["delete", "history_ttl", "kill", "stop"])
def test_the_key_of_a_deleted_session_is_destroyed(make_daemon, tmp_path, way):
    daemon = make_daemon(write_delay=0)
    cache = daemon.start(trace_file=daemon.data_dir / "trace").cache(SPEC)
    save(cache, NAME, TOKENS, metadata=METADATA, priority=2)
    save(cache, NAME, TOKENS[: 3 * CHUNK], replace=True)
    daemon.flush()
    assert daemon.stop() == 0
    # No free page can hold more than this copy does.
    before = shutil.copytree(daemon.data_dir / "sessions", tmp_path / "before")

    def decrypts():
        shutil.copy(daemon.data_dir / "sessions/keys", before)
        with contextlib.closing(Database(before)) as database, contextlib.suppress(Damaged):
            return records.read_session(database, "default", NAME).history.metadata == METADATA

    assert decrypts()
    key = keys_of(daemon)[0]
    if way == "history_ttl":
        daemon.start(history_ttl=0.1)
    else:
        assert daemon.start().cache(SPEC).delete(NAME)
    if way == "kill":
        daemon.kill()
        daemon.start()
    if way == "stop":
        assert daemon.stop() == 0
    wait_until(lambda: key not in keys_of(daemon), 60)
    assert not decrypts()
    assert found_in(daemon.data_dir, key, *NEEDLES) == []


def test_a_record_that_breaks_while_the_daemon_runs_gives_back_its_room_and_kv(make_daemon):
    daemon = make_daemon().start()
    cache = daemon.cache(SPEC)
    save(cache, "other", TOKENS[: 2 * CHUNK])
    daemon.flush()
    alone = daemon.status()
    save(cache, "chat", TOKENS[:-9])
    daemon.restart()
    flip_history(daemon, "chat", "sessions")
    assert cache.delete("chat")
    status = daemon.status()
    for field in ("sessions", "used_bytes"):
        assert status["history"][field] == alone["history"][field]
    assert status["chunks"] == alone["chunks"]
    assert restore(cache, "other", TOKENS[: 2 * CHUNK]).ready == 2 * CHUNK
    daemon.assert_sound()
