"""Having the tutor examine a sample, for `streamrl tutor check`. What it proposes is shown, and goes nowhere."""

import random
from collections.abc import Sequence
from functools import partial
from statistics import fmean

import msgspec
from msgspec.structs import replace

from streamrl.concurrency import all_of
from streamrl.config import TutorConfig
from streamrl.diagnostics.bench import Bench
from streamrl.diagnostics.pairs import Pair, pairs_by_label, pairs_by_reward
from streamrl.diagnostics.samples import Sample
from streamrl.messages import Route
from streamrl.prompts import Revision
from streamrl.rewards.grading import Grader
from streamrl.rewards.rubrics import reward
from streamrl.seeds import derive_seed
from streamrl.tutoring import Case, Examination
from streamrl.tutoring.triggers import WITHOUT_ROLLOUTS, examination_route


class Trial(msgspec.Struct, frozen=True):
    pair: Pair | None
    """None where the prompt was examined as a run would do it."""
    examination: Examination


class Examined(msgspec.Struct, frozen=True):
    sample: Sample
    trials: list[Trial]


class _Scores(msgspec.Struct, frozen=True):
    borrowed: Sequence[str] = ()
    rewards: Sequence[float | None] = ()
    base_rewards: Sequence[float | None] = ()
    """Weighted, and without the guards, which nearly any answer meets. Those of `borrowed` follow the prompt's own."""


def asks_about_mastery(config: TutorConfig) -> bool:
    return config.trigger == "pairwise" and config.edit != "rubric"


def roles_needed(config: TutorConfig, labelled: bool) -> set[str]:
    needed = {
        "tutor": True,
        "policy": not labelled and config.trigger not in WITHOUT_ROLLOUTS,
        "judge": _needs_judge(config, labelled),
        # After any other edit, the rubric may have to be written again.
        "writer": config.edit not in ("append", "append_checked", "reset", "rubric"),
    }
    return {role for role, is_needed in needed.items() if is_needed}


def _needs_judge(config: TutorConfig, labelled: bool) -> bool:
    reads_rewards = config.trigger not in (*WITHOUT_ROLLOUTS, "pairwise")
    return reads_rewards or (asks_about_mastery(config) and not labelled)


async def examine_samples(bench: Bench, samples: Sequence[Sample]) -> list[Examined]:
    config = bench.config
    rollouts = config.tutor.rollouts if examination_route(config.tutor) is Route.JUDGED else None
    complete = partial(bench.complete, rollouts=rollouts)
    # Each prompt may borrow from the next, so all answers come first.
    prepare = bench.with_rubric if config.tutor.trigger in WITHOUT_ROLLOUTS else complete
    samples = await bench.each("Preparing", samples, prepare, config.policy.jobs)
    position = {sample.id: index for index, sample in enumerate(samples)}
    labels = {label for sample in samples for label in sample.labels}
    # The `gap` trigger holds each group against all, so all rewards come next.
    scores = await _score_all(bench, samples) if _needs_judge(config.tutor, bool(labels)) else {}
    scored = ([each for each in score.rewards if each is not None] for score in scores.values())
    typical_gap = fmean([max(rewards) - min(rewards) for rewards in scored if rewards] or [0.0])

    async def examine(sample: Sample) -> Examined:
        own, score = len(sample.answers), scores.get(sample.id, _Scores())
        pairs: Sequence[Pair | None]
        if not asks_about_mastery(config.tutor):
            pairs = [None]
        elif labels:
            pairs = pairs_by_label(sample.answers, sample.labels, max(labels), min(labels))
        else:
            pairs = [None, *pairs_by_reward(sample.answers, score.borrowed, score.base_rewards)]

        async def trial(pair: Pair | None) -> Trial:
            revision, seed = Revision(sample.id, 0, sample.messages, sample.rubric), bench.seed("examine", sample)
            if pair:
                # Each order in turn, so that a taste for one side does not pass for judgment.
                answers = pair.answers[:: -1 if position[sample.id] % 2 else 1]
                case = Case(revision, answers, seed=derive_seed(seed, pair.kind))
            else:
                draw = random.Random(seed).random()
                case = Case(revision, sample.answers, score.rewards, score.base_rewards[:own], seed, draw, typical_gap)
            cut = {answer for answer, truncated in zip(sample.answers, sample.truncated, strict=True) if truncated}
            case = replace(case, truncated=[answer in cut for answer in case.answers])
            return Trial(pair, await bench.tutor.examine(case))

        return Examined(sample, await all_of(*map(trial, pairs)))

    return await bench.each("Examining", samples, examine, config.tutor.jobs)


async def _score_all(bench: Bench, samples: Sequence[Sample]) -> dict[str, _Scores]:
    config = bench.config
    grader = Grader(config.judge, bench.templates, bench.engines)
    lenders = {sample.id: lender for sample, lender in zip(samples, [*samples[1:], samples[0]], strict=True)}

    async def score(sample: Sample) -> tuple[str, _Scores]:
        lender, rubric = lenders[sample.id], sample.rubric
        borrowed = lender.answers[:2] if asks_about_mastery(config.tutor) and lender is not sample else ()
        answers, truncated = sample.answers + borrowed, sample.truncated + lender.truncated[: len(borrowed)]
        grades = await grader.grade(sample.messages, rubric, answers, bench.seed("grade", sample), truncated)
        base_rewards = [reward(rubric, verdicts[: len(rubric)]) for verdicts in grades.verdicts]
        return sample.id, _Scores(borrowed, grades.rewards[: len(sample.answers)], base_rewards)

    return dict(await bench.each("Grading", samples, score, config.judge.jobs))
