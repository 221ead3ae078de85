"""The settings as their readers see them, in `kvtier serve --help` and docs/settings.md."""

import typing
from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, TypeAdapter
from pydantic.fields import FieldInfo


class Described(NamedTuple):
    key: str
    default: str | None
    """As a user would write it. None where the setting is unset, or its text gives the default."""
    is_required: bool
    text: str


def describe(model: type[BaseModel], names: Iterable[str]) -> Iterator[Described]:
    for name in names:
        field = model.model_fields[name]
        text = " ".join((field.description or "").split())
        if text and typing.get_origin(field.annotation) is Literal:
            choices = [f"`{choice}`" for choice in typing.get_args(field.annotation)]
            if not all(choice in text for choice in choices):
                text += f" It is {', '.join(choices[:-1])} or {choices[-1]}."
        yield Described(field.alias or name, _default(field), field.is_required(), text)


def _default(field: FieldInfo) -> str | None:
    if field.is_required() or field.default_factory or isinstance(field.default, BaseModel):
        return None
    kind: typing.Any = Annotated[field.annotation, None, *field.metadata]
    return written(TypeAdapter(kind).dump_python(field.default, mode="json"))


def written(value: object) -> str | None:
    match value:
        case bool():
            return str(value).lower()
        case int():
            return str(value)
        case float():
            return f"{value:g}"
        case list() | tuple():
            return ", ".join(sorted(map(str, value))) or None
    return str(value) if value else None
