"""The kvtier command."""

import asyncio
import logging
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from kvtier.core.errors import StartupError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _flag(metavar: str, description: str) -> Any:
    return typer.Option(metavar=metavar, help=description, show_default=False)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"kvtier {version('kvtier')}")
        raise typer.Exit


@app.callback()
def _kvtier(
    _version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A tiered KV-cache service for LLM inference."""


@app.command()
def serve(
    context: typer.Context,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", envvar="KVTIER_CONFIG", help="A TOML file.")
    ] = None,
    data_dir: Annotated[
        str | None,
        _flag("DIR", "Holds histories and the disk tier. Default: ~/.local/share/kvtier"),
    ] = None,
    listen: Annotated[
        str | None,
        _flag("ADDRESS", "unix:///path or host:port; commas join several. Default: a Unix socket"),
    ] = None,
    http: Annotated[
        str | None, _flag("HOST:PORT", "Serve the status page, /metrics and /healthz.")
    ] = None,
    bulk_port: Annotated[
        str | None, _flag("PORT", "For remote workers' KV, or off. Default: any free port")
    ] = None,
    tokens_file: Annotated[str | None, _flag("FILE", "Lines of TENANT ROLE TOKEN.")] = None,
    tls_cert: Annotated[str | None, _flag("FILE", "Use TLS, with this PEM certificate.")] = None,
    tls_key: Annotated[str | None, _flag("FILE", "The certificate's private key.")] = None,
    tls_client_ca: Annotated[
        str | None, _flag("FILE", "Require client certificates that this authority signed.")
    ] = None,
    tls_client_roles: Annotated[
        str | None, _flag("FILE", "Lines of TENANT ROLE NAME, for clients' certificates.")
    ] = None,
    allow_unauthenticated: Annotated[
        bool | None,
        typer.Option("--allow-unauthenticated", help="Listen beyond loopback without auth."),
    ] = None,
    allow_plaintext_tokens: Annotated[
        bool | None,
        typer.Option("--allow-plaintext-tokens", help="Take tokens beyond loopback without TLS."),
    ] = None,
    gpu_memory: Annotated[
        str | None, _flag("SIZE", "The gpu tier, on each GPU. Default: 0")
    ] = None,
    host_memory: Annotated[str | None, _flag("SIZE", "The host tier. Default: 2GiB")] = None,
    disk_size: Annotated[
        str | None, _flag("SIZE", "The disk tier, on each drive. Default: 16GiB")
    ] = None,
    disk_dirs: Annotated[
        str | None, _flag("A,B,C", "A folder on each drive. Default: kv in the data folder")
    ] = None,
    disk_writes_per_day: Annotated[
        str | None, _flag("SIZE", "Or unlimited. Default: 3 times the size of the drives")
    ] = None,
    s3: Annotated[str | None, _flag("s3://BUCKET/PREFIX", "Share histories and KV here.")] = None,
    s3_endpoint: Annotated[str | None, _flag("URL", "For a store other than AWS.")] = None,
    s3_size: Annotated[str | None, _flag("SIZE", "The quota of KV in S3. Default: 1TiB")] = None,
    directory: Annotated[
        str | None, _flag("redis://HOST:PORT", "Join a fleet, through Valkey or Redis.")
    ] = None,
    advertise: Annotated[
        str | None, _flag("HOST:PORT", "Where other nodes and routers reach this one.")
    ] = None,
    history_size: Annotated[
        str | None, _flag("SIZE", "Histories' quota. Default: the disk's free space")
    ] = None,
    policy: Annotated[
        str | None, _flag("NAME", "learned, lru or threshold. Default: learned")
    ] = None,
    trace_file: Annotated[str | None, _flag("FILE", "Record a trace for `simulate`.")] = None,
    kv_ttl: Annotated[str | None, _flag("TIME", "Drop KV idle this long. Default: never")] = None,
    history_ttl: Annotated[
        str | None, _flag("TIME", "Delete sessions idle this long. Default: never")
    ] = None,
) -> None:
    """Run the daemon. A SIZE is like 512MiB, 8GB or 0 (tier off); a TIME is like 90s or 2h.

    Each flag is also a key of the config file and a KVTIER_* variable, as are further settings.
    """
    # Imported here so that --help answers at once.
    from kvtier.server import app
    from kvtier.server.config.settings import load_settings
    from kvtier.server.monitoring.logs import start_logging

    flags = {key: value for key, value in context.params.items() if key != "config"}
    settings = None
    try:
        settings = load_settings(config, flags)
        start_logging(settings)
        asyncio.run(app.serve(settings, lambda: load_settings(config, flags)))
    except StartupError as error:
        if settings is not None and settings.log_format == "json":
            logging.getLogger(__name__).critical("can't start: %s", error)
        else:
            print(f"kvtier: {error}", file=sys.stderr)
        raise typer.Exit(1) from None


def main() -> None:
    app()
