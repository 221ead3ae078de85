"""Runs offline `LLM`s from the environment of scripts/install-vllm.sh, step by step."""

import json
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest

from tests.real_engines.vllm.server import ENV, VARIABLES


class Engines:
    def __enter__(self):
        self._forks = None
        return self

    def __exit__(self, *_):
        if self._forks is not None:
            os.killpg(self._forks.pid, signal.SIGKILL)
            self._forks.communicate()
            self._forks = None

    def run(self, daemon, folder, steps, *, in_process=True, launched=0, **options):
        """What each step gave. With `launched` ranks, as under torchrun, all must give the same."""
        variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": str(int(not in_process))}
        if launched:
            options["distributed_executor_backend"] = "external_launcher"
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = str(probe.getsockname()[1])
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            variables["WORLD_SIZE"] = str(launched)
        ranks = [
            {
                "arguments": [daemon.address, folder, steps, options],
                "variables": variables | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
                "log": folder.with_suffix(f".{rank}.log"),
            }
            for rank in range(launched or 1)
        ]
        try:
            codes = self._ask(ranks)
        except BaseException:
            self.__exit__()
            raise
        finally:
            logs = [rank["log"].read_text(errors="replace") for rank in ranks]
            print(*logs, sep="\n")
        self.log = "".join(logs)
        assert not any(codes)
        assert not re.search("kvtier (failed|refused)|kvtier's last saves", self.log)
        first, *others = ([*map(json.loads, re.findall(r"(?m)^step (.*)", log))] for log in logs)
        assert all(other == first for other in others)
        return first

    def drive(self, daemon, folder, script, **options):
        """`script` has each step with what it should give."""
        steps = [step for step, _ in script]
        assert list(zip(steps, self.run(daemon, folder, steps, **options), strict=True)) == script

    def _ask(self, ranks):
        self._forks = self._forks or subprocess.Popen(
            [ENV / "bin/python", Path(__file__).with_name("forks.py")],
            env=os.environ | VARIABLES | {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        print(json.dumps(ranks, default=str), file=self._forks.stdin, flush=True)
        for line in self._forks.stdout:
            if line.startswith("codes "):
                return json.loads(line.removeprefix("codes "))
        raise AssertionError("vLLM did not import")


def do(*step):
    return step, None


def ask(seed, hit, *adapter):
    return ("ask", seed, *adapter), hit


RESET = ("reset",), True


def assert_as_live(loaded, live, stored_tokens):
    """Each is a hit's length, with the reply's tokens and log-probabilities."""
    assert loaded[0] >= 0.9 * stored_tokens
    assert loaded[1] == live[1]
    assert loaded[2] == pytest.approx(live[2], abs=1e-4)
