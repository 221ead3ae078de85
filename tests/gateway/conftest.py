import asyncio
import functools
import inspect
import json

import pytest

from kvtier.core.owners import SECRET_VARIABLE
from kvtier.gateway import backends
from tests.gateway import rig
from tests.server.admission.conftest import CapacityDaemon

LADDER = {
    "cap_output": {"trigger": 0.2, "tokens": 16, "classes": ["free"]},
    "cap_context": {"trigger": 0.2, "tokens": 100, "classes": ["free"]},
    "features_off": {"trigger": 0.2, "features": ["tools", "n"], "classes": ["free"]},
    "fallback": {"trigger": 0.2, "models": [{"name": "small", "replaces": rig.REPLACED}]},
    "close_gate": False,
}


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if inspect.iscoroutinefunction(test := pyfuncitem.obj):
        asyncio.run(
            test(**{name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters})
        )
        return True
    return None


@pytest.fixture(scope="session")
def _daemon():
    plans = {"top": {"class": "premium"}, "slow": {"rate": "1/h"}, "free": {"class": "free"}}
    plans["one"] = {"concurrency": 1}
    tenants = {"acme": "top", "guest": "free", "default": "free"}
    tenants |= {name: plan for plan, names in rig.LIMITED.items() for name in names}
    daemon = CapacityDaemon(
        ladder=json.dumps(LADDER),
        ladder_window="0.1s",
        ticket_timeout="600s",
        queue_length=1,
        disk_size=0,
        plans=json.dumps(plans),
        tenants=json.dumps({name: {"plan": plan} for name, plan in tenants.items()}),
    )
    yield daemon.start()
    daemon.close()


@pytest.fixture
def daemon(_daemon):
    return _daemon


@pytest.fixture(scope="session")
def new_tenant():
    """Gives one of the plan `slow` or `one`, of whose limits no other test has used any."""
    left = {plan: iter(names) for plan, names in rig.LIMITED.items()}
    return lambda plan: next(left[plan])


@pytest.fixture
def backend(daemon, request):
    """Of a model that no other test uses."""
    return {"model": request.node.name, "daemon": daemon.address}


@pytest.fixture
def gateway(tmp_path, monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, rig.SECRET)
    monkeypatch.setattr(backends, "_PROBE_SECONDS", 0.1)
    # So that a loaded machine turns no daemon or engine into a dead one.
    for name in ("_CALL_SECONDS", "_CONNECT_SECONDS"):
        monkeypatch.setattr(backends, name, 120)
    return functools.partial(rig.gateway, tmp_path)
