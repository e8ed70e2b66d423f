from typing import Any

import click

from opbench.cli import options as shared


@click.command()
@click.argument("actual", type=shared.PATH)
@click.argument("expected", type=shared.PATH)
@click.option(
    "--dtype", metavar="DTYPE", help="The kernel's dtype. A .bin file needs it, as do bfloat16 and float8 in .npy."
)
@click.option("--expected-dtype", metavar="DTYPE", help="The dtype of EXPECTED, if it is not --dtype.")
@click.option("--shape", metavar="SHAPE", help="Such as 32x1024: checks the sizes and indexes the errors.")
@shared.tolerance_options
@shared.json_option
def command(**options: Any) -> int:
    """Judge one tensor file against another.

    Each is .npy or raw .bin, or FILE:NAME in a .npz, .safetensors or .pt file.

    The default tolerance is torch. auto and the pre-checks need a formula, so they work only with run.
    """
    from opbench.cli.output import deliver
    from opbench.golden.compare import compare_files

    destinations = shared.destinations_from(options)
    stated = {key: options[key] for key in ("dtype", "expected_dtype", "shape")}
    report = compare_files(options["actual"], options["expected"], shared.tolerance_from(options), **stated)
    deliver(report, destinations, options)
    return report.exit_code
