"""The prompts for judge and tutor, from files that a user can replace."""

import re
from pathlib import Path

from jinja2 import StrictUndefined, Template, TemplateSyntaxError, meta
from jinja2.sandbox import SandboxedEnvironment

from streamrl.errors import FatalError, suggest
from streamrl.prompts import Conversation, Turn

BUILT_IN = Path(__file__).parent / "templates"

_JINJA = SandboxedEnvironment(undefined=StrictUndefined, trim_blocks=True)


class PromptTemplate:
    def __init__(self, source: str) -> None:
        self.source = source
        self._template: Template = _JINJA.from_string(source)
        self.variables = meta.find_undeclared_variables(_JINJA.parse(source))
        tags = "|".join({"think", *re.findall(r"</(\w+)>", source)})
        self._markup = re.compile(rf"<(?=\s*/?\s*(?:{tags})\s*>|\|\w+\|>)", re.IGNORECASE)

    def fill(self, **values: str | int) -> Conversation:
        """Values stay text: none can close the template's tags, open thinking or pass for a control token."""
        escaped = {
            name: self._markup.sub("&lt;", value) if isinstance(value, str) else value for name, value in values.items()
        }
        return (Turn("user", self._template.render(escaped)),)


def load_templates(folder: str = "") -> dict[str, PromptTemplate]:
    templates = {path.stem: _read(path) for path in BUILT_IN.glob("*.jinja")}
    if folder and not Path(folder).is_dir():
        raise FatalError(f"run.templates is {folder}, which is not a folder")
    for path in Path(folder).glob("*.jinja") if folder else ():
        if path.stem not in templates:
            raise FatalError(f"{path} replaces no template; {suggest(path.stem, templates)}")
        replacement, known = _read(path), templates[path.stem].variables
        if unknown := min(replacement.variables - known, default=None):
            raise FatalError(f"{path} uses the unknown variable {unknown}; {suggest(unknown, known)}")
        templates[path.stem] = replacement
    return templates


def _read(path: Path) -> PromptTemplate:
    try:
        return PromptTemplate(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise FatalError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except TemplateSyntaxError as error:
        raise FatalError(f"{path}, line {error.lineno}: {error.message}") from None
