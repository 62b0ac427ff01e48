"""From the options of `streamrl eval` to what is evaluated, on which items and with which settings."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from streamrl.cli.exporting import kept_weights, require_step
from streamrl.cli.reporting import open_store
from streamrl.config import Config
from streamrl.config_files import data_source, from_values, read_overrides
from streamrl.errors import FatalError, suggest
from streamrl.evaluation.benchmark import Benchmark, Item
from streamrl.evaluation.benchmarks import BENCHMARKS, find_benchmark, heldout
from streamrl.evaluation.responses import read_responses
from streamrl.evaluation.results import FOLDER, file_name
from streamrl.evaluation.runner import Attempt, Exam, require_distinct, select
from streamrl.plugins import is_function, load_function
from streamrl.run_folder import RunFolder
from streamrl.store import exports, runs, training
from streamrl.templating import BUILT_IN, PromptTemplate, load_templates, read_replacement, read_template

# The rest of the paper's protocol is the config's defaults. Its judge is a reasoning model, which needs room.
PROTOCOL = {
    "sampling.max_tokens": 8192,
    "judge.max_tokens": 8192,
    "judge.temperature": 0.01,
    "judge.reason_chars": 3000,
}
# A server's context is made to hold a prompt this long beside the longest reply, where the model allows it.
PROMPT_TOKENS = 32768
PAPER_JUDGE = "gpt-5-mini"
PAPER_REPEATS = 5
SETTABLE = ("policy.", "judge.", "sampling.", "servers.", "run.seed", "run.job_seconds")
# A second judge has its own model and place, but gives the same kind of reward.
REWARD = ("judge.kind", "judge.reward", "judge.guards")


@dataclass(frozen=True)
class Subject:
    """What is evaluated."""

    label: str
    folder: Path | None
    """Where its results are kept. None for responses that have not needed a judge."""
    settings: dict[str, Any] = field(default_factory=dict)
    responses: str = ""
    run: RunFolder | None = None
    step: int | None = None
    original: Path | None = None
    copy: Path | None = None
    """Of the `original` weights, which an unfinished run may prune. It is kept until the evaluation ends."""


@dataclass(frozen=True)
class Request:
    benchmark: str
    data: str = ""
    judge: str = ""
    judge_url: str = ""
    repeats: int | None = None
    limit: int | None = None
    subsets: Sequence[str] = ()
    templates: str = ""
    overrides: Sequence[str] = ()


def choose_subject(
    run: Path | None, step: int | None, model: str, url: str, responses: str, out: Path | None
) -> Subject:
    if sum(map(bool, (run, model, responses))) != 1:
        raise FatalError("say what to evaluate, with one of --run, --model and --responses")
    if (step is not None and not run) or (url and not model):
        raise FatalError("--step goes with --run, and --url with --model")
    if run:
        return checkpoint(run, step, out)
    if responses:
        return Subject(responses, out, responses=data_source(responses, Path.cwd()))
    settings = read_overrides([f"policy.model={model}", f"policy.urls={url}"])
    return Subject(model, out or Path("runs", f"model-{file_name(model)}"), settings)


def checkpoint(path: Path, step: int | None, out: Path | None = None) -> Subject:
    folder = RunFolder(path)
    with open_store(folder).transaction() as tx:
        record, kept = runs.get(tx), kept_weights(tx, folder)
        step = training.version(tx) if step is None else step
        shelf = (out or folder.path).resolve() / FOLDER / f"weights-{tx.run_id}"
    copies = {int(copy.name.split("-")[0].removeprefix("step")): copy for copy in shelf.glob("step*")}
    require_step({0, *kept, *copies}, step)
    original, copy = kept.get(step), copies.get(step)
    if original and record.state is not runs.State.FINISHED:
        copy = shelf / original.name
    # The run's own servers hold whichever weights they were last given.
    settings = record.config | {
        "policy.model": str(copy or original or record.config["policy.model"]),
        "policy.urls": (),
    }
    label = f"{folder.path.name} at step {step}"
    return Subject(label, out or folder.path, settings, run=folder, step=step, original=original, copy=copy)


def prepare(subject: Subject, request: Request) -> Exam:
    """Everything that can be checked without a model is checked here."""
    benchmark = find_benchmark(request.benchmark)
    config = _configure(subject, request, benchmark)
    items = _items(subject, request, benchmark)
    usual = [name for name in benchmark.subsets if any(item.subset == name for item in items)]
    chosen = select(items, [] if "all" in request.subsets else request.subsets or usual, request.limit)
    if subject.responses and request.repeats:
        raise FatalError("--repeats is for a model; with --responses, the file's responses to a prompt are its repeats")
    if subject.responses:
        attempts = read_responses(subject.responses, items, chosen)
    else:
        repeats = request.repeats or (config.sampling.heldout_size if benchmark is heldout.BENCHMARK else PAPER_REPEATS)
        attempts = [Attempt(item, repeat) for item in chosen for repeat in range(repeats)]
    if is_function(config.judge.reward):
        load_function(config.judge.reward)
    exam = Exam(benchmark, config, _templates(request.templates, benchmark, config), attempts)
    if exam.needs_judge and not config.judge.model:
        raise FatalError(
            f"{benchmark.name} needs a judge; pass --judge MODEL, or --judge-url with an API that has {PAPER_JUDGE}"
        )
    return exam


def _configure(subject: Subject, request: Request, benchmark: Benchmark[Any]) -> Config:
    options = {"judge.model": request.judge, "judge.urls": request.judge_url}
    given = read_overrides([*(f"{key}={value}" for key, value in options.items() if value), *request.overrides])
    if unused := next((key for key in given if key == "policy.model" or not key.startswith(SETTABLE)), None):
        raise FatalError(f"an evaluation does not take {unused}; it takes {', '.join(SETTABLE)}, and --model")
    inherited: tuple[str, ...] = ("policy.", "servers.")
    if benchmark is heldout.BENCHMARK:
        inherited += ("sampling.", "run.templates", *(REWARD if "judge.model" in given else ["judge."]))
    values: dict[str, Any] = {} if benchmark is heldout.BENCHMARK else dict(PROTOCOL)
    values |= {key: value for key, value in subject.settings.items() if key.startswith(inherited)}
    # A key goes only where it was meant to: not the run's to a new address, nor the judge's to the model under test.
    for role in ("policy", "judge"):
        if f"{role}.urls" in given:
            values.pop(f"{role}.api_key_env", None)
    values |= given
    values["policy.api_key_env"] = values.get("policy.api_key_env") or Config().policy.key_variable
    for role in ("policy", "judge"):
        engine, urls = values.get(f"{role}.engine", "local"), values.get(f"{role}.urls")
        if engine == "openai" and not urls:
            raise FatalError(f"{role}.urls is not set; give the API's base URL, which usually ends in /v1")
        values[f"{role}.engine"] = "openai" if urls and engine == "local" else engine
    if values["judge.engine"] == "openai":
        values.setdefault("judge.model", PAPER_JUDGE)
    return from_values(values | {"data.max_prompt_tokens": PROMPT_TOKENS})


def _items(subject: Subject, request: Request, benchmark: Benchmark[Any]) -> list[Item]:
    if source := (data_source(request.data, Path.cwd()) if request.data else benchmark.hub):
        items = list(benchmark.load(source))
        require_distinct(items, source)
        return items
    if not (items := heldout_items(subject.run) if subject.run else []):
        raise FatalError("there are no held-out prompts; pass --data FILE, or --run with a run that has data.heldout")
    return items


def heldout_items(run: RunFolder) -> list[Item]:
    """Those that have a rubric by now."""
    with open_store(run).transaction() as tx:
        prompts = [each.prompt for each in exports.adapted_prompts(tx, "heldout", None)]
    return list(heldout.items_of(prompt for prompt in prompts if prompt.rubric))


def _templates(folder: str, benchmark: Benchmark[Any], config: Config) -> dict[str, PromptTemplate]:
    templates = load_templates(config.run.templates)
    templates |= {path.stem: read_template(path) for path in (BUILT_IN / "evaluation").glob("*.jinja")}
    if folder and not Path(folder).is_dir():
        raise FatalError(f"--templates is {folder}, which is not a folder")
    for path in Path(folder).glob("*.jinja") if folder else ():
        if path.stem not in BENCHMARKS:
            raise FatalError(f"{path} is named after no benchmark; {suggest(path.stem, BENCHMARKS)}")
        if path.stem == benchmark.name:
            name = benchmark.template_name(config.judge)
            templates[name] = read_replacement(path, templates[name])
    return templates
