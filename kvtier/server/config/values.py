"""The kinds of value that settings have."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer
from pydantic_settings import NoDecode

from kvtier.core.units import format_duration, format_size, parse_budget, parse_duration, parse_size

_MIN_POOL_BYTES = 256 * 1024


def _size(value: object) -> object:
    return value if type(value) is int else parse_size(str(value))


def _duration(value: object) -> object:
    return value if type(value) in (int, float) else parse_duration(str(value))


def _lifetime(value: object) -> object:
    return None if value is None or str(value).lower() == "never" else _duration(value)


def _budget(value: object) -> object:
    return None if value is None or str(value).lower() == "auto" else parse_budget(str(value))


def _folder(value: object) -> Path:
    if not isinstance(value, str | Path) or not str(value):
        raise ValueError(f"{value!r} is not a path")
    try:
        return Path(value).expanduser().absolute()
    except RuntimeError:
        raise ValueError(f"{value!r} names a home folder that does not exist") from None


def _folders(value: object) -> object:
    """A list, or paths with commas between them."""
    if isinstance(value, str):
        return [part.strip() for part in value.strip().removesuffix(",").split(",")]
    return value


def _pool_size(size_bytes: int) -> int:
    if 0 < size_bytes < _MIN_POOL_BYTES:
        raise ValueError(f"{size_bytes} bytes is too little; write it like 8GiB, or 0 for off")
    return size_bytes


def _written(form: Callable[[float], str], none: str | None = None) -> PlainSerializer:
    """Shows a value, such as a default, as people write it."""
    return PlainSerializer(
        lambda value: none if value is None else form(value).replace(" ", "") if value else "0",
        when_used="json",
    )


class Section(BaseModel):
    """Settings whose docstrings are what `kvtier serve --help` and docs/settings.md say.

    The first line of a section's own docstring is its heading there.
    """

    model_config = ConfigDict(use_attribute_docstrings=True)


Size = Annotated[int, BeforeValidator(_size), Field(ge=0, lt=2**60), _written(format_size)]
PoolSize = Annotated[Size, AfterValidator(_pool_size)]
Seconds = Annotated[
    float, BeforeValidator(_duration), Field(ge=0, allow_inf_nan=False), _written(format_duration)
]
Lifetime = Annotated[
    Annotated[float, Field(gt=0)] | None,
    BeforeValidator(_lifetime),
    _written(format_duration, "never"),
]
Budget = Annotated[float | None, BeforeValidator(_budget), _written(format_size, "auto")]
"""Bytes a day. None is "auto", and infinity is "unlimited"."""
Price = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Folder = Annotated[Path, BeforeValidator(_folder)]
Folders = Annotated[tuple[Folder, ...], NoDecode, BeforeValidator(_folders)]
