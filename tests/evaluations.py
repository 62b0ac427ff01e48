"""Small benchmarks in their published forms, and a way to run them on a scripted model."""

import json

from streamrl.cli import evaluating
from streamrl.cli.exams import Request, Subject
from streamrl.engines.pool import Engines
from streamrl.evaluation import results
from tests.conftest import write_rows
from tests.fakes import ScriptedAdvisor


def script(monkeypatch, reply):
    """Every model that is opened from now on gives `reply(question)`."""
    advisor = ScriptedAdvisor(reply)

    async def opened(*_):
        return advisor

    monkeypatch.setattr(Engines, "advisor", opened)
    return advisor


def text_of(question):
    return "\n".join(turn.content for turn in question.messages)


async def judge_responses(folder, name, rows, responses, **options):
    data, file = write_rows(folder / "data.jsonl", rows), write_rows(folder / "responses.jsonl", responses)
    request = Request(name, str(data), **{"judge": "scripted"} | options)
    return (await evaluating.evaluate(Subject("file", folder, responses=str(file)), [request]))[0]


async def score(folder, name, rows, **options):
    """The metrics of one plain response to each prompt."""
    responses = [{"response": "An answer."} for row in rows if row.get("level", 1)]
    return results.figures(await judge_responses(folder, name, rows, responses, **options))[0]


def ifeval_rows(count):
    checks = {"instruction_id_list": ["punctuation:no_comma"], "kwargs": [{"num_words": None}]}
    return [{"key": 100 + number, "prompt": f"Tell me of {chr(97 + number) * 9}.", **checks} for number in range(count)]


def infobench_rows(count):
    questions = {"decomposed_questions": ["Is it kind?", "Is it short?"]}
    return [{"id": f"q{number}", "instruction": f"Greet {number}.", **questions} for number in range(count)]


def followbench_rows():
    group = {"example_id": 0, "category": "style", "source": "quora", "target": ""}
    return [group | {"level": level, "instruction": f"Write 0, level {level}."} for level in range(6)]


def advancedif_rows():
    ask = {"role": "user", "content": "Name a fruit."}
    histories = {
        "complex_if_single_turn_v5": [ask],
        "carried_context_multi_turn_eval_v5": [ask, {"role": "assistant", "content": "A fig."}, ask],
        "if_system_steerability_oss": [{"role": "system", "content": "Be terse."}, ask],
    }
    metadata = json.dumps({"rubrics": json.dumps(["Is it a fruit?", "Is it brief?"])})
    return [
        {"conversation_history": json.dumps(history), "prompt_metadata": metadata, "benchmark_name": name}
        for name, history in histories.items()
    ]


def multichallenge_rows(hub_form=False):
    turns = {"role": ["user"], "content": ["Hi."]} if hub_form else [{"role": "user", "content": "Hi."}]
    rows = [
        {"QUESTION_ID": f"m{number}", "AXIS": axis, "CONVERSATION": turns, "TARGET_QUESTION": f"Is it {axis}?"}
        for number, axis in enumerate(["SELF_COHERENCE", *["INFERENCE_MEMORY"] * 3])
    ]
    return [{name.lower(): value for name, value in row.items()} for row in rows] if hub_form else rows
