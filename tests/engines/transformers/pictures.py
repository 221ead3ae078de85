"""A conversation with pictures, in which every turn is checked against plain `generate`."""

import functools

import torch

from tests.engines.transformers.models import WITH_LOGITS
from tests.engines.transformers.vision import FIRST_WORD, Processor

# A random model would also reply with placeholders, which the next turn has no picture for.
REPLY = {"max_new_tokens": 3, "suppress_tokens": list(range(FIRST_WORD))} | WITH_LOGITS


def assert_same(ours, expected):
    assert ours.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(
        log_probabilities(ours), log_probabilities(expected), atol=5e-4, rtol=0
    )


def log_probabilities(output):
    return torch.stack(output.logits, dim=1).log_softmax(-1)


class Talk:
    def __init__(self, model):
        self.model, self.process = model, Processor(model)
        self.encoded = 0
        """How many placeholders the last turn ran the encoder for."""
        for name in ("get_image_features", "get_video_features"):
            for owner in {model, model.base_model}:
                if hasattr(owner, name):
                    setattr(owner, name, self._counting(getattr(owner, name)))

    def length(self, conversation):
        return self.process(conversation)["input_ids"].shape[1]

    def turn(self, chat, session, conversation):
        return self.batch(chat, [session], [conversation])[0]

    def batch(self, chat, sessions, conversations):
        """Returns each conversation with its reply."""
        inputs = self.process(*conversations)
        alone = [self.model.generate(**self.process(one), **REPLY) for one in conversations]
        self.encoded = 0
        ours = chat.generate(sessions, **inputs, **REPLY)
        self.output, width = ours, inputs["input_ids"].shape[1]
        for row, expected in enumerate(alone):
            padding = int((inputs["attention_mask"][row] == 0).sum())
            logits = [step[row : row + 1] for step in ours.logits]
            assert_same(
                type(ours)(ours.sequences[row : row + 1, padding:], logits=logits), expected
            )
        replies = ours.sequences[:, width:].tolist()
        return [[*one, *reply] for one, reply in zip(conversations, replies, strict=True)]

    def _counting(self, encode):
        @functools.wraps(encode)
        def counted(*args, **options):
            before, output = self.encoded, encode(*args, **options)
            # One of these may call another.
            self.encoded = before + self.process.count_features(output)
            return output

        return counted
