"""Checks the engines of this Python environment, each in a process of its own."""

import os
import subprocess
import sys
from importlib.util import find_spec

from kvtier.cli.doctor.finding import Outcomes
from kvtier.engines.versions import TESTED

# What an engine's start does. For vLLM it compares the connector with the interface.
_LOADS = {
    "vllm": "from kvtier.engines.vllm import KvtierConnector",
    "sglang": "import kvtier.engines.sglang.storage",
    "transformers": "from kvtier.engines.transformers import SessionModel",
}
_LOAD_SECONDS = 300


def check_engine(name: str) -> Outcomes:
    if find_spec(name) is None:
        yield "skip", f"it is not installed in {sys.prefix}"
        return
    program = f"import {name}; {_LOADS[name]}; print({name}.__version__)"
    try:
        ended = subprocess.run(
            [sys.executable, "-P", "-c", program],
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_LOAD_SECONDS,
        )
    except subprocess.TimeoutExpired:
        yield "fail", f"`{program}` did not end within {_LOAD_SECONDS} s"
        return
    if ended.returncode:
        reason = ended.stderr.strip().rpartition("\n")[2]
        yield "fail", reason or f"`{program}` ended with status {ended.returncode}"
        return
    version = ended.stdout.split()[-1]
    if ".".join(version.split(".")[:2]) in TESTED[name]:
        yield "ok", f"{version} loads kvtier's connector"
    else:
        tested = ", ".join(TESTED[name])
        yield "warn", f"{version} loads kvtier's connector, which has run only on {tested}"
    if name == "vllm" and "kvtier" not in os.environ.get("VLLM_PLUGINS", "kvtier").split(","):
        yield "warn", "VLLM_PLUGINS leaves out kvtier, so vLLM won't find the connector by name"
