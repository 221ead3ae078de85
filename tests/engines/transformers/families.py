"""What each architecture must do: a turn after a restart of the daemon, and one after an edit."""

import torch

from kvtier.engines.transformers import SessionModel
from kvtier.engines.transformers.geometry import measure
from tests.engines.transformers.live import REPLY, Beside
from tests.engines.transformers.models import edit, extend, ids, padded
from tests.engines.transformers.untimed import untimed

# Past a chunk, and long enough that windows go into snapshots.
_FIRST_TOKENS = 270


class Conversation:
    def __init__(self, session):
        self._beside = Beside(session)

    @untimed()
    def begin(self, model, client):
        chat = SessionModel(model, client, salt=self._beside.session, timeout=60)
        self._tokens = self._beside.turn(chat, model, ids(_FIRST_TOKENS), 0)

    @untimed()
    def go_on(self, model, client):
        """With a new wrapper, and perhaps a new daemon and model."""
        chat = SessionModel(model, client, salt=self._beside.session, timeout=60)
        stored = self._tokens.shape[1] - 1
        tokens = self._turn(chat, model, extend(self._tokens, 20))
        assert chat.restored.by_tier == {"disk": stored}, chat.restored

        position = stored + 15
        self._tokens = self._turn(chat, model, edit(tokens, position))
        assert stored < chat.restored.loaded <= position, chat.restored

    @untimed()
    def join_a_batch(self, model, client):
        """Beside a short row, whose padding is longer than any window.

        Returns whether the rows ran together, and not one after another.
        """
        session = self._beside.session
        chat = SessionModel(model, client, salt=session, timeout=60)
        names, rows = [session, f"{session} short"], [extend(self._tokens, 2), ids(9, seed=1)]
        for _ in range(2):
            inputs = padded(rows)
            ours = chat.generate(names, **inputs, **REPLY)
            for number, row in enumerate(rows):
                alone = model.generate(row, **REPLY)
                logits = [step[number : number + 1] for step in ours.logits]
                torch.testing.assert_close(logits, list(alone.logits), atol=1e-2, rtol=0)
                rows[number] = extend(alone.sequences, 1)
        assert [row.recomputed for row in chat.restored_rows] == [1, 1]
        return measure(model).batch_refusal is None

    def _turn(self, chat, model, prompt):
        """One prefill of it all would show a step that the live cache gets wrong too."""
        tokens = self._beside.turn(chat, model, prompt)
        plain = model.generate(prompt, **REPLY)
        assert tokens.tolist() == plain.sequences.tolist()
        torch.testing.assert_close(self._beside.output.logits, plain.logits, atol=1e-2, rtol=0)
        return tokens
