from typing import Any

import click

from opbench.cli import options as shared


@click.command()
@click.argument("reports", nargs=-1, required=True, type=shared.PATH, metavar="REPORT.json...")
@shared.verbosity_options
@shared.report_options
def command(**options: Any) -> int:
    """Merge JSON reports and render them again.

    The exit code is that of the whole run. A missing shard fails it.
    """
    from opbench.cli.output import deliver
    from opbench.runner.keys import check_keys, settings_in
    from opbench.runner.merge import merge_reports

    destinations = shared.destinations_from(options)
    report = merge_reports(options["reports"])
    check_keys(options["by"], map(settings_in, report.cases))
    deliver(report, destinations, options)
    # The missing shards may hold every case that is not skipped.
    return report.exit_code if report.complete else 1
