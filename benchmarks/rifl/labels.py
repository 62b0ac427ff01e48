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
ORDINARY_CASE = "Is it in mixed case?"
EASY_ROWS, EASY_WORDS = 180, 9


def conversation(topic, request, multi_turn):
    if not multi_turn:
        return (Turn("user", request.format(topic)),)
    return Turn("user", f"I like {topic}."), Turn("assistant", "Nice!"), Turn("user", request.format("it"))


def words_of(text):
    return re.findall(r"\w+", text)


def long_words(text):
    return [word for word in words_of(text) if len(word) > 3 and word.islower()]


def hard_labels(response, elsewhere, randomness):
    """Four kinds. A word comes from this response or from another, at even odds, so it gives no label away."""
    comma, last = re.search(r"\w*,", response), words_of(response)[-1]
    yield NO_COMMA, f"It has one at {comma[0]}" if comma else "It has none.", not comma
    for verb in ("use", "avoid"):
        word = randomness.choice(long_words(randomness.choice([response, elsewhere])))
        there = word in words_of(response.lower())
        reason = f"The word {word} is {'there' if there else 'absent'}."
        yield f"Does it {verb} the word {word}?", reason, there == (verb == "use")
    ending = words_of(randomness.choice([response, elsewhere]))[-1]
    yield f"Is its last word {ending}?", f"Its last word is {last}.", ending == last


def hard_rows(answered):
    randomness = random.Random(1)
    answered = [(messages, response) for messages, response in answered if long_words(response)]
    for messages, response in answered:
        labels = list(hard_labels(response, randomness.choice(answered)[1], randomness))
        chosen = randomness.sample(labels, randomness.choice([2, 3, 4]))
        yield labelled(messages, response, chosen)


def easy_rows(answered):
    """Two questions on a response's first words, half of which are put in capitals."""
    randomness = random.Random(2)
    for messages, whole in [each for each in answered if long_words(each[1])][:EASY_ROWS]:
        response = randomness.choice([str, str.upper])(" ".join(whole.split()[:EASY_WORDS]))
        comma, capitals = "," in response, response.isupper()
        labels = [
            (NO_COMMA, "It has a comma, so no." if comma else "It has no comma, so yes.", not comma),
            (ORDINARY_CASE, "Its case is upper, so no." if capitals else "Its case is mixed, so yes.", not capitals),
        ]
        yield labelled(messages, response, randomness.sample(labels, 2))


def labelled(messages, response, labels):
    labels = [{"criterion": criterion, "reason": reason, "met": met} for criterion, reason, met in labels]
    return {"prompt": messages, "response": response, "labels": labels}


async def answer_prompts():
    randomness = random.Random(0)
    engine, tokenizer = await LocalEngine.open(ModelConfig(model=MODEL, cache_tokens=8192)), load_tokenizer(MODEL)
    prompts = [
        conversation(topic, request, randomness.random() < MULTI_TURN_SHARE) for topic in TOPICS for request in REQUESTS
    ]
    groups = await asyncio.gather(
        *(engine.sample(ids, SAMPLING, [seed]) for seed, ids in enumerate(tokenizer.encode_chats(prompts, think=False)))
    )
    # The first sentence, or as much of it as there is.
    texts = [re.split(r"(?<=[.!?])\s|\n", tokenizer.decode(each.token_ids).strip())[0] for (each,) in groups]
    return list(zip(prompts, texts, strict=True))


def run_rows():
    """No criterion has a check, so every score is the verifier's."""
    for topic in RUN_TOPICS:
        rubric = [{"criterion": text, "weight": 100} for text in (NO_COMMA, ORDINARY_CASE)]
        yield {"prompt": conversation(topic, "Give a short tip on {}. No commas.", True), "rubric": rubric}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets easy.jsonl, hard.jsonl and multi_turn.jsonl")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    answered = asyncio.run(answer_prompts())
    for name, rows in {"easy": easy_rows(answered), "hard": hard_rows(answered), "multi_turn": run_rows()}.items():
        (folder / f"{name}.jsonl").write_bytes(msgspec.json.Encoder().encode_lines(rows))


if __name__ == "__main__":
    main()
