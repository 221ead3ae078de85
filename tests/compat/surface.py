"""What programs and operators may rely on, as lines of `subject: fact`.

A later version is compatible if it has every line of a release. The exception is `requires`: such a
line may go, and a subject that exists may not gain one.
"""

import dataclasses
import inspect
import os
import re
import socket
import typing
from unittest import mock

import pydantic
import typer.main
from kvtier_bench import cli as bench

import kvtier
from kvtier.cli import admin, serve
from kvtier.engines import sglang
from kvtier.engines.sglang import options
from kvtier.memory.host_copy import copy_threads
from kvtier.server.config import settings
from tests.engines.vllm import stubs
from tests.support import s3
from tests.support.tls import NetworkDaemon
from tests.support.watching import families, get

LISTING = "surface.txt"
_CONSTRUCTED = ("AsyncClient", "Client", "LayerGroup", "ModelSpec", "Paged", "SessionModel")
_PROTOCOLS = ("__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__aiter__")


def broken(released, present):
    released, present = set(released), set(present)
    subjects = {line.partition(": ")[0] for line in released}
    gone = (f"gone: {line}" for line in released - present if ": requires " not in line)
    stricter = (
        f"new: {line}"
        for line in present - released
        if ": requires " in line and line.partition(": ")[0] in subjects
    )
    return sorted([*gone, *stricter])


def surface(endpoint):
    return sorted({*_python(), *_commands(), *_settings(), *_served(endpoint)})


def of_function(name, function):
    subject = f"python {name}"
    yield f"{subject}: {'coroutine' if inspect.iscoroutinefunction(function) else 'callable'}"
    parameters = inspect.signature(function).parameters.values()
    for place, one in enumerate(one for one in parameters if one.name != "self"):
        if one.name.startswith("_"):
            continue
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            yield f"{subject}: takes any {one.kind.description} argument"
            yield from (f"{subject}: takes {key}=" for key in _unpacked(one.annotation))
            continue
        if one.kind != one.KEYWORD_ONLY:
            yield f"{subject}: takes {one.name} at {place}"
        if one.kind != one.POSITIONAL_ONLY:
            yield f"{subject}: takes {one.name}="
        if one.default is one.empty:
            yield f"{subject}: requires {one.name}"
        else:
            yield f"{subject}: defaults to {one.name}={one.default!r}"


def _unpacked(annotation):
    """The keywords behind `**options: Unpack[Options]`."""
    if typing.get_origin(annotation) is not typing.Unpack:
        return ()
    return typing.get_args(annotation)[0].__annotations__


def of_class(name, cls):
    own = [base for base in cls.__mro__ if base.__module__.partition(".")[0] != "builtins"]
    for base in cls.__mro__[1:-1]:
        if base not in own or base.__name__ in kvtier.__all__:
            yield f"python {name}: is a {base.__name__}"
    if cls.__name__ in _CONSTRUCTED:
        yield from of_function(name, cls)
    for member in {member for base in own for member in _members(base)}:
        if member.startswith("_") and member not in _PROTOCOLS:
            continue
        if member not in _PROTOCOLS and inspect.isroutine(getattr(cls, member, None)):
            yield from of_function(f"{name}.{member}", getattr(cls, member))
        else:
            yield f"python {name}: has {member}"


def _members(cls):
    yield from vars(cls)
    yield from inspect.get_annotations(cls)


def _python():
    from kvtier.engines import transformers

    for module in (kvtier, transformers, sglang, stubs.package):
        for name in module.__all__:
            yield f"python {module.__name__}: has {name}"
            # A connector's methods are its engine's to name.
            if module in (kvtier, transformers):
                yield from of_class(f"{module.__name__}.{name}", getattr(module, name))


def of_command(name, command):
    subject = f"command {name}"
    yield f"{subject}: exists"
    arguments = [one for one in command.params if one.param_type_name == "argument"]
    for one in command.params:
        if getattr(one, "hidden", False):
            continue
        if one in arguments:
            words = [f"argument {arguments.index(one)}"]
        else:
            words = [flag + ("" if one.is_flag else "=") for flag in one.opts + one.secondary_opts]
        yield from (f"{subject}: takes {word}" for word in words)
        if one.required:
            yield f"{subject}: requires {words[0]}"
    for word, one in getattr(command, "commands", {}).items():
        if not one.hidden:
            yield from of_command(f"{name} {word}", one)


def _commands():
    for name, module in {"kvtier": serve, "kvtier-admin": admin, "kvtier-bench": bench}.items():
        yield from of_command(name, typer.main.get_command(module.app))


def of_table(name, model):
    for key, field in model.model_fields.items():
        key = field.alias or key
        yield f"settings {name}: takes {key}"
        if field.is_required():
            yield f"settings {name}: requires {key}"
        yield from _of_type(f"{name}.{key}", field.annotation)


def _of_type(name, kind):
    if typing.get_origin(kind) is typing.Literal:
        yield from (f"settings {name}: allows {value}" for value in typing.get_args(kind))
    elif typing.get_origin(kind):
        for inner in typing.get_args(kind):
            yield from _of_type(name, inner)
    elif inspect.isclass(kind) and issubclass(kind, pydantic.BaseModel):
        yield from of_table(name, kind)


def _settings():
    yield from of_table("daemon", settings.Settings)
    for name, kind in {
        "vllm": stubs.package.settings.ConnectorSettings,
        "sglang": options.StorageOptions,
    }.items():
        yield from (f"settings {name}: takes {field.name}" for field in dataclasses.fields(kind))
    yield from (f"settings environment: takes {name}" for name in _variables())


def _variables():
    """Those that a client or a command looks up, besides the daemon's settings."""
    asked = set()

    class Environment(dict):
        def get(self, name, default=None):
            asked.add(name)
            return default

    with mock.patch.object(os, "environ", Environment()):
        kvtier.Client().close()
        copy_threads()
    command = typer.main.get_command(serve.app).commands["serve"]
    asked.update(one.envvar for one in command.params if one.envvar)
    return {name for name in asked if name.startswith("KVTIER_")}


def _served(endpoint):
    """A fleet's node has every metric. Its directory is a port of ours that refuses."""
    with socket.socket() as directory:
        directory.bind(("127.0.0.1", 0))
        url = f"redis://127.0.0.1:{directory.getsockname()[1]}"
        daemon = NetworkDaemon(s3=s3.fresh_url(), s3_endpoint=endpoint, directory=url)
        try:
            metrics, refusal = families(daemon.start()), get(daemon.http, "/nothing")
        finally:
            daemon.close()
    for family in metrics:
        if family.name.startswith("kvtier_"):
            yield f"metric {family.name}: {family.type}"
            for label in {label for sample in family.samples for label in sample.labels} - {"le"}:
                yield f"metric {family.name}: has {label}"
    for path in re.findall(r"/[\w./]*", refusal.text):
        if not path.startswith("/page."):
            yield f"http {path}: exists"
