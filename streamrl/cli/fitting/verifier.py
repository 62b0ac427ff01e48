"""`streamrl fit verifier`."""

import shutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from streamrl.cli import running
from streamrl.cli.exporting import export_model
from streamrl.cli.fitting.results import Result
from streamrl.cli.fitting.stages import Stages, content_digest
from streamrl.config import MODEL_ROLES
from streamrl.config_files import fixed_settings, load_config
from streamrl.data.configured import training_rules
from streamrl.data.forms import to_row
from streamrl.data.selection import sift
from streamrl.data.writing import write_rows
from streamrl.engines.base import Advisor
from streamrl.engines.pool import free_memory
from streamrl.errors import BadReplyError
from streamrl.fitting.examples import encode_rows
from streamrl.fitting.figures import verdict_figures
from streamrl.fitting.folder import hold_to
from streamrl.fitting.labels import Labelled, read_labelled
from streamrl.fitting.recipe import Recipe
from streamrl.fitting.splitting import set_aside
from streamrl.prompts import Conversation, Prompt
from streamrl.rewards.rubrics import Verdict
from streamrl.rewards.verifier import verifier_reply, verify
from streamrl.seeds import derive_seed
from streamrl.templating import load_templates
from streamrl.tokenizer import load_tokenizer


async def fit_verifier(stages: Stages, recipe: Recipe, heldout_share: float, grpo_share: float) -> Result:
    config = stages.config
    judge, seed = replace(config.judge, thinking=False), config.run.seed
    template = load_templates(config.run.templates)["judge_verifier"]
    rows = read_labelled(config.data.path)
    training, heldout = set_aside(rows, heldout_share, seed, "heldout")
    # On rows that it was tuned on, a verifier agrees every time, which leaves GRPO nothing to learn from.
    for_sft, for_grpo = set_aside(training, grpo_share, seed, "grpo") if grpo_share else (training, [])

    def exchange(row: Labelled) -> tuple[Conversation, str]:
        if any(len(label.reason) > judge.reason_chars for label in row.labels):
            raise ValueError(f"a reason is longer than judge.reason_chars = {judge.reason_chars}")
        return row.request(template), verifier_reply([(label.reason, label.met) for label in row.labels])

    examples = encode_rows(judge.model, {row.id: row for row in for_sft}, exchange)
    stages.hold_tuning(judge.model, examples, recipe)

    async def check(row: Labelled, advisor: Advisor) -> list[Verdict]:
        own_seed = derive_seed(seed, row.id)
        verdicts = await verify(advisor, judge, template, row.messages, row.response, row.criteria, own_seed)
        if failure := verdicts[0].failure:
            raise BadReplyError(failure)
        return verdicts

    async def measure(stage: str, model: str) -> dict[str, float | None]:
        replies = await stages.measure(stage, "judge", model, {row.id: partial(check, row) for row in heldout})
        pairs = [
            (bool(verdict.score), label.met)
            for row, reply in zip(heldout, replies, strict=True)
            if reply.value
            for verdict, label in zip(reply.value, row.labels, strict=True)
        ]
        return verdict_figures(pairs) | {"failed": sum(not reply.value for reply in replies)}

    labels = [label.met for row in heldout for label in row.labels]
    commonest = 2 * sum(labels) >= len(labels)
    figures = {"majority": verdict_figures([(commonest, met) for met in labels]) | {"failed": 0}}
    figures["before"] = await measure("before", judge.model)
    model = await stages.fine_tune("sft" if for_grpo else "model", judge.model, examples, recipe)
    figures["after SFT"] = await measure("after-sft", str(model))
    reinforced = 0
    if for_grpo:
        model, reinforced = await _reinforce(stages, model, [row.agreement_prompt(template) for row in for_grpo])
        figures["after GRPO"] = await measure("after-grpo", str(model))
    return Result(
        {"for_sft": len(examples), "skipped": len(training) - len(examples) - reinforced}
        | {"for_grpo": reinforced, "held_out": len(heldout)},
        figures,
        {"judge.model": str(model), "judge.kind": "verifier", "judge.thinking": False, **_followers(stages, model)},
    )


def _followers(stages: Stages, verifier: Path) -> dict[str, str]:
    """A tutor or a writer with no model of its own has the judge's, and must not become a verifier with it."""
    config = stages.config
    # Where the models would run is not the question, so no placement may be refused.
    local = [f"{role}.{each}" for role in MODEL_ROLES for each in ("engine=local", "urls=", "device=cpu")]
    fitted = load_config(stages.source, [*stages.overrides, *local, f"judge.model={verifier}"])
    roles = ("writer",) if config.tutor.trigger == "none" else ("tutor", "writer")
    models = {role: getattr(config, role).model for role in roles}
    return {f"{role}.model": model for role, model in models.items() if getattr(fitted, role).model != model}


async def _reinforce(stages: Stages, start: Path, prompts: Sequence[Prompt]) -> tuple[Path, int]:
    """An ordinary run, in which the verifier is the policy and code checks its verdicts. Also counts its prompts."""
    config, folder = stages.config, stages.folder
    data, run, draft, out = folder / "grpo.jsonl", folder / "grpo", folder / "model.new", folder / "model"
    requests = load_tokenizer(str(start)).encode_chats([each.messages for each in prompts], think=False)
    settings = {"run.dir": run, "data.path": data, "data.heldout": "", "data.limit": ""}
    settings |= {"data.max_prompt_tokens": max(map(len, requests)), "sampling.max_tokens": config.judge.max_tokens}
    settings |= {"policy.model": start, "policy.thinking": "false", "tutor.trigger": "none"}
    settings |= {"judge.guards": "false", "judge.reward": "fractional"}
    # No other model is ever asked, so none may start a server or warn of its context.
    for role in set(MODEL_ROLES) - {"policy"}:
        settings |= {f"{role}.model": start, f"{role}.engine": "local", f"{role}.urls": "", f"{role}.device": "cpu"}
        settings[f"{role}.max_tokens"] = 1
    overrides = [*stages.overrides, *(f"{key}={value}" for key, value in settings.items())]
    grpo = load_config(stages.source, overrides)
    if not out.exists():
        write_rows(data, map(to_row, prompts))
        free_memory()
        await (running.up if config.train.ranks > 1 else running.train)(stages.source, overrides)
    # Until it has finished, the run itself says which settings may change.
    shaping = {key: value for key, value in fixed_settings(grpo).items() if key.startswith(("train.", "sampling."))}
    shaping |= {"train.epochs": config.train.epochs, "train.max_steps": config.train.max_steps}
    shaping["the training data"] = content_digest(prompts)
    hold_to(folder, {f"{key} for GRPO": value for key, value in shaping.items()}, begun=out.exists())
    if not out.exists():
        shutil.rmtree(draft, ignore_errors=True)
        export_model(run, draft, None)
        draft.rename(out)
    rules = training_rules(grpo, ())
    return out, sum(1 for _ in sift(str(data), rules, lambda _: None))
