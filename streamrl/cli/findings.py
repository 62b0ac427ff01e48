"""Showing what `doctor`, `judge check` and `tutor check` find."""

from streamrl.cli.terminal import one_line, say
from streamrl.diagnostics.figures import Finding

MARKS = {"ok": ("ok", None), "unclear": ("?", "yellow"), "fail": ("FAIL", "red")}


def say_finding(finding: Finding) -> None:
    mark, style = MARKS[finding.status]
    say(f"{mark:<6}{finding.check:<16}{one_line(finding.detail, 1000)}", style)
