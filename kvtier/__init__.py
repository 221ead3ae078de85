"""A tiered KV-cache service for LLM inference.

The names here and in `kvtier.engines` are the Python API. Every other module is private.
"""

from kvtier.client.admission.tickets import Ticket
from kvtier.client.aio.cache import AsyncCache
from kvtier.client.aio.client import AsyncClient
from kvtier.client.aio.layers import AsyncLayerRestore, AsyncLayerSave
from kvtier.client.aio.tickets import AsyncTicket
from kvtier.client.cache import Cache
from kvtier.client.client import Client
from kvtier.client.location import Location
from kvtier.client.results import Restored, RestorePlan, Saved, SessionInfo
from kvtier.client.transfer.layers import LayerRestore, LayerSave
from kvtier.core.errors import (
    Conflict,
    Error,
    InvalidArgument,
    Overloaded,
    PermissionDenied,
    SessionNotFound,
    Unavailable,
)
from kvtier.core.spec import LayerGroup, ModelSpec, StateTensor
from kvtier.memory.views.paged import Paged

__all__ = [
    "AsyncCache",
    "AsyncClient",
    "AsyncLayerRestore",
    "AsyncLayerSave",
    "AsyncTicket",
    "Cache",
    "Client",
    "Conflict",
    "Error",
    "InvalidArgument",
    "LayerGroup",
    "LayerRestore",
    "LayerSave",
    "Location",
    "ModelSpec",
    "Overloaded",
    "Paged",
    "PermissionDenied",
    "RestorePlan",
    "Restored",
    "Saved",
    "SessionInfo",
    "SessionNotFound",
    "StateTensor",
    "Ticket",
    "Unavailable",
]
