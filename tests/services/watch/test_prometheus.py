"""deploy/monitoring under the real promtool and Prometheus."""

import contextlib
import json
import re
import subprocess
import urllib.parse

import pytest
import yaml

from tests.support.daemon import wait_until
from tests.support.fleet import Fleet
from tests.support.kv import restore, save, tokens_for
from tests.support.monitoring import MONITORING, ROOT, alerts, dashboard_queries, gateway_alerts
from tests.support.tls import free_port
from tests.support.watching import get

MONITOR, ADMIN = "monitor-0123456789", "admin-0123456789ab"
SAVE = 'method="Cache/Save", code'


def histogram(name, labels, slow):
    """Of each 100 a minute, `slow` take 5 to 10 seconds."""
    steps = {"1": 100 - slow, "5": 100 - slow, "10": 100, "+Inf": 100}
    return {f'{name}_bucket{{{labels}, le="{le}"}}': f"0+{n}" for le, n in steps.items()}


def share(name, part, rest, count):
    return {f"{name}{{{part}}}": f"0+{count}", f"{name}{{{rest}}}": f"0+{1000 - count}"}


def computed(reason, count):
    tokens = share("kvtier_prompt_tokens_total", 'source="computed"', 'source="engine"', count)
    return tokens | {f'kvtier_computed_tokens_total{{reason="{reason}"}}': f"0+{count}"}


def level(name, used, capacity, value):
    return {f"kvtier_{name}_{used}": value, f"kvtier_{name}_{capacity}": "100+0"}


def refusals(reason, refused, admitted):
    return {
        f'kvtier_admission_refused_total{{reason="{reason}"}}': f"0+{refused}",
        'kvtier_admission_queue_seconds_count{class="paid"}': f"0+{admitted}",
    }


def statuses(status, count):
    return share("kvtier_gateway_requests_total", f'status="{status}"', 'status="200"', count)


# Each alert, its series as a function of one value, a value that is fine, and one that is not.
CASES = [
    ("KvtierDown", lambda v: {"up": v}, "1+0", "0+0"),
    ("KvtierRestarting", lambda v: {"process_start_time_seconds": v}, "5+0", "5+1"),
    ("KvtierLoopSaturated", lambda v: {"kvtier_loop_cpu_seconds_total": v}, "0+45", "0+51"),
    (
        "KvtierSavesFailing",
        lambda n: share("kvtier_calls_total", f'{SAVE}="UNAVAILABLE"', f'{SAVE}="OK"', n),
        5,
        20,
    ),
    (
        "KvtierHistoryNearlyFull",
        lambda v: level("history", "used_bytes", "capacity_bytes", v),
        "89+0",
        "91+0",
    ),
    (
        "KvtierHistoryFillingUp",
        lambda v: level("history", "used_bytes", "capacity_bytes", v),
        "60+0.005",
        "60+0.02",
    ),
    ("KvtierHistoryNearlyFull", lambda v: {"kvtier_history_level": v}, "0.7+0", "0.91+0"),
    ("KvtierHistoryFillingUp", lambda v: {"kvtier_history_level": v}, "0.79+0", "0.81+0"),
    (
        "KvtierHistoryFillingUp",
        lambda days: {"kvtier_history_full_in_seconds": f"{days * 86400}+0"},
        15,
        13,
    ),
    (
        "KvtierWriteBudgetShort",
        lambda n: {
            'kvtier_over_budget_bytes_total{tier="disk"}': f"0+{n}",
            'kvtier_written_bytes_total{tier="disk"}': "0+100",
        },
        90,
        110,
    ),
    ("KvtierS3Behind", lambda v: {"kvtier_s3_lag_seconds": v}, "1+0", "0+60"),
    ("KvtierHistoryConflicts", lambda v: {"kvtier_history_conflicts_total": v}, "4+0", "0+1"),
    ("KvtierDirectoryDown", lambda v: {"kvtier_directory_up": v}, "1+0", "0+0"),
    ("KvtierTierDegraded", lambda v: {'kvtier_tier_degraded{tier="s3"}': v}, "0+0", "1+0"),
    (
        "KvtierDiskDamaged",
        lambda t: {f'kvtier_damaged_chunks_total{{tier="{t}"}}': "0+1"},
        "s3",
        "disk",
    ),
    ("KvtierEvictingTooSoon", lambda n: computed("evicted", n), 190, 210),
    ("KvtierHitsLost", lambda n: computed("failed", n), 40, 60),
    ("KvtierHitsLost", lambda reason: computed(reason, 500), "new", "outage"),
    ("KvtierPromptsMismatch", lambda n: computed("diverged", n), 190, 210),
    ("KvtierPromptsMismatch", lambda reason: computed(reason, 500), "partial", "other_key"),
    ("KvtierKvNotStored", lambda v: {"kvtier_unstored_tokens_total": v}, "9+0", "0+256"),
    ("KvtierRestoresSlow", lambda n: histogram("kvtier_restore_seconds", 'tier="disk"', n), 0, 5),
    ("KvtierCapacityNearlyUsed", lambda v: {"kvtier_admission_load": v}, "0.8+0", "0.9+0"),
    ("KvtierTurningAway", lambda n: refusals("timeout", n, 1000), 40, 60),
    ("KvtierTurningAway", lambda reason: refusals(reason, 10, 0), "rate", "queue_full"),
    (
        "KvtierQueueSlow",
        lambda name: histogram("kvtier_admission_queue_seconds", f'class="{name}"', 5),
        "free",
        "paid",
    ),
    ("KvtierDegrading", lambda v: {"kvtier_ladder_step": v}, "0+0", "2+0"),
    ("KvtierGateClosed", lambda v: {"kvtier_gate_open": v}, "1+0", "0+0"),
    ("KvtierGatewayDown", lambda v: {'up{job="kvtier-gateway"}': v}, "1+0", "0+0"),
    ("KvtierGatewayFailing", lambda n: statuses(502, n), 5, 20),
    ("KvtierGatewayFailing", lambda status: statuses(status, 500), 429, 503),
    ("KvtierGatewayEngineUnfit", lambda v: {"kvtier_gateway_engine_up": v}, "1+0", "0+0"),
    ("KvtierGatewayEngineUnfit", lambda v: {"kvtier_gateway_engine_set_up_wrong": v}, "0+0", "1+0"),
    ("KvtierGatewayWithoutDaemon", lambda v: {"kvtier_gateway_daemon_up": v}, "1+0", "0+0"),
    ("KvtierGatewayKeysStale", lambda v: {"kvtier_gateway_stale_keys": v}, "0+0", "1+0"),
    ("KvtierGatewaySaturated", lambda v: {"kvtier_gateway_cpu_seconds_total": v}, "0+45", "0+51"),
    (
        "KvtierGatewayRestarting",
        lambda v: {"kvtier_gateway_process_restarts_total": v},
        "4+0",
        "0+1",
    ),
]


def rule_test(series, firing):
    def scraped(name):
        if "job=" in name:
            return name
        return f'{name[:-1]}, job="kvtier"}}' if "{" in name else f'{name}{{job="kvtier"}}'

    query = 'count by (alertname) (ALERTS{alertstate="firing"})'
    expected = [{"labels": f'{{alertname="{name}"}}', "value": 1} for name in firing]
    return {
        "name": str(series),
        "interval": "1m",
        "input_series": [{"series": scraped(k), "values": f"{v}x70"} for k, v in series.items()],
        "promql_expr_test": [{"expr": query, "eval_time": "70m", "exp_samples": expected}],
    }


def test_the_config_and_its_rules_are_valid(run):
    done = run("promtool", "check", "config", "--lint-fatal", MONITORING / "prometheus.yml")
    assert f"{len(alerts())} rules found" in done.stdout


def test_each_alert_fires_alone_and_only_past_its_limit(run, tmp_path):
    assert {name for name, *_ in CASES} == set(alerts())
    tests = []
    for name, series, fine, bad in CASES:
        tests += [rule_test(series(fine), []), rule_test(series(bad), [name])]
    suite = {"rule_files": [str(MONITORING / "alerts.yml")], "tests": tests}
    (tmp_path / "tests.yml").write_text(yaml.safe_dump(suite))
    assert "SUCCESS" in run("promtool", "test", "rules", tmp_path / "tests.yml").stdout


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, endpoint, valkey):
    """A fleet's node, which has every metric."""
    tokens = tmp_path_factory.mktemp("tokens") / "tokens"
    tokens.write_text(f"default monitor {MONITOR}\ndefault admin {ADMIN}\n")
    with Fleet(endpoint, valkey.url) as fleet:
        yield fleet.start(options={"token": ADMIN}, tokens_file=tokens)[0]


def work(cache):
    name, tokens = cache.spec.name, tokens_for(1, 600)
    cache.report(slots=8, kv_bytes=2**30, prefills=[(0, 100, 0.1)])
    with cache.admit(name, len(tokens)):
        save(cache, name, tokens)
        restore(cache, name, tokens)


def test_every_metric_that_is_named_is_exported_and_in_the_manual(daemon):
    exported = set(re.findall(r"^# TYPE (\S+)", get(daemon.http, "/metrics", MONITOR).text, re.M))
    # The gateway's tests look for its own.
    rules = (rule for name, rule in alerts().items() if name not in gateway_alerts())
    queries = " ".join([*dashboard_queries(), *(rule["expr"] for rule in rules)])
    named = re.findall(r"\b(?:kvtier|process)_\w+", queries)
    assert named
    assert {re.sub("_(bucket|count)$", "", name) for name in named} <= exported
    tables = (ROOT / "docs/metrics.md").read_text()
    cells = " ".join(re.findall(r"^\| (`.*?) \|", tables, re.M))
    listed = {f"kvtier_{name}" for name in re.findall(r"`(\w+)`", cells)}
    assert listed == {name for name in exported if name.startswith("kvtier_")}


def test_promtool_finds_no_fault_in_the_metrics(run, daemon, spec):
    work(daemon.cache(spec))
    text = get(daemon.http, "/metrics", MONITOR).text
    assert "kvtier_restore_seconds_bucket" in text
    assert run("promtool", "check", "metrics", input=text).stderr == ""


@contextlib.contextmanager
def prometheus(program, daemon, folder):
    """With the shipped config, aimed at the daemon. Gives a function that calls its API."""
    config = yaml.safe_load((MONITORING / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(MONITORING / name) for name in config["rule_files"]]
    [job] = config["scrape_configs"]
    job |= {
        "static_configs": [{"targets": [daemon.http]}],
        "authorization": {"credentials": MONITOR},
    }
    (folder / "config.yml").write_text(yaml.safe_dump(config))
    address = f"127.0.0.1:{free_port()}"

    def ask(path, **query):
        with contextlib.suppress(ConnectionError):
            answer = get(address, f"/api/v1/{path}?{urllib.parse.urlencode(query)}")
            assert answer.status in (200, 503), (query, answer.text)
            if answer.status == 200:
                return json.loads(answer.text)["data"]
        return {}

    flags = [f"--config.file={folder}/config.yml", f"--storage.tsdb.path={folder}/data"]
    with subprocess.Popen(
        [program("prometheus"), *flags, f"--web.listen-address={address}"]
    ) as server:
        try:
            yield ask
        finally:
            server.kill()


def test_every_panel_has_data_and_a_sound_daemon_raises_no_alert(program, daemon, spec, tmp_path):
    cache = daemon.cache(spec)
    with prometheus(program, daemon, tmp_path) as ask:

        def has_hits():
            work(cache)
            return ask("query", query="rate(kvtier_prompt_tokens_total[1m]) > 0").get("result")

        wait_until(has_hits, 90)
        empty = [one for one in dashboard_queries() if not ask("query", query=one)["result"]]
        # Nothing has gone to a fallback model.
        assert [one for one in empty if "kvtier_admission_routed_total" not in one] == []

        def states():
            rules = [rule for group in ask("rules")["groups"] for rule in group["rules"]]
            return {rule["name"]: (rule["health"], rule["state"]) for rule in rules}

        wait_until(lambda: states() == dict.fromkeys(alerts(), ("ok", "inactive")), 60)
