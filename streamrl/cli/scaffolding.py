"""`streamrl init`."""

import re
from pathlib import Path

from streamrl import templating
from streamrl.cli.terminal import say
from streamrl.config_files import PRESET_FOLDER, PRESETS
from streamrl.errors import FatalError, suggest


def write_project(folder: Path, preset: str) -> None:
    if preset not in PRESETS:
        raise FatalError(f"unknown preset {preset}; {suggest(preset, PRESETS)}")
    config, text = folder / f"{preset.replace('/', '-')}.toml", PRESETS[preset].read_text()
    # A preset with a folder of its name has its own prompts and templates there.
    own = PRESET_FOLDER / preset
    sources = [("data", PRESET_FOLDER / "data"), ("templates", templating.BUILT_IN)]
    sources += [(name, own / name) for name in ("data", "templates")]
    text = text.replace(f'= "{preset}/', '= "')
    # A preset leaves out, as comments, the paths that only make sense in a folder of the user's own.
    text = re.sub(r"^# (?=(path|templates) = )", "", text, flags=re.MULTILINE)
    if "[run]" not in text:
        text = re.sub(r"^extends = .*\n", '\\g<0>run.templates = "templates"\n', text, flags=re.MULTILINE)
    files = {config: text.encode()}
    files |= {folder / name / file.name: file.read_bytes() for name, source in sources for file in source.glob("*.*")}

    for path, content in files.items():
        if path.exists() and path.read_bytes() != content:
            raise FatalError(f"{path} exists already; choose another folder")
    try:
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    except OSError as error:
        raise FatalError(f"cannot write to {folder}: {error.strerror}") from None
    say(f"Wrote {config}, with example prompts in {folder / 'data'} and the templates in {folder / 'templates'}.")
    say(f"Next: streamrl train {config}")
