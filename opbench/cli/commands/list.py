from typing import Any

import click

from opbench.cli import options as shared
from opbench.cli import streams


@click.command()
@shared.selection_options
def command(**options: Any) -> None:
    """Print the ids of cases, one a line."""
    from opbench.cases.select import load_suite

    streams.echo(*(case.id for case in load_suite(shared.selection_from(options)).cases))
