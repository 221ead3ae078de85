"""The command `service`."""

import asyncio
import json
import signal
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from kvtier_bench.errors import require
from kvtier_bench.options import Folder, Json, Out
from kvtier_bench.peers.engines import MODEL
from kvtier_bench.report import Report

app = typer.Typer()


@app.command("service")
def _service(
    model: Annotated[
        str, typer.Option(metavar="NAME", help="On the Hugging Face hub, a folder, or `tiny`.")
    ] = MODEL,
    vllm: Annotated[
        Path, typer.Option(metavar="DIR", help="The environment of scripts/install-vllm.sh.")
    ] = Path("build/vllm"),
    hold: Annotated[
        bool,
        typer.Option("--hold", help="Only start it, print its addresses, and wait for Ctrl-C."),
    ] = False,
    folder: Folder = Path(),
    out: Out = None,
    as_json: Json = False,
) -> None:
    """A chat service on this machine's CPUs, through failures and overload. Exits 1 if it fails.

    It starts the gateway, two vLLM engines, two daemons, Valkey, SeaweedFS and Prometheus.
    """
    # They need packages that the other commands do not.
    from kvtier_bench.service import demo, show
    from kvtier_bench.service.rig import ServiceOptions, open_service

    report = Report("service", as_json, out)
    if hold:
        with open_service(ServiceOptions(model, vllm), folder, report.progress) as service:
            print(json.dumps(service.describe(), indent=2), flush=True)
            signal.pause()
        return
    options = demo.with_settings(ServiceOptions(model, vllm))
    with open_service(options, folder, report.progress) as service:
        found = demo.Demo(service, options.slots, report.progress)
        asyncio.run(found.run())
    report.finish(show.results(found), show.table(found), partial(show.plot, found))
    failed = [claim.text for claim in found.claims if not claim.holds]
    require(not failed, f"these claims do not hold: {'; '.join(failed)}")
