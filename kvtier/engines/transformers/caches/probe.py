"""Learns a model's cache by running it on a few tokens, and checks that a copy of it works.

Configs name heads and sizes in many ways, and only the cache that comes out is sure. No class is
known here by name, so code from the hub is judged as transformers' own is.

It can't see a rule that begins only at some length and leaves no trace in the cache. Of those,
dynamic rope and a window that attention ignores are refused from the config. If a later turn's
cache has a part that the probe did not bring out, that turn saves its history and no KV.
"""

import copy
import inspect
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from transformers import DynamicCache, GenerationConfig

from kvtier.engines.transformers.caches import rows
from kvtier.engines.transformers.caches.layout import (
    Attribute,
    CacheLayout,
    Sample,
    TensorShape,
    Unsupported,
    classify,
    shape_of,
)
from kvtier.engines.transformers.caches.live import LiveCache
from kvtier.engines.transformers.caches.tree import Path, leaf_at, rebuild

_KEYWORDS = ("cache", "past_key_values", "cache_params", "state")
# The tokens before a restore, and after it: a step of two, as a prefill, and then one.
_STORED, _TOKENS = 5, 8
_PADDING = 3
# What a model's code raises for inputs that it does not expect.
FAILURES = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class Findings(NamedTuple):
    layout: CacheLayout
    steps_singly: bool
    """Whether the model goes on from a cache rightly only when given one token at a time."""
    batch_refusal: str | None


@torch.no_grad()
def probe(model: Any) -> Findings:
    try:
        return _Probe(model).run()
    except torch.OutOfMemoryError:
        raise
    except FAILURES as error:
        raise Unsupported(f"fails on token ids with a cache ({error!r})") from error


class _Probe:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._accepted = inspect.signature(model.forward).parameters
        self._keyword = next((name for name in _KEYWORDS if name in self._accepted), "")
        self._empty: Any = None
        if model._supports_default_dynamic_cache():
            self._empty = DynamicCache(config=model.config.get_text_config(decoder=True))
        self._ids, self._other_ids = token_ids(model)
        self._expected = torch.empty(0)
        self._tolerance = 0.0

    def run(self) -> Findings:
        if not self._keyword:
            raise Unsupported("keeps no cache")
        layout = self._learn()
        steps_singly = self._ignores_state(layout) or not self._goes_on(layout, _TOKENS - 1)
        if steps_singly and not self._goes_on(layout, _STORED):
            raise Unsupported("gives other logits from a copy of its cache")
        return Findings(layout, steps_singly, self._batch_refusal(layout))

    def _learn(self) -> CacheLayout:
        """Also sets what a restored cache must give, and how much rounding alone changes that."""
        groups: dict[Path, int] = {}
        other, _ = self._from_nothing(self._other_ids, groups)
        whole, whole_cache = self._from_nothing(self._ids, groups)
        held = _attribute_tensors(self._model)
        _, cache = self._from_nothing(self._ids[:, :_STORED], groups)
        attributes = _changed(held, _attribute_tensors(self._model))
        samples = [Sample(rebuild(cache, {}), _STORED), Sample(whole_cache, _TOKENS)]
        for end in range(_STORED + 1, _TOKENS + 1):
            output = self._forward(self._ids[:, :end], 1, {self._keyword: cache}, is_first=False)
        samples.append(Sample(cache, _TOKENS))
        empty = self._empty
        if empty is not None and len(empty.layers) != len(cache.layers):
            # A model that loops over its layers adds one for each pass.
            empty = rebuild(cache, {})
            empty.reset()
        takes_mask = "attention_mask" in self._accepted
        layout = classify(self._keyword, takes_mask, empty, samples, groups, attributes)

        self._expected = _last_logits(output)
        noise = self._distance(_last_logits(whole))
        rounding = max(8 * torch.finfo(self._model.dtype).eps, 1e-4) * float(self._expected.norm())
        if not noise <= max(self._distance(_last_logits(other)) / 4, rounding):
            raise Unsupported("gives other logits with its cache than without")
        self._tolerance = max(4 * noise, rounding)
        return layout

    def _from_nothing(self, ids: torch.Tensor, groups: dict[Path, int]) -> tuple[Any, Any]:
        """The output, and the cache."""
        cache = rebuild(self._empty, {})
        if hasattr(cache, "update_compressed_states"):
            cache.update_compressed_states = _noting_groups(cache.update_compressed_states, groups)
        try:
            output = self._forward(ids, ids.shape[1], {self._keyword: cache})
        finally:
            getattr(cache, "__dict__", {}).pop("update_compressed_states", None)
        if cache is None and (cache := output.get(self._keyword)) is None:
            raise Unsupported("keeps no cache")
        return output, cache

    def _goes_on(self, layout: CacheLayout, step_end: int) -> bool:
        """Whether a copy gives the live cache's logits, after one step up to `step_end`."""
        live = self._copy(self._prefilled(layout, self._ids[:, :_STORED]))
        ends = sorted({_STORED, *range(step_end, _TOKENS)})
        try:
            for start, end in pairwise(ends):
                self._forward(self._ids[:, :end], end - start, live.inputs(start))
            logits = self._generate(self._ids, live.last_step_inputs(_TOKENS - 1))
        except FAILURES:
            return False
        return self._distance(logits) <= self._tolerance

    def _ignores_state(self, layout: CacheLayout) -> bool:
        """Whether a step of several tokens passes over state that a step of one reads.

        In 16 bits, rounding could hide that. A NaN in the state reaches the logits if it is read.
        """
        kinds = {_kind(path) for path, one in layout.state.items() if one.dtype.is_floating_point}
        kinds |= {(key.name,) for key in layout.attributes}

        def reads(kind: Path, tokens: int) -> bool:
            live = self._prefilled(layout, self._ids[:, :_STORED])
            found = [leaf_at(live.cache, path) for path in layout.state if _kind(path) == kind]
            found += [getattr(*key) for key in layout.attributes if (key.name,) == kind]
            for tensor in filter(torch.is_floating_point, found):
                tensor.fill_(torch.nan)
            try:
                ids = self._ids[:, : _STORED + tokens]
                output = self._forward(ids, tokens, live.inputs(_STORED))
            except FAILURES:
                return False
            return bool(_last_logits(output).isnan().any())

        is_ignored = any(not reads(kind, 2) and reads(kind, 1) for kind in kinds)
        for module, name in layout.attributes:
            setattr(module, name, None)
        return is_ignored

    def _batch_refusal(self, layout: CacheLayout) -> str | None:
        if layout.streams:
            return "has an indexer or compressed KV"
        if layout.attributes or not (layout.attention or layout.counters):
            return "keeps state that has no place for padding"
        row = self._prefilled(layout, self._ids[:, :-1])
        mask = torch.nn.functional.pad(torch.ones_like(self._ids), (_PADDING, 0)).repeat(2, 1)
        ids = torch.nn.functional.pad(self._ids, (_PADDING, 0)).repeat(2, 1)
        try:
            batch = rows.join([row, row], [_PADDING] * 2, ids.shape[1] - 1)
            inputs = {"attention_mask": mask} | batch.last_step_inputs(ids.shape[1] - 1, 2)
            logits = self._generate(ids, inputs)
        except FAILURES:
            return "has a cache whose rows can't be joined"
        is_same = self._distance(logits) <= self._tolerance
        return None if is_same else "gives other logits for a row that is padded"

    def _prefilled(self, layout: CacheLayout, ids: torch.Tensor) -> LiveCache:
        live = LiveCache.allocate(layout, _TOKENS, _TOKENS)
        live.seek(0)
        live.advance(self._forward(ids, ids.shape[1], live.inputs(0)))
        return live

    def _copy(self, live: LiveCache) -> LiveCache:
        """As through kvtier, with another conversation in between."""
        runs = live.runs(_STORED, is_long=False)
        snapshot = live.snapshot(_STORED).tensors(is_long=False)
        self._prefilled(live.layout, self._other_ids)
        restored = LiveCache.allocate(live.layout, _TOKENS, _TOKENS)
        for into, run in zip(restored.destinations(_STORED, is_long=False), runs, strict=True):
            for side, held in zip(into, run, strict=True):
                side.copy_(held)
        restored.seek(_STORED, snapshot)
        return restored

    def _forward(
        self, ids: torch.Tensor, new: int, inputs: dict[str, Any], *, is_first: bool = True
    ) -> Any:
        """Runs the last `new` tokens, with the inputs that `generate` would make."""
        options = inputs | self._positions(torch.ones_like(ids))
        prepared = self._model.prepare_inputs_for_generation(
            ids, next_sequence_length=new, is_first_iteration=is_first, use_cache=True, **options
        )
        return self._model(**prepared, return_dict=True)

    def _generate(self, ids: torch.Tensor, inputs: dict[str, Any]) -> torch.Tensor:
        """The first logits. `generate` may run tokens again that the cache has seen."""
        # It has the same modules, and none of the user's settings.
        twin = copy.copy(self._model)
        twin.generation_config = GenerationConfig(  # type: ignore[no-untyped-call]
            max_new_tokens=1, use_cache=True, output_logits=True, return_dict_in_generate=True
        )
        positions = self._positions(inputs.get("attention_mask", torch.ones_like(ids)))
        return _finite(type(twin).generate(twin, ids, **inputs, **positions).logits[0][-1])

    def _positions(self, mask: torch.Tensor) -> dict[str, torch.Tensor]:
        if "position_ids" not in self._accepted:
            return {}
        return {"position_ids": (mask.cumsum(-1) - 1).clamp(min=0)}

    def _distance(self, logits: torch.Tensor) -> float:
        return float((logits - self._expected).norm())


def token_ids(model: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Two texts that differ in the tokens before the restore, and have no special token."""
    configs = (model.config, model.config.get_text_config(decoder=True))
    special = [
        value
        for config in configs
        for name, value in vars(config).items()
        if name.endswith(("_token_id", "_token_index"))
    ]
    vocabulary = model.get_input_embeddings().weight.shape[0]
    # In a real vocabulary, those are frequent words.
    first = min(vocabulary // 4, 1000)
    ids = [(first + index) % vocabulary for index in range(4 * _TOKENS)]
    ids = [token for token in ids if token not in special]
    texts = ids[:_TOKENS], ids[-_STORED:] + ids[_STORED:_TOKENS]
    both = torch.tensor(texts, device=model.device)
    return both[:1], both[1:]


def _last_logits(output: Any) -> torch.Tensor:
    return _finite(output.logits[0, -1])


def _finite(logits: torch.Tensor) -> torch.Tensor:
    """Some models rule tokens out with the lowest number that there is."""
    return logits.float().masked_fill(logits < -1e4, 0)


def _noting_groups(update: Any, groups: dict[Path, int]) -> Any:
    """How many tokens make an entry shows in a stream's size only after hundreds of them."""

    def noting(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(update).bind(*args, **kwargs)
        call.apply_defaults()
        given = call.arguments
        path = ("layers", given["layer_idx"], "compressed_states", given["name"])
        groups[path] = given["group_size"]
        return update(*args, **kwargs)

    return noting


def _attribute_tensors(model: Any) -> dict[Attribute, torch.Tensor]:
    return {
        Attribute(module, name): value
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, torch.Tensor)
    }


def _changed(
    before: Mapping[Attribute, torch.Tensor], after: Mapping[Attribute, torch.Tensor]
) -> dict[Attribute, TensorShape]:
    """What has the size of a step is a record of that step, and not state."""
    return {
        key: shape_of(new)
        for key, new in after.items()
        if (old := before.get(key, new)) is not new
        and shape_of(old) == shape_of(new)
        and not torch.equal(old, new)
    }


def _kind(path: Path) -> Path:
    """The same for one tensor of all layers."""
    return path[2:] if path[0] == "layers" else path[:1]
