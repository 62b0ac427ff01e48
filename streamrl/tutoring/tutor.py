"""Examining one prompt: retire, or else decide, edit, and hold the edit to the rules."""

import asyncio
import random
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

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
from streamrl.rubric_writing import object_schema, write_rubric
from streamrl.rubrics import Rubric, validate_rubric
from streamrl.seeds import derive_seed
from streamrl.templating import PromptTemplate, templates_in_use
from streamrl.tutoring import edits, rules, triggers
from streamrl.tutoring.cases import Case, Examination, Outcome
from streamrl.tutoring.checked import append_checked

EDITS: dict[str, Callable[[Revision, int], edits.Task]] = {
    "append": edits.append,
    "append_checked": append_checked,
    "reset": edits.reset,
    "rewrite": edits.rewrite,
    "rubric": edits.add_criteria,
    "evolve": edits.evolve,
}


class _Reply(msgspec.Struct):
    analysis: str
    decision: dict[str, Any]


class Tutor:
    """Its models are opened on first use, since some runs never need them."""

    def __init__(self, config: Config, templates: Mapping[str, PromptTemplate], engines: Engines) -> None:
        self._config, self._writer, self._engines = config.tutor, config.writer, engines
        self._templates = {use: templates[name] for use, name in templates_in_use(config).items()}
        self._fits = partial(prompt_fits, config)

    async def write_rubric(self, messages: Conversation, seed: int) -> Rubric:
        advisor = await self._engines.advisor(self._writer)
        return await write_rubric(advisor, self._writer, self._templates["rubric"], messages, seed)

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
            if refusal := await asyncio.to_thread(rules.refusal, case, proposal, self._fits):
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
        return case.answers if len(case.answers) == 2 else random.Random(case.seed).sample(case.answers, 2)

    async def _propose(self, case: Case, pair: Sequence[str]) -> tuple[str | None, Revision | None]:
        edit = self._config.edit
        if is_function(edit):
            reasoning, agreed = await self._ask(case.revision, pair, case.seed) if pair else (None, case.revision)
            return reasoning, agreed and await asyncio.to_thread(self._call_own_edit, case)
        reasoning, proposal, failure = None, None, None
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

    def _call_own_edit(self, case: Case) -> Revision | None:
        proposal = load_function(self._config.edit)(case)
        if proposal is None or (isinstance(proposal, Revision) and proposal.number == case.revision.number + 1):
            return proposal
        raise BadReplyError(f"{self._config.edit} must return None, or what one method of case.revision returns")

    async def _ask(self, revision: Revision, pair: Sequence[str], seed: int) -> tuple[str, Revision | None]:
        """One call. With a pair the model also decides, and its no gives None."""
        config, templates = self._config, self._templates
        task, instructions = edits.Task({}, lambda _: revision), ""
        if config.edit in EDITS:
            task = EDITS[config.edit](revision, seed)
            instructions = templates["edit"].render(domain=templates["domain"].render(), **task.values)
        question = "incomplete" if config.edit == "rubric" else "mastered"
        request = templates["examine" if pair else "harden"].fill(
            prompt=as_text(revision.messages),
            task=instructions,
            **dict(zip(("response_a", "response_b"), pair, strict=False)),
        )
        no, yes = ({question: {"type": "string", "enum": [word]}} for word in ("no", "yes"))
        decision = {"anyOf": [object_schema(**no), object_schema(**yes, **task.fields)]}
        analysis = {"type": "string", "maxLength": config.reason_chars}
        form = object_schema(analysis=analysis, decision=decision if pair else object_schema(**task.fields))

        def parse(text: str) -> tuple[str, Revision | None]:
            try:
                reply = msgspec.json.decode(text, type=_Reply)
                if (verdict := reply.decision.get(question) if pair else "yes") not in ("yes", "no"):
                    raise ValueError(f"{question} must be yes or no")
                return reply.analysis, task.read(reply.decision) if verdict == "yes" else None
            except ValueError as error:
                raise BadReplyError(f"the tutor's reply is not valid: {error}") from None

        return await ask(await self._engines.advisor(config), config, request, JsonSchema(form), parse, seed)
