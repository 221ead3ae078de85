"""The queries in deploy/monitoring."""

import json
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
MONITORING = ROOT / "deploy/monitoring"


def alerts():
    groups = yaml.safe_load((MONITORING / "alerts.yml").read_text())["groups"]
    return {rule["alert"]: rule for group in groups for rule in group["rules"]}


def gateway_alerts():
    return {name: rule for name, rule in alerts().items() if name.startswith("KvtierGateway")}


def panels():
    return json.loads((MONITORING / "dashboard.json").read_text())["panels"]


def dashboard_queries():
    """With Grafana's variables filled in."""
    return [
        target["expr"].replace("$instance", ".*").replace("$__rate_interval", "1m")
        for panel in panels()
        for target in panel.get("targets", ())
    ]
