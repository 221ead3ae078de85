import time

from tests.support.daemon import wait_until
from tests.support.watching import scrape


def test_a_stall_of_the_loop_shows_in_the_metrics(watched):
    def long_delays():
        found = scrape(watched)
        return found["loop_delay_seconds_count"] - found["loop_delay_seconds_bucket 0.3"]

    before = long_delays()
    watched.pause()
    time.sleep(1.4)
    watched.resume()
    wait_until(lambda: long_delays() > before)
