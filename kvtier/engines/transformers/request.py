"""Checks the arguments of `generate`. KV is stored by token, so tokens alone must decide it."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig

from kvtier import InvalidArgument
from kvtier.engines.transformers.geometry import Model, stable_rope_tokens, unwrap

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
# Each setting, with what it turns on and the values, beside None, that leave that off.
_REFUSED: dict[str, tuple[str, tuple[object, ...]]] = {
    "num_beams": ("beam search", (1,)),
    "constraints": ("beam search", ()),
    "force_words_ids": ("beam search", ()),
    "num_return_sequences": ("more than one reply", (1,)),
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


@dataclass(frozen=True)
class GenerateRequest:
    model: Model
    input_ids: torch.Tensor
    options: dict[str, Any]

    def __post_init__(self) -> None:
        self._check_options()
        self._check_input_ids()
        self._check_mask()
        self._check_length()

    def setting(self, name: str) -> Any:
        """From the call, else from its `generation_config`, else from the model's."""
        if name in self.options:
            return self.options[name]
        value = getattr(self.options.get("generation_config"), name, None)
        return getattr(self.model.generation_config, name, None) if value is None else value

    def stop_reason(self, tokens: torch.Tensor) -> str:
        """Why `generate` ended with these tokens, in the words of OpenAI's API."""
        ends = self.setting("eos_token_id")
        has_ended = ends is not None and int(tokens[-1]) in torch.as_tensor(ends)
        return "length" if len(tokens) >= self._max_tokens and not has_ended else "stop"

    @property
    def _max_tokens(self) -> int:
        prompt, new = self.input_ids.shape[1], self.setting("max_new_tokens")
        total = prompt + new if new else self.setting("max_length") or prompt + _DEFAULT_NEW_TOKENS
        return int(max(total, prompt + 1))

    def _check_options(self) -> None:
        for name, value in self.options.items():
            if value is not None and name not in _SETTINGS and name not in _HARMLESS:
                raise InvalidArgument(
                    f"{name} is not supported on a session, which takes token ids and generation "
                    "settings alone; leave it out, or use model.generate"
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
        if ids.ndim != 2 or ids.shape[0] != 1 or not ids.shape[1]:
            raise InvalidArgument(
                f"input_ids has shape {list(ids.shape)}; expected [1, tokens] with at least one "
                "token, since a session is one conversation and not a batch"
            )
        vocabulary = self.model.get_input_embeddings().weight.shape[0]
        if ids.min() < 0 or ids.max() >= vocabulary:
            raise InvalidArgument(
                f"input_ids has an id outside 0..{vocabulary - 1}; use this model's tokenizer"
            )

    def _check_mask(self) -> None:
        mask = self.options.get("attention_mask")
        if mask is None:
            pad, ends = self.setting("pad_token_id"), self.setting("eos_token_id")
            is_end = pad is not None and ends is not None and pad in torch.as_tensor(ends)
            if pad is not None and not is_end and pad in self.input_ids:
                raise InvalidArgument(
                    f"input_ids holds the pad token {pad}, which transformers would mask; remove "
                    "the padding, or pass an attention_mask of ones"
                )
        elif not isinstance(mask, torch.Tensor) or mask.shape != self.input_ids.shape:
            raise InvalidArgument("attention_mask must be a tensor with the shape of input_ids")
        elif (mask != 1).any():
            raise InvalidArgument("attention_mask must be all ones; remove the padding")

    def _check_length(self) -> None:
        limit = stable_rope_tokens(unwrap(self.model).config)
        if limit is not None and self._max_tokens > limit:
            raise InvalidArgument(
                f"this turn may pass {limit} tokens, where the model's dynamic rope scaling makes "
                "KV depend on the total length; lower max_new_tokens, or use model.generate"
            )
