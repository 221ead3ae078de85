"""A windowed layer is kept for every token while a conversation is short, then as its window."""

import pytest

from tests.engines.transformers.models import edit, extend, ids, tiny, turn
from tests.engines.transformers.untimed import untimed
from tests.engines.transformers.window_bytes import converse, shares

WINDOW = {"sliding_window": 16, "head_dim": 8}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("kind", "settings", "full"), [("mistral", WINDOW, 0), ("gemma2", MIXED, 0.5)]
)
@untimed()
def test_bytes_of_a_short_conversation_and_a_long_one(wrap, daemon, session, kind, settings, full):
    turns = converse(wrap(tiny(kind, **settings)), session, 250, 3)
    assert shares(daemon, session, next(turns))[0] == 1
    *_, last = turns
    stored, live = shares(daemon, session, last)
    assert full < stored < full + 0.1
    assert full < live < 1.35 * full + 0.05


@untimed()
def test_a_reply_makes_a_conversation_long(wrap, session):
    model = tiny("gemma2", **MIXED)
    chat = wrap(model)
    # Past the room that the turn began with, so the window slides during the reply.
    first = turn(chat, model, session, ids(250), max_new_tokens=12)
    turn(chat, model, session, extend(first, 3))
    assert chat.restored.loaded == 261


@untimed()
def test_a_reply_that_made_it_long_is_dropped_with_its_generation_prompt(wrap, session):
    model = tiny("gemma2", **MIXED)
    chat = wrap(model)
    first = turn(chat, model, session, ids(250), max_new_tokens=12)
    turn(chat, model, session, extend(edit(first, 246), 20))
    assert chat.restored.loaded == 233
