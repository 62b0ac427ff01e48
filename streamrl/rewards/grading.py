"""A run's reward: the verdicts on a rubric, in the shape that the config names, less what the guards take away."""

import asyncio
from collections.abc import Mapping, Sequence
from itertools import zip_longest

from streamrl.config import JudgeConfig
from streamrl.engines.pool import Engines
from streamrl.plugins import is_function, load_function
from streamrl.prompts import Conversation
from streamrl.rewards import guards
from streamrl.rewards.judges import grade, make_judge
from streamrl.rewards.rubrics import Grades, Rubric, Source, Verdict, is_judged, reward
from streamrl.templating import PromptTemplate


class Grader:
    def __init__(self, config: JudgeConfig, templates: Mapping[str, PromptTemplate], engines: Engines) -> None:
        self._config, self._templates, self._engines = config, templates, engines
        self._own_reward = load_function(config.reward) if is_function(config.reward) else None

    async def grade(
        self, messages: Conversation, rubric: Rubric, answers: Sequence[str], seed: int, truncated: Sequence[bool] = ()
    ) -> Grades:
        """`truncated` says which answers hit their token limit."""
        config, own, judge = self._config, len(rubric), None
        if any(answers) and is_judged(rubric):
            judge = make_judge(await self._engines.advisor(config), config, self._templates)
        graded = rubric + (guards.for_the_judge(messages, rubric) if config.guards else ())
        verdicts = await grade(judge, messages, graded, answers, seed)
        sources = [Source.CHECK if each.check else Source.JUDGE for each in graded]
        if config.guards:
            graded += guards.BY_CODE
            sources += [Source.CHECK] * len(guards.BY_CODE)
            for row, answer, cut in zip_longest(verdicts, answers, truncated):
                row += guards.by_code(messages, rubric, answer, bool(cut))
        rewards = []
        for answer, row in zip(answers, verdicts, strict=True):
            kept = guards.share_kept(graded[own:], row[own:], config.reward)
            earned = None if kept is None else await self._earned(messages, rubric, answer, row[:own])
            rewards.append(None if earned is None or kept is None else earned * kept)
        return Grades(graded, verdicts, rewards, sources)

    async def _earned(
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
