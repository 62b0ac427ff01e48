"""Print docs/configuration.md from the config's types."""

import json
from itertools import groupby
from operator import attrgetter

from streamrl.config import Config
from streamrl.config_files import FUNCTION_KEYS, REQUIRED, SETTINGS

INTRODUCTION = """\
# Configuration

<!-- Written by `make docs` from streamrl/config.py. -->

`CONFIG` is a TOML file or a preset's name. `--set key=value` overrides it, and an empty value unsets a key.
A file that starts with `extends = "paper"`, or another preset or file, takes its settings but for `run.dir`.
Paths in a file are relative to that file; paths on the command line, to the current folder.

A setting marked **fixed** shapes the result, so a run refuses to resume with another value.
"""


def row(key: str) -> str:
    setting, default = SETTINGS[key], attrgetter(key)(Config())
    shown = "required" if key in REQUIRED else "" if default in (None, "", ()) else f"`{json.dumps(default)}`"
    choices = [f"`{choice}`" for choice in setting.choices if f"`{choice}`" not in setting.description]
    choices += ["or [a function](python.md)"] * (key in FUNCTION_KEYS)
    listed = f" One of {', '.join(choices)}." if choices else ""
    return f"| `{key}` | {shown} | {'fixed' * setting.fixed} | {setting.description}{listed} |"


print(INTRODUCTION, end="")
for section, keys in groupby(SETTINGS, lambda key: key.partition(".")[0]):
    print(f"\n## {section}\n\n| Key | Default | | Meaning |\n|---|---|---|---|")
    print("\n".join(map(row, keys)))
