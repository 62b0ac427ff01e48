"""Commands that fine-tune a model on examples."""

from collections.abc import Coroutine
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from streamrl.cli.commands.options import Json, Overrides, Source
from streamrl.fitting.recipe import Recipe

if TYPE_CHECKING:
    from streamrl.cli.fitting.results import Result
    from streamrl.cli.fitting.stages import Stages

app = typer.Typer()
fit = typer.Typer(help="Fine-tune a rubric writer or a verifier.", no_args_is_help=True)
app.add_typer(fit, name="fit")

DEFAULT = Recipe()

Out = Annotated[Path, typer.Argument(help="A new folder, or one to resume. The result is OUT/model.")]
Heldout = Annotated[float, typer.Option(help="The share of prompts that is measured on, and not trained on.")]
Epochs = Annotated[int, typer.Option(min=1, max=1000, help="Passes over the rows in fine-tuning.")]
Batch = Annotated[int, typer.Option(min=1, max=65536, help="Rows in an update.")]
LearningRate = Annotated[float, typer.Option(help="The peak of a cosine schedule, after 5% of warm-up.")]


@fit.command()
def rubrics(
    config: Source,
    rows: Annotated[str, typer.Argument(help="Prompts, each with its rubric.")],
    out: Out,
    overrides: Overrides = None,
    heldout: Heldout = 0.1,
    epochs: Epochs = DEFAULT.epochs,
    batch: Batch = DEFAULT.batch,
    learning_rate: LearningRate = DEFAULT.learning_rate,
    embedder: Annotated[
        str, typer.Option(help="The sentence embedding that matches criteria.")
    ] = "sentence-transformers/all-MiniLM-L6-v2",
    similarity: Annotated[float, typer.Option(min=0, max=1, help="The cosine from which two criteria match.")] = 0.7,
    json: Json = False,
) -> None:
    """Teach writer.model to write rubrics, and measure it before and after. The same command resumes."""
    from streamrl.cli.fitting.rubrics import fit_rubrics

    stages = _stages(config, [*(overrides or []), f"data.path={rows}"], out)
    _run(fit_rubrics(stages, Recipe(epochs, batch, learning_rate), heldout, embedder, similarity), stages, json)


@fit.command()
def verifier(
    config: Source,
    rows: Annotated[str, typer.Argument(help="Prompts, each with a response and its labels.")],
    out: Out,
    overrides: Overrides = None,
    heldout: Heldout = 0.1,
    grpo: Annotated[float, typer.Option(help="The share of the other prompts that is for GRPO; 0 skips it.")] = 0.5,
    epochs: Epochs = DEFAULT.epochs,
    batch: Batch = DEFAULT.batch,
    learning_rate: LearningRate = DEFAULT.learning_rate,
    json: Json = False,
) -> None:
    """Teach judge.model to agree with labels, by SFT and then GRPO, and measure each. The same command resumes."""
    from streamrl.cli.fitting.verifier import fit_verifier

    stages = _stages(config, [*(overrides or []), f"data.path={rows}"], out)
    _run(fit_verifier(stages, Recipe(epochs, batch, learning_rate), heldout, grpo), stages, json)


@app.command()
def distill(
    config: Source,
    out: Out,
    overrides: Overrides = None,
    epochs: Epochs = DEFAULT.epochs,
    batch: Batch = DEFAULT.batch,
    learning_rate: LearningRate = DEFAULT.learning_rate,
    json: Json = False,
) -> None:
    """Fine-tune the policy on the tutor model's answers, as a baseline for RL. The same command resumes."""
    from streamrl.cli.fitting import distilling

    stages = _stages(config, overrides or [], out)
    _run(distilling.distill(stages, Recipe(epochs, batch, learning_rate)), stages, json)


def _stages(source: str, overrides: list[str], out: Path) -> "Stages":
    from streamrl.cli.fitting.stages import Stages
    from streamrl.config_files import load_config

    folder = out.expanduser().resolve()
    # Servers that are started keep their logs there.
    overrides = [*overrides, f"run.dir={folder}"]
    return Stages(source, overrides, load_config(source, overrides), folder)


def _run(work: Coroutine[Any, Any, "Result"], stages: "Stages", as_json: bool) -> None:
    from streamrl.cli.fitting.results import report
    from streamrl.cli.running import until_stopped

    until_stopped(report(work, stages.folder, as_json))
