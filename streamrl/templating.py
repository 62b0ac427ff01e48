"""The prompts for judge and tutor, from files that a user can replace."""

import re
from collections.abc import Sequence
from pathlib import Path

from jinja2 import StrictUndefined, Template, TemplateSyntaxError, meta
from jinja2.sandbox import SandboxedEnvironment

from streamrl.config import Config
from streamrl.errors import FatalError, suggest
from streamrl.plugins import is_function
from streamrl.prompts import Conversation, Turn

PACKAGE = Path(__file__).parent.resolve()
BUILT_IN = PACKAGE / "templates"
# Given to a template, although the built-in one has no use for them.
OPTIONAL_VARIABLES = {"edit_append": {"demands"}}

Value = str | int | Sequence[str]

_JINJA = SandboxedEnvironment(undefined=StrictUndefined, trim_blocks=True)


class PromptTemplate:
    def __init__(self, source: str, *, shipped: bool = False) -> None:
        self.source, self.shipped = source, shipped
        self._template: Template = _JINJA.from_string(source)
        self.variables = meta.find_undeclared_variables(_JINJA.parse(source))
        tags = "|".join({"think", *re.findall(r"</(\w+)>", source)})
        self._markup = re.compile(rf"<(?=\s*/?\s*(?:{tags})\s*>|\|\w+\|>)", re.IGNORECASE)

    def fill(self, **values: Value) -> Conversation:
        return (Turn("user", self.render(**values)),)

    def render(self, **values: Value) -> str:
        """Values stay text: none can close the template's tags, open thinking or pass for a control token."""
        return self._template.render({name: self._escape(value) for name, value in values.items()})

    def _escape(self, value: Value) -> object:
        if isinstance(value, str):
            return self._markup.sub("&lt;", value)
        return value if isinstance(value, int) else list(map(self._escape, value))


def templates_in_use(config: Config) -> dict[str, str]:
    """The name of the template that a run has for each use."""
    edit = config.tutor.edit
    names = {"judge": f"judge_{config.judge.kind}", "rubric": "rubric", "harden": "harden"}
    names["examine"] = "examine_rubric" if edit == "rubric" else "examine"
    if not is_function(edit):
        names |= {"edit": f"edit_{'append' if edit == 'reset' else edit}", "domain": f"domain_{config.tutor.domain}"}
        names["retry"] = "retry"
    return names


def load_templates(folder: str = "") -> dict[str, PromptTemplate]:
    templates = {path.stem: read_template(path) for path in BUILT_IN.glob("*.jinja")}
    if folder and not Path(folder).is_dir():
        raise FatalError(f"run.templates is {folder}, which is not a folder")
    for path in Path(folder).glob("*.jinja") if folder else ():
        if path.stem not in templates:
            raise FatalError(f"{path} replaces no template; {suggest(path.stem, templates)}")
        templates[path.stem] = read_replacement(path, templates[path.stem])
    return templates


def read_replacement(path: Path, original: PromptTemplate) -> PromptTemplate:
    replacement = read_template(path)
    known = original.variables | OPTIONAL_VARIABLES.get(path.stem, set())
    if unknown := min(replacement.variables - known, default=None):
        raise FatalError(f"{path} uses the unknown variable {unknown}; {suggest(unknown, known)}")
    return replacement


def read_template(path: Path) -> PromptTemplate:
    try:
        return PromptTemplate(path.read_text(encoding="utf-8-sig"), shipped=path.resolve().is_relative_to(PACKAGE))
    except UnicodeDecodeError:
        raise FatalError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except TemplateSyntaxError as error:
        raise FatalError(f"{path}, line {error.lineno}: {error.message}") from None
