"""Reading a config from a preset or a TOML file, with overrides."""

import os
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any, get_type_hints

import msgspec

from streamrl.config import Config
from streamrl.errors import FatalError, suggest

PRESETS = {path.stem: path for path in (Path(__file__).parent / "presets").glob("*.toml")}
URL_VARIABLES = {"bus.url": "STREAMRL_BUS_URL", "store.url": "STREAMRL_STORE_URL"}
REQUIRED = ("data.path", "policy.model", "judge.model")


@dataclass(frozen=True)
class Setting:
    type: Any
    description: str
    path: bool
    fixed: bool


def _settings() -> dict[str, Setting]:
    settings = {}
    for section, struct in get_type_hints(Config).items():
        for field in msgspec.structs.fields(struct):
            meta = field.type.__metadata__[-1]
            settings[f"{section}.{field.name}"] = Setting(field.type, meta.description, **meta.extra)
    return settings


SETTINGS = _settings()


def fixed_settings(config: Config) -> dict[str, Any]:
    return {key: attrgetter(key)(config) for key, setting in SETTINGS.items() if setting.fixed}


def load_config(source: str, overrides: Sequence[str] = ()) -> Config:
    file = PRESETS.get(source, Path(source).expanduser())
    values = {key: _read_value(key, value, file.parent) for key, value in _read_file(file).items()}
    for override in overrides:
        key, value = _split_override(override)
        values[key] = _read_value(key, value, Path.cwd())

    for key in REQUIRED:
        if not values.get(key):
            raise FatalError(f"{key} is not set; add it to the config or pass --set {key}=...")
    fallbacks = {key: os.environ.get(variable, "") for key, variable in URL_VARIABLES.items()}
    fallbacks |= {"run.dir": str(Path("runs", file.stem).resolve()), "tutor.model": values["judge.model"]}
    values |= {key: fallback for key, fallback in fallbacks.items() if not values.get(key)}

    sections: dict[str, dict[str, Any]] = {}
    for key, value in values.items():
        section, name = key.split(".")
        sections.setdefault(section, {})[name] = value
    return msgspec.convert(sections, Config)


def _read_file(file: Path) -> dict[str, Any]:
    try:
        tables = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except OSError as error:
        presets = ", ".join(sorted(PRESETS))
        raise FatalError(f"cannot read the config {file}: {error.strerror}; the presets are {presets}") from None
    except UnicodeDecodeError:
        raise FatalError(f"{file} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise FatalError(f"{file} is not valid TOML: {error}") from None
    values: dict[str, Any] = {}
    for section, table in tables.items():
        if isinstance(table, dict):
            values |= {f"{section}.{name}": value for name, value in table.items()}
        else:
            values[section] = table
    return values


def _split_override(override: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in override.partition("="))
    if not equals:
        raise FatalError(f"--set takes key=value, not {override!r}")
    if not value.startswith(('"', "'", "[")):
        return key, value
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        raise FatalError(f"bad value for {key}: a quote or bracket is not closed") from None


def _read_value(key: str, value: Any, base: Path) -> Any:
    if key not in SETTINGS:
        same_name = [known for known in SETTINGS if known.endswith("." + key.rpartition(".")[2])]
        raise FatalError(f"unknown key {key}; {suggest(key, same_name or SETTINGS)}")
    setting = SETTINGS[key]
    if value == "" and attrgetter(key)(Config()) is None:
        return None
    try:
        value = msgspec.convert(value, setting.type, strict=False)
    except msgspec.ValidationError as error:
        choices = msgspec.json.schema(setting.type).get("enum")
        problem = f"choose from {', '.join(choices)}" if choices else str(error).replace("`", "")
        raise FatalError(f"bad value for {key}: {value!r}; {problem}") from None
    if value and (setting.path or key.endswith(".model")):
        path = (base / Path(value).expanduser()).resolve()
        if setting.path or path.is_dir():
            return str(path)
    return value
