"""The rules that no model overrides: which revisions are refused, and which constraints are retired."""

from collections.abc import Callable

from streamrl.checks import compatible
from streamrl.checks.text import words
from streamrl.prompts import Conversation, Revision, as_text
from streamrl.rewards.rubrics import MAX_CRITERIA, PASS_MARK
from streamrl.tutoring.cases import Case


def refusal(case: Case, proposal: Revision, fits: Callable[[Conversation], bool]) -> str | None:
    if not fits(proposal.messages):
        return "the prompt would pass its token limit"
    if len(proposal.rubric) > MAX_CRITERIA:
        return f"the rubric would pass {MAX_CRITERIA} criteria"
    if not proposal.constraints or (added := proposal.constraints[-1]).revision != proposal.number:
        return None
    demand = words(added.text).removeprefix("also ")
    if demand and f" {demand} " in f" {words(as_text(case.revision.messages))} ":
        return "the prompt already holds this constraint"
    new, earlier = proposal.criteria_of(added), proposal.rubric[: len(proposal.rubric) - added.criteria]
    retired = {words(part) for text in case.retired for part in (text, *text.split("\n"))}
    if retired.intersection(map(words, [added.text] if demand else [each.criterion for each in new])):
        return "this constraint was retired"
    if not demand and {words(each.criterion) for each in new} & {words(each.criterion) for each in earlier}:
        return "the rubric already holds this criterion"
    checks = [each.check for each in earlier if each.check]
    if any(each.check and not compatible(each.check, checks) for each in new):
        return "the check repeats or contradicts one that the prompt has"
    return None


def retirement(case: Case, after: int) -> Revision | None:
    """Retires the newest constraint that no answer met on any of the last `after` visits."""
    for constraint in reversed(case.revision.constraints):
        criteria = [each.criterion for each in case.revision.criteria_of(constraint) if each.weight]
        visits = [
            [[row.get(criterion) for criterion in criteria] for row in visit.scores]
            for visit in case.visits[:after]
            if visit.revision >= constraint.revision
        ]
        # Only a score counts against a constraint: a failed judgment or an empty group never does.
        unmet = [
            rows and all(any(score is not None and score <= PASS_MARK for score in row) for row in rows)
            for rows in visits
        ]
        if after and len(unmet) == after and all(unmet):
            return case.revision.retire(constraint, f"no rollout met it on {after} visits running")
    return None
