"""The verifier: one call that says yes or no to each criterion. Training and AdvancedIF's evaluation share it."""

import json
from collections.abc import Sequence
from functools import partial
from itertools import chain

import msgspec

from streamrl.concurrency import all_of
from streamrl.config import AdvisorConfig
from streamrl.engines.base import Advisor, JsonSchema, ask
from streamrl.errors import BadReplyError, ContextOverflowError
from streamrl.prompts import Conversation, transcript
from streamrl.rewards.rubrics import Verdict
from streamrl.rewards.writing import object_schema
from streamrl.templating import PromptTemplate

CRITERIA_A_CALL = 20


class _Answer(msgspec.Struct):
    met: str
    reason: str = ""


def verifier_request(
    template: PromptTemplate, messages: Conversation, response: str, criteria: Sequence[str]
) -> Conversation:
    numbered = "\n".join(f"{number}. {' '.join(each.split())}" for number, each in enumerate(criteria, 1))
    return template.fill(
        history=transcript(messages[:-1]), request=messages[-1].content, response=response, criteria=numbered
    )


def verifier_form(count: int, reason_chars: int) -> JsonSchema:
    reason = {"type": "string", "maxLength": reason_chars}
    answer = object_schema(reason=reason, met={"type": "string", "enum": ["yes", "no"]})
    return JsonSchema(object_schema(**{str(number): answer for number in range(1, count + 1)}))


def verifier_reply(labels: Sequence[tuple[str, bool]]) -> str:
    """What a verifier writes, given each criterion's reason and whether it is met."""
    answers = ({"reason": reason, "met": "yes" if met else "no"} for reason, met in labels)
    return json.dumps(dict(enumerate(answers, 1)), ensure_ascii=False)


def parse_verifier_reply(reply: str, count: int) -> list[Verdict]:
    try:
        found = msgspec.json.decode(reply, type=dict[int, _Answer])
    except ValueError as error:
        raise BadReplyError(f"the verifier's reply is not valid: {error}") from None
    answers = [answer for _, answer in sorted(found.items())]
    if set(found) != set(range(1, count + 1)) or any(each.met.lower() not in ("yes", "no") for each in answers):
        raise BadReplyError(f"the verifier did not say yes or no to each of the {count} criteria")
    return [Verdict(100.0 * (each.met.lower() == "yes"), reason=each.reason or None) for each in answers]


async def verify(
    advisor: Advisor,
    config: AdvisorConfig,
    template: PromptTemplate,
    messages: Conversation,
    response: str,
    criteria: Sequence[str],
    seed: int,
) -> list[Verdict]:
    """A longer rubric than a verifier is trained for takes several calls."""

    async def call(asked: Sequence[str]) -> list[Verdict]:
        request = verifier_request(template, messages, response, asked)
        form = verifier_form(len(asked), config.reason_chars)
        try:
            return await ask(advisor, config, request, form, partial(parse_verifier_reply, count=len(asked)), seed)
        except (BadReplyError, ContextOverflowError) as error:
            return [Verdict(None, failure=str(error))] * len(asked)

    parts = (criteria[start : start + CRITERIA_A_CALL] for start in range(0, len(criteria), CRITERIA_A_CALL))
    return list(chain(*await all_of(*map(call, parts))))
