"""Engines that follow a script."""

import asyncio
import inspect
import json
import random
from contextlib import nullcontext

from streamrl.engines.base import Regex
from streamrl.messages import Rollout
from streamrl.rewards.verifier import verifier_reply

NO = json.dumps({"analysis": "B is wrong.", "decision": {"a": "good", "b": "flawed", "better": "a", "mastered": "no"}})
RUBRIC = json.dumps({"criteria": [{"criterion": "Does the response help?", "weight": 80}]})


def decided(**fields):
    agreed = {"a": "good", "b": "good", "better": "neither", "mastered": "yes", "incomplete": "yes"}
    return json.dumps({"analysis": "Both are strong.", "decision": agreed | fields})


def yes(constraint, weight=25):
    criteria = [{"criterion": f"Does the response obey '{constraint}'?", "weight": weight}]
    return decided(constraint=constraint, criteria=criteria)


def plausible_reply(question):
    """A random score or verdict, an answer, a rubric, or whichever edit is asked for."""
    if not question.form:
        return f"Answer {question.seed}."
    if isinstance(question.form, Regex):
        return f"Fair.\nScore: {question.seed % 101}"
    fields = question.form.schema["properties"]
    if "1" in fields:
        return verifier_reply([("Fair.", bool(question.seed >> int(number) & 1)) for number in fields])
    if "criteria" in fields:
        return RUBRIC
    wanted = fields["decision"].get("anyOf", [fields["decision"]])[-1]["properties"]
    if "constraint" in wanted:
        return yes(f"Also, say {question.seed}.")
    check = {"id": "keywords:existence", "args": {"keywords": [str(question.seed)]}}
    return decided(prompt=f"Say {question.seed}.", check=check, weight=50, **json.loads(RUBRIC))


class ScriptedAdvisor:
    def __init__(self, reply=plausible_reply):
        self.reply, self.questions = reply, []

    async def answer(self, question):
        self.questions.append(question)
        reply = self.reply(question)
        return await reply if inspect.isawaitable(reply) else reply

    def sharing(self, leads):
        return nullcontext()

    async def choose(self, conversations, choices):
        picks = [random.Random(messages[0].content).choice(choices) for messages in conversations]
        return [[float(choice == pick) for choice in choices] for pick in picks]


class ScriptedSampler:
    """Random letters. `before` may sleep or raise."""

    def __init__(self, before=None):
        self.before, self.version, self.requests = before, 0, []

    async def sample(self, prompt_ids, sampling, seeds):
        version = self.version
        self.requests.append((prompt_ids, sampling, list(seeds)))
        await (self.before(prompt_ids) if self.before else asyncio.sleep(0))
        return [Rollout(random.Random(seed).choices(range(64, 90), k=5), [-5.0] * 5, version, False) for seed in seeds]

    def versions(self):
        return {"scripted": self.version}

    async def follow(self, version, folder):
        self.version = max(self.version, version)


class ScriptedEngines:
    def __init__(self, sampler=None, advisor=None):
        self.policy, self.frozen = sampler or ScriptedSampler(), advisor or ScriptedAdvisor()

    async def sampler(self, *_):
        return self.policy

    async def advisor(self, _):
        return self.frozen

    async def aclose(self):
        pass
