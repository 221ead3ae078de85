import json
import shlex

import pytest
from typer.testing import CliRunner

from kvtier.cli.admin import app


@pytest.fixture
def run():
    """`kvtier-admin plan` in this process. An error that `main` would print is raised."""

    def invoke(flags, *more):
        arguments = ["plan", *shlex.split(flags), *map(str, more)]
        return CliRunner().invoke(app, arguments, catch_exceptions=False)

    return invoke


@pytest.fixture
def plan(run):
    def answer(flags, *more):
        done = run(flags, *more, "--json")
        assert done.exit_code == 0, done.output
        return json.loads(done.stdout)

    return answer
