from typing import Any

import click

from opbench.cli import options as shared


@click.command()
@shared.selection_options
@shared.tolerance_options
@shared.json_option
def command(**options: Any) -> int:
    """Find the planted faults that these cases and tolerances miss.

    Prints the score, the case that caught each fault, and for each survivor a case to paste.
    """
    destinations = shared.destinations_from(options)
    from opbench.cases.select import load_suite
    from opbench.cli.output import console_for
    from opbench.report.audit import print_audit, render_json
    from opbench.report.progress import progress_bar
    from opbench.runner.audit.score import audit, groups_of

    override = shared.tolerance_from(options)
    suite = load_suite(shared.selection_from(options))
    with progress_bar(len(groups_of(suite))) as advance:
        result = audit(suite, override, options["tags"][:1], advance)
    destinations.write_text("--json", render_json(result))
    print_audit(console_for(destinations), result)
    return 0 if result.passed else 1
