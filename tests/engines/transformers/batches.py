"""Padded batches, in which every row is checked against the same row run alone."""

import torch

from tests.engines.transformers.models import WITH_LOGITS, extend, ids, padded

PAD = 0
REPLY = {"max_new_tokens": 5, "pad_token_id": PAD, "eos_token_id": None} | WITH_LOGITS


def batch(chat, model, sessions, rows, width=0, **options):
    """Returns each row's conversation."""
    inputs, options = padded(rows, width), REPLY | options
    ours = chat.generate(sessions, **inputs, **options)
    conversations = []
    for number, (session, row) in enumerate(zip(sessions, rows, strict=True)):
        alone = model.generate(row, attention_mask=torch.ones_like(row), **options)
        padding = inputs["input_ids"].shape[1] - row.shape[1]
        expected = alone.sequences[0].tolist()
        assert ours.sequences[number, padding:][: len(expected)].tolist() == expected
        logits = [step[number : number + 1] for step in ours.logits[: len(alone.logits)]]
        torch.testing.assert_close(logits, list(alone.logits), atol=5e-4, rtol=1e-4)
        assert session is None or chat.cache.history(session) == expected
        conversations.append(alone.sequences)
    return conversations


def loaded(chat):
    return [row.loaded for row in chat.restored_rows]


def three_turns(wrap, session, model):
    """With another hit in each row, a row that ends early, and then a new wrapper."""
    names = [f"{session}/{name}" for name in "abc"]
    chat = wrap(model)
    (known,) = batch(chat, model, names[:1], [ids(20)])
    rows = [extend(known, 3), ids(1, seed=1), ids(12, seed=2)]
    end = int(model.generate(rows[2], **REPLY).sequences[0, 13])

    first = batch(chat, model, names, rows, eos_token_id=end)
    assert loaded(chat) == [24, 0, 0]
    assert first[2].shape[1] <= 14
    assert max(one.shape[1] - row.shape[1] for one, row in zip(first, rows, strict=True)) > 2

    chat = wrap(model)
    batch(chat, model, [*names[::-1], None], [*(extend(row, 4) for row in first[::-1]), ids(3)])
    assert loaded(chat) == [*(row.shape[1] - 1 for row in first[::-1]), 0]
