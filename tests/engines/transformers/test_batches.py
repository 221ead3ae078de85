"""A padded batch with a session for each row. Every row equals the same row run alone."""

import pytest
import torch
from transformers import StoppingCriteria

import kvtier
from kvtier.engines.transformers import SessionModel
from tests.engines.transformers.architectures import build
from tests.engines.transformers.batches import PAD, REPLY, batch, loaded, three_turns
from tests.engines.transformers.models import extend, ids, padded, tiny, turn


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_rows_with_other_hits_and_a_row_that_ends_early(wrap, session, kind):
    three_turns(wrap, session, build(kind))


@pytest.mark.parametrize("lengths", [[5], [5, 9]])
def test_padding_to_a_fixed_width(wrap, session, lengths):
    model, names = tiny(), [f"{session}/{length}" for length in lengths]
    chat = wrap(model)
    first = batch(chat, model, names, [ids(length, seed=length) for length in lengths], width=16)
    batch(chat, model, names, first, width=16)
    assert loaded(chat) == [length + 4 for length in lengths]


def test_padding_with_no_mask_is_found_by_its_token(wrap, session):
    model, rows = tiny(), [ids(9), ids(4, seed=1)]
    chat = wrap(model)
    options = {"max_new_tokens": 2, "pad_token_id": PAD}
    output = chat.generate([None, session], padded(rows)["input_ids"], **options)
    assert output.tolist() == model.generate(**padded(rows), **options).tolist()
    assert chat.cache.history(session) == output[1, 5:].tolist()


def test_a_callers_criterion_ends_a_row_and_is_asked_once_a_step(wrap, session):
    class SecondRowEndsAtOnce(StoppingCriteria):
        calls = 0

        def __call__(self, input_ids, scores):
            self.calls += 1
            return torch.tensor([False, self.calls == 1])

    model, criterion = build("lfm2"), SecondRowEndsAtOnce()
    chat = wrap(model)
    inputs = padded([ids(9), ids(4, seed=1)])
    output = chat.generate([None, session], **inputs, stopping_criteria=[criterion], **REPLY)
    assert criterion.calls == 5
    history = output.sequences[1:, 5:10]
    assert chat.cache.history(session) == history[0].tolist()
    turn(chat, model, session, extend(history, 2))
    assert chat.restored.loaded == 4


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_the_first_of_several_replies_is_the_history(wrap, session, kind):
    model, names = build(kind), [f"{session}/a", f"{session}/b"]
    chat = wrap(model)
    inputs = padded([ids(9), ids(4, seed=1)])
    options = REPLY | {"do_sample": True, "num_return_sequences": 3, "suppress_tokens": [PAD]}
    torch.manual_seed(1)
    ours = chat.generate(names, **inputs, **options).sequences
    torch.manual_seed(1)
    assert ours.tolist() == model.generate(**inputs, **options).sequences.tolist()
    assert chat.cache.history(names[1]) == ours[3, 5:].tolist()
    turn(chat, model, names[1], extend(ours[3:4, 5:], 2))
    assert chat.restored.loaded == 8


@pytest.mark.parametrize("kind", ["llama", "gemma2", "lfm2"])
def test_beam_search_stores_the_prompts_kv_and_the_best_reply(wrap, session, kind):
    model, names = build(kind), [f"{session}/a", f"{session}/b"]
    chat, rows = wrap(model), [ids(12), ids(4, seed=1)]
    inputs, options = padded(rows), REPLY | {"num_beams": 3, "num_return_sequences": 2}
    end = int(model.generate(**inputs, **options).sequences[2, 13])
    options |= {"eos_token_id": end, "length_penalty": 0.0}
    expected = model.generate(**inputs, **options).sequences
    for hits in ([0, 0], [11, 3]):
        assert chat.generate(names, **inputs, **options).sequences.tolist() == expected.tolist()
        assert loaded(chat) == hits
    reply = expected[2, 12:].tolist()
    assert chat.cache.history(names[1]) == rows[1][0].tolist() + reply[: reply.index(end) + 1]


def test_rows_that_run_apart_give_one_output(wrap):
    model, inputs = build("deepseek_v32"), padded([ids(9), ids(4, seed=1)])
    chat, options = wrap(model), {"max_length": 12, "pad_token_id": PAD}
    end = int(model.generate(**inputs, **options)[1, 9])
    ours, plain = (one.generate(**inputs, **options, eos_token_id=end) for one in (chat, model))
    assert ours.tolist() == plain.tolist()
    for name, value in [("streamer", object()), ("num_beams", 2)]:
        with pytest.raises(kvtier.InvalidArgument, match=f"indexer.*rules out {name}"):
            chat.generate(**inputs, **{name: value})


def test_a_batch_during_an_outage_warns_once(make_daemon):
    model, rows = tiny(), [ids(9), ids(4, seed=1)]
    chat = SessionModel(model, make_daemon().client())
    with pytest.warns(RuntimeWarning) as caught:
        batch(chat, model, [None, None], rows)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("named", "sessions"),
    [
        ("batch of 2 .* got 1", "a"),
        ("batch of 2 .* got 3", ["a", "b", "c"]),
        ("one session id", ["a", "a"]),
        ("session id", ["a", 7]),
        ("first argument", ids(3)),
    ],
)
def test_session_ids_that_do_not_fit_the_rows(wrap, named, sessions):
    with pytest.raises(kvtier.InvalidArgument, match=named):
        wrap(tiny()).generate(sessions, **padded([ids(9), ids(4)]))
