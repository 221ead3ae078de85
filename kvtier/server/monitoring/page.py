"""The HTTP routes. The page's files hold no data and are public; what they fetch is for admins."""

import dataclasses
import json
import socket
from functools import partial
from importlib.resources import files
from itertools import pairwise

from kvtier.server.monitoring import readings
from kvtier.server.monitoring.keys import labelled
from kvtier.server.monitoring.panels import board
from kvtier.server.monitoring.service import WatchService
from kvtier.server.monitoring.split import Split
from kvtier.server.net.http import Reply, Route, text_reply

_FILES = {
    "/": ("page.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
}


def http_routes(service: WatchService) -> dict[str, Route]:
    routes = {
        "/healthz": Route(partial(_give, text_reply("ok")), is_public=True),
        "/status": Route(service.status),
        "/metrics": Route(service.scrape, is_for_monitors=True),
    }
    for path, (name, kind) in _FILES.items():
        reply = Reply(files(__package__).joinpath(name).read_bytes(), f"{kind}; charset=utf-8")
        routes[path] = Route(partial(_give, reply), is_public=True)
    return routes | {"/page.json": Route(partial(_data, service))}


async def _give(reply: Reply) -> Reply:
    return reply


async def _data(service: WatchService) -> Reply:
    data = dataclasses.asdict(board(await service.overview()))
    data |= {"host": socket.gethostname(), "charts": _charts(list(service.readings.kept))}
    return Reply(json.dumps(data).encode(), "application/json")


def _charts(kept: list[readings.Reading]) -> list[dict[str, object]]:
    steps = [readings.rates(*pair) for pair in pairwise(kept)]
    splits = list(map(Split.of, steps))
    tokens = {
        "kvtier": [one.kvtier for one in splits],
        "computed": [one.computed for one in splits],
        "engine": [one.engine for one in splits],
    }
    if any(one.connector for one in splits):
        tokens["connector"] = [one.connector for one in splits]
    charts = {
        "Prompt tokens/s": tokens,
        "Prefill saved, seconds/s": {"kvtier": [one.saved_seconds for one in splits]},
    }
    if any(one.gauges.get("admission_capacity_slots") for one in kept):
        charts["Admission"] = {
            "admitted": [one.gauges.get("admission_held_slots", 0) for one in kept[1:]],
            "waiting": [sum(labelled(g.gauges, "admission_waiting").values()) for g in kept[1:]],
        }
    ages = [kept[-1].at - one.at for one in kept[1:]]
    return [{"title": title, "ages": ages, "lines": lines} for title, lines in charts.items()]
