"""The two tasks. Seed prompts have one constraint, and held-out prompts more."""

import random
from collections.abc import Callable
from dataclasses import dataclass

from streamrl.checks import Check, compatible
from streamrl.prompts import Revision, Turn
from streamrl.rewards.rubrics import Criterion

WORDS = "bird cow dog elk fox goat hen lion mole newt pig yak".split()  # noqa: SIM905
LONGEST_ANSWER = 8
TOPICS = "sleep,cooking,saving money,running,gardening,travel,studying,cleaning".split(",")  # noqa: SIM905
UNSEEN_TOPICS = "writing,cycling,camping,painting,driving,shopping,swimming,reading".split(",")  # noqa: SIM905
KEYWORDS = "always,daily,simple,time,plan,start,small,help".split(",")  # noqa: SIM905


@dataclass(frozen=True)
class Task:
    draw: Callable[[random.Random], Criterion]
    openings: list[str]
    heldout_openings: list[str]
    heldout_constraints: int
    most_constraints: int
    budget: int
    """Rollouts in a run, the tutor's included."""
    points: int
    """The held-out score is taken after each of this many equal parts of the budget."""
    settings: dict

    def another(self, rubric, draw):
        """A constraint that goes with the rubric's, or None once it is full."""
        while len(rubric) < self.most_constraints:
            new = self.draw(draw)
            if compatible(new.check, [each.check for each in rubric]):
                return new
        return None

    def prompt(self, opening, constraints, draw):
        revision = Revision("", 0, (Turn("user", opening),), ())
        for _ in range(constraints):
            new = self.another(revision.rubric, draw)
            revision = revision.append(new.criterion, [new])
        return revision

    def seeds(self, constraints=1):
        draw, distinct = random.Random("seeds"), {}
        while len(distinct) < len(self.openings):
            prompt = self.prompt(self.openings[len(distinct)], constraints, draw)
            distinct[prompt.messages] = prompt
        return list(distinct.values())

    def heldout(self):
        draw = random.Random("held out")
        return [self.prompt(opening, self.heldout_constraints, draw) for opening in self.heldout_openings]


def _about_animals(draw):
    word = draw.choice(WORDS)
    verb, check = draw.choice(
        [
            ("say", Check("keywords:existence", {"keywords": [word]})),
            ("avoid", Check("keywords:forbidden_words", {"forbidden_words": [word]})),
            ("end", Check("startend:end_checker", {"end_phrase": word})),
        ]
    )
    return Criterion(f"{verb} {word}", 100, check)


def _in_english(draw):
    check = draw.choice(
        [
            Check("keywords:existence", {"keywords": [draw.choice(KEYWORDS)]}),
            Check("keywords:existence", {"keywords": [draw.choice(KEYWORDS)]}),
            Check("keywords:forbidden_words", {"forbidden_words": [draw.choice(["the", "your", "and", "to"])]}),
            Check("length_constraints:number_words", {"relation": "less than", "num_words": draw.randint(10, 16)}),
            Check("punctuation:no_comma"),
        ]
    )
    return Criterion(check.rule().demand(), 100, check)


COMMON = {"sampling.temperature": 1.0, "sampling.top_p": 1.0, "train.warmup_steps": 1}
TASKS = {
    "tiny": Task(
        _about_animals,
        openings=["write"] * 32,
        heldout_openings=["write"] * 200,
        heldout_constraints=4,
        most_constraints=6,
        budget=5120,
        points=4,
        settings=COMMON
        | {"sampling.group_size": 8, "sampling.max_tokens": LONGEST_ANSWER + 1, "sampling.top_k": 0}
        | {"train.batch_prompts": 8, "train.minibatch_prompts": 2, "train.learning_rate": 1e-4},
    ),
    "small": Task(
        _in_english,
        openings=[f"Give one tip on {topic}." for topic in TOPICS],
        heldout_openings=[f"Give one tip on {topic}." for topic in UNSEEN_TOPICS * 3],
        heldout_constraints=3,
        most_constraints=4,
        budget=576,
        points=2,
        settings=COMMON
        | {"policy.model": "HuggingFaceTB/SmolLM2-135M-Instruct"}
        | {"sampling.group_size": 6, "sampling.max_tokens": 20, "sampling.top_k": 20}
        | {"train.batch_prompts": 4, "train.minibatch_prompts": 1, "train.learning_rate": 1e-5},
    ),
}
