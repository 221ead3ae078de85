"""Runs one target under Atheris. scripts/fuzz.sh starts it, with the sanitizers loaded."""

import argparse
import contextlib
import inspect
import os
import sys
import time
from collections import Counter
from pathlib import Path

import atheris

import tests.conftest  # noqa: F401 (it shuts out a real daemon's settings)
from tests.fuzz.dice import INPUT_BYTES, seeded
from tests.fuzz.targets import TARGETS

_WORK = Path("build/fuzz")
_SEEDS = 50
_HANG_SECONDS = 120
# The Python whose coverage guides each group of targets.
_GUIDES = {
    "codec": ("kvtier.tiers.codec", "kvtier.tiers.buffers"),
    "disk": ("kvtier.tiers.disk",),
    "s3": ("kvtier.tiers.s3", "kvtier.tiers.codec", "kvtier.remote", "kvtier.core"),
    "files": ("kvtier.planning", "kvtier.cli.backup.jsonl", "kvtier.server", "kvtier.core"),
    "fleet": ("kvtier.remote", "kvtier.server.fleet", "kvtier.transfer", "valkey._parsers"),
    "copies": (),
    "daemon": ("kvtier.wire.transports.bulk_frames",),
}


def _functions(holder, module_name):
    for held in vars(holder).values():
        if inspect.isclass(held) and held.__module__ == module_name:
            yield from _functions(held, module_name)
        elif inspect.isfunction(held) and held.__module__ == module_name:
            yield held


def _instrument(packages):
    """Atheris's hook on imports would miss an editable install."""
    for name, module in list(sys.modules.items()):
        if name.startswith(packages):
            for function in set(_functions(module, name)):
                atheris.instrument_func(function)


def _fuzz(name, target, seconds, replay):
    # A daemon's coverage is in another process, and small steps without it would go nowhere.
    is_blind, outcomes = target.group == "daemon", Counter()
    _instrument(_GUIDES[target.group])
    stack = contextlib.ExitStack()
    run = stack.enter_context(target.ready())
    end = time.monotonic() + seconds

    # libFuzzer never returns, so the target's last checks and its tidying happen in here.
    def one(data):
        try:
            outcomes[run(seeded(data) if is_blind else data)] += 1
        except Exception:
            with stack:
                raise
        if replay or time.monotonic() > end:
            stack.close()
            print(f"{name}: no fault in {outcomes.total()} runs: {dict(outcomes)}", flush=True)
            os._exit(0)

    (corpus := _WORK / name).mkdir(parents=True, exist_ok=True)
    for number, data in enumerate(target.inputs(_SEEDS)):
        (corpus / f"seed-{number}").write_bytes(data)
    flags = [f"-artifact_prefix={corpus}-", f"-max_len={INPUT_BYTES}", f"-timeout={_HANG_SECONDS}"]
    atheris.Setup([sys.argv[0], *flags, replay or str(corpus)], one)
    atheris.Fuzz()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", choices=TARGETS)
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--seconds", type=float, default=0)
    parser.add_argument("--replay")
    options = parser.parse_args()
    if options.list:
        print(*TARGETS)
    else:
        _fuzz(options.target, TARGETS[options.target], options.seconds, options.replay)


if __name__ == "__main__":
    main()
