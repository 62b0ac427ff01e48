import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamrl.checks import Check
from streamrl.config import TutorConfig
from streamrl.config_files import load_config
from streamrl.errors import BadReplyError
from streamrl.plugins import name_function
from streamrl.prompts import Revision, Turn
from streamrl.rewards.rubrics import Criterion
from streamrl.templating import load_templates
from streamrl.tutoring import Case, Outcome, Visit, rules, triggers
from streamrl.tutoring.tutor import Tutor
from tests.fakes import NO, RUBRIC, ScriptedAdvisor, ScriptedEngines, decided, plausible_reply, yes

TEMPLATES = load_templates()
HISTORY = (Turn("system", "Be brief."), Turn("user", "Hi"), Turn("assistant", "Hello"))
SEED = Revision("p", 0, (*HISTORY, Turn("user", "Write a poem. Use no commas.")), (Criterion("Is it a poem?", 60),))
RHYMES = SEED.append("Also, rhyme.", [Criterion("Does it rhyme?", 25)])


@pytest.fixture
def tutor(configure):
    def make(reply, **settings):
        advisor = ScriptedAdvisor(reply if callable(reply) else lambda _: reply)
        return Tutor(configure(**settings), TEMPLATES, ScriptedEngines(advisor=advisor))

    return make


@pytest.fixture
def examine(tutor):
    return lambda reply, revision=SEED, pair=("one", "two"), **more: tutor(reply, **more).examine(Case(revision, pair))


async def test_a_yes_appends_and_keeps_everything_else(examine):
    examination = await examine(yes("Also, rhyme."))
    assert examination.outcome is Outcome.MODIFIED
    assert examination.revision.number == 1
    assert examination.revision.messages == (*HISTORY, Turn("user", "Write a poem. Use no commas. Also, rhyme."))
    assert [criterion.weight for criterion in examination.revision.rubric] == [60, 60]


@pytest.mark.parametrize(("prompt", "joined"), [("Go!  ", "Go! X"), ("Go", "Go\nX"), ("A.\nB.", "A.\nB.\nX")])
def test_joining(prompt, joined):
    assert Revision("p", 0, (Turn("user", prompt),), ()).append("X", ()).messages[0].content == joined


async def test_a_no_and_an_empty_answer_are_declined(examine):
    assert (await examine(NO)).outcome is Outcome.DECLINED
    assert (await examine(yes("Also, rhyme."), pair=("one", ""))).outcome is Outcome.DECLINED


@pytest.mark.parametrize("constraint", ["Also, RHYME!", "Also, use no commas."])
async def test_a_duplicate_is_refused_with_its_reason(examine, constraint):
    examination = await examine(yes(constraint), (await examine(yes("Also, rhyme."))).revision)
    assert (examination.outcome, examination.revision) == (Outcome.REFUSED, None)
    assert "already" in examination.reason


async def test_a_constraint_past_the_limit_is_refused_with_its_reason(examine):
    examination = await examine(yes("Also, rhyme."), data__max_prompt_tokens=100)
    assert (examination.outcome, examination.revision) == (Outcome.REFUSED, None)
    assert "token limit" in examination.reason


@pytest.mark.parametrize(
    ("reply", "paper"),
    [
        *((reply, False) for reply in ("", "yes", yes(" "), yes("x" * 401), decided(), decided(better="both"))),
        *((yes("Also, x.", weight), True) for weight in (0, -1, 101)),
    ],
)
async def test_a_broken_tutor_fails_and_never_looks_like_a_no(examine, reply, paper):
    examination = await examine(reply, judge__paper_reward=paper)
    assert (examination.outcome, examination.revision) == (Outcome.FAILED, None)


@pytest.mark.parametrize("paper", [False, True])
@pytest.mark.parametrize("findings", [{"a": "flawed"}, {"b": "flawed"}, {"a": "flawed", "b": "flawed"}])
async def test_the_verdict_follows_from_the_findings(examine, findings, paper):
    reply = json.loads(yes("Rhyme."))
    assert (await examine(json.dumps(reply), judge__paper_reward=paper)).outcome is Outcome.MODIFIED
    reply["decision"] |= findings
    assert (await examine(json.dumps(reply), judge__paper_reward=paper)).outcome is Outcome.DECLINED


@pytest.mark.parametrize(
    ("swapped", "outcome"),
    [({"better": "b"}, "declined"), ({"a": "flawed"}, "declined"), ({"better": "a"}, "modified"), ({}, "modified")],
)
async def test_a_choice_between_good_answers_must_survive_a_swap(examine, swapped, outcome):
    def reply(question):
        in_order = "<response_a>\nfirst" in question.messages[0].content
        return decided(constraint="Rhyme.", **({"better": "a"} if in_order else swapped))

    assert (await examine(reply, pair=("first", "second"))).outcome == outcome


async def test_the_tutor_is_told_which_answer_was_cut_off(tutor):
    seen = []
    await tutor(lambda q: seen.append(q.messages[0].content) or NO).examine(Case(SEED, "xy", truncated=[False, True]))
    assert "<response_a>\nx\n</response_a>" in seen[0]
    assert "<response_b>\ny\n[This response was cut off" in seen[0]


@pytest.mark.parametrize("prompt", ["Explain tides in one sentence.", "Write a 500-word essay on rain."])
async def test_no_length_is_added_to_a_prompt_whose_own_is_within_a_sentence(examine, prompt):
    seed = Revision("p", 0, (Turn("user", prompt),), SEED.rubric)
    assert "contradicts" in (await examine(yes("Write at least three sentences."), seed)).reason


@pytest.mark.parametrize(
    ("constraint", "reason"),
    [
        ("Make sure that it rhymes.", "already asks"),
        ("Avoid commas.", "repeats or contradicts"),
        ("Do not use the word 'poem'.", "may need"),
        ("Have the student add a title.", '"the student"'),
        ("Write exactly 40 words.", "exact number"),
    ],
)
async def test_a_refused_edit_gets_one_more_try_with_the_reason(examine, constraint, reason):
    def mends(question):
        text = question.messages[0].content
        return yes("Mention the sea." if constraint in text and reason in text else constraint)

    refused = await examine(yes(constraint), RHYMES)
    assert (refused.outcome, reason in refused.reason) == (Outcome.REFUSED, True)
    mended = await examine(mends, RHYMES)
    assert (mended.revision.number, mended.revision.constraint, len(mended.revision.rubric)) == (
        2,
        "Mention the sea.",
        3,
    )


@pytest.mark.parametrize(("preset", "held"), [("smoke", True), ("quickstart", False), ("paper", False)])
async def test_only_the_smoke_preset_fixes_how_a_constraint_opens(configure, preset, held):
    advisor, templates = ScriptedAdvisor(), load_templates(load_config(preset).run.templates)
    examination = await Tutor(configure(), templates, ScriptedEngines(advisor=advisor)).examine(Case(SEED, "ab"))
    assert examination.outcome is Outcome.MODIFIED
    assert ("Also, (" in json.dumps(advisor.questions[-1].form.schema)) is held


async def written(tutor, criteria):
    return await tutor(json.dumps({"criteria": criteria})).write_rubric(SEED.messages, 0)


@pytest.mark.parametrize("weights", [[], [0, 0], [-1, 2], [float("nan")], [1] * 21])
async def test_a_written_rubric_is_validated(tutor, weights):
    with pytest.raises(BadReplyError):
        await written(tutor, [{"criterion": f"Is it {n}?", "weight": weight} for n, weight in enumerate(weights)])


async def test_a_written_rubric_has_no_repeats_and_names_no_check_itself(tutor):
    criterion = {"criterion": "Is it good?", "weight": 75, "check": {"id": "punctuation:no_comma"}}
    assert await written(tutor, [criterion, criterion]) == (Criterion("Is it good?", 75),)


@given(
    st.lists(st.tuples(st.sampled_from(["append", "reset", "retire"]), st.text("a .\n", max_size=4), st.integers(0, 3)))
)
def test_any_history_equals_the_seed_with_what_is_still_in_force(edits):
    revision, in_force = SEED, []
    for number, (edit, text, count) in enumerate(edits):
        added = text, [Criterion(f"{number}.{index}", 1) for index in range(count)]
        if edit != "retire":
            revision, in_force = getattr(revision, edit)(*added), [*in_force * (edit == "append"), added]
        elif in_force:
            revision = revision.retire(revision.constraints[count % len(in_force)], "why")
            del in_force[count % len(in_force)]
    expected = SEED
    for added in in_force:
        expected = expected.append(*added)
    assert (revision.messages, revision.rubric, revision.base_rubric) == (
        expected.messages,
        expected.rubric,
        SEED.rubric,
    )


async def test_reset_shows_the_current_prompt_and_replaces_its_constraint(examine):
    revision = (
        await examine(
            lambda q: yes("Also, hum.") if "rhyme" in q.messages[0].content else NO, RHYMES, tutor__edit="reset"
        )
    ).revision
    assert (revision.number, revision.messages[-1].content) == (2, "Write a poem. Use no commas. Also, hum.")
    assert [each.criterion for each in revision.rubric] == [
        "Is it a poem?",
        'Does the response follow the instruction "Also, hum"?',
    ]


async def test_a_rewrite_gets_a_new_rubric_or_else_changes_nothing(examine):
    def reply(rubric):
        return lambda q: rubric if "criteria" in q.form.schema["properties"] else decided(prompt="Write a sonnet.")

    revision = (await examine(reply(RUBRIC), RHYMES, tutor__edit="rewrite")).revision
    assert (revision.messages, revision.constraints) == ((*HISTORY, Turn("user", "Write a sonnet.")), ())
    assert [each.criterion for each in revision.rubric] == ["Does the response help?"]
    assert (await examine(reply("{}"), tutor__edit="rewrite")).outcome is Outcome.FAILED
    assert (
        await examine(decided(prompt="Write a poem; use no commas"), tutor__edit="rewrite")
    ).outcome is Outcome.FAILED


async def test_the_rubric_edit_leaves_the_prompt_and_repeats_no_criterion(examine):
    revision = (await examine(plausible_reply, tutor__edit="rubric")).revision
    assert (revision.messages, len(revision.rubric), revision.edit) == (SEED.messages, 2, "rubric")
    assert (await examine(plausible_reply, revision, tutor__edit="rubric")).outcome is Outcome.REFUSED


async def test_evolutions_chain_and_a_failed_link_stays_put(examine):
    replies = iter([decided(prompt="One."), "?", "?", "?", decided(prompt="Two."), decided(prompt="x" * 9000), RUBRIC])
    seen = []

    def reply(question):
        seen.append(question.messages[0].content)
        return next(replies)

    revision = (await examine(reply, tutor__trigger="always", tutor__edit="evolve", tutor__evolutions=4)).revision
    assert (revision.number, revision.edit, revision.messages[-1].content) == (1, "evolve", "Two.")
    assert ["One." in each for each in seen] == [False, True, True, True, True, False, False]


async def test_a_checked_constraint_is_ours_in_words_and_must_be_compatible(examine):
    def pick(name, revision=SEED, **args):
        return examine(decided(check={"id": name, "args": args}, weight=50), revision, tutor__edit="append_checked")

    revision, check = (await pick("change_case:english_lowercase")).revision, Check("change_case:english_lowercase")
    assert revision.rubric[-1] == Criterion(check.rule().demand(), 30, check)
    assert revision.messages[-1].content.endswith(check.rule().demand())
    assert (await pick("change_case:english_capital", revision)).outcome is Outcome.REFUSED
    for name in ("os:system", "json:value", "keywords:existence"):
        assert (await pick(name)).outcome is Outcome.FAILED


async def test_mismatched_pairs_come_from_the_tutors_model(examine):
    examination = await examine(lambda q: NO if q.form else f"answer {q.seed}", pair=(), tutor__trigger="mismatched")
    assert (examination.outcome, len(set(examination.pair))) == (Outcome.DECLINED, 2)


@pytest.mark.parametrize("domain", ["reasoning", "code", "sourcing"])
async def test_a_domain_steers_the_constraint(examine, domain):
    def reply(question):
        steered = TEMPLATES[f"domain_{domain}"].render() in question.messages[0].content
        return yes("Also, x.") if steered else decided()

    assert (await examine(reply, tutor__domain=domain)).outcome is Outcome.MODIFIED


@pytest.mark.parametrize(
    ("answers", "rewards", "selected"),
    [
        ("abcd", [90, 92, 90, 92], True),
        ("abcd", [90, 96, 90, 96], False),
        ("abcd", [90, 90, 90, None], False),
        ([""] * 4, [0] * 4, False),
    ],
)
def test_variance_needs_enough_real_scores_that_agree(answers, rewards, selected):
    case = Case(SEED, answers, base_rewards=rewards)
    assert triggers.decide(TutorConfig(trigger="variance"), case).selected is selected


@pytest.mark.parametrize(("gap", "typical", "selected"), [(0, 20, 0), (20, 20, 25), (60, 20, 75), (0, 0, 25)])
def test_gap_selects_in_proportion(gap, typical, selected):
    cases = [Case(SEED, "ab", [10, 10 + gap], draw=(n + 0.5) / 100, typical_gap=typical) for n in range(100)]
    assert sum(triggers.decide(TutorConfig(trigger="gap", share=0.25), each).selected for each in cases) == selected


@pytest.mark.parametrize(
    ("visits", "retired"),
    [
        ([(1, [0, 50]), (1, [10])], True),
        ([(1, [0, 51]), (1, [0])], False),
        ([(1, [0])], False),
        ([(1, [0]), (0, [0])], False),
        ([(1, [0, None]), (1, [0])], False),
        ([(1, []), (1, [0])], False),
    ],
)
def test_only_real_misses_retire_a_constraint(visits, retired):
    seen = [Visit("key", revision, [{"Does it rhyme?": score} for score in scores]) for revision, scores in visits]
    assert bool(rules.retirement(Case(RHYMES, visits=seen), 2)) is retired
    assert not rules.retirement(Case(RHYMES, visits=seen), 0)


async def test_a_retired_constraint_does_not_come_back(tutor):
    examination = await tutor(yes("Also, rhyme!")).examine(Case(SEED, "ab", retired=["Also, rhyme."]))
    assert examination.outcome is Outcome.REFUSED


async def test_a_retired_criterion_does_not_come_back(tutor):
    grown = (await tutor(plausible_reply, tutor__edit="rubric").examine(Case(SEED, "ab"))).revision
    retired = grown.retire(grown.constraints[0], "why")
    again = await tutor(plausible_reply, tutor__edit="rubric").examine(
        Case(retired, "ab", retired=[retired.constraint])
    )
    assert (again.outcome, again.reason) == (Outcome.REFUSED, "this constraint was retired")


async def test_a_trigger_is_never_asked_without_answers(examine):
    trigger = name_function("tutor.trigger", lambda case: all(case.rewards))
    assert (await examine(plausible_reply, pair=(), tutor__trigger=trigger)).outcome is Outcome.DECLINED


async def test_a_first_evolution_that_fails_does_not_end_the_chain(examine):
    replies = iter(["?", "?", "?", decided(prompt="Two."), RUBRIC])
    settings = {"tutor__trigger": "always", "tutor__edit": "evolve", "tutor__evolutions": 2}
    assert (await examine(lambda _: next(replies), **settings)).revision.messages[-1].content == "Two."
