"""`streamrl fit rubrics`."""

import asyncio
from functools import partial

from msgspec.structs import asdict, replace

from streamrl.cli.fitting.results import Result
from streamrl.cli.fitting.stages import Stages
from streamrl.data.rows import place
from streamrl.data.selection import Rules, import_prompts
from streamrl.engines.base import Advisor
from streamrl.errors import FatalError
from streamrl.fitting.examples import encode_rows
from streamrl.fitting.matching import Matcher
from streamrl.fitting.recipe import Recipe
from streamrl.fitting.splitting import set_aside
from streamrl.prompts import Conversation, Prompt
from streamrl.rewards.rubrics import Rubric
from streamrl.rewards.writing import rubric_reply, rubric_request, write_rubric
from streamrl.seeds import derive_seed
from streamrl.templating import load_templates


async def fit_rubrics(stages: Stages, recipe: Recipe, heldout_share: float, embedder: str, similarity: float) -> Result:
    config = stages.config
    writer, seed = replace(config.writer, thinking=False), config.run.seed
    template = load_templates(config.run.templates)["rubric"]
    prompts, rubrics = [], {}
    for line, prompt in import_prompts(config.data.path, Rules(skip_bad_rows=config.data.skip_bad_rows)):
        if not prompt.rubric:
            raise FatalError(f"{place(config.data.path, line)}: the row has no rubric; give every row one")
        prompts.append(prompt)
        rubrics[prompt.id] = prompt.rubric
    training, heldout = set_aside(prompts, heldout_share, seed, "heldout")

    def exchange(prompt: Prompt) -> tuple[Conversation, str]:
        request = rubric_request(template, prompt.messages, stages.config)
        return request, rubric_reply(rubrics[prompt.id], writer.max_criteria)

    examples = encode_rows(writer.model, {each.id: each for each in training}, exchange)
    matcher = await asyncio.to_thread(Matcher, embedder, similarity)
    stages.hold_tuning(writer.model, examples, recipe)

    async def write(prompt: Prompt, advisor: Advisor) -> Rubric:
        return await write_rubric(advisor, stages.config, template, prompt.messages, derive_seed(seed, prompt.id))

    async def measure(stage: str, model: str) -> dict[str, float | None]:
        replies = await stages.measure(stage, "writer", model, {each.id: partial(write, each) for each in heldout})
        written = [reply.value for reply in replies if reply.value]
        wanted = [rubrics[reply.id] for reply in replies if reply.value]
        # What wording alone earns: each rubric against the next prompt's reference.
        figures, control = (
            matcher.figures(list(zip(written, references, strict=True)))
            for references in (wanted, wanted[1:] + wanted[:1])
        )
        elsewhere = control.f1 if len(written) > 1 else None
        return asdict(figures) | {"f1_on_other_prompts": elsewhere, "failed": len(replies) - len(written)}

    before = await measure("before", writer.model)
    model = str(await stages.fine_tune("model", writer.model, examples, recipe))
    return Result(
        {"trained": len(examples), "skipped": len(training) - len(examples), "held_out": len(heldout)},
        {"before": before, "after": await measure("after", model)},
        {"writer.model": model, "writer.thinking": False},
    )
