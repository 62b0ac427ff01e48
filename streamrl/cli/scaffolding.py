"""`streamrl init`."""

from pathlib import Path

from streamrl import templating
from streamrl.cli.terminal import say
from streamrl.config_files import PRESETS
from streamrl.errors import FatalError, suggest


def write_project(folder: Path, preset: str) -> None:
    if preset not in PRESETS:
        raise FatalError(f"unknown preset {preset}; {suggest(preset, PRESETS)}")
    config = folder / f"{preset}.toml"
    text = PRESETS[preset].read_text().replace("[run]\n", '[run]\ntemplates = "templates"\n')
    files = {config: text.replace('# path = "data/', 'path = "data/').encode()}
    for name, source in (("data", PRESETS[preset].parent / "data"), ("templates", templating.BUILT_IN)):
        files |= {folder / name / file.name: file.read_bytes() for file in source.iterdir()}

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
