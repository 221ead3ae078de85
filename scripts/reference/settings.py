"""docs/settings.md."""

import dataclasses
import inspect
import runpy
import typing
from collections.abc import Iterator
from pathlib import Path

import typer.main
from pydantic import BaseModel

import kvtier
from kvtier.cli import serve
from kvtier.gateway.config import BackendConfig
from kvtier.gateway.config import Config as GatewayConfig
from kvtier.server.config.described import describe, written
from kvtier.server.config.settings import Settings
from kvtier.server.config.values import Section
from kvtier.wire.variables import CLIENT_VARIABLES

from .markdown import attribute_docstrings, code, prose, table

OPENING = """\
# Settings

This page lists every setting of the daemon, of [a client](#clients) and of
[the engines' connectors](#vllm). A typical server needs only a few:

```toml
data_dir = "/mnt/nvme/kvtier"
host_memory = "256GiB"
disk_size = "3TB"
kv_ttl = "7d"
s3 = "s3://my-bucket/kvtier"
```

Give that file to `kvtier serve --config FILE`, or name it in `KVTIER_CONFIG`. Each setting is also
a variable, such as `KVTIER_HOST_MEMORY`, in which a table is written as JSON. Those that show a
flag below can be given on the command line. A flag beats a variable, which beats the file. A wrong
value or an unknown key stops the daemon with a message that names it.

A size is written like `512MiB` or `8GB`, and a tier of size `0` is off. A time is written like
`250ms`, `90s`, `15m`, `2h` or `30d`."""
CLIENTS = """\
## Clients

Workers, the engines' connectors and `kvtier-admin` read these variables. A keyword of
`kvtier.Client`, or a flag, beats its variable. An empty token or path means none."""
HEAD = ("Setting", "Default", "Meaning")


def page() -> Iterator[str]:
    yield OPENING
    flags = {one.name for one in typer.main.get_group(serve.app).commands["serve"].params}
    for section in _sections(Settings):
        names = list(inspect.get_annotations(section))
        yield f"## {prose(section.__name__, section.__doc__)}"
        yield _keys(Settings, names, flags)
        for name in names:
            yield from _tables(name, Settings.model_fields[name].annotation)
    yield CLIENTS
    yield table(("Variable", "Meaning"), ((code(a), b) for a, b in CLIENT_VARIABLES.items()))
    yield "## vLLM\n\nThese go in `kv_connector_extra_config`, within `--kv-transfer-config`."
    yield _options("vllm/settings.py", "ConnectorSettings")
    yield "## SGLang\n\nThese go in `--hicache-storage-backend-extra-config`, as JSON or `@FILE`."
    yield _options("sglang/options.py", "StorageOptions")
    yield "## The gateway\n\nThese go in the file that [`kvtier gateway`](gateway.md) is given."
    yield _keys(GatewayConfig, list(GatewayConfig.model_fields), set())
    yield from _tables("[backends]", BackendConfig)


def _sections(model: type) -> Iterator[type]:
    """The classes that declare the model's settings, each after those that it builds on."""
    for base in model.__bases__:
        if issubclass(base, Section):
            yield from _sections(base)
    if inspect.get_annotations(model):
        yield model


def _keys(model: type[BaseModel], names: list[str], flags: set[str]) -> str:
    rows = (
        (
            code(one.key) + (f"<br>`--{one.key.replace('_', '-')}`" if one.key in flags else ""),
            "required" if one.is_required else code(one.default),
            prose(one.key, one.text),
        )
        for one in describe(model, names)
    )
    return table(HEAD, rows)


def _tables(path: str, kind: object) -> Iterator[str]:
    """A part for each TOML table within a setting of this type."""
    if typing.get_origin(kind):
        inner = f"{path}.NAME" if typing.get_origin(kind) is dict else path
        for one in typing.get_args(kind):
            yield from _tables(inner, one)
    elif inspect.isclass(kind) and issubclass(kind, BaseModel):
        names = list(kind.model_fields)
        # Without a docstring it only groups other tables, as the ladder does its steps.
        if kind.__doc__:
            text = prose(path, kind.__doc__)
            if levels := getattr(kind, "levels", None):
                text += " By default `trigger` is {:g} and `recover` is {:g}.".format(*levels)
                names = [name for name in names if name not in ("trigger", "recover")]
            yield from (f"### `[{path}]`", text, _keys(kind, names, set()))
        for name in names:
            yield from _tables(f"{path}.{name}", kind.model_fields[name].annotation)


def _options(file: str, name: str) -> str:
    """The file is run alone, since its package imports the engine."""
    path = Path(kvtier.__file__).parent / "engines" / file
    texts = attribute_docstrings(path, name)
    rows = (
        (code(field.name), code(written(field.default)), prose(field.name, texts[field.name]))
        for field in dataclasses.fields(runpy.run_path(str(path))[name])
    )
    return table(HEAD, rows)
