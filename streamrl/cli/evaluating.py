"""`streamrl eval`: all answers first and then all judgments, so that one GPU can hold each model in turn."""

import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout, suppress
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

from msgspec.structs import asdict, replace

from streamrl.cli.bars import progress_bar
from streamrl.cli.exams import REWARD, Request, Subject, prepare
from streamrl.cli.frozen_models import require_judge, with_memo
from streamrl.cli.tables import print_table
from streamrl.cli.terminal import number, one_line, print_json, say
from streamrl.engines.memo import MEMO_FILE, Memo
from streamrl.errors import FatalError, first_line
from streamrl.evaluation import results, runner
from streamrl.evaluation.benchmarks import heldout
from streamrl.evaluation.results import Result
from streamrl.evaluation.runner import Exam
from streamrl.seeds import digest

SAMPLING = ("sampling.max_tokens", "sampling.temperature", "sampling.top_p", "sampling.top_k", "policy.thinking")
JUDGING = ("judge.model", "judge.thinking", "judge.temperature")
FEW_ROWS = 16


async def evaluate(subject: Subject, requests: Sequence[Request]) -> list[Result]:
    # A user's reward function may print, and standard output is for the result.
    with redirect_stdout(sys.stderr):
        return await _evaluate(subject, requests)


async def _evaluate(subject: Subject, requests: Sequence[Request]) -> list[Result]:
    exams = [prepare(subject, request) for request in requests]
    judged = [exam for exam in exams if exam.needs_judge]
    folder = _make_folder(subject, bool(judged))
    if not subject.responses:
        for exam in judged:
            await require_judge(exam.config)
        if subject.original and subject.copy and not subject.copy.is_dir():
            _copy_weights(subject.original, subject.copy)
            print(f"The run may move on; to resume this evaluation, pass --step {subject.step}.", file=sys.stderr)
        await _run("policy", exams, folder)
    found = []
    for exam in exams:
        await _run("judge", [exam], folder)
        found.append(
            results.result_of(exam, _name(exam, subject), subject.label, subject.step, _protocol(exam, subject))
        )
        if folder:
            print(f"Responses and marks: {results.save(folder, found[-1], exam.attempts)}", file=sys.stderr)
    if subject.copy:
        shutil.rmtree(subject.copy, ignore_errors=True)
        with suppress(OSError):
            subject.copy.parent.rmdir()
    return found


def _copy_weights(original: Path, copy: Path) -> None:
    """A live run prunes a step's weights a few steps later, which may be before they are even loaded."""
    try:
        copy.parent.mkdir(exist_ok=True)
        with TemporaryDirectory(dir=copy.parent) as draft:
            Path(shutil.copytree(original, Path(draft, copy.name))).rename(copy)
    except OSError as error:
        raise FatalError(f"cannot copy {original}: {first_line(error)}; if it was just pruned, try again") from None


def _make_folder(subject: Subject, judged: bool) -> Path | None:
    if not (subject.folder or judged):
        return None
    folder = (subject.folder or Path("runs", f"responses-{results.file_name(subject.label)}")) / results.FOLDER
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FatalError(f"cannot make {folder}: {error.strerror}; choose another --out") from None
    return folder


async def _run(role: Literal["policy", "judge"], exams: Sequence[Exam], folder: Path | None) -> None:
    """From memory if that is enough, and else with the role's model."""
    verb, phase = ("answering", runner.answer_all) if role == "policy" else ("marking", runner.mark_all)

    config = exams[0].config
    settings, tokens = getattr(config, role), (config.sampling if role == "policy" else config.judge).max_tokens

    async def work(memo: Memo) -> None:
        rows = max(settings.cache_tokens // tokens, 1)
        if memo.has_model and settings.engine == "local" and rows < FEW_ROWS:
            print(
                f"The local engine has room for at most {rows} replies of {tokens:,} tokens at a time. "
                f"For speed, raise {role}.cache_tokens, or set {role}.engine=vllm.",
                file=sys.stderr,
            )
        for exam in exams:
            with progress_bar(f"{exam.benchmark.name}: {verb}") as progress:
                await phase(exam, memo, progress)

    # A server's context is counted in the policy's tokens. One behind a URL, or a file of responses, has no tokenizer.
    policy, run = replace(config.policy, model=settings.model), replace(config.run, dir=str(folder))
    await with_memo(role, replace(config, policy=policy, run=run), folder and folder / MEMO_FILE, work)


def _name(exam: Exam, subject: Subject) -> str:
    """A second judge's result stands beside the run's own."""
    judge = exam.config.judge.model
    is_second = exam.benchmark.name == "heldout" and judge != subject.settings.get("judge.model", judge)
    return f"heldout by {Path(judge).name}" if is_second else exam.benchmark.name


def _protocol(exam: Exam, subject: Subject) -> dict[str, Any]:
    keys = [*(() if subject.responses else SAMPLING), *(JUDGING if exam.needs_judge else ())]
    protocol = {key: attrgetter(key)(exam.config) for key in keys}
    if exam.benchmark is heldout.BENCHMARK:
        protocol |= {key: attrgetter(key)(exam.config) for key in REWARD}
        protocol["rubrics"] = heldout.rubrics_digest(attempt.item for attempt in exam.attempts)
    if exam.needs_judge:
        protocol["template"] = digest(exam.templates[exam.benchmark.template_name(exam.config.judge)].source)
    return protocol | {"prompts": digest(*sorted({attempt.item.unit for attempt in exam.attempts}))}


def show(result: Result, as_json: bool) -> None:
    means, errors, subsets = results.figures(result)
    if as_json:
        print_json(means | asdict(result) | {"repeats": len(result.repeats), "stderr": errors, "subsets": subsets})
        return
    repeats = f", {len(result.repeats)} repeats" if len(result.repeats) > 1 else ""
    shown = subsets if len(subsets) > 1 else {}
    columns: dict[str, Mapping[str, float | None]] = {
        "mean": means,
        **({"std. error": errors} if repeats else {}),
        **shown,
    }
    rows = [[metric, *(number(values.get(metric), ".2f") for values in columns.values())] for metric in means]
    print_table(f"{result.name}: {result.subject} ({result.prompts} prompts{repeats})", ["", *columns], rows)
    for line in results.caveats(result):
        say(one_line(line, 400), "yellow")
