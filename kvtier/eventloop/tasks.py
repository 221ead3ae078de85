"""Work that must finish although its caller may give up."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

from kvtier.core.errors import Error

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")


async def shielded(work: Coroutine[Any, Any, _Result]) -> _Result:
    """As `asyncio.shield`. An `Error` is an answer to the caller, and without one is not logged."""
    task = asyncio.create_task(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        task.add_done_callback(_log_fault)
        raise
    finally:
        del task  # An exception's traceback refers to this frame, and the task to the exception.


def _log_fault(task: asyncio.Task[Any]) -> None:
    if not task.cancelled() and (error := task.exception()) and not isinstance(error, Error):
        log.error("work that its caller had given up has failed", exc_info=error)
