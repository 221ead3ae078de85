"""`kvtier-admin calibrate`: its flags, and how it prints."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvtier.cli.flags import count_flag, flag, size_flag, time_flag
from kvtier.cli.output import Json, print_table, printable
from kvtier.core.units import format_duration

if TYPE_CHECKING:
    from kvtier.planning.calibration.file import Calibration

app = typer.Typer()

_LOG, _WORKER = "The log", "A worker of the service"


@app.command()
def calibrate(
    invocation: typer.Context,
    log: Annotated[Path, typer.Argument(help="The request_log of `kvtier gateway`.")],
    out: Annotated[Path, flag(None, "Where to write the calibration.", "FILE")],
    model: Annotated[str, flag(_WORKER, "As for `plan`: a name, config.json or profile.", "NAME")],
    kv_memory: Annotated[int, size_flag(_WORKER, "On each GPU, as the engine says.", 1)],
    host_memory: Annotated[int, size_flag(_WORKER, "Its share of the host tier.")],
    disk_size: Annotated[int, size_flag(_WORKER, "Its share of the disk tier.")] = 0,
    s3_size: Annotated[int, size_flag(_WORKER, "Its share of S3.")] = 0,
    dtype: Annotated[
        str | None, flag(_WORKER, "Of the KV. Default: the config's, or bf16.", "NAME")
    ] = None,
    gpu: Annotated[str, flag(_WORKER, "As for `plan`, which takes its price.", "NAME")] = "h100",
    gpus_per_worker: Annotated[int, count_flag(_WORKER, "Tensor-parallel size.", 1024)] = 1,
    max_batch: Annotated[int, count_flag(_WORKER, "Requests at once.", 2**16)] = 256,
    last: Annotated[
        float | None, time_flag(_LOG, "Fit to so much of its end. Default: four fifths.")
    ] = None,
    served_name: Annotated[str | None, flag(_LOG, "Which of its models.", "NAME")] = None,
    as_json: Json = False,
) -> None:
    """Measure a running service from its gateway's log, for `plan --calibration`.

    It sends no request. The log should end in a steady, busy stretch, and start several gaps
    between turns before that.
    """
    from kvtier.planning.calibration import fit
    from kvtier.planning.calibration.file import check_target, write_calibration
    from kvtier.planning.models.find import find_model
    from kvtier.planning.models.precision import Serving

    check_target(out)
    workers = fit.Workers(
        find_model(model, Serving.from_flags(dtype, None, 0)),
        gpu.lower(),
        gpus_per_worker,
        kv_memory,
        max_batch,
        {"host": host_memory, "disk": disk_size, "s3": s3_size},
    )
    found = fit.calibrate(log, served_name, last, workers)
    write_calibration(out, found)
    if as_json or invocation.obj.as_json:
        print(json.dumps(found.model_dump(exclude={"sample"}), indent=2))
    else:
        _show(found, out)


def _show(found: "Calibration", out: Path) -> None:
    print(
        f"{found.requests:,} requests, {found.requests_per_second:.3g} a second, kept "
        f"{found.workers} engine{'s' * (found.workers > 1)} in prefill for "
        f"{found.prefill_share:.0%} of the time."
    )
    rows = [
        [
            label,
            f"{one.hit_ratio:.1%}",
            *(
                format_duration(it) if it else "-"
                for it in (one.ttft_p90_seconds, one.tpot_seconds)
            ),
        ]
        for label, one in (("measured", found.measured), ("planned", found.planned))
    ]
    print_table(["", "hit ratio", "first token, p90", "each later token"], rows)
    for warning in found.warnings:
        print(f"Warning: {warning}")
    print(printable(f"Wrote {out}. Give it to `kvtier-admin plan` as --calibration."))
