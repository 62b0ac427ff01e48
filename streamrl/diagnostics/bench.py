"""Taking each sample through a check, with the run's own engines and templates but no store."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from typing import TypeVar

from msgspec.structs import replace

from streamrl.checks.rule import several
from streamrl.concurrency import OnProgress, all_of, for_each
from streamrl.config import Config
from streamrl.diagnostics.figures import Finding, Rate, failures_finding
from streamrl.diagnostics.samples import Sample
from streamrl.engines.base import Question, Sampling, answer_so_far
from streamrl.engines.pool import Engines
from streamrl.errors import BadReplyError, ContextOverflowError, FatalError
from streamrl.prompts import as_text
from streamrl.seeds import derive_seed
from streamrl.templating import load_templates
from streamrl.tutoring.tutor import Tutor

T = TypeVar("T")

FEWEST_PROMPTS = 20
MOST_LEFT_OUT = 0.1


class Bench:
    def __init__(
        self, config: Config, engines: Engines, progress: Callable[[str], AbstractContextManager[OnProgress]]
    ) -> None:
        self.config, self.engines = config, engines
        self.templates = load_templates(config.run.templates)
        self.tutor = Tutor(config, self.templates, engines)
        self.left_out: dict[str, str] = {}
        self._progress = progress

    def seed(self, purpose: str, sample: Sample, *more: int | str) -> int:
        return derive_seed(self.config.run.seed, purpose, as_text(sample.messages), *more)

    async def each(
        self, stage: str, samples: Sequence[Sample], work: Callable[[Sample], Awaitable[T]], at_once: int
    ) -> list[T]:
        """The results, in order. A prompt that gets no rubric or no answers is left out, with its reason."""
        results: dict[str, T] = {}

        async def attempt(sample: Sample) -> None:
            try:
                results[sample.id] = await work(sample)
            except (BadReplyError, ContextOverflowError) as error:
                self.left_out[sample.id] = str(error)

        with self._progress(stage) as on_progress:
            await for_each(samples, attempt, at_once, self.config.run.job_seconds, on_progress)
        if not results:
            raise FatalError(f"no prompt could be checked: {next(iter(self.left_out.values()))}")
        return [results[sample.id] for sample in samples if sample.id in results]

    async def with_rubric(self, sample: Sample) -> Sample:
        if sample.rubric:
            return sample
        return replace(sample, rubric=await self.tutor.write_rubric(sample.messages, self.seed("rubric", sample)))

    async def complete(self, sample: Sample, rollouts: int | None = None) -> Sample:
        """With a rubric, and with the policy's answers if it has none: `rollouts` of them, or else a group."""
        sample = await self.with_rubric(sample)
        if sample.answers:
            return sample
        count = rollouts or self.config.sampling.group_size
        group = await all_of(*(self._answer(sample, number) for number in range(count)))
        answers, truncated = zip(*group, strict=True)
        return replace(sample, answers=answers, truncated=truncated)

    async def _answer(self, sample: Sample, number: int) -> tuple[str, bool]:
        # Asked as a frozen model, so that no server is claimed or given weights.
        policy, sampling = self.config.policy, Sampling.of(self.config.sampling)
        question = Question(sample.messages, None, sampling, policy.thinking, self.seed("answer", sample, number))
        return await answer_so_far(await self.engines.advisor(policy), question)

    def sample_finding(self, checked: int) -> Finding:
        left_out = Rate(len(self.left_out), checked + len(self.left_out))
        finding = failures_finding("sample", left_out, "were left out", self.left_out.values(), MOST_LEFT_OUT)
        few = finding.status == "ok" and checked < FEWEST_PROMPTS
        detail = several(checked, "prompt") + (f", and a verdict needs {FEWEST_PROMPTS}" if few else "")
        return Finding("sample", "unclear" if few else finding.status, f"{detail}; {finding.detail}")
