"""A conversation on transformers' own cache, which never leaves memory, beside one on kvtier."""

import inspect
from itertools import pairwise
from unittest import mock

import torch
from transformers import DynamicCache

from kvtier.engines.transformers.caches.live import LiveCache
from tests.engines.transformers.models import WITH_LOGITS

REPLY = {"max_new_tokens": 3, "min_new_tokens": 3, "use_cache": True} | WITH_LOGITS
# A pad token in a reply would be masked in the next prompt.
REPLY["suppress_tokens"] = [0]
_KEYWORDS = ("cache", "past_key_values", "cache_params", "state")


class Beside:
    """Both take the same steps, since the length of a step changes the rounding."""

    def __init__(self, session):
        self.session = session
        self.ends = [0]
        """Of the steps that made the conversation's cache."""

    def turn(self, chat, model, prompt, loaded=None):
        """Returns the conversation, once the logits have matched.

        They match bit for bit, unless the hit ends in the middle of an earlier step.
        """
        with mock.patch.object(
            LiveCache, "inputs", autospec=True, side_effect=LiveCache.inputs
        ) as inputs:
            self.output = chat.generate(self.session, prompt, **REPLY)
        hit, tokens = chat.restored.loaded, self.output.sequences
        assert loaded in (None, hit)
        rounding = 0 if hit in self.ends else max(2e-4, 8 * torch.finfo(model.dtype).eps)
        starts = [call.args[1] for call in inputs.call_args_list]
        kept = [end for end in self.ends if end < hit]
        self.ends = sorted({*kept, *starts, *range(prompt.shape[1], tokens.shape[1])})
        ours = torch.cat(self.output.logits)
        live = _live_logits(model, tokens, self.ends)[-len(ours) :]
        torch.testing.assert_close(ours, torch.cat(live), atol=rounding, rtol=rounding)
        return tokens


@torch.no_grad()
def _live_logits(model, tokens, ends):
    accepted = inspect.signature(model.forward).parameters
    keyword = next(name for name in _KEYWORDS if name in accepted)
    cache = None
    if model._supports_default_dynamic_cache():
        cache = DynamicCache(config=model.config.get_text_config(decoder=True))
    logits = []
    for start, end in pairwise(ends):
        options = {keyword: cache, "use_cache": True}
        if "position_ids" in accepted:
            options["position_ids"] = torch.arange(start, end)[None]
        output = model(input_ids=tokens[:, start:end], **options)
        cache = output.get(keyword, cache)
        logits.append(output.logits[:, -1].float())
    return logits
