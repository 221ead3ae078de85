"""Sessions that are saved, used and deleted leave nothing in the daemon's memory."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import kvtier
from tests.support.daemon import wait_until
from tests.support.kv import CHUNK, SPEC, restore, save, tokens_for

SESSIONS = 400
# At SIGUSR1 it writes down how many objects it has. Three bounded lists would take minutes to
# fill: the restores that no save has followed, the readings of the metrics, and the recent deletes.
COUNTING = """
import gc, os, signal, sys
from kvtier.cli.serve import main
from kvtier.policy.eviction.learned import reuse
from kvtier.server.monitoring import readings
from kvtier.server.requests import recent

def report(*_, path=sys.argv.pop(1)):
    gc.collect()
    with open(path + "~", "w") as file:
        file.write(str(sys.getallocatedblocks()))
    os.rename(path + "~", path)

reuse._MAX_OPEN, readings.PERIOD_SECONDS, recent._REMEMBERED_DELETES = 8, 3600, 8
signal.signal(signal.SIGUSR1, report)
main()
"""


def test_the_number_of_objects_levels_off(make_daemon, tmp_path):
    report = tmp_path / "objects"
    daemon = make_daemon(policy="learned", write_delay=0)
    daemon.command = [sys.executable, "-c", COUNTING, report, "serve"]
    daemon.start()

    def live(cache, number):
        name, tokens = f"session {number}", tokens_for(number, 2 * CHUNK + 5)
        save(cache, name, tokens[: CHUNK + 1], kv_ttl=3600)
        assert restore(cache, name, tokens[: CHUNK + 1]).loaded
        save(cache, name, tokens[::-1] if number % 4 else tokens, replace=True)
        assert cache.delete(name)

    def objects_after(numbers):
        with kvtier.Client(daemon.address) as client, ThreadPoolExecutor(8) as threads:
            cache = client.cache(SPEC, timeout=60)
            list(threads.map(lambda number: live(cache, number), numbers))
        daemon.flush()
        wait_until(lambda: daemon.status()["connections"] == 0)
        report.unlink(missing_ok=True)
        daemon.process.send_signal(signal.SIGUSR1)
        wait_until(report.exists)
        return int(report.read_text())

    before = objects_after(range(SESSIONS // 2))
    assert objects_after(range(SESSIONS, 2 * SESSIONS)) - before < 2 * SESSIONS
