"""The commands. Each imports what it needs, so that --help and the reports start at once."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from streamrl.errors import FATAL_EXIT_CODE, FatalError
from streamrl.messages import Role

app = typer.Typer(
    help="Train a language model to follow instructions, with rubric rewards and a tutor.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
export = typer.Typer(help="Take results out of a run.", no_args_is_help=True)
app.add_typer(export, name="export")

Source = Annotated[str, typer.Argument(metavar="CONFIG", help="A TOML file, or a preset: quickstart, paper or fast.")]
Overrides = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting.")]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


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
def worker(role: Role, config: Source, overrides: Overrides = None) -> None:
    """Run one worker, for systemd or a container."""
    from streamrl.cli import running

    running.until_stopped(running.worker(role, config, overrides or []))


@app.command()
def serve(
    role: Literal["policy", "judge", "tutor"],
    config: Source,
    overrides: Overrides = None,
    replica: Annotated[int, typer.Option(min=1, help="Which of the role's devices.")] = 1,
    host: Annotated[str, typer.Option(help="Whoever can reach a vLLM policy server can control it.")] = "127.0.0.1",
    only_print: Annotated[bool, typer.Option("--print", help="Print the command, and do not run it.")] = False,
) -> None:
    """Start a role's vLLM or SGLang server."""
    from streamrl.cli import serving

    serving.serve(role, config, overrides or [], replica, host, only_print)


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
def status(run: RunPath, json: Json = False) -> None:
    """Show how far a run is, its ledger, and what it waits for."""
    from streamrl.cli import reporting

    reporting.status(run, json)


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


@export.command()
def model(run: RunPath, out: Annotated[Path, typer.Argument(help="A new or empty folder.")]) -> None:
    """Write the latest weights as a standard Hugging Face model folder."""
    from streamrl.cli.exporting import export_model

    export_model(run, out)


def main() -> None:
    from streamrl.cli import terminal

    terminal.configure_logging()
    try:
        app(prog_name="streamrl")
    except FatalError as error:
        terminal.exit_now(FATAL_EXIT_CODE, f"error: {error}")
