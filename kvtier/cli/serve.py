"""The kvtier command."""

import asyncio
import logging
import sys
from collections.abc import Iterator
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperOption

from kvtier.core.errors import InvalidArgument, StartupError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


def _flag(metavar: str) -> Any:
    """The flag of a setting. Its help is that setting's docstring."""
    return typer.Option(metavar=metavar, show_default=False)


class _ServeCommand(TyperCommand):
    """Describes its flags only when asked, so that no other command waits for the settings."""

    def format_help(self, ctx: Any, formatter: Any) -> None:
        from rich.markup import escape

        from kvtier.server.config.described import describe
        from kvtier.server.config.settings import Settings

        settings = {one.key: one for one in describe(Settings, Settings.model_fields)}
        for flag in self.params:
            if isinstance(flag, TyperOption) and (one := settings.pop(flag.name or "", None)):
                flag.help = escape(one.text + (f" Default: {one.default}" if one.default else ""))
        self.epilog = f"Settings without a flag: {', '.join(sorted(settings))}."
        super().format_help(ctx, formatter)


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


@app.command(cls=_ServeCommand)
def serve(
    context: typer.Context,
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", envvar="KVTIER_CONFIG", help="A TOML file of settings."),
    ] = None,
    data_dir: Annotated[str | None, _flag("DIR")] = None,
    listen: Annotated[str | None, _flag("ADDRESS")] = None,
    http: Annotated[str | None, _flag("HOST:PORT")] = None,
    bulk_port: Annotated[str | None, _flag("PORT")] = None,
    nixl: Annotated[bool | None, typer.Option("--nixl")] = None,
    tokens_file: Annotated[str | None, _flag("FILE")] = None,
    tls_cert: Annotated[str | None, _flag("FILE")] = None,
    tls_key: Annotated[str | None, _flag("FILE")] = None,
    tls_client_ca: Annotated[str | None, _flag("FILE")] = None,
    tls_client_roles: Annotated[str | None, _flag("FILE")] = None,
    allow_unauthenticated: Annotated[bool | None, typer.Option("--allow-unauthenticated")] = None,
    allow_plaintext_tokens: Annotated[bool | None, typer.Option("--allow-plaintext-tokens")] = None,
    allow_plaintext_nixl: Annotated[bool | None, typer.Option("--allow-plaintext-nixl")] = None,
    gpu_memory: Annotated[str | None, _flag("SIZE")] = None,
    host_memory: Annotated[str | None, _flag("SIZE")] = None,
    disk_size: Annotated[str | None, _flag("SIZE")] = None,
    disk_dirs: Annotated[str | None, _flag("A,B,C")] = None,
    disk_writes_per_day: Annotated[str | None, _flag("SIZE")] = None,
    s3: Annotated[str | None, _flag("s3://BUCKET/PREFIX")] = None,
    s3_endpoint: Annotated[str | None, _flag("URL")] = None,
    s3_size: Annotated[str | None, _flag("SIZE")] = None,
    directory: Annotated[str | None, _flag("redis://HOST:PORT")] = None,
    advertise: Annotated[str | None, _flag("HOST:PORT")] = None,
    history_size: Annotated[str | None, _flag("SIZE")] = None,
    policy: Annotated[str | None, _flag("NAME")] = None,
    trace_file: Annotated[str | None, _flag("FILE")] = None,
    kv_ttl: Annotated[str | None, _flag("TIME")] = None,
    history_ttl: Annotated[str | None, _flag("TIME")] = None,
) -> None:
    """Run the daemon. A SIZE is like 512MiB, 8GB or 0 (tier off); a TIME is like 90s or 2h.

    Each flag is also a key of the config file and a KVTIER_* variable, as are further settings.
    """
    # Imported here so that the other commands start at once.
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


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def doctor(
    context: typer.Context,
    config: Annotated[
        Path | None,
        typer.Option(metavar="FILE", envvar="KVTIER_CONFIG", help="The daemon's settings."),
    ] = None,
    address: Annotated[
        str | None,
        typer.Option(
            "--address",
            metavar="ADDRESS",
            help="A running daemon. Default: KVTIER_ADDRESS, or where the settings listen.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Check this machine, its engines and a running daemon. Exits 1 if something must be mended.

    It takes the flags and variables of `kvtier serve`, so run it in that command's place, as the
    same user. Run it in an engine's environment or container too, to see what a worker will get.
    Unless a daemon runs, it also reads the session database, as a start would.
    It changes nothing, except that it writes and deletes one object in the bucket.
    """
    from kvtier.cli.doctor.checks import examine
    from kvtier.cli.doctor.finding import Finding
    from kvtier.cli.doctor.report import report
    from kvtier.server.config.settings import load_settings

    root = context.find_root()
    serve_command = root.command.commands["serve"]  # type: ignore[attr-defined]
    flags = serve_command.make_context("doctor", context.args, parent=root).params
    del flags["config"]

    def findings() -> Iterator[Finding]:
        try:
            yield from examine(load_settings(config, flags), address)
        except (InvalidArgument, StartupError) as error:
            yield Finding("settings", "fail", str(error))

    raise typer.Exit(0 if report(findings(), as_json) else 1)


@app.command()
def gateway(
    config: Annotated[
        Path, typer.Argument(metavar="FILE", help="A TOML file with the engines and the API keys.")
    ],
    host: Annotated[str | None, typer.Option(help="In place of the file's.")] = None,
    port: Annotated[int | None, typer.Option(help="In place of the file's.")] = None,
    processes: Annotated[int | None, typer.Option(help="In place of the file's.")] = None,
) -> None:
    """Run an OpenAI-compatible front that admits requests, and routes them to engines."""
    try:
        if find_spec("aiohttp") is None:
            raise StartupError("the gateway needs aiohttp; install kvtier's `gateway` extra")
        from kvtier.gateway.processes import main

        flags = {"host": host, "port": port, "processes": processes}
        main.serve(config, {name: value for name, value in flags.items() if value is not None})
    except StartupError as error:
        print(f"kvtier: {error}", file=sys.stderr)
        raise typer.Exit(1) from None


def main() -> None:
    app()
