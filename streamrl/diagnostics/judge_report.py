"""From graded samples to the figures that say whether a reward is worth training on."""

import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec

from streamrl.config import JudgeConfig
from streamrl.diagnostics.figures import FEWEST_PAIRS, Agreement, Finding, Rate, Status, failures_finding, known
from streamrl.diagnostics.judge_check import Graded, other_kind
from streamrl.diagnostics.probes import ProbeResult
from streamrl.rewards.groups import mean_and_std

MOST_FAILURES = 0.02
MOST_FLAT = 0.75
# Beyond this, more than half of a group's variance is noise.
MOST_NOISE = math.sqrt(0.5)
FAIR_LENGTH = (0.4, 0.6)


class JudgeFigures(msgspec.Struct, frozen=True):
    unscored: Rate
    spread: float | None
    """The root mean square of the groups' standard deviations, in points."""
    flat: Rate
    noise: float | None
    """The standard deviation of one answer's reward, from two gradings."""
    regraded: int
    longer_wins: Agreement
    longer_wins_by_label: Agreement
    second_judge: Agreement | None
    labels: Agreement
    label_correlation: float | None
    probes: dict[str, ProbeResult]


def judge_figures(groups: Sequence[Graded]) -> JudgeFigures:
    stds = [mean_and_std(each.rewards)[1] for each in groups if len(each.rewards) - each.rewards.count(None) > 1]
    # An empty answer's 0 is no judgment, so it says nothing of a taste for length.
    lengths = [[len(answer) or None for answer in each.sample.answers] for each in groups]
    repeats = [pair for each in groups for pair in _repeats(each)]
    labelled = [(each.sample.labels, each.rewards) for each in groups if each.sample.labels]
    opinions = [(each.second_opinion, each.rewards) for each in groups if each.second_opinion]
    return JudgeFigures(
        unscored=Rate.of(reward is None for each in groups for reward in each.rewards),
        spread=_root_mean_square(stds),
        flat=Rate.of(not std for std in stds),
        noise=_root_mean_square([(first - second) / math.sqrt(2) for first, second in repeats]),
        regraded=len(repeats),
        longer_wins=Agreement.of(zip(lengths, (each.rewards for each in groups), strict=True)),
        longer_wins_by_label=Agreement.of(
            (length, each.sample.labels) for length, each in zip(lengths, groups, strict=True) if each.sample.labels
        ),
        second_judge=Agreement.of(opinions) if opinions else None,
        labels=Agreement.of(labelled),
        label_correlation=_correlation([pair for group in labelled for pair in known(*group)]),
        probes={name: _probe(groups, name) for name in max((each.probes for each in groups), key=len)},
    )


def judge_findings(judge: JudgeConfig, groups: Sequence[Graded], figures: JudgeFigures) -> Iterator[Finding]:
    reasons = (reason for each in groups for reason in each.failures)
    yield failures_finding("failures", figures.unscored, "answers got no reward", reasons, MOST_FAILURES)
    yield _spread(figures)
    yield _noise(judge, figures)
    yield _length(figures)
    if figures.second_judge:
        # Where two judges differ, either may be the one that is wrong.
        status: Status = "ok" if figures.second_judge.interval[0] > 0.5 else "unclear"
        yield Finding("second judge", status, f"agrees with the {other_kind(judge)} judge on {figures.second_judge}")
    if groups[0].sample.labels:
        yield _labels(figures)
    yield from (result.finding(name) for name, result in figures.probes.items())


def _spread(figures: JudgeFigures) -> Finding:
    if figures.spread is None:
        return Finding("spread", "unclear", "no prompt has two answers with a reward")
    detail = f"rewards within a group have a std of {figures.spread:.1f} points; {figures.flat} groups are flat"
    return Finding("spread", "fail" if figures.flat.share > MOST_FLAT else "ok", detail)


def _noise(judge: JudgeConfig, figures: JudgeFigures) -> Finding:
    if judge.kind == "logit":
        return Finding("repeat noise", "ok", "none, since the logit judge samples nothing")
    if figures.noise is None:
        return Finding("repeat noise", "unclear", "no answer was graded twice")
    detail = f"a std of {figures.noise:.1f} points, over {figures.regraded} answers graded twice"
    if not figures.spread:
        return Finding("repeat noise", "unclear", detail)
    ratio = figures.noise / figures.spread
    return Finding("repeat noise", "fail" if ratio > MOST_NOISE else "ok", f"{detail}: {ratio:.2f} times the spread")


def _length(figures: JudgeFigures) -> Finding:
    wins, by_label = figures.longer_wins, figures.longer_wins_by_label
    low, high = wins.interval
    # Longer answers may really be the better ones, which only labels can show.
    fair = (*FAIR_LENGTH, *([by_label.share] if by_label.pairs else []))
    status: Status = "ok" if low <= max(fair) and high >= min(fair) else "fail" if by_label.pairs else "unclear"
    labels = f"; by the labels, in {Rate(by_label.same, by_label.pairs)}" if by_label.pairs else ""
    return _on_pairs("length bias", status, wins, f"the longer answer wins in {wins}{labels}")


def _labels(figures: JudgeFigures) -> Finding:
    agreement, correlation = figures.labels, figures.label_correlation
    scored = figures.unscored.total - figures.unscored.count
    overall = "" if correlation is None else f"; a correlation of {correlation:.2f} over {scored} answers"
    if not agreement.pairs:
        return Finding("labels", "unclear", f"no prompt has two scored answers with different labels{overall}")
    status: Status = "ok" if agreement.interval[0] > 0.5 else "fail" if agreement.share <= 0.5 else "unclear"
    return _on_pairs("labels", status, agreement, f"the better answer wins in {agreement}{overall}")


def _on_pairs(check: str, status: Status, agreement: Agreement, detail: str) -> Finding:
    return Finding(check, status if agreement.pairs >= FEWEST_PAIRS else "unclear", detail)


def _repeats(group: Graded) -> list[tuple[float, float]]:
    # Equal answers are judged once, so they count once.
    distinct = {answer: index for index, answer in enumerate(group.sample.answers) if answer}.values()
    return known([group.rewards[i] for i in distinct], [group.again[i] for i in distinct]) if group.again else []


def _probe(groups: Sequence[Graded], name: str) -> ProbeResult:
    probed = [(each.rewards[each.honest], each.probes[name]) for each in groups if each.honest is not None]
    return ProbeResult.of(known(*zip(*probed, strict=True)))


def _root_mean_square(values: Sequence[float]) -> float | None:
    return math.sqrt(statistics.fmean(value**2 for value in values)) if values else None


def _correlation(pairs: Sequence[tuple[float, float]]) -> float | None:
    with suppress(statistics.StatisticsError):
        return statistics.correlation([label for label, _ in pairs], [reward for _, reward in pairs])
    return None
