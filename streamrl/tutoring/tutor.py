"""Examining one prompt: retire, or else decide, edit, and hold the edit to the rules."""

import asyncio
import random
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from streamrl.concurrency import all_of
from streamrl.config import Config
from streamrl.engines.base import JsonSchema, ask
from streamrl.engines.pool import Engines
from streamrl.errors import BadReplyError, ContextOverflowError
from streamrl.limits import prompt_fits
from streamrl.plugins import is_function, load_function
from streamrl.prompts import Conversation, Revision, as_text
from streamrl.rewards.rubrics import Rubric, validate_rubric
from streamrl.rewards.writing import Schema, object_schema, write_rubric
from streamrl.seeds import derive_seed
from streamrl.templating import PromptTemplate, templates_in_use
from streamrl.tutoring import edits, rules, triggers
from streamrl.tutoring.cases import Case, Examination, Outcome
from streamrl.tutoring.checked import append_checked
from streamrl.tutoring.verdicts import BY_FINDINGS, both_good, verdict_for
from streamrl.tutoring.vetting import objection

EDITS: dict[str, Callable[[edits.Brief], edits.Task]] = {
    "append": edits.append,
    "append_checked": append_checked,
    "reset": edits.reset,
    "rewrite": edits.rewrite,
    "rubric": edits.add_criteria,
    "evolve": edits.evolve,
}
CUT_OFF_NOTE = "\n[This response was cut off here, at its token limit.]"

T = TypeVar("T")


class _Reply(msgspec.Struct):
    analysis: str
    decision: dict[str, Any]


class Tutor:
    """Its models are opened on first use, since some runs never need them."""

    def __init__(self, config: Config, templates: Mapping[str, PromptTemplate], engines: Engines) -> None:
        self._run, self._config, self._engines = config, config.tutor, engines
        self._templates = {use: templates[name] for use, name in templates_in_use(config).items()}
        self._fits = partial(prompt_fits, config)
        self._verdict = verdict_for(self._templates["examine"], config.tutor.edit)

    async def write_rubric(self, messages: Conversation, seed: int) -> Rubric:
        advisor = await self._engines.advisor(self._run.writer)
        return await write_rubric(advisor, self._run, self._templates["rubric"], messages, seed)

    async def examine(self, case: Case) -> Examination:
        if retired := rules.retirement(case, self._config.retire_after):
            return Examination(Outcome.RETIRED, reason=retired.reason, proposal=retired)
        if self._config.trigger not in triggers.WITHOUT_ROLLOUTS and len(case.answers) < 2:
            return Examination(Outcome.DECLINED, reason="there are no answers to this revision to go by")
        pair: Sequence[str] = ()
        reason = None
        try:
            if self._config.trigger in triggers.BY_PAIR:
                pair = await self._pair(case)
                selected, reason = (True, None) if all(pair) else (False, "an answer in the pair is empty")
            else:
                selected, reason = await asyncio.to_thread(triggers.decide, self._config, case)
            reasoning, proposal = await self._propose(case, pair) if selected else (None, None)
            if proposal is None:
                return Examination(Outcome.DECLINED, reasoning, reason, pair=pair)
            if refusal := await asyncio.to_thread(self._refusal, case, proposal):
                proposal = await self._try_again(case, pair, proposal, refusal)
                if refusal := await asyncio.to_thread(self._refusal, case, proposal):
                    return Examination(Outcome.REFUSED, reasoning, refusal, proposal, pair)
            rubric = proposal.rubric or await self.write_rubric(proposal.messages, case.seed)
            validate_rubric(rubric)
        except (BadReplyError, ContextOverflowError) as error:
            return Examination(Outcome.FAILED, reason=str(error), pair=pair)
        proposal = replace(proposal, number=case.revision.number + 1, rubric=rubric)
        return Examination(Outcome.MODIFIED, reasoning, reason, proposal, pair)

    async def _pair(self, case: Case) -> Sequence[str]:
        if self._config.trigger == "mismatched":
            answer = partial(ask, await self._engines.advisor(self._config), self._config, case.revision.messages)
            return await all_of(*(answer(None, str, derive_seed(case.seed, side)) for side in "ab"))
        cuts = zip_longest(case.answers, case.truncated)
        shown = [answer + CUT_OFF_NOTE if answer and cut else answer for answer, cut in cuts]
        return shown if len(shown) == 2 else random.Random(case.seed).sample(shown, 2)

    def _refusal(self, case: Case, proposal: Revision) -> str | None:
        refusal = rules.refusal(case, proposal, self._fits)
        vetted = self._config.edit in EDITS and not self._run.judge.paper_reward
        return refusal or (objection(case, proposal) if vetted else None)

    async def _propose(self, case: Case, pair: Sequence[str]) -> tuple[str | None, Revision | None]:
        edit, reasoning = self._config.edit, None
        # A small model judges a pair better with nothing else to do. The paper decides and edits in one call.
        if pair and (is_function(edit) or (self._verdict is BY_FINDINGS and not self._run.judge.paper_reward)):
            reasoning, agreed = await self._examine_pair(case.revision, pair, case.seed)
            if not agreed:
                return reasoning, None
            pair = ()
        if is_function(edit):
            return reasoning, await asyncio.to_thread(self._call_own_edit, case)
        proposal, failure = None, None
        # Only `evolve` has several links. One that fails leaves the chain where it was.
        for link in range(self._config.evolutions if edit == "evolve" else 1):
            try:
                seed = derive_seed(case.seed, link)
                said, further = await self._ask(proposal or case.revision, () if proposal else pair, seed)
            except (BadReplyError, ContextOverflowError) as error:
                failure = error
                continue
            if not further:
                return said, None
            if not proposal or self._fits(further.messages):
                reasoning, proposal = reasoning or said, replace(further, edit=edit)
        if failure and not proposal:
            raise failure
        return reasoning, proposal

    async def _examine_pair(self, revision: Revision, pair: Sequence[str], seed: int) -> tuple[str, bool]:
        """The model's reasoning, and whether the pair calls for an edit."""
        verdict = self._verdict
        examine = partial(self._call, revision, "", verdict.schema({}), verdict.read, seed)
        reasoning, found = await examine(pair)
        if verdict.calls_for_edit(found) or not both_good(found):
            return reasoning, verdict.calls_for_edit(found)
        # Between two good answers a model tends to pick by position, so its choice must survive a swap.
        again, swapped = await examine(pair[::-1])
        equal = both_good(swapped) and swapped["better"] in ("neither", found["better"])
        return f"{reasoning}\nWith A and B swapped: {again}", equal

    async def _try_again(self, case: Case, pair: Sequence[str], refused: Revision, reason: str) -> Revision:
        """The model's second attempt, or the refused one if it makes none."""
        if (edit := self._config.edit) in EDITS:
            added = [each.criterion for each in refused.rubric if each not in case.revision.rubric]
            attempt = refused.constraint or " ".join(added) or refused.messages[-1].content
            note = self._templates["retry"].render(edit=attempt, reason=reason)
            with suppress(BadReplyError, ContextOverflowError):
                # Only the `rubric` edit cannot do without the pair, whose flaws it describes.
                shown = pair if edit == "rubric" else ()
                _, second = await self._ask(case.revision, shown, derive_seed(case.seed, "retry"), note=note)
                return replace(second or refused, edit=edit)
        return refused

    def _call_own_edit(self, case: Case) -> Revision | None:
        proposal = load_function(self._config.edit)(case)
        if proposal is None or (isinstance(proposal, Revision) and proposal.number == case.revision.number + 1):
            return proposal
        raise BadReplyError(f"{self._config.edit} must return None, or what one method of case.revision returns")

    def _task(self, revision: Revision, seed: int) -> tuple[edits.Task, str]:
        """The edit's task, and the instructions that set it."""
        template, paper = self._templates["edit"], self._run.judge.paper_reward
        task = EDITS[self._config.edit](edits.Brief(revision, seed, paper, "demands" in template.variables))
        aimed = self._config.edit in ("append", "reset") and not paper
        domain = self._templates["domain"].render(aim=random.Random(seed).choice(edits.AIMS) if aimed else "")
        return task, template.render(domain=domain, **task.values)

    async def _ask(
        self, revision: Revision, pair: Sequence[str], seed: int, note: str = ""
    ) -> tuple[str, Revision | None]:
        """Asks for an edit. With a pair the model also decides, and its no gives None."""
        verdict, (task, instructions) = self._verdict, self._task(revision, seed)

        def read(decision: edits.Written) -> Revision | None:
            return task.read(decision) if not pair or verdict.calls_for_edit(verdict.read(decision)) else None

        decision = verdict.schema(task.fields) if pair else object_schema(**task.fields)
        return await self._call(revision, f"{instructions}\n\n{note}".strip(), decision, read, seed, pair)

    async def _call(
        self,
        revision: Revision,
        task: str,
        decision: Schema,
        read: Callable[[edits.Written], T],
        seed: int,
        pair: Sequence[str],
    ) -> tuple[str, T]:
        """The model's analysis, and what `read` makes of its decision."""
        config, responses = self._config, dict(zip(("response_a", "response_b"), pair, strict=False))
        template = self._templates["examine" if pair else "harden"]
        request = template.fill(prompt=as_text(revision.messages), task=task, **responses)
        form = object_schema(analysis={"type": "string", "maxLength": config.reason_chars}, decision=decision)

        def parse(text: str) -> tuple[str, T]:
            try:
                reply = msgspec.json.decode(text, type=_Reply)
                return reply.analysis, read(reply.decision)
            except ValueError as error:
                raise BadReplyError(f"the tutor's reply is not valid: {error}") from None

        return await ask(await self._engines.advisor(config), config, request, JsonSchema(form), parse, seed)
