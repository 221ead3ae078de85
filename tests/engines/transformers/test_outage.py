import secrets
import time
import warnings
from contextlib import closing

import pytest

import kvtier
from kvtier.engines.transformers import SessionModel
from tests.engines.transformers.models import extend, ids, tiny, turn
from tests.server.auth.test_revocation import Guarded
from tests.support.requests import split_after


class Conversation:
    def __init__(self, daemon):
        self.model = tiny()
        self.chat = SessionModel(self.model, daemon.client(), timeout=60)
        self.tokens = ids(20)

    def warnings_of(self, turns):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(turns):
                self.tokens = turn(self.chat, self.model, "chat", extend(self.tokens, 3))
        return [str(item.message) for item in caught if item.category is RuntimeWarning]

    def assert_recovers(self):
        assert self.warnings_of(2) == []
        assert self.chat.restored.recomputed == 3
        assert self.chat.cache.history("chat") == self.tokens[0].tolist()


def test_each_outage_warns_once_and_ends(make_daemon):
    daemon = make_daemon()
    talk = Conversation(daemon)
    (warning,) = talk.warnings_of(3)
    assert daemon.address in warning
    assert talk.chat.restored.loaded == 0
    with pytest.raises(kvtier.InvalidArgument, match="session id"):
        talk.chat.generate("", ids(3))
    daemon.start()
    talk.assert_recovers()

    # It dies between a turn's restore and its save.
    hook = talk.model.register_forward_hook(lambda *_: daemon.kill())
    assert len(talk.warnings_of(1)) == 1
    assert talk.chat.restored.loaded > 0
    hook.remove()
    assert talk.warnings_of(2) == []
    daemon.start()
    talk.assert_recovers()
    daemon.assert_sound()


def test_a_hung_daemon_costs_a_bounded_wait(make_daemon):
    daemon = make_daemon().start()
    talk = Conversation(daemon)
    talk.assert_recovers()
    daemon.pause()
    # Short only while no answer can come, so that load can't fail the turns around these.
    talk.chat._timeout_seconds = 0.3
    started = time.monotonic()
    assert len(talk.warnings_of(2)) == 1
    # Generous, yet below a single wait of the client's own default.
    assert time.monotonic() - started < 25
    daemon.resume()
    talk.chat._timeout_seconds = 60
    daemon.assert_idle()
    talk.assert_recovers()


def test_a_refused_history_warns_once_and_its_kv_is_still_cached(make_daemon):
    talk = Conversation(make_daemon(history_size="4KiB").start())
    talk.tokens = ids(1500)
    (warning,) = talk.warnings_of(2)
    assert "history" in warning
    assert talk.chat.restored.loaded == 1506
    talk.tokens = ids(5)
    talk.assert_recovers()


def test_a_token_that_is_refused_fails_no_turn():
    with closing(Guarded().start()) as daemon:
        daemon.options = {"token": secrets.token_hex(16)}
        talk = Conversation(daemon)
        assert len(talk.warnings_of(3)) == 1


def test_each_turn_is_one_request_through_an_outage(make_daemon):
    daemon = make_daemon()
    talk = Conversation(daemon)
    talk.warnings_of(2)
    lost = split_after(daemon.start(), 2)
    assert lost.reasons == {"outage": lost.total}
    loaded = prompts = 0
    for _ in range(3):
        prompts += talk.tokens.shape[1] + 3
        talk.warnings_of(1)
        loaded += talk.chat.restored.loaded
    split = split_after(daemon, 5)
    assert (split.total - lost.total, split.tiers) == (prompts, {"host": loaded})
    assert loaded > 0
