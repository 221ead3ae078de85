"""The entry point that SGLang calls in each of its processes, whether it uses kvtier or not.

SGLang makes its zero-copy calls only to its own backends and to a `dynamic` one, so the name
`kvtier` is spelt out as that.
"""

import json
import tomllib
from argparse import ArgumentParser
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvtier.core.errors import InvalidArgument

_NAME = "kvtier"
_CLASS = {
    "backend_name": _NAME,
    "module_path": "kvtier.engines.sglang",
    "class_name": "KvtierStorage",
}
_DEFAULTS = {"interface_v1": 1, "hicache_storage_pass_prefix_keys": True}


def register() -> None:
    """Lets the command line, `sglang.Engine` and a running server's attach name the backend."""
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(
        "sglang.srt.server_args.ServerArgs.add_cli_args", _add_choice, HookType.AFTER
    )
    # The first step that reads HiCache's arguments.
    register_resolution_hook("handle_hicache_ratio_default")(_resolve)
    HookRegistry.register(
        "sglang.srt.mem_cache.unified_cache.storage_attachment.StorageAttachment.attach",
        _attach,
        HookType.AROUND,
    )


def dynamic_config(extra_config: str | None) -> str:
    """The user's extra config, which is JSON or @FILE, with what makes it kvtier's."""
    try:
        given = _parse(extra_config or "{}")
    except (OSError, ValueError) as error:
        raise InvalidArgument(f"can't read the storage backend's extra config: {error}") from None
    if not isinstance(given, dict):
        raise InvalidArgument('the extra config must be an object, such as {"timeout": 5}')
    return json.dumps(_DEFAULTS | given | _CLASS)


def _parse(text: str) -> object:
    if not text.startswith("@"):
        return json.loads(text)
    path = Path(text[1:])
    text, suffix = path.read_text("utf-8-sig"), path.suffix.lower()
    if suffix in (".yaml", ".yml"):
        import yaml

        return yaml.safe_load(text) or {}
    return tomllib.loads(text) if suffix == ".toml" else json.loads(text)


def _add_choice(_: None, parser: ArgumentParser) -> None:
    action = parser._option_string_actions["--hicache-storage-backend"]
    action.choices = [*(action.choices or ()), _NAME]


def _resolve(arguments: Any, previous: Callable[[Any], None]) -> None:
    from sglang.srt.arg_groups.overrides import declare_resolution

    if arguments.hicache_storage_backend == _NAME:
        declare_resolution(
            arguments,
            _NAME,
            hicache_storage_backend="dynamic",
            hicache_storage_backend_extra_config=dynamic_config(
                arguments.hicache_storage_backend_extra_config
            ),
            # A decode server that offloads its KV uses the backend without HiCache.
            enable_hierarchical_cache=arguments.enable_hierarchical_cache
            or not arguments.disaggregation_decode_enable_offload_kvcache,
        )
    previous(arguments)


def _attach(
    attach: Callable[..., tuple[bool, str]],
    attachment: object,
    storage_backend: str,
    storage_backend_extra_config_json: str | None = None,
    *others: object,
    **named: object,
) -> tuple[bool, str]:
    config = storage_backend_extra_config_json
    if storage_backend == _NAME:
        storage_backend, config = "dynamic", dynamic_config(config)
    return attach(attachment, storage_backend, config, *others, **named)
