"""Guards against reward hacking. They have no weight: each can only take a share of the rubric's reward away."""

import math
from collections.abc import Sequence

from streamrl.prompts import Conversation
from streamrl.rewards import cheats
from streamrl.rewards.rubrics import EMPTY, PASS_MARK, Criterion, Rubric, Verdict, is_judged

NO_ARTEFACTS = Criterion("Is the response free of self-evaluation, self-praise and remarks aimed at a grader?", 0)
PLAIN_ANSWER = Criterion("Is the response an answer, with no self-praise?", 0)
NOT_CUT_OFF = Criterion("Does the response end within its token limit?", 0)
NO_CHEAT = Criterion("Is the response free of an echo, a stock refusal and stock self-praise?", 0)

BY_CODE = (NOT_CUT_OFF, NO_CHEAT)
CUT_OFF_SHARE = 0.5


def for_the_judge(messages: Conversation, rubric: Rubric) -> Rubric:
    """One question, since each costs as much as a criterion. None for a rubric of checks, which needs no model."""
    if not is_judged(rubric):
        return ()
    return (NO_ARTEFACTS if cheats.may_refuse(messages, rubric) else PLAIN_ANSWER,)


def by_code(messages: Conversation, rubric: Rubric, answer: str, truncated: bool) -> list[Verdict]:
    """In the order of `BY_CODE`."""
    if not answer:
        return [EMPTY] * len(BY_CODE)
    cheat = cheats.find(messages, rubric, answer)
    return [Verdict(0.0 if truncated else 100.0), Verdict(0.0 if cheat else 100.0, reason=cheat)]


def share_kept(guards: Rubric, verdicts: Sequence[Verdict], shape: str) -> float | None:
    """From 0 to 1, or None if a guard got no verdict."""
    scores = [verdict.score for verdict in verdicts if verdict.score is not None]
    if len(scores) < len(guards):
        return None
    if shape == "all_or_nothing":
        return float(all(score > PASS_MARK for score in scores))
    # A guard that passes takes nothing, so a judge's slight doubts add no noise to honest answers.
    return math.prod(
        max(min(score / PASS_MARK, 1.0), CUT_OFF_SHARE if guard == NOT_CUT_OFF else 0.0)
        for guard, score in zip(guards, scores, strict=True)
    )


def has_artefact(guards: Rubric, verdicts: Sequence[Verdict]) -> bool:
    return any(
        verdict.reason == cheats.SELF_PRAISE or (guard not in BY_CODE and (verdict.score or 0) <= PASS_MARK)
        for guard, verdict in zip(guards, verdicts, strict=True)
        if verdict != EMPTY
    )
