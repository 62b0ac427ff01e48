"""Tables of figures."""

from collections.abc import Sequence

from rich.console import Console
from rich.table import Column, Table

from streamrl.cli.terminal import one_line, printable, say


def print_table(title: str, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Nothing if there are no rows. A wide table runs past the terminal's edge, since a cut figure would mislead."""
    if rows:
        table = Table(*(Column(printable(each), justify="right" if each else "left") for each in headings), box=None)
        for row in rows:
            table.add_row(*map(one_line, row))
        say(title, "bold")
        Console(markup=False, emoji=False, highlight=False, width=1000).print(table)
