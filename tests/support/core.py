"""A daemon's core in the test's own process, with none of its periodic work running."""

import asyncio
import contextlib
from types import SimpleNamespace

from kvtier.policy.admission.rules import Rank
from kvtier.policy.shares import Allowance
from kvtier.server.assembly.core import build_core

NO_PLANS = SimpleNamespace(has_plans=False, of=lambda tenant: Allowance(Rank.PAID, {}))


def in_core(settings, work):
    """Gives what the coroutine function returns."""

    async def run():
        with contextlib.ExitStack() as cleanup:
            return await work(await build_core(settings, NO_PLANS, None, cleanup))

    return asyncio.run(run())
