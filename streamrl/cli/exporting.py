"""`streamrl export` and `streamrl fork`."""

import json
import shutil
from collections.abc import Collection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec

from streamrl.cli.reporting import open_store
from streamrl.cli.terminal import say
from streamrl.config import Config
from streamrl.config_files import MANNER, SHARED, from_values, shareable
from streamrl.data.forms import to_row
from streamrl.data.rows import Row
from streamrl.data.writing import write_rows
from streamrl.errors import FatalError, first_line
from streamrl.probes import PROBE_FILE
from streamrl.prompts import Split
from streamrl.run_folder import HEAD_FILE, RunFolder, kept_versions
from streamrl.store import exports, history, runs, training
from streamrl.store.database import Transaction


def kept_weights(tx: Transaction, folder: RunFolder) -> dict[int, Path]:
    """By step, for the steps after the start."""
    config = from_values(runs.get(tx).config).train
    kept = training.kept_weights(tx, kept_versions(config.max_lag), config.keep_snapshots)
    return {
        each.version: path for each in kept if each.version and (path := folder.weights.path / each.folder).is_dir()
    }


def require_step(kept: Collection[int], step: int) -> None:
    if step not in kept:
        others = f"; pass --step with one of {', '.join(map(str, sorted(kept)))}" if kept else ""
        raise FatalError(f"the weights of step {step} are not in the run's folder{others}")


def export_model(path: Path, out: Path, step: int | None) -> int:
    _require_empty(out)
    folder = RunFolder(path)
    with open_store(folder).transaction() as tx:
        available, latest = kept_weights(tx, folder), training.version(tx)
    if not latest:
        raise FatalError(f"{folder.path} has not finished a step yet, so there are no weights to export")
    require_step(available, step := latest if step is None else step)
    for_servers = shutil.ignore_patterns(HEAD_FILE, PROBE_FILE)
    try:
        out.mkdir(parents=True, exist_ok=True)
        # Copied aside first, so that an interrupted export never looks like a model.
        with TemporaryDirectory(dir=out) as draft:
            shutil.copytree(available[step], draft, ignore=for_servers, dirs_exist_ok=True)
            _add_chat_template(Path(draft))
            for file in list(Path(draft).iterdir()):
                file.rename(out / file.name)
    except OSError as error:
        raise FatalError(f"cannot export to {out}: {first_line(error)}") from None
    say(f"Wrote version {step} to {out}")
    return step


def _add_chat_template(model: Path) -> None:
    """A base model that has none was trained in our plain format, and must be prompted in it."""
    template, settings = model / "chat_template.jinja", model / "tokenizer_config.json"
    if not template.exists() and not (settings.exists() and json.loads(settings.read_bytes()).get("chat_template")):
        from streamrl.tokenizer import Tokenizer

        template.write_text(Tokenizer(model).chat_template, encoding="utf-8")


def export_data(path: Path, out: Path, step: int | None, split: Split = "train") -> None:
    if out.exists():
        raise FatalError(f"{out} exists already; choose a new name")
    with open_store(RunFolder(path)).transaction() as tx:
        if step is not None and not 0 <= step <= (reached := training.version(tx)):
            raise FatalError(f"the run has no step {step}; choose from 0 to {reached}")
        if not history.prompt_count(tx, split):
            raise FatalError(f"the run has no {split} prompts")
        count = write_rows(out, (_exported(each, tx.run_id) for each in exports.adapted_prompts(tx, split, step)))
    say(f"Wrote {count:,} prompts to {out}")


def _exported(adapted: exports.Adapted, run_id: str) -> Row:
    row = to_row(adapted.prompt) | {
        "id": adapted.prompt.id.removeprefix("heldout/"),
        "constraints": adapted.constraints,
    }
    origin = {"run_id": run_id, "first_epoch": adapted.first_epoch, "seed_prompt": adapted.seed}
    return row | {"provenance": origin | {"revision": len(adapted.edits), "edits": adapted.edits}}


def fork(path: Path, out: Path, step: int | None) -> None:
    """A new project, whose policy and prompts are those of one step of a run."""
    _require_empty(out)
    step = export_model(path, out / "model", step)
    with open_store(RunFolder(path)).transaction() as tx:
        settings, heldout = runs.get(tx).config, history.prompt_count(tx, "heldout")
    export_data(path, out / "prompts.jsonl", step)
    if heldout:
        export_data(path, out / "heldout.jsonl", step, "heldout")
    settings |= {"run.dir": "run", "policy.model": "model", "data.path": "prompts.jsonl", "data.limit": None}
    settings["data.heldout"] = "heldout.jsonl" if heldout else ""
    # Apart from null, which is only ever a default, a JSON value is TOML too.
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in _to_state(settings).items()]
    origin = f"# From step {step} of {RunFolder(path).path}. Add any bus.url, store.url, server_args and api_fields."
    (out / "fork.toml").write_text("\n".join([origin, *lines, ""]), encoding="utf-8")
    say(f"Next: streamrl train {out / 'fork.toml'}")


def _to_state(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings that a config must state, since it would neither default to them nor inherit them."""
    implied = msgspec.json.decode(msgspec.json.encode(shareable(Config())))
    for role, parent, manner in (("tutor", "judge", ()), ("writer", "tutor", MANNER)):
        names = [name for name in ("model", *SHARED) if f"{role}.{name}" in implied]
        shares = all(settings[f"{role}.{name}"] == settings[f"{parent}.{name}"] for name in names)
        inherited = [*manner, *(names if shares else ["model"])]
        implied |= {f"{role}.{name}": settings[f"{parent}.{name}"] for name in inherited}
        if not shares:
            # Naming its engine gives a role a place of its own.
            implied[f"{role}.engine"] = None
    return {key: value for key, value in settings.items() if value != implied.get(key, value)}


def _require_empty(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FatalError(f"{out} exists already; choose a new or empty folder")
