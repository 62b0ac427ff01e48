"""`streamrl data check`."""

import json
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from streamrl.cli.terminal import one_line, print_json, say
from streamrl.config_files import data_source, load_config
from streamrl.data import file_digest
from streamrl.data.configured import heldout_prompts, training_rules
from streamrl.data.forms import to_row
from streamrl.data.rows import place, unit
from streamrl.data.selection import Cause, Rejection, sift, tally
from streamrl.data.writing import json_line
from streamrl.errors import FatalError

LINES_A_CAUSE = 100


def check_data(
    name: str, heldout: str, config_source: str, overrides: Sequence[str], *, as_jsonl: bool, as_json: bool
) -> None:
    if as_json and as_jsonl:
        raise FatalError("choose one of --json and --jsonl")
    source = data_source(name, Path.cwd())
    held = [f"data.heldout={json.dumps(heldout, ensure_ascii=False)}"] if heldout else []
    config = load_config(config_source, [*overrides, *held], required=())
    rules, word = training_rules(config, heldout_prompts(config)), unit(source)
    counts: Counter[Cause] = Counter()
    rejections: list[Rejection] = []

    def tell(line: str) -> None:
        print(one_line(line, 1000), file=sys.stderr) if as_jsonl else say(one_line(line, 1000))

    def reject(rejection: Rejection) -> None:
        counts[rejection.cause] += 1
        if as_json or counts[rejection.cause] == 1:
            rejections.append(rejection)
        if not as_json and counts[rejection.cause] <= LINES_A_CAUSE:
            tell(f"{word} {rejection.line}: {rejection.cause.replace('_', ' ')}: {rejection.reason}")

    prompts = rubrics = longest = longest_line = 0
    for line, prompt in sift(source, rules, reject):
        prompts, rubrics = prompts + 1, rubrics + bool(prompt.rubric)
        if (length := sum(len(turn.content) for turn in prompt.messages)) > longest:
            longest, longest_line = length, line
        if as_jsonl:
            sys.stdout.buffer.write(json_line(to_row(prompt)))

    if as_json:
        found = {"source": source, "digest": file_digest(source), "prompts": prompts, "with_rubric": rubrics}
        found |= {"longest": {"line": longest_line, "characters": longest}, "tokens_checked": bool(config.policy.model)}
        print_json(found | {cause.value: counts[cause] for cause in Cause} | {"rejected": rejections})
    else:
        sample = " (a sample, by data.limit)" if prompts == rules.limit else ""
        tell(
            f"Would import {prompts:,} prompts{sample}, {rubrics:,} with a rubric. Left out: {tally(counts) or 'none'}."
        )
        if max(counts.values(), default=0) > LINES_A_CAUSE:
            tell(f"The first {LINES_A_CAUSE} of each kind are shown, and --json lists all.")
        if prompts and not config.policy.model:
            tell(
                f"The longest, {word} {longest_line}, has {longest:,} characters. Pass --config to check token limits."
            )
    if counts[Cause.BAD] and not rules.skip_bad_rows:
        first = next(each for each in rejections if each.cause is Cause.BAD)
        raise FatalError(f"{place(source, first.line)}: {first.reason} (mend each bad row, or set data.skip_bad_rows)")
    if not prompts:
        raise FatalError(f"{source} has no prompts to import")
