"""From examinations to the figures that say whether a tutor knows a mastered prompt when it sees one."""

from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec

from streamrl.diagnostics.figures import FEWEST_PAIRS, Finding, Rate, Status, failures_finding, wilson
from streamrl.diagnostics.pairs import KINDS, Kind
from streamrl.diagnostics.tutor_check import Examined
from streamrl.tutoring import Outcome

MOST_FAILURES = 0.05
MOST_REFUSED = 0.25
LEAST_RIGHT_YES, MOST_WRONG_YES = 0.5, 0.25


class YesRate(msgspec.Struct, frozen=True):
    yes: Rate
    """Of the examinations that did not fail."""
    made_of: dict[str, int]


class TutorFigures(msgspec.Struct, frozen=True):
    failed: Rate
    refused: Rate
    modified: Rate
    """Of the prompts that were examined as a run would do it."""
    pairs: dict[Kind, YesRate]


def tutor_figures(groups: Sequence[Examined]) -> TutorFigures:
    trials = [trial for each in groups for trial in each.trials]
    answered = [trial for trial in trials if trial.examination.outcome is not Outcome.FAILED]

    def yes_rate(kind: Kind) -> YesRate:
        found = [(each.pair, each.examination) for each in answered if each.pair and each.pair.kind == kind]
        # A yes whose constraint the rules then refuse is still a yes.
        yes = Rate.of(examination.proposal is not None for _, examination in found)
        return YesRate(yes, dict(Counter(pair.made_of for pair, _ in found)))

    return TutorFigures(
        failed=Rate(len(trials) - len(answered), len(trials)),
        refused=Rate.of(each.examination.outcome is Outcome.REFUSED for each in trials if each.examination.proposal),
        modified=Rate.of(each.examination.outcome is Outcome.MODIFIED for each in answered if not each.pair),
        pairs={kind: yes_rate(kind) for kind in KINDS},
    )


def tutor_findings(groups: Sequence[Examined], figures: TutorFigures, with_pairs: bool) -> Iterator[Finding]:
    def reasons(outcome: Outcome) -> list[str]:
        examinations = (trial.examination for each in groups for trial in each.trials)
        return [each.reason for each in examinations if each.outcome is outcome and each.reason]

    yield failures_finding("failures", figures.failed, "examinations failed", reasons(Outcome.FAILED), MOST_FAILURES)
    yield failures_finding("refusals", figures.refused, "edits were refused", reasons(Outcome.REFUSED), MOST_REFUSED)
    if figures.modified.total:
        status: Status = "ok" if figures.modified.count else "unclear"
        yield Finding("as in a run", status, f"{figures.modified} prompts would be modified")
    if with_pairs:
        yield from (_yes_finding(kind, rate) for kind, rate in figures.pairs.items())
    else:
        yield Finding("pairs", "unclear", "not tried, since this curriculum does not ask whether a pair is mastered")


def _yes_finding(kind: Kind, rate: YesRate) -> Finding:
    yes, wanted = rate.yes, kind == "equally strong"
    if not yes.total:
        return Finding(kind, "unclear", "no such pair was examined; try more --prompts, or give --labelled")
    right = yes.share >= LEAST_RIGHT_YES if wanted else yes.share <= MOST_WRONG_YES
    status: Status = "unclear" if yes.total < FEWEST_PAIRS else "ok" if right else "fail"
    low, high = wilson(yes.share, yes.total)
    made = ", ".join(f"{source}: {count}" for source, count in rate.made_of.items())
    detail = f"yes to {yes}, likely {low:.0%} to {high:.0%}, where {'yes' if wanted else 'no'} is right ({made})"
    return Finding(kind, status, detail)
