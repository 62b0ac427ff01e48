"""Commands that take prompts and models in and out."""

from pathlib import Path
from typing import Annotated

import typer

from streamrl.cli.commands.options import NewFolder, RunPath, Step

app = typer.Typer()
export = typer.Typer(help="Take results out of a run.", no_args_is_help=True)
app.add_typer(export, name="export")
data = typer.Typer(help="Work with prompts.", no_args_is_help=True)
app.add_typer(data, name="data")


@data.command()
def add(run: RunPath, file: Annotated[Path, typer.Argument(help="Prompts, as JSONL.")]) -> None:
    """Add prompts to a run, live or not. They join from the next epoch that is not yet under way."""
    from streamrl.cli.adding import add_prompts

    add_prompts(run, file)


@export.command()
def model(run: RunPath, out: NewFolder, step: Step = None) -> None:
    """Write a step's weights as a standard Hugging Face model folder."""
    from streamrl.cli.exporting import export_model

    export_model(run, out, step)


@app.command()
def fork(run: RunPath, out: NewFolder, step: Step = None) -> None:
    """Set up a new run from one step's weights and prompts."""
    from streamrl.cli import exporting

    exporting.fork(run, out, step)
