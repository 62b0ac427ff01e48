"""A run's reward: the judge's verdicts on a rubric and its guards, in the shape that the config names."""

import asyncio
from collections.abc import Mapping, Sequence
from itertools import zip_longest

from streamrl.config import JudgeConfig
from streamrl.engines.pool import Engines
from streamrl.judges import grade, make_judge
from streamrl.plugins import is_function, load_function
from streamrl.prompts import Conversation
from streamrl.rubrics import NO_ARTEFACTS, NOT_CUT_OFF, Criterion, Grades, Rubric, Verdict, reward
from streamrl.templating import PromptTemplate


class Grader:
    def __init__(self, config: JudgeConfig, templates: Mapping[str, PromptTemplate], engines: Engines) -> None:
        self._config, self._templates, self._engines = config, templates, engines
        self._own_reward = load_function(config.reward) if is_function(config.reward) else None

    async def grade(
        self, messages: Conversation, rubric: Rubric, answers: Sequence[str], seed: int, truncated: Sequence[bool] = ()
    ) -> Grades:
        """`truncated` says which answers hit their token limit."""
        config, heaviest = self._config, max(criterion.weight for criterion in rubric)
        if config.guards:
            rubric += (Criterion(NO_ARTEFACTS, heaviest),)
        judge = None
        # Without guards, a rubric of nothing but checks never loads the model.
        if any(answers) and any(criterion.check is None for criterion in rubric):
            judge = make_judge(await self._engines.advisor(config), config, self._templates)
        verdicts = await grade(judge, messages, rubric, answers, seed)
        if config.guards:
            # The sampler knows this exactly, so no model is asked.
            rubric += (Criterion(NOT_CUT_OFF, heaviest),)
            for row, answer, cut in zip_longest(verdicts, answers, truncated):
                row.append(Verdict(100.0 if answer and not cut else 0.0))
        rewards = [await self._reward(messages, rubric, *each) for each in zip(answers, verdicts, strict=True)]
        return Grades(rubric, verdicts, rewards)

    async def _reward(
        self, messages: Conversation, rubric: Rubric, answer: str, verdicts: list[Verdict]
    ) -> float | None:
        name = self._config.reward
        if not self._own_reward:
            return reward(rubric, verdicts, name)
        if (weighted := reward(rubric, verdicts)) is None or not answer:
            return weighted
        scores = {each.criterion: verdict.score for each, verdict in zip(rubric, verdicts, strict=True) if each.weight}
        value = float(await asyncio.to_thread(self._own_reward, messages, answer, scores))
        if not 0 <= value <= 100:
            raise ValueError(f"{name} returned {value}, and a reward is from 0 to 100")
        return value
