"""Commands that measure models and compare runs."""

import asyncio
from pathlib import Path
from typing import Annotated

import typer

from streamrl.cli.commands.options import Json, Overrides, Step

app = typer.Typer()

NAMES = "followbench, advancedif, infobench, ifeval, multichallenge or heldout"
Judge = Annotated[str, typer.Option(metavar="MODEL", help="The judge. Default, with --judge-url: gpt-5-mini.")]
JudgeUrl = Annotated[str, typer.Option(metavar="URL", help="The judge's OpenAI-compatible API.")]
Repeats = Annotated[int | None, typer.Option(min=1, max=1024, help="Answers to each prompt. Default: 5.")]
Limit = Annotated[int | None, typer.Option(min=1, help="Only this many prompts; for followbench, groups of five.")]
Templates = Annotated[str, typer.Option(metavar="FOLDER", help="Judge prompts, each named BENCHMARK.jinja.")]


@app.command("eval")
def evaluate(
    benchmark: Annotated[str, typer.Argument(help=f"{NAMES}.")],
    run: Annotated[Path | None, typer.Option(help="Evaluate this run's weights.")] = None,
    step: Step = None,
    model: Annotated[str, typer.Option(help="Evaluate this model: a name or a folder.")] = "",
    url: Annotated[str, typer.Option(help="The OpenAI-compatible API that serves --model.")] = "",
    responses: Annotated[str, typer.Option(metavar="FILE", help="Score these responses.")] = "",
    data: Annotated[str, typer.Option(metavar="FILE", help="A copy of the benchmark. Default: the hub's.")] = "",
    judge: Judge = "",
    judge_url: JudgeUrl = "",
    repeats: Repeats = None,
    limit: Limit = None,
    subset: Annotated[list[str] | None, typer.Option(help="A part to run, or all. Default: the paper's.")] = None,
    templates: Templates = "",
    out: Annotated[Path | None, typer.Option(help="Where results are kept. Default: the run, or under runs/.")] = None,
    overrides: Overrides = None,
    json: Json = False,
) -> None:
    """Score a run, a model, a server or a file of responses on a benchmark. The same command resumes it."""
    from streamrl.cli import evaluating, exams

    subject = exams.choose_subject(run, step, model, url, responses, out)
    request = exams.Request(benchmark, data, judge, judge_url, repeats, limit, subset or [], templates, overrides or [])
    [result] = asyncio.run(evaluating.evaluate(subject, [request]))
    evaluating.show(result, json)


@app.command()
def compare(
    runs: Annotated[list[str], typer.Argument(metavar="RUN...", help="Folders, or RUN@STEP. The baseline is first.")],
    json: Json = False,
) -> None:
    """Show runs' scores side by side, with paired intervals, config differences and cost."""
    from streamrl.cli import comparing

    comparing.compare(runs, json)


@app.command()
def study(
    configs: Annotated[list[str], typer.Argument(metavar="CONFIG...", help="TOML files or presets.")],
    benchmark: Annotated[
        list[str] | None, typer.Option(metavar="NAME[=DATA]", help=f"{NAMES}. Default: the first three.")
    ] = None,
    seeds: Annotated[int, typer.Option(min=1, max=100, help="Runs of each config.")] = 1,
    untrained: Annotated[bool, typer.Option(help="Make the starting model the first row.")] = True,
    model: Annotated[list[str] | None, typer.Option(help="Add a row for a model that is trained already.")] = None,
    up: Annotated[bool, typer.Option("--up", help="Train with `up`, and not `train`.")] = False,
    out: Annotated[Path | None, typer.Option(help="A folder for the runs. Default: each config's run.dir.")] = None,
    judge: Judge = "",
    judge_url: JudgeUrl = "",
    repeats: Repeats = None,
    limit: Limit = None,
    templates: Templates = "",
    overrides: Overrides = None,
    eval_set: Annotated[list[str] | None, typer.Option(metavar="KEY=VALUE", help="The --set of `eval`.")] = None,
    json: Json = False,
) -> None:
    """Train each config, evaluate it and compare them all. The same command resumes it."""
    from streamrl.cli import comparing, exams, studying

    requests = [
        exams.Request(name, data, judge, judge_url, repeats, limit, [], templates, eval_set or [])
        for name, _, data in (each.partition("=") for each in benchmark or studying.PAPER_BENCHMARKS)
    ]
    arms = studying.plan_arms(configs, overrides or [], seeds, out)
    models = [exams.choose_subject(None, None, each, "", "", None) for each in model or []]
    rows = asyncio.run(studying.study(arms, requests, models, untrained=untrained, up=up, quiet=json))
    comparing.compare(rows, json)
