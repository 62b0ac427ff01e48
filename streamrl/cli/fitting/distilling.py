"""`streamrl distill`."""

from functools import partial

import msgspec

from streamrl.cli.fitting.results import Result
from streamrl.cli.fitting.stages import Stages, content_digest
from streamrl.cli.frozen_models import Reply
from streamrl.data.configured import heldout_prompts, training_prompts
from streamrl.data.rows import read_rows
from streamrl.engines.base import Advisor, ask
from streamrl.engines.memo import MEMO_FILE
from streamrl.errors import BadReplyError, FatalError
from streamrl.fitting.examples import encode_rows
from streamrl.fitting.recipe import Recipe
from streamrl.prompts import Prompt
from streamrl.seeds import derive_seed

SHAPING = ("model", "thinking", "max_tokens", "temperature", "top_p", "top_k", "attempts")


async def distill(stages: Stages, recipe: Recipe) -> Result:
    config, tutor = stages.config, stages.config.tutor
    prompts = list(training_prompts(config, heldout_prompts(config)))

    asked = content_digest([(each.id, each.messages) for each in prompts])
    stages.hold({f"tutor.{name}": getattr(tutor, name) for name in SHAPING} | {"the data": asked})

    async def answer(prompt: Prompt, advisor: Advisor) -> str:
        return await ask(advisor, tutor, prompt.messages, None, _not_empty, derive_seed(config.run.seed, prompt.id))

    if stages.has_trained:
        # Asked again, a call that failed might succeed, and change what the training has begun on.
        replies = [msgspec.convert(row, Reply[str]) for _, row in read_rows(str(stages.folder / "answers.jsonl"))]
    else:
        replies = await stages.ask("answers", "tutor", config, {each.id: partial(answer, each) for each in prompts})
    answers = {reply.id: reply.value for reply in replies if reply.value}
    answered = {each.id: (each.messages, answers[each.id]) for each in prompts if each.id in answers}
    if not answered:
        raise FatalError(
            f"the tutor answered no prompt: {next((reply.failure for reply in replies), None)}; "
            f"if its server was at fault, delete the replies in {stages.folder / MEMO_FILE}"
        )
    examples = encode_rows(config.policy.model, answered, lambda exchange: exchange)
    model = await stages.fine_tune("model", config.policy.model, examples, recipe)
    return Result(
        {
            "trained": len(examples),
            "skipped": len(answered) - len(examples),
            "unanswered": len(prompts) - len(answered),
        },
        {},
        {"policy.model": str(model), "policy.thinking": False},
    )


def _not_empty(answer: str) -> str:
    if not answer:
        raise BadReplyError("the answer is empty")
    return answer
