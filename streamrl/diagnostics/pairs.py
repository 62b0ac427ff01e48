"""Making the three kinds of pair on which a tutor is tried. Only the first deserves a yes."""

from collections.abc import Sequence
from itertools import combinations
from typing import Literal, get_args

import msgspec

from streamrl.diagnostics.figures import Values

Kind = Literal["equally strong", "unequal", "equally bad"]
KINDS: tuple[Kind, ...] = get_args(Kind)

# In reward points. Nothing between the two is used, so that a judge's noise cannot move an answer across.
STRONG, WEAK = 80.0, 40.0
ALIKE = 10.0


class Pair(msgspec.Struct, frozen=True):
    kind: Kind
    made_of: str
    answers: tuple[str, str]


def pairs_by_label(answers: Sequence[str], labels: Sequence[float], top: float, bottom: float) -> list[Pair]:
    """`top` and `bottom` are the sample's extreme labels. Where only one answer has such a label, it is used twice."""
    ranked = _ranked(answers, labels)

    def level(kind: Kind, label: float) -> list[Pair]:
        match [answer for answer, value in ranked if value == label]:
            case [first, second, *_]:
                return [Pair(kind, "two answers with one label", (first, second))]
            case [only]:
                return [Pair(kind, "one answer twice", (only, only))]
        return []

    differ = ranked and ranked[0][1] > ranked[-1][1]
    unequal = [Pair("unequal", "answers with different labels", (ranked[0][0], ranked[-1][0]))] if differ else []
    return [*level("equally strong", top), *unequal, *level("equally bad", bottom)] if top > bottom else []


def pairs_by_reward(own: Sequence[str], borrowed: Sequence[str], rewards: Values) -> list[Pair]:
    """`rewards` are for `own`, then for `borrowed`: another prompt's answers, for a policy that is seldom weak."""
    ranked = _ranked([*own, *borrowed], rewards)
    strong = [each for each in ranked if each[0] in own and each[1] >= STRONG]
    weak = sorted((each for each in reversed(ranked) if each[1] <= WEAK), key=lambda each: each[0] not in own)
    found: dict[Kind, list[tuple[str, float]]] = {
        "equally strong": _alike(strong),
        "unequal": strong[:1] + weak[:1],
        "equally bad": _alike(weak),
    }
    pairs = []
    for kind, chosen in found.items():
        if len(chosen) == 2:
            (first, _), (second, _) = chosen
            made_of = "the policy's answers" if first in own and second in own else "answers to another prompt"
            pairs.append(Pair(kind, made_of, (first, second)))
    return pairs


def _ranked(answers: Sequence[str], values: Values) -> list[tuple[str, float]]:
    """Distinct answers, best first. A pair with an empty answer is declined without a call, and would prove nothing."""
    scored = {answer: value for answer, value in zip(answers, values, strict=True) if answer and value is not None}
    return sorted(scored.items(), key=lambda each: -each[1])


def _alike(scored: list[tuple[str, float]]) -> list[tuple[str, float]]:
    return next(([one, other] for one, other in combinations(scored, 2) if abs(one[1] - other[1]) <= ALIKE), [])
