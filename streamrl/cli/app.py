"""The commands. Each imports what it needs, so that --help and the reports start at once."""

import atexit
import gc
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from streamrl.cli.commands import check, data, evaluate, fit
from streamrl.cli.commands.options import Json, Overrides, RunPath, Source, Step
from streamrl.config import MODEL_ROLES
from streamrl.errors import FatalError, suggest
from streamrl.messages import Role

app = typer.Typer(
    help="Train a language model to follow instructions, with rubric rewards and a tutor.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for commands in (data, evaluate, check, fit):
    app.add_typer(commands.app)


def _numbered(name: str, roles: Sequence[str]) -> tuple[str, int]:
    """`judge-2` is the second judge, so that a systemd instance's name can be passed as it is."""
    role, _, number = name.partition("-")
    if role not in roles or not re.fullmatch(r"([1-9]\d*)?", number):
        raise FatalError(f"unknown role {name}; {suggest(role, roles)}")
    return role, int(number or 1)


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(help="Where to write.")] = Path(),
    preset: Annotated[str, typer.Option(help="The preset to start from.")] = "quickstart",
) -> None:
    """Write a config, example prompts and the templates, ready to edit."""
    from streamrl.cli.scaffolding import write_project

    write_project(folder, preset)


@app.command()
def train(config: Source, overrides: Overrides = None) -> None:
    """Run every worker in this process. The same command resumes the run."""
    from streamrl.cli import running

    running.until_stopped(running.train(config, overrides or []))


@app.command()
def up(config: Source, overrides: Overrides = None) -> None:
    """Run the workers as processes over NATS. The same command resumes the run."""
    from streamrl.cli import running

    running.until_stopped(running.up(config, overrides or []))


@app.command()
def worker(
    role: Annotated[str, typer.Argument(help="scheduler, rollout, judge, tutor or learner; or as in judge-2.")],
    config: Source,
    overrides: Overrides = None,
) -> None:
    """Run one worker, for systemd or a container."""
    from streamrl.cli import running

    running.until_stopped(running.worker(Role(_numbered(role, list(Role))[0]), config, overrides or []))


@app.command()
def serve(
    role: Annotated[str, typer.Argument(help="policy, judge, tutor or writer; judge-2 is the judge's second device.")],
    config: Source,
    overrides: Overrides = None,
    host: Annotated[str, typer.Option(help="Whoever can reach a vLLM policy server can control it.")] = "127.0.0.1",
    only_print: Annotated[bool, typer.Option("--print", help="Print the command, and do not run it.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Start nothing, and wait until it generates a token.")] = False,
) -> None:
    """Start a role's vLLM or SGLang server."""
    from streamrl.cli import serving

    name, replica = _numbered(role, MODEL_ROLES)
    serving.serve(name, config, overrides or [], replica, host, only_print=only_print, only_wait=wait)


@app.command()
def doctor(config: Source, overrides: Overrides = None, json: Json = False) -> None:
    """Check the broker, store, disk, context limits and engines before a run."""
    from streamrl.cli import doctor, running

    running.until_stopped(doctor.doctor(config, overrides or [], json))


@app.command()
def plan(
    config: Source,
    gpus: Annotated[int, typer.Option(min=1, max=4096, help="How many H100s there are.")],
    overrides: Overrides = None,
    prompts: Annotated[int | None, typer.Option(min=1, help="How many. Default: those in data.path.")] = None,
    prompt_tokens: Annotated[int, typer.Option(min=1, help="A prompt's mean length.")] = 400,
    response_tokens: Annotated[int, typer.Option(min=1, help="A rollout's, thinking included.")] = 1500,
    answer_tokens: Annotated[int, typer.Option(min=1, help="A rollout's, without thinking.")] = 700,
    reply_tokens: Annotated[int, typer.Option(min=1, help="A judge's reply's. A tutor's is twice that.")] = 600,
    criteria: Annotated[int, typer.Option(min=0, help="Judged criteria in a rubric.")] = 7,
    rate: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="A rate that you measured.")] = None,
    json: Json = False,
) -> None:
    """Project the GPU split, hours, disk and judge tokens of a run."""
    from streamrl.cli import planning
    from streamrl.config_files import load_config
    from streamrl.projection import Workload

    settings = load_config(config, [*(["data.path=unread"] if prompts else []), *(overrides or [])])
    count = prompts or planning.count_prompts(settings)
    work = Workload(count, prompt_tokens, response_tokens, answer_tokens, criteria, reply_tokens)
    planning.plan(settings, work, gpus, rate or [], json)


@app.command()
def status(
    run: RunPath, json: Json = False, watch: Annotated[bool, typer.Option("--watch", help="Follow it.")] = False
) -> None:
    """Show how a run is. Exits with 0 if it is running or finished, 1 if it failed, and 3 if it is not moving."""
    from streamrl.cli.status_view import show_status

    raise typer.Exit(show_status(run, json, watch))


@app.command()
def show(
    run: RunPath, prompt: Annotated[str, typer.Argument(help="A prompt's id.")], step: Step = None, json: Json = False
) -> None:
    """Show one group, with each criterion's verdict on each response."""
    from streamrl.cli import reporting

    reporting.show(run, prompt, step, json)


@app.command()
def report(run: RunPath, out: Annotated[Path | None, typer.Option(help="Default: RUN/report.html.")] = None) -> None:
    """Write one self-contained HTML page, with plots and every prompt's lineage."""
    from streamrl.cli.report_page import write_report

    write_report(run, out or run / "report.html")


@app.command()
def lineage(
    run: RunPath,
    prompt: Annotated[str | None, typer.Argument(help="A prompt's id.")] = None,
    json: Json = False,
    limit: Annotated[int, typer.Option(min=1, help="How many prompts to list.")] = 20,
) -> None:
    """Show one prompt's revisions, or list the prompts that have the most."""
    from streamrl.cli import reporting

    reporting.lineage(run, prompt, limit, json)


@app.command()
def retire(
    run: RunPath,
    prompt: Annotated[str, typer.Argument(help="A prompt's id.")],
    revision: Annotated[int, typer.Argument(help="The revision that added the constraint.")],
    reason: Annotated[str, typer.Option(help="Kept in the lineage.")] = "retired by an operator",
) -> None:
    """Take one constraint off a prompt, with a new revision. The run may be live."""
    from streamrl.cli import retiring

    retiring.retire(run, prompt, revision, reason)


def main() -> None:
    from streamrl.cli import terminal

    # A model's text must not crash a command on a terminal that cannot show it.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    terminal.configure_logging()
    # Collecting all that was imported, just before the process ends, takes a sixth of a short command's time.
    atexit.register(gc.freeze)
    # A shell leaves the ~ alone in --out=~/file, and so does a systemd unit.
    words = [re.sub(r"^(--[\w-]+=)?~(?=/)", lambda at: f"{at[1] or ''}{Path.home()}", word) for word in sys.argv[1:]]
    try:
        app(words, prog_name="streamrl")
    except FatalError as error:
        terminal.exit_now(error.exit_code, f"error: {error}")
