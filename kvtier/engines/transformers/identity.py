"""Works out a model's spec from the weights that it has in memory."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers

from kvtier import InvalidArgument, ModelSpec
from kvtier.engines.names import config_settings, digest_settings, model_name
from kvtier.engines.transformers.geometry import Model, ModelGeometry, check_model, measure, unwrap
from kvtier.engines.transformers.tensors import named_tensors, stamp
from kvtier.engines.weights import digest_tensors, is_readable

_ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
_UNRELATED_TO_ADAPTER = ("base_model_name_or_path", "inference_mode", "revision")


class ModelSignature(NamedTuple):
    """What can be seen of a model without reading its weights."""

    parameters: list[tuple[object, ...]]
    settings: str
    adapters: str


class IdentifiedModel(NamedTuple):
    spec: ModelSpec
    geometry: ModelGeometry
    state: ModelSignature


class Identity:
    is_complete = True
    """Whether every weight could be read. If not, `revision` stands for the others."""

    def __init__(self, model: Model, revision: str, tokenizer: str, salt: str) -> None:
        if not isinstance(revision, str):
            raise InvalidArgument(f"revision must be a str, not {type(revision).__name__}")
        check_model(model)
        config = unwrap(model).config
        self._model = model
        self._name = model_name(config.name_or_path, config)
        self._revision = revision
        self._tokenizer = tokenizer or config.name_or_path or config.model_type
        self._salt = salt
        self._known: IdentifiedModel | None = None
        self._unread: list[tuple[object, ...]] | None = None

    def state(self) -> ModelSignature:
        inner = unwrap(self._model)
        return ModelSignature(stamp(inner), _settings(inner), self._adapter_settings())

    def current(self, *, must_read: bool) -> IdentifiedModel:
        """Without `must_read`, it takes the weights to be unchanged unless the state says so."""
        check_model(self._model)
        known, state = self._known, self.state()
        if known and known.state == state:
            if not must_read:
                return known
            geometry = known.geometry
        else:
            geometry = measure(self._model)
            # Some quantised layers repack their weights in the first forward pass.
            state = self.state()
        self._known = IdentifiedModel(self._spec(geometry, state), geometry, state)
        return self._known

    def _spec(self, geometry: ModelGeometry, state: ModelSignature) -> ModelSpec:
        adapters: list[tuple[str, torch.Tensor]] = []
        weights = digest_tensors(self._base_tensors(state, adapters))
        return ModelSpec(
            name=self._name,
            revision=digest_settings(weights, self._revision, state.settings),
            tokenizer=self._tokenizer,
            adapter=state.adapters and digest_settings(digest_tensors(adapters), state.adapters),
            salt=self._salt,
            **geometry.spec_fields(),
        )

    def _base_tensors(
        self, state: ModelSignature, adapters: list[tuple[str, torch.Tensor]]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Puts those of the adapters in use into `adapters`. PEFT files them by adapter name."""
        names, used = getattr(self._model, "peft_config", {}), self._used_adapters()
        unread = set()
        for key, tensor in named_tensors(unwrap(self._model)):
            owners = {name for name in names if f".{name}." in f"{key}."}
            if not is_readable(tensor):
                unread.add(key)
            elif owners & used:
                adapters.append((key, tensor))
            elif not owners or ".lora_" not in key:
                yield key, tensor
        self._check_unread(unread, state)

    def _check_unread(self, names: set[str], state: ModelSignature) -> None:
        found = [entry for entry in state.parameters if entry[0] in names]
        if self._unread is None:
            self._unread = found
        if names and (not self._revision or found != self._unread):
            raise InvalidArgument(
                f"the weight {min(names)} is packed in a way that can't be read; wrap the model "
                "with revision=, a string that changes whenever the weights do"
            )
        self.is_complete = not names

    def _adapter_layers(self) -> list[Any]:
        if not getattr(self._model, "peft_config", None):
            return []
        return [module for module in self._model.modules() if hasattr(module, "merged_adapters")]

    def _used_adapters(self) -> set[str]:
        layers = self._adapter_layers()
        return {name for one in layers for name in (*one.active_adapters, *one.merged_adapters)}

    def _adapter_settings(self) -> str:
        """Of the adapters in use alone, so that loading another costs no KV."""
        used = self._used_adapters()
        if not used:
            return ""
        configs = {
            name: {k: v for k, v in config.to_dict().items() if k not in _UNRELATED_TO_ADAPTER}
            for name, config in self._model.peft_config.items()
            if name in used
        }
        layers = [
            [_of_used(getattr(layer, field, None), used) for field in _ADAPTER_STATE]
            for layer in self._adapter_layers()
        ]
        return digest_settings(configs, layers)


def _of_used(value: object, used: set[str]) -> object:
    return {k: v for k, v in value.items() if k in used} if isinstance(value, dict) else value


def _attention(config: Any) -> list[Any]:
    """Each part of a model may have its own implementation, and not all compute the same."""
    parts = filter(None, (getattr(config, name, None) for name in config.sub_configs))
    return [config._attn_implementation, *map(_attention, parts)]


def _settings(model: Model) -> str:
    """All but the tensors. The config has rope and quantisation."""
    config, kind = model.config, type(model).__name__
    autocast = [
        (device, torch.get_autocast_dtype(device))
        for device in ("cpu", "cuda")
        if torch.is_autocast_enabled(device)
    ]
    version = transformers.__version__
    return digest_settings(kind, config_settings(config), *_attention(config), version, *autocast)
