"""Commands that try a judge or a tutor before a run."""

from enum import StrEnum
from typing import Annotated

import typer

from streamrl.cli.commands.options import Json, Overrides, Source

app = typer.Typer()
judge = typer.Typer(help="Try the reward before a run.", no_args_is_help=True)
app.add_typer(judge, name="judge")
tutor = typer.Typer(help="Try the tutor before a run.", no_args_is_help=True)
app.add_typer(tutor, name="tutor")

Labelled = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="Labelled pairs or responses. Default: the config's prompts and policy."),
]
Prompts = Annotated[int, typer.Option(min=1, max=10_000, help="The size of the seeded sample.")]


class Part(StrEnum):
    REPEAT = "repeat"
    SECOND_JUDGE = "second-judge"
    PROBES = "probes"


@judge.command("check")
def check_judge(
    config: Source,
    overrides: Overrides = None,
    labelled: Labelled = None,
    prompts: Prompts = 32,
    skip: Annotated[list[Part] | None, typer.Option(help="Leave out a part, and its calls.")] = None,
    json: Json = False,
) -> None:
    """Say whether the reward is worth training on: failures, noise, length bias, agreement and hacks."""
    from streamrl.cli import checking, running

    request = checking.Request(config, overrides or [], labelled, prompts, json)
    running.until_stopped(checking.check_judge(request, skip or []))


@tutor.command("check")
def check_tutor(
    config: Source, overrides: Overrides = None, labelled: Labelled = None, prompts: Prompts = 32, json: Json = False
) -> None:
    """Show what the tutor would append, and its yes-rate on equally strong, unequal and equally bad pairs."""
    from streamrl.cli import checking, running

    running.until_stopped(checking.check_tutor(checking.Request(config, overrides or [], labelled, prompts, json)))
