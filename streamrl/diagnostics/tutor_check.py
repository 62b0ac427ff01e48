"""Having the tutor examine a sample, for `streamrl tutor check`. What it proposes is shown, and goes nowhere."""

import random
from collections.abc import Sequence

import msgspec

from streamrl.concurrency import all_of
from streamrl.config import TutorConfig
from streamrl.diagnostics.bench import Bench
from streamrl.diagnostics.pairs import Pair, pairs_by_label, pairs_by_reward
from streamrl.diagnostics.samples import Sample
from streamrl.grading import Grader
from streamrl.prompts import Revision
from streamrl.seeds import derive_seed
from streamrl.tutoring import Case, Examination
from streamrl.tutoring.triggers import WITHOUT_ROLLOUTS
from streamrl.tutoring.tutor import Tutor


class Trial(msgspec.Struct, frozen=True):
    pair: Pair | None
    """None where the prompt was examined as a run would do it."""
    examination: Examination


class Examined(msgspec.Struct, frozen=True):
    sample: Sample
    trials: list[Trial]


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
    tutor, grader = Tutor(config, bench.templates, bench.engines), Grader(config.judge, bench.templates, bench.engines)
    # Each prompt may borrow from the next, so all answers come first.
    prepare = bench.with_rubric if config.tutor.trigger in WITHOUT_ROLLOUTS else bench.complete
    samples = await bench.each("Preparing", samples, prepare, config.policy.jobs)
    position = {sample.id: index for index, sample in enumerate(samples)}
    labels = {label for sample in samples for label in sample.labels}

    async def examine(sample: Sample) -> Examined:
        index, own = position[sample.id], len(sample.answers)
        lender = samples[(index + 1) % len(samples)]
        borrowed = lender.answers[:2] if asks_about_mastery(config.tutor) and lender is not sample else ()
        rewards: list[float | None] = []
        if _needs_judge(config.tutor, bool(labels)):
            answers, truncated = sample.answers + borrowed, sample.truncated + lender.truncated[: len(borrowed)]
            seed = bench.seed("grade", sample)
            rewards = (await grader.grade(sample.messages, sample.rubric, answers, seed, truncated)).rewards

        pairs: Sequence[Pair | None]
        if not asks_about_mastery(config.tutor):
            pairs = [None]
        elif labels:
            pairs = pairs_by_label(sample.answers, sample.labels, max(labels), min(labels))
        else:
            pairs = [None, *pairs_by_reward(sample.answers, borrowed, rewards)]

        async def trial(pair: Pair | None) -> Trial:
            revision, seed = Revision(sample.id, 0, sample.messages, sample.rubric), bench.seed("examine", sample)
            if pair:
                # Each order in turn, so that a taste for one side does not pass for judgment.
                case = Case(revision, pair.answers[:: -1 if index % 2 else 1], seed=derive_seed(seed, pair.kind))
            else:
                draw = random.Random(seed).random()
                case = Case(revision, sample.answers, rewards[:own], rewards[:own], seed=seed, draw=draw)
            return Trial(pair, await tutor.examine(case))

        return Examined(sample, await all_of(*map(trial, pairs)))

    return await bench.each("Examining", samples, examine, config.tutor.jobs)
