"""`streamrl study`: train a set of configs, and evaluate each."""

import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from streamrl.cli.evaluating import evaluate
from streamrl.cli.exams import Request, Subject, checkpoint, prepare
from streamrl.cli.frozen_models import require_judge
from streamrl.cli.processes import child, last_line, streamrl_command
from streamrl.config import Config
from streamrl.config_files import load_config, shareable
from streamrl.errors import FatalError
from streamrl.hub import model_folder
from streamrl.run_folder import RunFolder

PAPER_BENCHMARKS = ("followbench", "advancedif", "infobench")


@dataclass(frozen=True)
class Arm:
    """One config with one seed."""

    source: str
    overrides: list[str]
    config: Config

    @property
    def folder(self) -> Path:
        return Path(self.config.run.dir)


def plan_arms(sources: Sequence[str], overrides: Sequence[str], seeds: int, out: Path | None) -> list[Arm]:
    arms = []
    for source in sources:
        run = load_config(source, overrides).run
        folder = out / Path(source).name.removesuffix(".toml") if out else run.dir
        for seed in range(run.seed, run.seed + seeds):
            own = [*overrides, f"run.seed={seed}", f"run.dir={Path(folder).resolve()}{f'-seed{seed}' * (seeds > 1)}"]
            arms.append(Arm(source, own, load_config(source, own)))
    [(folder, count)] = Counter(arm.folder for arm in arms).most_common(1)
    if count > 1:
        raise FatalError(
            f"two configs would train in {folder}; give each its own name and pass --out, or its own run.dir"
        )
    return arms


async def study(
    arms: Sequence[Arm],
    requests: Sequence[Request],
    models: Sequence[Subject] = (),
    *,
    untrained: bool,
    up: bool,
    quiet: bool,
) -> list[str]:
    """The rows to compare. All training comes first, while this process holds no GPU."""
    for request in requests:
        await _check(arms, request)
        for model in models:
            prepare(model, request)
            model_folder(model.settings["policy.model"], weights=False)
    for number, arm in enumerate(arms, start=1):
        print(f"Training {number} of {len(arms)}: {arm.folder}", file=sys.stderr, flush=True)
        await _train(arm, up, quiet)
    starts: dict[tuple[str, bool], Path] = {}
    for arm in arms if untrained else ():
        starts.setdefault((arm.config.policy.model, arm.config.policy.thinking), arm.folder)
    subjects = [
        *(checkpoint(folder, 0) for folder in starts.values()),
        *models,
        *(checkpoint(arm.folder, None) for arm in arms),
    ]
    for number, subject in enumerate(subjects, start=1):
        print(f"Evaluating {number} of {len(subjects)}: {subject.label}", file=sys.stderr, flush=True)
        await evaluate(subject, requests)
    return [f"{subject.folder}@{subject.step}" if subject.run else str(subject.folder) for subject in subjects]


async def _check(arms: Sequence[Arm], request: Request) -> None:
    """A mistake in the evaluation should show now, and not after days of training."""
    if request.benchmark == "heldout" and not request.data:
        if without := next((arm for arm in arms if not arm.config.data.heldout), None):
            raise FatalError(f"{without.source} has no data.heldout; set it, or pass --benchmark heldout=FILE")
    elif (exam := prepare(Subject("", None, shareable(arms[0].config)), request)).needs_judge:
        await require_judge(exam.config)


async def _train(arm: Arm, up: bool, quiet: bool) -> None:
    verb = "up" if up or arm.config.train.ranks > 1 else "train"
    log = RunFolder(arm.folder).logs / "study.log" if quiet else None
    async with child(streamrl_command([verb, arm.source], arm.overrides), {}, log) as process:
        if await process.wait():
            cause = f" ({last_line(log)})" if log else ""
            raise FatalError(f"training stopped in {arm.folder}{cause}; the same command resumes the study")
