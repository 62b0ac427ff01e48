"""`streamrl judge check` and `streamrl tutor check`. Neither opens a store, or touches the run's folder."""

import asyncio
import secrets
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from streamrl.cli.bars import progress_bar
from streamrl.cli.findings import say_finding
from streamrl.cli.frozen_models import with_models
from streamrl.cli.terminal import one_line, print_json, say
from streamrl.config import Config
from streamrl.config_files import REQUIRED, data_source, load_config
from streamrl.diagnostics.bench import Bench
from streamrl.diagnostics.figures import Finding, worst
from streamrl.diagnostics.judge_check import grade_samples
from streamrl.diagnostics.judge_report import judge_figures, judge_findings
from streamrl.diagnostics.samples import Sample, labelled_prompts, own_prompts
from streamrl.diagnostics.tutor_check import Examined, asks_about_mastery, examine_samples, roles_needed
from streamrl.diagnostics.tutor_report import tutor_figures, tutor_findings
from streamrl.engines.pool import Engines
from streamrl.errors import FatalError

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    source: str
    overrides: Sequence[str]
    labelled: str | None
    prompts: int
    as_json: bool

    def config(self) -> Config:
        return load_config(self.source, self.overrides, ["policy.model", "judge.model"] if self.labelled else REQUIRED)


async def check_judge(request: Request, skip: Collection[str]) -> None:
    config = request.config()
    roles = {"judge"} if request.labelled else {"judge", "policy"}
    # A server for the logit judge has no room for the reasoning judge's replies.
    roomy = config.judge.kind == "logit" and "second-judge" not in skip
    served = replace(config, judge=replace(config.judge, kind="reasoning")) if roomy else config
    bench, groups = await _run(request, roles, served, lambda bench, samples: grade_samples(bench, samples, skip))
    figures = judge_figures(groups)
    findings = [bench.sample_finding(len(groups)), *judge_findings(config.judge, groups, figures)]
    _report(request, "reward", findings, {"figures": figures, "left_out": bench.left_out, "prompts": groups})


async def check_tutor(request: Request) -> None:
    config = request.config()
    tutor = config.tutor
    if tutor.trigger == "none":
        raise FatalError("tutor.trigger is none, so the tutor does nothing; pass --set tutor.trigger=pairwise")
    bench, groups = await _run(request, roles_needed(tutor, bool(request.labelled)), config, examine_samples)
    figures = tutor_figures(groups)
    findings = [bench.sample_finding(len(groups)), *tutor_findings(groups, figures, asks_about_mastery(tutor))]
    for group in () if request.as_json else groups:
        _show_edits(group)
    _report(request, "tutor", findings, {"figures": figures, "left_out": bench.left_out, "prompts": groups})


async def _run(
    request: Request, roles: set[str], served: Config, work: Callable[[Bench, list[Sample]], Awaitable[T]]
) -> tuple[Bench, T]:
    """Read the sample, start the servers that it needs, and do `work`."""
    config = request.config()
    if request.labelled:
        source = data_source(request.labelled, Path.cwd())
        samples = await asyncio.to_thread(labelled_prompts, source, request.prompts, config.run.seed)
    else:
        samples = await asyncio.to_thread(own_prompts, config, request.prompts)
    if not all(sample.rubric for sample in samples):
        roles = roles | {"writer"}

    async def on_the_bench(engines: Engines) -> tuple[Bench, T]:
        bench = Bench(config, engines, progress_bar)
        return bench, await work(bench, samples)

    # Servers keep their logs in run.dir, so they are given another. It stays after a failure, for those logs.
    scratch = Path(tempfile.gettempdir(), f"streamrl-check-{secrets.token_hex(8)}")
    result = await with_models(roles, replace(served, run=replace(served.run, dir=str(scratch))), on_the_bench)
    shutil.rmtree(scratch, ignore_errors=True)
    return result


def _show_edits(group: Examined) -> None:
    sample = group.sample
    say(f"{sample.id}: {one_line(sample.messages[-1].content)}", "bold")
    for trial in group.trials:
        examination, proposal = trial.examination, trial.examination.proposal
        occasion = trial.pair.kind if trial.pair else "as in a run"
        say(
            f"  {occasion}: {examination.outcome}"
            + (f" ({one_line(examination.reason)})" if examination.reason else "")
        )
        if proposal and proposal.messages != sample.messages:
            say(f"    + {one_line(proposal.constraint or proposal.messages[-1].content, 500)}", "cyan")
        for criterion in proposal.rubric if proposal else ():
            if criterion not in sample.rubric:
                say(f"      {criterion.weight:3.0f}  {one_line(criterion.criterion, 500)}")
    say()


def _report(request: Request, subject: str, findings: list[Finding], details: dict[str, Any]) -> None:
    status = worst(findings)
    names = ", ".join(finding.check for finding in findings if finding.status == status)
    verdict = {
        "ok": f"This {subject} passes every check that was made, and looks worth training with.",
        "unclear": f"Nothing failed, but this {subject} is not proven. Open: {names}.",
        "fail": f"Do not train with this {subject} yet. It fails on: {names}.",
    }[status]
    if request.as_json:
        print_json({"status": status, "verdict": verdict, "findings": findings, **details})
        return
    for finding in findings:
        say_finding(finding)
    say(f"\n{verdict}", "bold")
