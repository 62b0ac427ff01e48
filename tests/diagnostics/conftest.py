"""Running the checks in this process, on engines that follow a script."""

import json
import re

import pytest

from streamrl.cli import checking
from streamrl.engines import pool
from tests.fakes import ScriptedAdvisor, ScriptedEngines


def tagged(text, tag):
    return re.search(rf"<{tag}>\n(.*)\n</{tag}>", text, re.S)[1]


class ScoringAdvisor(ScriptedAdvisor):
    """`score(response, criterion, seed)` for both kinds of judge, and `other(question)` for any other call."""

    def __init__(self, score, other=None):
        super().__init__(self._reply)
        self.score, self.other, self.judged = score, other, []

    def _reply(self, question):
        text = question.messages[0].content
        if "<criterion>" not in text:
            return self.other(question)
        self.judged.append(tagged(text, "response"))
        return f"Fair.\nScore: {self.score(self.judged[-1], tagged(text, 'criterion'), question.seed)}"

    async def choose(self, conversations, choices):
        texts = [messages[0].content for messages in conversations]
        asked = [
            re.search(r"\n\n(?:Does the response meet this criterion\? )?(.*)\sAnswer Yes or No.$", t) for t in texts
        ]
        shares = [self.score(tagged(each.string, "response"), each[1], 0) / 100 for each in asked]
        return [[{"Yes": share, "No": 1 - share}.get(choice, 0) for choice in choices] for share in shares]


@pytest.fixture
def run_check(config_file, monkeypatch, capsys):
    """Gives the JSON report with its findings by name, or the text. Without an advisor, the engines are real."""

    async def run(subject, advisor=None, *, labelled=None, prompts=32, skip=(), as_json=True, **settings):
        if advisor:
            monkeypatch.setattr(pool, "Engines", lambda: ScriptedEngines(advisor=advisor))
        overrides = [f"{key.replace('__', '.')}={value}" for key, value in settings.items()]
        request = checking.Request(str(config_file), overrides, labelled and str(labelled), prompts, as_json)
        await (checking.check_judge(request, skip) if subject == "judge" else checking.check_tutor(request))
        output = capsys.readouterr().out
        if not as_json:
            return output
        report = json.loads(output)
        return report | {"findings": {each["check"]: each for each in report["findings"]}}

    return run


def having(status, report):
    return {name for name, finding in report["findings"].items() if finding["status"] == status}
