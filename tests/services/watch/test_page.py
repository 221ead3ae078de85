"""The status page in a real Chromium."""

import contextlib
import os

import pytest
from selenium import webdriver

from tests.support.daemon import wait_until
from tests.support.kv import restore, save, tokens_for
from tests.support.requests import requests_of
from tests.support.tls import NetworkDaemon

TOKENS = tokens_for(1, 600)
ADMIN, WORKER = "admin-0123456789ab", "worker-0123456789a"
FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-dev-shm-usage",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    # No name resolves, so the browser can reach nothing but loopback.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


class Browser(webdriver.Chrome):
    def visit(self, daemon):
        self.get("about:blank")
        self.get_log("browser")
        self.get(f"http://{daemon.http}/")

    def texts(self, selector):
        """Of the visible elements. In one step, since the page redraws itself."""
        script = (
            "return [...document.querySelectorAll(arguments[0])]"
            ".filter(one => one.checkVisibility()).map(one => one.textContent)"
        )
        return self.execute_script(script, selector)

    def figures(self):
        pairs = self.texts("dt, dd")
        return dict(zip(pairs[::2], pairs[1::2], strict=True))

    def wait_for(self, selector, text):
        wait_until(lambda: any(text in one for one in self.texts(selector)), 40)

    def log_in(self, token):
        self.wait_for("#state", "locked")
        self.find_element("id", "token").send_keys(token + "\n")


@pytest.fixture(scope="module")
def browser(program):
    os.environ.update(SE_OFFLINE="true", SE_AVOID_STATS="true")
    options = webdriver.ChromeOptions()
    options.binary_location = program("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    for flag in (*FLAGS, *["--no-sandbox"] * (os.geteuid() == 0)):
        options.add_argument(flag)
    with Browser(options, webdriver.ChromeService(program("chromedriver"))) as browser:
        yield browser


@pytest.fixture
def daemon():
    with contextlib.closing(NetworkDaemon()) as daemon:
        yield daemon


def test_it_follows_the_daemon_and_loads_nothing_from_elsewhere(browser, daemon, spec):
    browser.visit(daemon.start())
    browser.wait_for("#state", "live")
    assert (browser.figures()["sessions"], browser.figures()["kvtier's hits"]) == ("0", "-")
    cache = daemon.cache(spec)
    save(cache, "chat", TOKENS)
    restore(cache, "chat", tokens_for(1, 800), tokens=tokens_for(1, 800))
    wait_until(lambda: browser.figures()["kvtier's hits"] == "75%")
    assert (browser.figures()["engine's own hits"], browser.figures()["computed"]) == ("0%", "25%")
    assert browser.figures()["sessions"] == "1"
    assert {"host", "32 MiB", "new", "restore host", "chat"} <= set(browser.texts("td"))
    peak = "return Math.min(...[...document.querySelector('polyline').points].map(one => one.y), 1)"
    wait_until(lambda: browser.execute_script(peak) < 1)
    loaded = browser.execute_script(
        "return performance.getEntriesByType('resource').map(r => r.name)"
    )
    assert set(loaded) == {f"http://{daemon.http}/page.{kind}" for kind in ("css", "js", "json")}
    assert browser.get_log("browser") == []

    daemon.kill()
    browser.wait_for("#trouble", "These figures are from")
    daemon.start(host_memory="24MiB")
    browser.wait_for("td", "24 MiB")
    assert browser.texts("#state, #trouble") == ["live"]


def test_an_id_stays_text_and_breaks_no_layout(browser, daemon, spec):
    names = {
        "<img src=x onerror=document.title=1>": None,
        "</td></table><script>document.title=2</script>&amp;": None,
        '" onmouseover="document.title=3': None,
        "a\u202eb\nc": r"a\u202eb\nc",
        "w" * 1024: None,
    }
    cache = daemon.start().cache(spec)
    cache.report(slots=1000, kv_bytes=10**12)
    for name in names:
        save(cache, name, TOKENS)
        restore(cache, name, TOKENS)
    requests_of(daemon, spec.name, len(names))
    browser.visit(daemon)
    browser.wait_for("#state", "live")
    assert {shown or name for name, shown in names.items()} <= set(browser.texts("td"))
    assert browser.find_elements("css selector", "body img, body script, [onmouseover]") == []
    assert browser.title.startswith("kvtier")
    overflow = "return document.documentElement.scrollWidth - innerWidth"
    for width in (500, 1280):
        browser.set_window_size(width, 900)
        assert browser.execute_script(overflow) <= 0
    cut = "return [...panels.children].some(one => one.scrollWidth > one.clientWidth)"
    assert not browser.execute_script(cut)


def test_with_tokens_it_shows_nothing_until_it_has_an_admins(browser, daemon, tmp_path):
    tokens = tmp_path / "tokens"
    tokens.write_text(f"default admin {ADMIN}\ndefault worker {WORKER}\n")
    daemon.options["token"] = ADMIN
    browser.visit(daemon.start(tokens_file=tokens))
    for token, complaint in (
        ("wrong", "does not know"),
        (WORKER, "admin role"),
        ("\u4f1a", "ASCII"),
    ):
        browser.log_in(token)
        browser.wait_for("#trouble", complaint)
        assert browser.texts("td, dd") == []
    browser.log_in(f" {ADMIN} ")
    browser.wait_for("td", "32 MiB")
    assert browser.texts("form, #trouble") == []
    kept = "return [location.href, document.cookie, {...localStorage}, {...sessionStorage}]"
    assert browser.execute_script(kept) == [f"http://{daemon.http}/", "", {}, {}]

    # A token that is revoked takes the figures with it.
    daemon.options["token"] = WORKER
    tokens.write_text(f"default admin {WORKER}\n")
    daemon.restart()
    browser.wait_for("#state", "locked")
    assert browser.texts("td, dd") == []
