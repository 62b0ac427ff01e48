"""Write rows with exact labels for `streamrl fit verifier`, and multi-turn prompts to train on with the result.

The responses are the small model's own. Code decides each label, and the verifier sees only the question.
"""

import argparse
import asyncio
import random
import re
from pathlib import Path

import msgspec

from benchmarks.workload import MODEL
from streamrl.checks import Check
from streamrl.config import ModelConfig
from streamrl.engines.base import Sampling
from streamrl.engines.local.engine import LocalEngine
from streamrl.prompts import Turn
from streamrl.tokenizer import load_tokenizer

TOPICS = re.findall(
    r"\w+",
    """sleep running cooking gardening reading writing travel saving painting chess swimming cycling baking camping
    hiking fishing singing dancing coding studying cleaning shopping driving knitting yoga photography recycling
    parenting teaching budgeting coffee tea cats dogs birds trees rivers rain snow music movies history math friends
    stress memory focus breakfast bread soup apples trains maps clocks shoes bees stars oceans deserts mountains
    libraries museums tennis soccer pianos candles bridges islands forests farms""",
)
REQUESTS = ("Give a short tip on {}.", "Say one thing about {}.", "Describe {} briefly.", "Why do people like {}?")
RUN_TOPICS = ("walking", "juggling", "pottery", "sailing", "skiing", "sewing", "drawing", "rowing")
SAMPLING = Sampling(max_tokens=24, temperature=1.0, top_p=1.0, top_k=20)
MULTI_TURN_SHARE = 0.15
NO_COMMA = "Is it free of commas?"


def conversation(topic, request, multi_turn):
    if not multi_turn:
        return (Turn("user", request.format(topic)),)
    return Turn("user", f"I like {topic}."), Turn("assistant", "Nice!"), Turn("user", request.format("it"))


def words_of(text):
    return re.findall(r"[a-z]{4,}", text)


def questions(response, elsewhere, randomness):
    """Four kinds. A word comes from this response or from another, at even odds, so it gives no label away."""
    word, banned = (randomness.choice(words_of(randomness.choice([response, elsewhere]))) for _ in range(2))
    last, ending = response.split()[-1], randomness.choice([response, elsewhere]).split()[-1]
    comma = re.search(r"\S*,", response)
    return [
        (NO_COMMA, Check("punctuation:no_comma"), "It has no comma.", comma and f"It has '{comma[0]}'."),
        (
            f"Does it use '{word}'?",
            Check("keywords:existence", {"keywords": [word]}),
            f"'{word}' is there.",
            f"'{word}' is absent.",
        ),
        (
            f"Does it avoid '{banned}'?",
            Check("keywords:forbidden_words", {"forbidden_words": [banned]}),
            f"'{banned}' is absent.",
            f"'{banned}' is there.",
        ),
        (
            f"Does it end with '{ending}'?",
            Check("startend:end_checker", {"end_phrase": ending}),
            f"It ends with '{last}'",
            f"It ends with '{last}'",
        ),
    ]


async def labelled_rows(randomness):
    engine, tokenizer = await LocalEngine.open(ModelConfig(model=MODEL, cache_tokens=8192)), load_tokenizer(MODEL)
    prompts = [
        conversation(topic, request, randomness.random() < MULTI_TURN_SHARE) for topic in TOPICS for request in REQUESTS
    ]
    groups = await asyncio.gather(
        *(engine.sample(ids, SAMPLING, [seed]) for seed, ids in enumerate(tokenizer.encode_chats(prompts, think=False)))
    )
    # The first sentence, or as much of it as there is.
    texts = [re.split(r"(?<=[.!?])\s|\n", tokenizer.decode(each.token_ids).strip())[0] for (each,) in groups]
    answered = [(messages, text) for messages, text in zip(prompts, texts, strict=True) if words_of(text)]
    rows = []
    for messages, response in answered:
        labels = []
        for criterion, check, if_met, if_not in randomness.sample(
            questions(response, randomness.choice(answered)[1], randomness), randomness.choice([2, 3, 4])
        ):
            met = check.rule().passes(response)
            labels.append({"criterion": criterion, "reason": if_met if met else if_not, "met": met})
        rows.append({"prompt": messages, "response": response, "labels": labels})
    return rows


def run_rows():
    """No criterion has a check, so every score is the verifier's."""
    for topic in RUN_TOPICS:
        rubric = [{"criterion": text, "weight": 100} for text in (NO_COMMA, f"Does it use '{topic}'?")]
        yield {"prompt": conversation(topic, "Give a short tip on {}. No commas.", True), "rubric": rubric}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets labels.jsonl and multi_turn.jsonl")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in {"labels": asyncio.run(labelled_rows(random.Random(0))), "multi_turn": run_rows()}.items():
        (folder / f"{name}.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(rows))


if __name__ == "__main__":
    main()
