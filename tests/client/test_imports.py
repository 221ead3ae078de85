import subprocess
import sys

import pytest


def loaded_by(module):
    code = f"import sys, {module}; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    return set(done.stdout.split())


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("kvtier", {"lmdb", "boto3", "torch", "cupy", "transformers", "pydantic", "typer"}),
        ("kvtier.server.app", {"torch", "transformers"}),
    ],
)
def test_an_import_loads_nothing_heavy(module, unwanted):
    loaded = loaded_by(module)
    assert module in loaded
    assert not loaded & unwanted
