"""Follows docs/tutorial.md as a newcomer would, from `pip install` on.

Its commands run as they stand, but on a free port. Variables keep the daemon's socket and data in a
private folder, and kvtier is installed into a new environment that sees vLLM's.
"""

import contextlib
import os
import re
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.manual.pages import ROOT, blocks
from tests.real_engines.vllm.server import ENV, VARIABLES
from tests.support.daemon import wait_until

PAGE = "docs/tutorial.md"
pytestmark = pytest.mark.timeout(3600)


class Terminals:
    def __init__(self, folder):
        self.folder, home = folder, folder / "venv"
        subprocess.run([ENV / "bin/python", "-m", "venv", home], check=True)
        (ours,), (vllms,) = (env.glob("lib/python*/site-packages") for env in (home, ENV))
        (ours / "vllm.pth").write_text(f"import site; site.addsitedir({str(vllms)!r})\n")
        launcher = (ENV / "bin/vllm").read_text().partition("\n")[2]
        (home / "bin/vllm").write_text(f"#!{home}/bin/python\n{launcher}")
        (home / "bin/vllm").chmod(0o755)
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        address = f"unix://{folder}/kvtier.sock"
        inherited = {key: text for key, text in os.environ.items() if not key.startswith("KVTIER_")}
        self._env = (inherited | VARIABLES) | {
            "PATH": f"{home}/bin:{os.environ['PATH']}",
            "PYTHONPATH": "",
            "NO_PROXY": f"127.0.0.1,{os.environ.get('NO_PROXY', '')}",
            "COLUMNS": "200",
            "KVTIER_LISTEN": address,
            "KVTIER_ADDRESS": address,
            "KVTIER_DATA_DIR": str(folder / "data"),
        }

    def typed(self, text):
        return text.replace("8000", str(self._port))

    def run(self, command, cwd=None):
        shell = ["bash", "-ec", self.typed(command)]
        done = subprocess.run(
            shell, env=self._env, cwd=cwd or self.folder, capture_output=True, text=True
        )
        print(f"$ {command}{done.stdout}{done.stderr}")
        assert done.returncode == 0
        return done.stdout

    @contextlib.contextmanager
    def serving(self, command, ready):
        """Until Ctrl-C, which a terminal sends to the whole process group."""
        log = self.folder / f"{command.split()[0]}.log"
        with log.open("w") as file:
            process = subprocess.Popen(
                ["bash", "-c", f"exec {self.typed(command)}"],
                env=self._env,
                cwd=self.folder,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        try:
            wait_until(lambda: process.poll() is not None or ready in log.read_text(), 900)
            assert process.poll() is None
            yield
            os.killpg(process.pid, signal.SIGINT)
            process.wait(120)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            print(f"$ {command}{log.read_text()}")


@pytest.fixture
def terminals():
    # pytest's own folders can be too long for a socket's path.
    with tempfile.TemporaryDirectory(prefix="kvtier-tutorial-") as folder:
        yield Terminals(Path(folder))


def counts(output):
    return tuple(map(int, re.search(r"(\d+) of (\d+) tokens were cached\n\Z", output).groups()))


def test_a_conversation_comes_back_from_disk(terminals):
    install, check, daemon, engine, ask, return_, where, clean_up = blocks(PAGE, "sh")
    (terminals.folder / "chat.py").write_text(terminals.typed(*blocks(PAGE, "python")))

    @contextlib.contextmanager
    def both():
        with (
            terminals.serving(daemon, "serving on"),
            terminals.serving(engine, "Application startup complete"),
        ):
            yield

    terminals.run(install, cwd=ROOT)
    assert "vllm" in terminals.run(check).lower()
    with both():
        cached, first = counts(terminals.run(ask))
        assert cached == 0 and first > 500
    with both():
        cached, second = counts(terminals.run(return_))
        assert first - 32 < cached < second
        assert re.search(rf"{cached:,} from .*disk", terminals.run(where))
        assert "chat-42" in terminals.run(clean_up)
        assert "chat-42" not in terminals.run("kvtier-admin sessions")
