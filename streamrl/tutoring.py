"""The tutor's examination of a pair, and the rules for what it may append."""

import re
from collections.abc import Callable, Sequence
from enum import StrEnum

import msgspec

from streamrl.config import TutorConfig
from streamrl.engines.base import Advisor, JsonSchema, ask
from streamrl.errors import BadReplyError, ContextOverflowError
from streamrl.prompts import Conversation, Revision, append_constraint, as_text
from streamrl.rubric_writing import WrittenCriterion, accept_criteria, criteria_schema, object_schema, sentence_schema
from streamrl.rubrics import MAX_CRITERIA, Rubric
from streamrl.templating import PromptTemplate

CRITERIA_PER_CONSTRAINT = 2
# Opening with one of these steers a small model from commenting on the pair to giving an instruction.
DEMANDS = ("describe", "do not", "end", "explain", "give", "include", "keep", "mention", "start", "use", "write")


class Outcome(StrEnum):
    MODIFIED = "modified"
    DECLINED = "declined"
    REFUSED = "refused"
    FAILED = "failed"


class Advice(msgspec.Struct, frozen=True):
    """What the tutor model said. Without a constraint it is a no."""

    reasoning: str
    constraint: str | None = None
    criteria: Rubric = ()


class Examination(msgspec.Struct, frozen=True):
    outcome: Outcome
    advice: Advice | None = None
    reason: str | None = None
    """Why the outcome is not simply what the model advised."""
    revision: Revision | None = None


class _No(msgspec.Struct, tag="no", tag_field="mastered"):
    pass


class _Yes(msgspec.Struct, tag="yes", tag_field="mastered"):
    constraint: str
    criteria: list[WrittenCriterion]


class _Reply(msgspec.Struct):
    analysis: str
    decision: _No | _Yes


def advice_form(reason_chars: int) -> JsonSchema:
    no = object_schema(mastered={"type": "string", "enum": ["no"]})
    yes = object_schema(
        mastered={"type": "string", "enum": ["yes"]},
        constraint=sentence_schema(f"Also, ({'|'.join(DEMANDS)})", r"\."),
        criteria=criteria_schema(CRITERIA_PER_CONSTRAINT),
    )
    analysis = {"type": "string", "maxLength": reason_chars}
    return JsonSchema(object_schema(analysis=analysis, decision={"anyOf": [no, yes]}))


def parse_advice(text: str) -> Advice:
    try:
        reply = msgspec.json.decode(text, type=_Reply)
        if isinstance(reply.decision, _No):
            return Advice(reply.analysis)
        if not _words(reply.decision.constraint):
            raise ValueError("a yes needs a constraint")
        criteria = accept_criteria(reply.decision.criteria, CRITERIA_PER_CONSTRAINT)
    except ValueError as error:
        raise BadReplyError(f"the tutor's reply is not valid: {error}") from None
    return Advice(reply.analysis, reply.decision.constraint.strip(), criteria)


def apply_advice(revision: Revision, advice: Advice, fits: Callable[[Conversation], bool]) -> Examination:
    if advice.constraint is None:
        return Examination(Outcome.DECLINED, advice)
    extended = append_constraint(revision, advice.constraint, advice.criteria)
    if f" {_words(advice.constraint).removeprefix('also ')} " in f" {_words(as_text(revision.messages))} ":
        return Examination(Outcome.REFUSED, advice, "the prompt already holds this constraint")
    if not fits(extended.messages):
        return Examination(Outcome.REFUSED, advice, "the prompt would pass its token limit")
    if len(extended.rubric) > MAX_CRITERIA:
        return Examination(Outcome.REFUSED, advice, f"the rubric would pass {MAX_CRITERIA} criteria")
    return Examination(Outcome.MODIFIED, advice, revision=extended)


class Examiner:
    def __init__(
        self, advisor: Advisor, config: TutorConfig, template: PromptTemplate, fits: Callable[[Conversation], bool]
    ) -> None:
        self._advisor = advisor
        self._config = config
        self._template = template
        self._fits = fits

    async def examine(self, revision: Revision, pair: Sequence[str], seed: int) -> Examination:
        if not all(pair):
            return Examination(Outcome.DECLINED, reason="an answer in the pair is empty")
        request = self._template.fill(
            prompt=as_text(revision.messages), response_a=pair[0], response_b=pair[1], demands=", ".join(DEMANDS)
        )
        form = advice_form(self._config.reason_chars)
        try:
            advice = await ask(self._advisor, self._config, request, form, parse_advice, seed)
        except (BadReplyError, ContextOverflowError) as error:
            return Examination(Outcome.FAILED, reason=str(error))
        return apply_advice(revision, advice, self._fits)


def _words(text: str) -> str:
    return " ".join(re.findall(r"\w+", text.casefold()))
