"""Commands that measure models and compare runs."""

import typer

app = typer.Typer()
