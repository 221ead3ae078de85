import datetime
import json
import logging
import os
import sys

import pytest

from kvtier.server.monitoring.logs import JsonFormatter, TextFormatter
from tests.support.daemon import wait_until
from tests.support.kv import restore, save, tokens_for
from tests.support.launcher import launch

FORGED = "a\n2030-01-01 00:00:00,000 ERROR forged\x1b[2J\u2028"


def lines(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


def test_a_restore_is_one_json_line_with_its_fields(watched, cache):
    tokens = tokens_for(1, 300)
    save(cache, FORGED, tokens)
    restore(cache, FORGED, tokens)
    [line] = wait_until(lambda: [one for one in lines(watched.log) if one.get("session") == FORGED])
    assert (line["level"], line["tenant"], line["tiers"]) == ("debug", "default", {"host": 300})
    assert line["message"].startswith("restored 300 of 300 tokens")
    age = datetime.datetime.now(datetime.UTC) - datetime.datetime.fromisoformat(line["time"])
    assert abs(age.total_seconds()) < 120
    assert any(one["template"].startswith("serving on %s") for one in lines(watched.log))


def test_a_refusal_to_start_is_json_too(watched, make_daemon):
    second = make_daemon(data_dir=watched.data_dir, log_format="json").spawn()
    assert second.process.wait() == 1
    line = json.loads(second.log)
    assert line["level"] == "critical"
    assert "another kvtier daemon" in line["message"]


def test_warnings_and_crashes_are_json_too(tmp_path):
    script = """
import threading, warnings
from kvtier.server.config.settings import Settings
from kvtier.server.monitoring.logs import start_logging
start_logging(Settings(log_format="json"))
warnings.warn("careful")
thread = threading.Thread(target=lambda: 1 / 0)
thread.start()
thread.join()
raise KeyError("last")
"""
    log = tmp_path / "log"
    assert launch([sys.executable, "-c", script], os.environ, log, log).wait() == 1
    warning, thread, main = map(json.loads, log.read_text().splitlines())
    assert "careful" in warning["message"]
    assert "ZeroDivisionError" in thread["exception"]
    assert "KeyError" in main["exception"]


@pytest.mark.parametrize("formatter", [TextFormatter(), JsonFormatter()])
def test_no_text_can_forge_a_record(formatter):
    error = ValueError(FORGED)
    record = logging.LogRecord("kvtier", 40, "", 0, "%s", (FORGED,), (ValueError, error, None))
    first, *rest = formatter.format(record).splitlines()
    assert "forged" in first
    assert all(line.isprintable() for line in (first, *rest))
    assert all(line.startswith("  ") for line in rest)
