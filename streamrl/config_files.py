"""Reading a config from a preset or a TOML file, with overrides."""

import os
import re
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from operator import attrgetter
from pathlib import Path
from typing import Any, get_type_hints
from urllib.parse import quote, unquote

import msgspec

from streamrl.config import MODEL_ROLES, Config, ModelConfig
from streamrl.errors import FatalError, suggest

PRESET_FOLDER = Path(__file__).parent / "presets"
PRESETS = {str(path.relative_to(PRESET_FOLDER).with_suffix("")): path for path in PRESET_FOLDER.rglob("*.toml")}
DATA_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".csv", ".tsv", ".txt", ".gz")
URL_VARIABLES = {"bus.url": "STREAMRL_BUS_URL", "store.url": "STREAMRL_STORE_URL"}
REQUIRED = ("data.path", "policy.model", "judge.model")
# A role that has another's model, and no place of its own, shares that role's engine.
PLACEMENT = ("engine", "urls", "device", "port")
SHARED = (*PLACEMENT, "server_args", "api_key_env", "api_fields", "cache_tokens")
MANNER = ("thinking", "max_tokens", "temperature", "top_p", "top_k", "attempts", "concurrency", "request_seconds")
FUNCTION_KEYS = ("judge.reward", "tutor.trigger", "tutor.edit")


@dataclass(frozen=True)
class Setting:
    type: Any
    description: str
    path: bool
    fixed: bool

    @property
    def choices(self) -> list[str]:
        schema = msgspec.json.schema(self.type)
        return list(schema.get("enum") or schema.get("examples") or ())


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


def shareable(config: Config) -> dict[str, Any]:
    """Every setting, less those that may hold a secret, and those that `up` sets for each of its processes."""
    private = ("bus.url", "store.url", ".server_args", ".api_fields", "run.drain_seconds", "metrics.port")
    return {key: attrgetter(key)(config) for key in SETTINGS if not key.endswith(private)}


def from_values(values: dict[str, Any]) -> Config:
    sections: dict[str, dict[str, Any]] = {}
    for key in values.keys() & SETTINGS:
        section, name = key.split(".")
        sections.setdefault(section, {})[name] = values[key]
    return msgspec.convert(sections, Config)


def load_config(source: str, overrides: Sequence[str] = (), required: Sequence[str] = REQUIRED) -> Config:
    """`source` is a preset's name or a file, or empty for the defaults."""
    file = PRESETS.get(source, Path(source).expanduser())
    values = _read_with_parents(file, []) if source else {}
    values |= read_overrides(overrides)

    for key in required:
        if not values.get(key):
            raise FatalError(f"{key} is not set; add it to the config or pass --set {key}=...")
    fallbacks = {key: os.environ.get(variable, "") for key, variable in URL_VARIABLES.items()}
    fallbacks["run.dir"] = str(Path("runs", source.replace("/", "-") if source in PRESETS else file.stem).resolve())
    values |= {key: fallback for key, fallback in fallbacks.items() if not values.get(key)}
    _inherit(values, "tutor", "judge")
    _inherit(values, "writer", "tutor", MANNER)
    for key in URL_VARIABLES:
        credentials = values[key].partition("://")[2].rpartition("@")[0]
        # Parsers would take part of such a password for the host, and print it.
        if re.search("[@/?#]", credentials) and not values[key].startswith("sqlite"):
            raise FatalError(f"{key} has @, /, ? or # in its user or password; percent-encode it, as in %40 for @")

    config = from_values(values)
    _check_engines(config)
    return config


def read_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    return {key: _read_value(key, value, Path.cwd()) for key, value in map(_split_override, overrides)}


def _inherit(values: dict[str, Any], role: str, parent: str, always: Sequence[str] = ()) -> None:
    model = values[f"{role}.model"] = values.get(f"{role}.model") or values.get(f"{parent}.model", "")
    placed = any(f"{role}.{name}" in values for name in PLACEMENT)
    shares = model == values.get(f"{parent}.model", "") and not placed
    for name in ("engine", *always, *(SHARED if shares else ())):
        key = f"{parent}.{name}"
        values.setdefault(f"{role}.{name}", values.get(key, attrgetter(key)(Config())))


def _check_engines(config: Config) -> None:
    if config.policy.engine == "openai":
        raise FatalError("policy.engine cannot be openai, which takes no weights; choose local, vllm or sglang")
    for role in MODEL_ROLES:
        settings: ModelConfig = getattr(config, role)
        if settings.engine == "local" and (settings.urls or re.search("[,+]", settings.device)):
            raise FatalError(f"{role}.engine is local, which takes one device and no urls; choose vllm or sglang")
        if settings.engine == "openai" and not settings.urls:
            raise FatalError(f"{role}.urls is not set; give the API's base URL, which usually ends in /v1")
    for (first, one), (second, other) in combinations([(role, getattr(config, role)) for role in MODEL_ROLES], 2):
        shared = first != "policy" and all(getattr(one, name) == getattr(other, name) for name in ("model", *PLACEMENT))
        exclusive = first == "policy" or (one.starts_servers and other.starts_servers and not shared)
        if exclusive and set(one.server_urls) & set(other.server_urls):
            raise FatalError(
                f"the {first} and the {second} cannot share a server; change {second}.port or {second}.urls"
            )
    _check_gpus(config)


def _check_gpus(config: Config) -> None:
    """A server takes nearly all of a GPU's memory, unless its arguments say otherwise."""
    owners = dict.fromkeys(_gpus(config.train.device), "the learner")
    started: list[list[str]] = []
    for role in MODEL_ROLES:
        settings: ModelConfig = getattr(config, role)
        if settings.starts_servers and not settings.server_args and settings.server_urls not in started:
            started.append(settings.server_urls)
            for gpu in _gpus(settings.device):
                if gpu in owners:
                    raise FatalError(
                        f"the {role}'s server would share GPU {gpu} with {owners[gpu]}; change {role}.device, "
                        f"or limit the server's memory in {role}.server_args"
                    )
                owners[gpu] = f"the {role}'s"


def _gpus(devices: str) -> list[str]:
    return [gpu for name in devices.split(",") if name != "cpu" for gpu in re.findall(r"\d+", name) or ["0"]]


def _read_with_parents(file: Path, children: list[Path]) -> dict[str, Any]:
    raw = _read_file(file)
    inherited = {}
    if parent := str(raw.pop("extends", "")):
        if file.resolve() in children:
            raise FatalError(f"{file} extends itself")
        parent_file = PRESETS.get(parent, file.parent / Path(parent).expanduser())
        inherited = _read_with_parents(parent_file, [*children, file.resolve()])
        # Two configs must not train into one folder.
        inherited.pop("run.dir", None)
    return inherited | {key: _read_value(key, value, file.parent) for key, value in raw.items()}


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
    if not value.startswith(('"', "'", "[", "{")):
        return key, value
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        raise FatalError(f"bad value for {key}: write it as in TOML, with quotes around each string") from None


def _read_value(key: str, value: Any, base: Path) -> Any:
    if key not in SETTINGS:
        same_name = [known for known in SETTINGS if known.endswith("." + key.rpartition(".")[2])]
        raise FatalError(f"unknown key {key}; {suggest(key, same_name or SETTINGS)}")
    setting = SETTINGS[key]
    if value == "" and attrgetter(key)(Config()) is None:
        return None
    if isinstance(value, str) and attrgetter(key)(Config()) == ():
        value = value.split(",") if value else []
    try:
        value = msgspec.convert(value, setting.type, strict=False)
    except msgspec.ValidationError as error:
        problem = f"choose from {', '.join(setting.choices)}" if setting.choices else str(error).replace("`", "")
        if key.endswith(".urls"):
            raise FatalError(f"bad value for {key}: each must be an http or https URL without credentials") from None
        raise FatalError(f"bad value for {key}: {value!r}; {problem}") from None
    if key == "store.url" and (file := re.fullmatch(r"sqlite:///([^:?][^?]*)(.*)", value)):
        return f"sqlite:///{quote(str(base.resolve() / Path(unquote(file[1])).expanduser()))}{file[2]}"
    if key in FUNCTION_KEYS and ".py:" in value:
        return str(base.resolve() / Path(value).expanduser())
    if value and (setting.path or key.endswith(".model")):
        path = (base / Path(value).expanduser()).resolve()
        if key.startswith("data."):
            return data_source(value, base)
        if setting.path or path.is_dir():
            return str(path)
    return value


def data_source(name: str, base: Path) -> str:
    """An absolute path, or else the name of a data set on the hub."""
    path = (base / Path(name).expanduser()).resolve()
    on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+(:.+)?", name) and not name.lower().endswith(DATA_SUFFIXES)
    return name if on_hub and not path.exists() else str(path)
