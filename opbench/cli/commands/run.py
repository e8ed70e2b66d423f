import time
from typing import Any

import click

from opbench.cli import INTERRUPTED
from opbench.cli import options as shared

COUNT = click.IntRange(1)


@click.command()
@shared.selection_options
@shared.tolerance_options
@shared.backend_options
@click.option("--seeds", type=COUNT, default=1, metavar="N", help="Run each case on N seeds.")
@click.option("--repeat", type=COUNT, default=1, metavar="N", help="Run the kernel N times, to find races.")
@click.option("-x", "stop_at_failure", is_flag=True, help="Stop at the first failure.")
@click.option("-j", "--jobs", type=COUNT, metavar="N", help="Cases at once (sim: every core; your kernel: 1).")
@click.option("--strict", is_flag=True, help="A warning fails the gate.")
@shared.verbosity_options
@shared.report_options
def command(**options: Any) -> int:
    """Run cases and judge their outputs.

    Each PATH is a case file, or a folder that is searched for .yaml and .yml files.
    """
    started = time.perf_counter()
    from opbench.cli.output import deliver
    from opbench.report.progress import progress_bar
    from opbench.runner.suite import Request, Run

    destinations = shared.destinations_from(options)
    request = Request(
        shared.selection_from(options),
        shared.backend_from(options),
        shared.tolerance_from(options),
        pictures=options["html"] is not None,
        **{key: options[key] for key in ("seeds", "repeat", "jobs", "stop_at_failure", "strict")},
    )
    run = Run(request)
    interrupted = False
    try:
        with progress_bar(len(run.suite.cases), enabled=not options["quiet"]) as advance:
            run.execute(advance)
    except KeyboardInterrupt:
        interrupted = True
    finally:
        report = run.report()
        deliver(report, destinations, options, time.perf_counter() - started)
    return INTERRUPTED if interrupted else report.exit_code
