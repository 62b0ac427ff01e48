"""Precision, recall and F1: of written rubrics against references, and of verdicts against labels."""

from collections.abc import Sequence

import msgspec


class Figures(msgspec.Struct, frozen=True):
    """None where there is nothing to divide by."""

    precision: float | None
    recall: float | None
    f1: float | None

    @classmethod
    def of(cls, right: int, given: int, wanted: int) -> "Figures":
        return cls(_ratio(right, given), _ratio(right, wanted), _ratio(2 * right, given + wanted))


def count_matches(alike: Sequence[Sequence[bool]]) -> int:
    """The most pairs of a row and a column that are alike, with each row and each column in one pair at most."""
    row_of: dict[int, int] = {}

    def place(row: int, tried: set[int]) -> bool:
        for column, is_alike in enumerate(alike[row]):
            if is_alike and column not in tried:
                tried.add(column)
                if column not in row_of or place(row_of[column], tried):
                    row_of[column] = row
                    return True
        return False

    return sum(place(row, set()) for row in range(len(alike)))


def verdict_figures(pairs: Sequence[tuple[bool, bool]]) -> dict[str, float | None]:
    """From (verdict, label) pairs. F1 for one class flatters a verifier that always says it, so both are given."""
    met, unmet = (
        Figures.of(
            pairs.count((side, side)),
            sum(verdict is side for verdict, _ in pairs),
            sum(label is side for _, label in pairs),
        ).f1
        for side in (True, False)
    )
    macro = None if met is None or unmet is None else (met + unmet) / 2
    accuracy = _ratio(sum(verdict is label for verdict, label in pairs), len(pairs))
    return {"f1_met": met, "f1_not_met": unmet, "macro_f1": macro, "accuracy": accuracy}


def _ratio(part: int, whole: int) -> float | None:
    return part / whole if whole else None
