"""Uses an installed kvtier: its commands, and a conversation that comes back from the disk."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import kvtier

BIN = Path(sys.executable).parent
SPEC = kvtier.ModelSpec("org/model", layers=2, kv_heads=2, head_dim=64, dtype="float16")


def run(*command):
    return subprocess.run([BIN / command[0], *command[1:]], capture_output=True, text=True)


def serving(daemon):
    deadline = time.monotonic() + 120
    while run("kvtier-admin", "status").returncode:
        assert daemon.poll() is None, "the daemon has exited"
        assert time.monotonic() < deadline, "the daemon does not answer"
        time.sleep(0.1)


def main(folder):
    assert Path(kvtier.__file__).is_relative_to(sys.prefix), kvtier.__file__
    address = f"unix://{folder}/sock"
    os.environ.update(KVTIER_ADDRESS=address, KVTIER_LISTEN=address, KVTIER_DATA_DIR=folder)
    os.environ.update(KVTIER_HOST_MEMORY="64MiB", KVTIER_DISK_SIZE="64MiB")
    tokens = list(range(600))
    kv = np.random.default_rng(0).random((2, 2, 2, 600, 64)).astype(np.float16)
    into = np.zeros_like(kv)
    with subprocess.Popen([BIN / "kvtier", "serve"]) as daemon:
        try:
            serving(daemon)
            with kvtier.Client() as client:
                cache = client.cache(SPEC)
                cache.save("chat", tokens, list(map(tuple, kv)))
                run("kvtier-admin", "move", "chat", "disk").check_returncode()
                assert cache.restore("chat", list(map(tuple, into))).by_tier == {"disk": 600}
            assert np.array_equal(into, kv)
            doctor = run("kvtier", "doctor")
            assert doctor.returncode == 0 and "shared memory" in doctor.stdout, doctor
        finally:
            daemon.terminate()
    plan = run("kvtier-admin", "plan", "--model", "llama-3.1-8b", "--context", "1000", "--json")
    assert json.loads(plan.stdout)["kv_bytes_per_token"] == 128 * 1024, plan
    run("kvtier-bench", "--help").check_returncode()
    print(f"kvtier works in {sys.prefix}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
