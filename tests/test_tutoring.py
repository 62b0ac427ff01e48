import json

import pytest

from streamrl.config import TutorConfig
from streamrl.errors import BadReplyError
from streamrl.prompts import Revision, Turn, append_constraint
from streamrl.rubric_writing import write_rubric
from streamrl.rubrics import Criterion
from streamrl.templating import load_templates
from streamrl.tutoring import Examiner, Outcome
from tests.fakes import NO, ScriptedAdvisor, yes

TEMPLATES = load_templates()
HISTORY = (Turn("system", "Be brief."), Turn("user", "Hi"), Turn("assistant", "Hello"))
SEED = Revision("p", 0, (*HISTORY, Turn("user", "Write a poem. Use no commas.")), (Criterion("Is it a poem?", 60),))


async def examine(reply, revision=SEED, pair=("one", "two"), fits=lambda _: True):
    examiner = Examiner(ScriptedAdvisor(lambda _: reply), TutorConfig(), TEMPLATES["examine"], fits)
    return await examiner.examine(revision, pair, seed=0)


async def test_a_yes_appends_and_keeps_everything_else():
    examination = await examine(yes("Also, rhyme."))
    assert examination.outcome is Outcome.MODIFIED
    assert examination.revision.number == 1
    assert examination.revision.messages == (*HISTORY, Turn("user", "Write a poem. Use no commas. Also, rhyme."))
    assert [criterion.weight for criterion in examination.revision.rubric] == [60, 25]


@pytest.mark.parametrize(("prompt", "joined"), [("Go!  ", "Go! X"), ("Go", "Go\nX"), ("A.\nB.", "A.\nB.\nX")])
def test_joining(prompt, joined):
    assert append_constraint(Revision("p", 0, (Turn("user", prompt),), ()), "X", ()).messages[0].content == joined


async def test_a_no_and_an_empty_answer_are_declined():
    assert (await examine(NO)).outcome is Outcome.DECLINED
    assert (await examine(yes("Also, rhyme."), pair=("one", ""))).outcome is Outcome.DECLINED


@pytest.mark.parametrize("constraint", ["Also, RHYME!", "Also, use no commas."])
async def test_a_duplicate_is_refused_with_its_reason(constraint):
    examination = await examine(yes(constraint), (await examine(yes("Also, rhyme."))).revision)
    assert (examination.outcome, examination.revision) == (Outcome.REFUSED, None)
    assert "already" in examination.reason


async def test_a_constraint_past_the_limit_is_refused_with_its_reason():
    examination = await examine(yes("Also, rhyme."), fits=lambda messages: len(messages[-1].content) < 30)
    assert (examination.outcome, examination.revision) == (Outcome.REFUSED, None)
    assert "token limit" in examination.reason


@pytest.mark.parametrize(
    "reply",
    ["", "yes", yes(" "), yes("Also, x.", 0), yes("Also, x.", -1), yes("Also, x.", 101), NO.replace('"no"', '"yes"')],
)
async def test_a_broken_tutor_fails_and_never_looks_like_a_no(reply):
    examination = await examine(reply)
    assert (examination.outcome, examination.revision) == (Outcome.FAILED, None)


async def written(criteria):
    advisor = ScriptedAdvisor(lambda _: json.dumps({"criteria": criteria}))
    return await write_rubric(advisor, TutorConfig(), TEMPLATES["rubric"], SEED.messages, 0)


@pytest.mark.parametrize("weights", [[], [0, 0], [-1, 2], [float("nan")], [1] * 21])
async def test_a_written_rubric_is_validated(weights):
    with pytest.raises(BadReplyError):
        await written([{"criterion": f"Is it {n}?", "weight": weight} for n, weight in enumerate(weights)])


async def test_a_written_rubric_has_no_repeats_and_no_checks():
    criterion = {"criterion": "Is it good?", "weight": 75, "check": {"id": "punctuation:no_comma"}}
    assert await written([criterion, criterion]) == (Criterion("Is it good?", 75),)
