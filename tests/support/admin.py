"""Runs kvtier-admin's `main` in this process, which spares a start for each command."""

import json
import re
import sys
from typing import NamedTuple

import pytest

from kvtier.cli.admin import main


class Ended(NamedTuple):
    code: int | str
    """The exit code, or the message of a failure, which exits 1."""
    output: str


class Admin:
    def __init__(self, address, monkeypatch, capsys, *options):
        self.address, self._monkeypatch, self._capsys = address, monkeypatch, capsys
        self._options = options
        self.errors = ""

    def __call__(self, *arguments):
        words = ["kvtier-admin", "--address", self.address, *self._options, *arguments]
        self._monkeypatch.setattr(sys, "argv", list(map(str, words)))
        self._monkeypatch.setattr(sys, "excepthook", sys.excepthook)
        with pytest.raises(SystemExit) as ended:
            main()
        output, self.errors = self._capsys.readouterr()
        return Ended(ended.value.code, output)

    def text(self, *arguments):
        code, output = self(*arguments)
        assert code == 0, (code, output, self.errors)
        return re.sub(" +", " ", output)

    def json(self, command, *arguments):
        code, output = self(command, "--json", *arguments)
        assert code == 0, (code, output, self.errors)
        return json.loads(output)

    def ids(self, *arguments):
        return [one["id"] for one in self.json("sessions", *arguments)["sessions"]]


@pytest.fixture
def admin_of(monkeypatch, capsys):
    """Takes a daemon, and the options that come before the command."""
    return lambda daemon, *options: Admin(daemon.address, monkeypatch, capsys, *options)
