import os
import pty
import select
import subprocess
import termios

import pytest

from kvtier.server.monitoring import panels
from kvtier.server.monitoring.panels import Bar, board
from kvtier.server.requests.reasons import REASONS
from kvtier.wire.v1.watch_pb2 import Latency, Overview
from tests.support.daemon import BIN, wait_until
from tests.support.kv import restore, save, tokens_for
from tests.support.launcher import launch
from tests.support.requests import requests_of

TOKENS = tokens_for(1, 300)


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("[red]x[/]:smile:", "[red]x[/]:smile:"),
        ("\x1b]0;t\x07\x9b2J\r\n\u202e", r"\x1b]0;t\x07\x9b2J\r\n\u202e"),
    ],
)
def test_an_id_stays_text_in_top_and_in_every_other_command(watched, cache, name, shown):
    save(cache, name, TOKENS)
    restore(cache, name, TOKENS)
    watched.assert_idle()
    requests_of(watched, cache.spec.name, 1)
    latest = watched.admin_json("top")["restores"][0]
    assert (latest["session"], latest["tiers"]) == (name, {"host": 300})
    # The second delete fails, and names the session in its error.
    commands = [["top"], ["explain", name], ["move", name, "disk"], ["drop", name]]
    for arguments in [*commands, ["delete", name], ["delete", name]]:
        done = watched.admin(*arguments)
        text = done.stdout + done.stderr
        assert shown in text, arguments
        assert text.replace("\n", "").isprintable()


def test_a_long_id_does_not_push_out_the_figures_even_in_ascii(watched, cache):
    name = "\u4f1a" + "long" * 250
    save(cache, name, TOKENS)
    restore(cache, name, TOKENS)
    requests_of(watched, cache.spec.name, 1)
    command = [BIN / "kvtier-admin", "--address", watched.address, "top"]
    output = subprocess.check_output(command, env={"PYTHONIOENCODING": "ascii"}, text=True)
    # Another panel may stand to its left, as the widths of the figures allow.
    [line] = [line for line in output.splitlines() if r"\u4f1along" in line]
    line = line[line.index(r"\u4f1along") :]
    assert line.split()[1:6] == ["default", "300", "0", "300", "host"]


@pytest.mark.parametrize("interval", ["0", "soon", "-1", "2d"])
def test_a_bad_interval_is_named(watched, interval):
    done = watched.admin("top", "--interval", interval)
    assert done.returncode == 2
    assert "--interval" in done.stderr


def test_the_live_view_outlasts_the_daemon_and_leaves_the_terminal_as_it_was(make_daemon, tmp_path):
    daemon = make_daemon().start()
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (40, 120))
    mode, seen = termios.tcgetattr(theirs), bytearray()
    terminal = os.ttyname(theirs)
    script = (
        "import os, sys; from kvtier.cli.admin import main\n"
        f"for number in (0, 1): os.dup2(os.open({terminal!r}, os.O_RDWR | os.O_NOCTTY), number)\n"
        "sys.stdin = open(0); main()"
    )

    def shows(text):
        while select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 2**16))
        return text.encode() in seen

    log = tmp_path / "log"
    command = [BIN / "python", "-c", script, "--address", daemon.address, "top", "--interval=0.1"]
    top = launch(command, {"TERM": "xterm"}, log, log)
    try:
        wait_until(lambda: shows("q quits"))
        daemon.kill()
        wait_until(lambda: shows("No answer since"))
        daemon.start(host_memory="24MiB")
        wait_until(lambda: shows("24 MiB"))
        os.write(ours, b"q")
        wait_until(lambda: shows("\x1b[?1049l"))
        assert (top.wait(), log.read_text()) == (0, "")
        assert termios.tcgetattr(theirs) == mode
    finally:
        top.kill()
        os.close(ours)
        os.close(theirs)


def test_admission_and_the_fleet_are_shown_once_they_report():
    assert "Admission" not in [panel.title for panel in board(Overview()).panels]
    gauges = {"gate_open": 0, "directory_up": 0, "ladder_step": 8, "admission_waiting.free": 12}
    gauges |= {"admission_held_slots": 6, "admission_capacity_slots": 8, "admission_load": 2.5}
    shown = board(
        Overview(
            gauges=gauges,
            rates={"admission_routed.small\n": 1500},
            latencies={"admission_queue_seconds.free": Latency(count=2, p99_seconds=1.5)},
        )
    )
    rows = {panel.title: panel.rows for panel in shown.panels}
    assert rows["Admission"] == [
        ["slots", Bar(0.75, "75%"), "6 of 8"],
        ["load", Bar(1.0, "250%"), "busiest model"],
        ["waiting free", "", "12"],
        [r"routed small\n", "", "1.5k/s"],
    ]
    assert rows["Latency"] == [["queue free", "2", "0 ms", "1.5 s"]]
    assert shown.figures["ladder step"] == "8"
    assert len(shown.problems) == 2


def test_the_figures_go_by_requests_and_not_by_calls():
    rates = {"hit_tokens.host": 9000, "lookup_tokens.stored": 9000, "requests": 2}
    rates |= {"prompt_tokens.engine": 499, "prompt_tokens.peer": 1, "prompt_tokens.computed": 500}
    rates |= {"computed_tokens.evicted": 400, "computed_tokens.new": 100}
    counters = {name: 60 * rate for name, rate in rates.items()}
    counters["prefill_saved_microseconds.guessed"] = 1_500_000
    shown = board(Overview(rates=rates, status={"counters": counters}))
    assert list(shown.figures.values())[:5] == ["50%", "<1%", "50%", "1.5 s (a guess)", "2"]
    sources, reasons = (panel.rows for panel in shown.panels[:2])
    assert sources[1] == ["kvtier, peer", Bar(0.001, "<1%"), "1", "<1%", "60"]
    assert [row[:3] for row in reasons] == [["evicted", "40%", "40%"], ["new", "10%", "10%"]]
    assert set(REASONS) == set(panels._REMEDIES)


def test_workers_that_report_no_requests_are_a_problem_and_no_full_hit():
    shown = board(Overview(status={"counters": {"restores": 99, "hit_tokens.host": 9000}}))
    assert shown.figures["kvtier's hits"] == "-"
    assert "report no requests" in shown.problems[0]
