"""How the tutor model says whether a pair calls for an edit."""

from dataclasses import dataclass
from typing import Any

from streamrl.rewards.writing import Schema, object_schema
from streamrl.templating import PromptTemplate

Findings = dict[str, str]


@dataclass(frozen=True)
class PairVerdict:
    findings: dict[str, tuple[str, ...]]
    """The values that each field of the decision may take. An edit needs the first of every one."""

    def schema(self, edit_fields: dict[str, Schema]) -> Schema:
        """One branch for each finding that can be the first to rule an edit out, and then the one with the edit."""
        fields = list(self.findings.items())
        firsts = [(name, values[:1]) for name, values in fields]
        branches = [
            object_schema(**_choices([*firsts[:index], (name, values[1:]), *fields[index + 1 :]]))
            for index, (name, values) in enumerate(fields)
        ]
        return {"anyOf": [*branches, object_schema(**_choices(firsts), **edit_fields)]}

    def read(self, decision: dict[str, Any]) -> Findings:
        found = {name: str(decision.get(name)).lower() for name in self.findings}
        for name, values in self.findings.items():
            if found[name] not in values:
                raise ValueError(f"{name} must be {' or '.join(values)}")
        return found

    def calls_for_edit(self, found: Findings) -> bool:
        return all(found[name] == values[0] for name, values in self.findings.items())


# Asked outright whether a prompt is mastered, a model says no even where it has found no fault. So it only reports
# its findings, and the verdict is drawn from them.
BY_FINDINGS = PairVerdict({"a": ("good", "flawed"), "b": ("good", "flawed"), "better": ("neither", "a", "b")})


def both_good(found: Findings) -> bool:
    return found.get("a") == found.get("b") == "good"


def verdict_for(template: PromptTemplate, edit: str) -> PairVerdict:
    """A template that does not ask for the field "better" gets one yes or no."""
    if '"better"' in template.source:
        return BY_FINDINGS
    return PairVerdict({"incomplete" if edit == "rubric" else "mastered": ("yes", "no")})


def _choices(fields: list[tuple[str, tuple[str, ...]]]) -> dict[str, Schema]:
    return {name: {"type": "string", "enum": list(values)} for name, values in fields}
