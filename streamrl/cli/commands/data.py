"""Commands that take prompts and models in and out."""

from pathlib import Path
from typing import Annotated

import typer

from streamrl.cli.commands.options import Json, NewFolder, Overrides, RunPath, Source, Step

Data = Annotated[
    str, typer.Argument(metavar="FILE", help="JSONL, JSON, Parquet, CSV or text; or a data set on the hub.")
]
NewFile = Annotated[Path, typer.Argument(help="The .jsonl file to write.")]
Heldout = Annotated[bool, typer.Option("--heldout", help="The held-out prompts, and not the training prompts.")]

app = typer.Typer()
export = typer.Typer(help="Take results out of a run.", no_args_is_help=True)
app.add_typer(export, name="export")
data = typer.Typer(help="Work with prompts.", no_args_is_help=True)
app.add_typer(data, name="data")


@data.command()
def check(
    file: Data,
    heldout: Annotated[str, typer.Option(metavar="FILE", help="Look for overlap with these prompts.")] = "",
    config: Annotated[str, typer.Option(help="Apply its token limit, sample and held-out prompts.")] = "",
    overrides: Overrides = None,
    jsonl: Annotated[bool, typer.Option("--jsonl", help="Print the prompts, and report on stderr.")] = False,
    json: Json = False,
) -> None:
    """Show what would be imported, and what left out. Loads no weights."""
    from streamrl.cli.data_checking import check_data

    check_data(file, heldout, config, overrides or [], as_jsonl=jsonl, as_json=json)


@data.command()
def add(run: RunPath, file: Data) -> None:
    """Add prompts to a run, live or not. They join from the next epoch that is not yet under way."""
    from streamrl.cli.adding import add_prompts

    add_prompts(run, file)


@app.command()
def rubrics(config: Source, out: NewFile, overrides: Overrides = None, heldout: Heldout = False) -> None:
    """Write the missing rubrics ahead, into a data file that any run can use. The same command resumes."""
    from streamrl.cli import running
    from streamrl.cli.rubrics_ahead import make_rubrics

    running.until_stopped(make_rubrics(config, overrides or [], out, heldout=heldout))


@export.command("data")
def prompts(run: RunPath, out: NewFile, step: Step = None, heldout: Heldout = False) -> None:
    """Write the adapted prompts, with their constraints, rubrics and provenance."""
    from streamrl.cli.exporting import export_data

    export_data(run, out, step, "heldout" if heldout else "train")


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
