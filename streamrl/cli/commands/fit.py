"""Commands that fine-tune a model on examples."""

import typer

app = typer.Typer()
