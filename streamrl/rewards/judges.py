"""Scoring a group's answers against a rubric."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, product
from typing import Protocol, cast

from streamrl.concurrency import all_of
from streamrl.config import JudgeConfig
from streamrl.engines.base import Advisor, Odds, Regex, ask
from streamrl.errors import BadReplyError, ContextOverflowError
from streamrl.prompts import Conversation, as_text
from streamrl.rewards.rubrics import EMPTY, Criterion, Rubric, Verdict
from streamrl.rewards.verifier import verify
from streamrl.seeds import derive_seed
from streamrl.templating import PromptTemplate

# What each one-token reply scores. Most tokenizers split numbers into digits, so no scale can be finer.
YES_OR_NO = {"Yes": 100.0, "yes": 100.0, "No": 0.0, "no": 0.0}
DIGITS = {str(digit): digit * 100 / 9 for digit in range(10)}
REPLIES = (*YES_OR_NO, *DIGITS)
# With less than this on the scale's tokens, the model was about to say something else.
LEAST_PROBABILITY = 0.01

_SCORE_LINE = re.compile(
    r"(?:(?P<reason>.*[.!?]\s+)?(?:final )?score\s*:\s*)?(?P<score>\d{1,3})(?:\s*/\s*100)?\.?", re.I
)


class Judge(Protocol):
    async def score(
        self, messages: Conversation, answers: Sequence[str], criteria: Sequence[str], seed: int
    ) -> list[list[Verdict]]:
        """A verdict for each answer and criterion."""


@dataclass
class _ModelJudge:
    advisor: Advisor
    config: JudgeConfig
    template: PromptTemplate


class _OneCriterionJudge(_ModelJudge):
    async def score(
        self, messages: Conversation, answers: Sequence[str], criteria: Sequence[str], seed: int
    ) -> list[list[Verdict]]:
        prompt, width = as_text(messages), len(criteria)
        cases = [self.template.fill(prompt=prompt, response=a, criterion=c) for a in answers for c in criteria]
        async with self.advisor.sharing(cases[::width]):
            verdicts = await self._score_all(cases, seed)
        return [verdicts[start : start + width] for start in range(0, len(cases), width)]

    async def _score_all(self, cases: Sequence[Conversation], seed: int) -> list[Verdict]:
        raise NotImplementedError


class ReasoningJudge(_OneCriterionJudge):
    """One call a criterion: a short reason, then a score."""

    async def _score_all(self, cases: Sequence[Conversation], seed: int) -> list[Verdict]:
        return await all_of(*(self._score(case, derive_seed(seed, index)) for index, case in enumerate(cases)))

    async def _score(self, case: Conversation, seed: int) -> Verdict:
        form = Regex(rf"\n{{0,2}}[^\n]{{1,{self.config.reason_chars}}}\n\n?Score: (100|[1-9]?[0-9])")
        try:
            return await ask(self.advisor, self.config, case, form, parse_verdict, seed)
        except (BadReplyError, ContextOverflowError) as error:
            return Verdict(None, failure=str(error))


class LogitJudge(_OneCriterionJudge):
    """The expected score of a one-token reply. Nothing is generated, and cases share their common tokens."""

    async def _score_all(self, cases: Sequence[Conversation], seed: int) -> list[Verdict]:
        return [_expected_score(odds) for odds in await self.advisor.choose(cases, REPLIES)]


class VerifierJudge(_ModelJudge):
    """One call a response, with yes or no for each criterion."""

    async def score(
        self, messages: Conversation, answers: Sequence[str], criteria: Sequence[str], seed: int
    ) -> list[list[Verdict]]:
        check = partial(verify, self.advisor, self.config, self.template, messages)
        return await all_of(*(check(each, criteria, derive_seed(seed, index)) for index, each in enumerate(answers)))


def _expected_score(odds: Odds) -> Verdict:
    """On the scale that the model answers in, so that a template may ask for Yes or No, or for a digit."""
    if isinstance(odds, Exception):
        return Verdict(None, failure=str(odds))
    probability = dict(zip(REPLIES, odds, strict=True))
    scale = max(YES_OR_NO, DIGITS, key=lambda each: sum(map(probability.__getitem__, each)))
    total = sum(map(probability.__getitem__, scale))
    if not total >= LEAST_PROBABILITY:
        return Verdict(None, failure=f"Yes, No and the digits have under {LEAST_PROBABILITY:.0%} of the probability")
    return Verdict(min(sum(probability[reply] * score for reply, score in scale.items()) / total, 100.0))


def make_judge(advisor: Advisor, config: JudgeConfig, templates: Mapping[str, PromptTemplate]) -> Judge:
    kinds = {"reasoning": ReasoningJudge, "logit": LogitJudge, "verifier": VerifierJudge}
    return cast(Judge, kinds[config.kind](advisor, config, templates[f"judge_{config.kind}"]))


def parse_verdict(reply: str) -> Verdict:
    """Only the last line can hold the score: an earlier one may be quoted from the answer under review."""
    earlier, _, last = reply.strip().rpartition("\n")
    match = _SCORE_LINE.fullmatch(last.replace("*", "").strip())
    if not match or int(match["score"]) > 100:
        raise BadReplyError(f"the reply does not end with a score from 0 to 100: {reply[-80:]!r}")
    return Verdict(float(match["score"]), reason=f"{earlier}\n{match['reason'] or ''}".strip() or None)


async def grade(
    judge: Judge | None, messages: Conversation, rubric: Rubric, answers: Sequence[str], seed: int
) -> list[list[Verdict]]:
    """A verdict for each answer and criterion. The model sees each distinct, non-empty answer once a criterion."""
    judged = list(dict.fromkeys(criterion.criterion for criterion in rubric if criterion.check is None))
    distinct = list(dict.fromkeys(filter(None, answers)))
    verdicts = {}
    if judge and judged and distinct:
        rows = await judge.score(messages, distinct, judged, seed)
        verdicts = dict(zip(product(distinct, judged), chain(*rows), strict=True))

    def verdict(answer: str, criterion: Criterion) -> Verdict:
        if not answer:
            return EMPTY
        if criterion.check:
            return Verdict(100.0 * criterion.check.rule().passes(answer))
        return verdicts[answer, criterion.criterion]

    return [[verdict(answer, criterion) for criterion in rubric] for answer in answers]
