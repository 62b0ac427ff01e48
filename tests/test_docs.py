"""Every command, setting and link in the manual exists. test_docs_commands.py runs the commands."""

import re
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

from streamrl.cli.app import app
from streamrl.config_files import SETTINGS, read_overrides

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text() for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
SECTIONS = "|".join({key.partition(".")[0] for key in SETTINGS})
FILE_SUFFIXES = ("json", "db", "toml", "jsonl", "py")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)


def commands(text):
    for block in re.findall(r"```sh\n(.*?)```", text, re.S):
        for line in block.replace("\\\n", " ").splitlines():
            if (words := shlex.split(line, comments=True))[:1] == ["streamrl"]:
                yield words[1:]


@each_page
def test_commands_parse(page):
    for words in commands(PAGES[page]):
        command = get_command(app)
        while hasattr(command, "commands"):
            command = command.commands[words.pop(0)]
        options = command.make_context(command.name, words).params
        assert len(read_overrides(options.get("overrides") or [])) == len(options.get("overrides") or [])


@each_page
def test_settings_exist(page):
    named = set(re.findall(rf"`((?:{SECTIONS})\.\w+)[` =]", PAGES[page]))
    assert {key for key in named - SETTINGS.keys() if not key.endswith(FILE_SUFFIXES)} == set()


@each_page
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", PAGES[target], re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
