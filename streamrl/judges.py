"""Scoring a group's answers against a rubric."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Protocol

from streamrl.concurrency import all_of
from streamrl.config import JudgeConfig
from streamrl.engines.base import Advisor, Odds, Regex, ask
from streamrl.errors import BadReplyError, ContextOverflowError
from streamrl.prompts import Conversation, Revision, as_text
from streamrl.rubrics import Criterion, Verdict
from streamrl.seeds import derive_seed
from streamrl.templating import PromptTemplate

# Most tokenizers split numbers into digits, so one token can carry no finer scale.
DIGITS = tuple("0123456789")

_SCORE_LINE = re.compile(
    r"(?:(?P<reason>.*[.!?]\s+)?(?:final )?score\s*:\s*)?(?P<score>\d{1,3})(?:\s*/\s*100)?\.?", re.I
)


class Judge(Protocol):
    advisor: Advisor
    template: PromptTemplate

    async def score(self, cases: Sequence[Conversation], seed: int) -> list[Verdict]:
        """One verdict for each filled template."""


class ReasoningJudge:
    """One call a criterion: a short reason, then a score."""

    def __init__(self, advisor: Advisor, config: JudgeConfig, template: PromptTemplate) -> None:
        self.template = template
        self.advisor = advisor
        self._config = config
        self._form = Regex(rf"\n{{0,2}}[^\n]{{1,{config.reason_chars}}}\n\n?Score: (100|[1-9]?[0-9])")

    async def score(self, cases: Sequence[Conversation], seed: int) -> list[Verdict]:
        return await all_of(*(self._score(case, derive_seed(seed, index)) for index, case in enumerate(cases)))

    async def _score(self, case: Conversation, seed: int) -> Verdict:
        try:
            return await ask(self.advisor, self._config, case, self._form, parse_verdict, seed)
        except (BadReplyError, ContextOverflowError) as error:
            return Verdict(None, failure=str(error))


class LogitJudge:
    """The expected value of a one-digit score. Nothing is generated, and cases share their common tokens."""

    def __init__(self, advisor: Advisor, template: PromptTemplate) -> None:
        self.template = template
        self.advisor = advisor

    async def score(self, cases: Sequence[Conversation], seed: int) -> list[Verdict]:
        return [_expected_digit(odds) for odds in await self.advisor.choose(cases, DIGITS)]


def _expected_digit(odds: Odds) -> Verdict:
    if isinstance(odds, Exception):
        return Verdict(None, failure=str(odds))
    score = 100 / 9 * sum(digit * probability for digit, probability in enumerate(odds))
    return Verdict(min(score, 100.0)) if math.isfinite(score) else Verdict(None, failure="no digit has a probability")


def make_judge(advisor: Advisor, config: JudgeConfig, templates: Mapping[str, PromptTemplate]) -> Judge:
    template = templates[f"judge_{config.kind}"]
    return LogitJudge(advisor, template) if config.kind == "logit" else ReasoningJudge(advisor, config, template)


def parse_verdict(reply: str) -> Verdict:
    """Only the last line can hold the score: an earlier one may be quoted from the answer under review."""
    earlier, _, last = reply.strip().rpartition("\n")
    match = _SCORE_LINE.fullmatch(last.replace("*", "").strip())
    if not match or int(match["score"]) > 100:
        raise BadReplyError(f"the reply does not end with a score from 0 to 100: {reply[-80:]!r}")
    return Verdict(float(match["score"]), reason=f"{earlier}\n{match['reason'] or ''}".strip() or None)


async def grade(judge: Judge | None, revision: Revision, answers: Sequence[str], seed: int) -> list[list[Verdict]]:
    """A verdict for each answer and criterion. The model sees each distinct, non-empty answer once a criterion."""
    judged = [criterion.criterion for criterion in revision.rubric if criterion.check is None]
    pairs = list(dict.fromkeys((answer, criterion) for answer in answers if answer for criterion in judged))
    verdicts = {}
    if judge and pairs:
        prompt = as_text(revision.messages)
        cases = [
            judge.template.fill(prompt=prompt, response=answer, criterion=criterion) for answer, criterion in pairs
        ]
        async with judge.advisor.sharing(cases[:: len(set(judged))]):
            verdicts = dict(zip(pairs, await judge.score(cases, seed), strict=True))

    def verdict(answer: str, criterion: Criterion) -> Verdict:
        if not answer:
            return Verdict(0.0, reason="The answer is empty.")
        if criterion.check:
            return Verdict(100.0 * criterion.check.rule().passes(answer))
        return verdicts[answer, criterion.criterion]

    return [[verdict(answer, criterion) for criterion in revision.rubric] for answer in answers]
