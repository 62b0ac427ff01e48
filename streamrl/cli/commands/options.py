"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

Source = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A TOML file, or a preset: quickstart, smoke, paper, fast or rifl.")
]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting.")]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Step = Annotated[int | None, typer.Option(help="Default: the latest.")]
NewFolder = Annotated[Path, typer.Argument(help="A new or empty folder.")]
