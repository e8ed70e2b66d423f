import sys
from itertools import chain
from typing import Any

import click

from opbench.cli import options as shared
from opbench.cli import streams


@click.command()
@click.argument("action", type=click.Choice(["update", "check"]), metavar="update|check")
@shared.selection_options
@click.option("--dir", "root", type=shared.PATH, default="golden", metavar="DIR", help="Where goldens are (golden).")
@click.option("--format", "file_format", type=click.Choice(["npy", "bin"]), help="npy (default), or raw bytes.")
@click.option("--float64", is_flag=True, help="Keep the expected outputs unrounded.")
@click.option("--prune", is_flag=True, help="After an update, remove goldens that no case in PATH... names.")
@shared.file_option
def command(**options: Any) -> int:
    """Write or check stored inputs and expected outputs.

    update writes DIR/ID/ for each case that is new or has changed. check writes nothing, and exits 1 if a golden
    is missing or corrupt, its case has changed, or the reference has drifted.
    """
    from opbench.cases.select import load_suite
    from opbench.errors import OpbenchError
    from opbench.golden import store
    from opbench.golden.encoding import Encoding
    from opbench.report.golden import print_findings
    from opbench.report.terminal import make_console, say

    root, checking, selection = options["root"], options["action"] == "check", shared.selection_from(options)
    if options["prune"] and checking:
        raise OpbenchError("--prune goes with update; check changes nothing")
    if options["prune"] and selection.is_filtered:
        raise OpbenchError(
            "--prune needs every case, so it cannot go with a filter (-k, --tag, --op, --id, --shard, --set)"
        )
    encoding = Encoding(options["file_format"], options["float64"], shared.files_from(options))
    suite = load_suite(selection)
    findings = (store.check if checking else store.update)(root, suite.cases, encoding)
    for warning in encoding.warnings(suite.cases):
        say(make_console(sys.stderr), f"warning: {warning}", "yellow")
    if options["prune"]:
        findings = chain(findings, store.prune(root, suite.all_ids))
    return print_findings(make_console(streams.stdout()), findings, checking=checking)
