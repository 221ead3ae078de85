"""The gateway's TOML file."""

import tomllib
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, NonNegativeFloat, PositiveInt

_Text = Annotated[str, Field(min_length=1)]


class BackendConfig(BaseModel, extra="forbid"):
    model: str = Field(min_length=1)
    """The name that the engine serves, and has in its `ModelSpec`."""
    url: str = Field(pattern="^https?://")
    daemon: str | None = None
    slots: PositiveInt | None = None


class Config(BaseModel, extra="forbid", hide_input_in_errors=True):
    host: str = "127.0.0.1"
    port: int = Field(8080, ge=0, lt=2**16)
    patience_seconds: NonNegativeFloat = 30.0
    keys: dict[_Text, _Text] | None = None
    """An empty key would let in those who send none."""
    backends: list[BackendConfig] = Field(min_length=1)


def read_config(path: Path) -> Config:
    return Config.model_validate(tomllib.loads(path.read_text("utf-8-sig")))
