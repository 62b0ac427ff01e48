"""Every schema that is sent, against llguidance as the servers call it and against OpenAI's strict subset."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer

from streamrl.engines.base import JsonSchema
from streamrl.prompts import Revision, Turn
from streamrl.rewards.rubrics import Criterion
from streamrl.rewards.verifier import CRITERIA_A_CALL, verifier_form, verifier_reply
from streamrl.rewards.writing import rubric_schema
from streamrl.templating import load_templates
from streamrl.tutoring import Case
from streamrl.tutoring.tutor import EDITS, Tutor
from tests.fakes import ScriptedAdvisor, ScriptedEngines

BYTES = LLTokenizer("byte")
STRICT_KEYWORDS = {"type", "enum", "anyOf", "properties", "required", "additionalProperties", "items"}
STRICT_KEYWORDS |= {"pattern", "maxLength", "minimum", "maximum", "minItems", "maxItems"}


def as_served(form):
    """A server's own setting is only the default, and the schema's layout goes over it."""
    grammar = LLMatcher.grammar_from_json_schema(json.dumps(form.with_layout), {"whitespace_flexible": True})
    assert LLMatcher.validate_grammar_with_warnings(grammar) == (False, [])
    return grammar


def allows(form, text):
    matcher = LLMatcher(BYTES, as_served(form), log_level=0)
    return matcher.consume_tokens(BYTES.tokenize_str(text)) and matcher.is_accepting()


def assert_strict(schema):
    assert schema.keys() <= STRICT_KEYWORDS
    assert ("type" in schema) != ("anyOf" in schema)
    if schema.get("type") == "object":
        assert (schema["required"], schema["additionalProperties"]) == (list(schema["properties"]), False)
    items = [schema["items"]] if "items" in schema else []
    for part in (*schema.get("properties", {}).values(), *schema.get("anyOf", ()), *items):
        assert_strict(part)


@pytest.mark.parametrize("trigger", ["pairwise", "always"])
@pytest.mark.parametrize("edit", EDITS)
async def test_the_tutors_forms(configure, edit, trigger):
    advisor, config = ScriptedAdvisor(), configure(tutor__edit=edit, tutor__trigger=trigger)
    revision = Revision("p", 0, (Turn("user", "Greet me."),), (Criterion("Is it kind?", 1),))
    await Tutor(config, load_templates(), ScriptedEngines(advisor=advisor)).examine(Case(revision, ["a", "b"]))
    assert advisor.questions
    for form in (question.form for question in advisor.questions):
        assert form.schema["type"] == "object"
        assert_strict(form.schema)
        as_served(form)


def test_the_verifiers_form_has_one_layout_and_counts_past_nine():
    form, reply = verifier_form(CRITERIA_A_CALL, 10), verifier_reply([('a "b"\n', True)] * CRITERIA_A_CALL)
    assert_strict(form.schema)
    assert allows(form, reply)
    assert not allows(form, reply.replace(": ", ":"))
    assert not allows(form, verifier_reply([("much too long", True)] * CRITERIA_A_CALL))


def test_the_writers_pattern_cannot_leave_its_string():
    form = JsonSchema(rubric_schema(2))
    assert_strict(form.schema)
    reply = json.dumps({"criteria": [{"criterion": 'Does it say "hi"?', "weight": 50}]})
    assert allows(form, reply)
    assert not allows(form, reply.replace("\\", ""))
