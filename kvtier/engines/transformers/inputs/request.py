"""Checks the arguments of `generate`. All that decides KV must be in its key."""

import inspect
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from transformers import GenerationConfig

from kvtier import InvalidArgument
from kvtier.core.limits import check_name
from kvtier.engines.transformers.geometry import Model, stable_rope_tokens, unwrap
from kvtier.engines.transformers.inputs.media import TOKEN_TYPES, placeholder_ids, takes_media

# What `generate` makes when it is given no length.
_DEFAULT_NEW_TOKENS = 20
_SETTINGS = frozenset(vars(GenerationConfig()))  # type: ignore[no-untyped-call]
_HARMLESS = frozenset(
    [
        "attention_mask",
        "generation_config",
        "logits_processor",
        "prefix_allowed_tokens_fn",
        "stopping_criteria",
        "streamer",
        "tokenizer",
    ]
)
# These would decide KV in the place of the token ids, or stand for kvtier's cache.
_REFUSED_INPUTS = frozenset(
    ["inputs_embeds", "position_ids", "cache", "past_key_values", "cache_params", "labels"]
)
# Each setting, with what it turns on and the values, beside None, that leave that off.
_REFUSED: dict[str, tuple[str, tuple[object, ...]]] = {
    "num_beam_groups": ("group beam search", (1,)),
    "constraints": ("constrained beam search", ()),
    "force_words_ids": ("constrained beam search", ()),
    "prompt_lookup_num_tokens": ("assisted decoding", ()),
    "assistant_early_exit": ("assisted decoding", ()),
    "use_mtp": ("assisted decoding", (False,)),
    "is_assistant": ("assisted decoding", (False,)),
    "penalty_alpha": ("contrastive search", (0,)),
    "dola_layers": ("DoLa decoding", ()),
    "guidance_scale": ("classifier-free guidance", (1,)),
    "token_healing": ("rewriting the prompt", (False,)),
    "use_cache": ("generation without a cache", (True,)),
    # transformers ignores "hybrid", which many published configs still have.
    "cache_implementation": ("another kind of cache", ("hybrid",)),
    "output_attentions": ("the attentions of restored tokens", (False,)),
    "output_hidden_states": ("the hidden states of restored tokens", (False,)),
}


class GenerateRequest:
    def __init__(
        self, model: Model, session_ids: Any, input_ids: Any, options: dict[str, Any]
    ) -> None:
        self.model = model
        self.options = {k: v for k, v in options.items() if k in _SETTINGS or k in _HARMLESS}
        self.inputs = {k: v for k, v in options.items() if k not in self.options and v is not None}
        """What a tokenizer or processor gave beside ids and mask."""
        if isinstance(session_ids, torch.Tensor):
            raise InvalidArgument(
                "the first argument is the session id; pass input_ids second, or by name"
            )
        self.input_ids: torch.Tensor = input_ids
        self._check_options()
        self._check_input_ids()
        self.padding = self._padding()
        """How many tokens at the start of each row are padding."""
        self.session_ids = _session_ids(session_ids, len(self.padding))
        self.replies: int = self.setting("num_return_sequences") or 1
        beams = self.setting("num_beams") or 1
        self.has_beams: bool = beams > 1
        self.copies: int = max(self.replies, beams)
        """How many rows `generate` makes of each."""
        self._check_token_types()
        self._check_length()

    @property
    def is_batch(self) -> bool:
        """Whether `generate` has anything other than one row with no padding."""
        return self.padding != [0] or self.copies > 1

    @property
    def filler(self) -> int:
        """The token that `generate` puts after the end of a row."""
        pad = self.setting("pad_token_id")
        return int(pad) if pad is not None else next(iter(self.end_tokens), 0)

    @property
    def end_tokens(self) -> list[int]:
        ends = self.setting("eos_token_id")
        return [] if ends is None else torch.as_tensor(ends).flatten().tolist()

    def setting(self, name: str) -> Any:
        """From the call, else from its `generation_config`, else from the model's."""
        if name in self.options:
            return self.options[name]
        value = getattr(self.options.get("generation_config"), name, None)
        return getattr(self.model.generation_config, name, None) if value is None else value

    def stop_reason(self, tokens: torch.Tensor) -> str:
        """Why `generate` ended a row, which still has its padding, in the words of OpenAI's API."""
        has_ended = int(tokens[-1]) in self.end_tokens
        return "length" if len(tokens) >= self._max_tokens and not has_ended else "stop"

    @property
    def _max_tokens(self) -> int:
        prompt, new = self.input_ids.shape[1], self.setting("max_new_tokens")
        total = prompt + new if new else self.setting("max_length") or prompt + _DEFAULT_NEW_TOKENS
        return int(max(total, prompt + 1))

    def _check_options(self) -> None:
        inner = unwrap(self.model)
        takers = (inner.forward, inner.prepare_inputs_for_generation)
        taken = {name for taker in takers for name in inspect.signature(taker).parameters}
        taken = taken - _REFUSED_INPUTS if takes_media(inner) else taken & {"token_type_ids"}
        for name in self.inputs:
            if name not in taken:
                raise InvalidArgument(
                    f"{name} is not supported on a session of {type(inner).__name__}, which takes "
                    "generation settings and what its tokenizer or processor gives; leave it out, "
                    "or use model.generate"
                )
        for name, (feature, off) in _REFUSED.items():
            value = self.setting(name)
            if value is not None and value not in off:
                mended = off[0] if off and name != "cache_implementation" else None
                raise InvalidArgument(
                    f"{name}={value!r} asks for {feature}, which a session does not support; "
                    f"pass {name}={mended}, or use model.generate"
                )

    def _check_input_ids(self) -> None:
        ids = self.input_ids
        if not isinstance(ids, torch.Tensor) or ids.dtype not in (torch.int32, torch.int64):
            found = ids.dtype if isinstance(ids, torch.Tensor) else type(ids).__name__
            raise InvalidArgument(f"input_ids must be a torch tensor of token ids, not {found}")
        if ids.ndim != 2 or not ids.numel():
            raise InvalidArgument(
                f"input_ids has shape {list(ids.shape)}; expected [rows, tokens] with at least one "
                "token"
            )
        vocabulary = self.model.get_input_embeddings().weight.shape[0]
        # A placeholder need have no embedding.
        placeholders = placeholder_ids(unwrap(self.model).config).values()
        if set(ids[(ids < 0) | (ids >= vocabulary)].tolist()).difference(placeholders):
            raise InvalidArgument(
                f"input_ids has an id outside 0..{vocabulary - 1}; use this model's tokenizer"
            )

    def _padding(self) -> list[int]:
        mask, ids = self.options.get("attention_mask"), self.input_ids
        if mask is None:
            pad = self.setting("pad_token_id")
            if pad is None or pad in self.end_tokens:
                return [0] * len(ids)
            mask = ids != pad
            fault = (
                f"input_ids holds the pad token {pad} after a row's start, which transformers "
                "would mask; pad on the left, or pass an attention_mask"
            )
        elif not isinstance(mask, torch.Tensor) or mask.shape != ids.shape:
            raise InvalidArgument("attention_mask must be a tensor with the shape of input_ids")
        else:
            fault = (
                "each row of attention_mask must be zeros, if any, and then ones; tokenize with "
                "padding_side='left'"
            )
        mask = mask.cpu()
        padding = (mask == 0).sum(dim=1)
        expected = torch.arange(ids.shape[1]) >= padding[:, None]
        if (mask != expected).any() or not expected[:, -1].all():
            raise InvalidArgument(fault)
        return [int(count) for count in padding]

    def _check_token_types(self) -> None:
        for name in self.inputs.keys() & TOKEN_TYPES:
            types = self.inputs[name]
            if not isinstance(types, torch.Tensor) or types.shape != self.input_ids.shape:
                raise InvalidArgument(f"{name} must be a tensor with the shape of input_ids")

    def _check_length(self) -> None:
        limit = stable_rope_tokens(unwrap(self.model).config)
        if limit is not None and self._max_tokens > limit:
            raise InvalidArgument(
                f"this turn may pass {limit} tokens, where the model's dynamic rope scaling makes "
                "KV depend on the total length; lower max_new_tokens, or use model.generate"
            )


def _session_ids(given: Any, rows: int) -> list[str | None]:
    if given is None:
        return [None] * rows
    if isinstance(given, Iterator):
        given = list(islice(given, rows))
    ids = list(given) if isinstance(given, list | tuple) else [given]
    named = [check_name("session id", one) for one in ids if one is not None]
    if len(ids) != rows:
        raise InvalidArgument(
            f"a batch of {rows} needs a session id, or None, for each row, and got {len(ids)}; "
            "give a pipeline session_id=iter(ids), since it makes batches of its own"
        )
    if len(set(named)) < len(named):
        raise InvalidArgument("two rows have one session id, and a session has one history")
    return ids
