"""The systemd unit and the Dockerfile, and a real daemon started as each of them says."""

import json
import re
import select
import shlex
import socket
import tomllib

import yaml

from kvtier.core.units import parse_duration
from kvtier.server.config.settings import Settings
from tests.services.watch.sandbox import Sandbox, owned
from tests.support.daemon import wait_until
from tests.support.monitoring import ROOT

DEPLOY = ROOT / "deploy"
UNIT = DEPLOY / "systemd/kvtier.service"
ADDRESS = {"KVTIER_ADDRESS": "unix:///run/kvtier/kvtier.sock"}


def worker_of(daemon):
    mounts = {"/run/kvtier": daemon.writable["/run/kvtier"]}
    return Sandbox(2000, 2000, ADDRESS, readable=mounts, groups=[daemon.group])


def test_systemd_finds_no_fault_in_the_unit(machine, program):
    sandbox = Sandbox(0, 0, readable={"/etc/systemd/system/kvtier.service": UNIT})
    sandbox.writable = {path: owned(machine / path[1:], 0, 0, 0o755) for path in ("/tmp", "/run")}
    done = sandbox.run(program("systemd-analyze"), "verify", "--man=no", "kvtier.service")
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_the_units_daemon_says_when_it_serves_and_outlives_a_reload(machine):
    unit = dict(re.findall(r"^(\w+)=(.*)$", UNIT.read_text(), re.MULTILINE))
    sandbox = Sandbox(990, 990, readable={"/etc/kvtier/kvtier.toml": DEPLOY / "kvtier.toml"})
    for kind, parent in (("State", "/var/lib"), ("Runtime", "/run")):
        folder = owned(machine / kind, 990, 990, int(unit[f"{kind}DirectoryMode"], 8))
        sandbox.writable[f"{parent}/{unit[f'{kind}Directory']}"] = folder
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(machine / "notify"))
        systemd.settimeout(60)
        (machine / "notify").chmod(0o777)
        sandbox.readable["/run/systemd/notify"] = machine / "notify"
        sandbox.env = {"NOTIFY_SOCKET": "/run/systemd/notify", "WATCHDOG_USEC": "2000000"}
        with sandbox.running(shlex.split(unit["ExecStart"])) as daemon:
            wait_until(lambda: daemon.assert_alive() or select.select([systemd], [], [], 0)[0], 60)
            assert systemd.recv(100) == b"READY=1"
            assert worker_of(sandbox).restore() == {"host": 600}
            sandbox.output(*shlex.split(unit["ExecReload"].replace("$MAINPID", str(daemon.pid))))
            wait_until(lambda: daemon.assert_alive() or "reloaded" in daemon.log)
            assert systemd.recv(100) == b"WATCHDOG=1"
    assert parse_duration(unit["TimeoutStopSec"]) > Settings().shutdown_timeout


def instructions():
    """Each instruction's arguments, by its name."""
    found = {}
    for line in (DEPLOY / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        if line and not line.startswith("#"):
            name, arguments = line.split(maxsplit=1)
            found.setdefault(name, []).append(arguments)
    return found


def test_the_image_copies_what_the_build_needs_and_has_the_charts_user():
    image, project = instructions(), tomllib.loads((ROOT / "pyproject.toml").read_text())
    copied = {name for one in image["COPY"] if "--from" not in one for name in one.split()[:-1]}
    ignore = (DEPLOY / "Dockerfile.dockerignore").read_text().split()
    assert copied == {line[1:] for line in ignore if line.startswith("!")}
    assert all((ROOT / name).exists() for name in copied)
    build = project["tool"]["scikit-build"]
    needed = [
        *build["wheel"]["packages"],
        build["cmake"]["source-dir"],
        project["project"]["readme"],
    ]
    assert {path.split("/")[0] for path in needed} <= copied
    extras = image["ARG"][0].removeprefix("EXTRAS=").split(",")
    assert {"gateway"} <= set(extras) <= project["project"]["optional-dependencies"].keys()
    values = yaml.safe_load((DEPLOY / "helm/kvtier/values.yaml").read_text())
    assert image["USER"] == [f"{values['user']}:{values['group']}"]


def test_the_images_command_serves_and_passes_its_health_check(machine):
    image = instructions()
    user, group = map(int, image["USER"][0].split(":"))
    env = dict(pair.split("=") for pair in image["ENV"][0].replace("$PATH", "/usr/bin").split())
    source, target = image["COPY"][-1].split()
    sandbox = Sandbox(user, group, env, readable={target: ROOT / source})
    for mode, path in re.findall(r"-m (\d+) (\S+)", image["RUN"][-1]):
        sandbox.writable[path] = owned(machine / mode, user, group, int(mode, 8))
    check = json.loads(image["HEALTHCHECK"][0].partition(" CMD ")[2])
    assert sandbox.run(*check).returncode == 1
    with sandbox.running(
        json.loads(image["ENTRYPOINT"][0]) + json.loads(image["CMD"][0])
    ) as daemon:
        wait_until(lambda: daemon.assert_alive() or sandbox.run(*check).returncode == 0, 60)
        assert worker_of(sandbox).restore() == {"host": 600}
