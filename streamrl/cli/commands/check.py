"""Commands that try a judge or a tutor before a run."""

import typer

app = typer.Typer()
