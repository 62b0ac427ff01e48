"""Opening a run: checking what it needs, then registering it or picking it up again."""

import re
import secrets
from dataclasses import dataclass
from functools import partial

from filelock import FileLock
from msgspec.structs import replace

from streamrl.config import Config
from streamrl.config_files import fixed_settings
from streamrl.data import file_digest, select_prompts
from streamrl.errors import FatalError
from streamrl.hub import model_folder
from streamrl.plan import Plan
from streamrl.prompts import Conversation
from streamrl.run_folder import Identity, RunFolder
from streamrl.store import history, runs
from streamrl.store.database import Store, Transaction, open_database, public_url
from streamrl.templating import PromptTemplate, load_templates
from streamrl.tokenizer import load_tokenizer


@dataclass(frozen=True)
class Run:
    config: Config
    folder: RunFolder
    store: Store
    plan: Plan
    heldout: list[str]
    templates: dict[str, PromptTemplate]


def prompt_fits(config: Config, messages: Conversation) -> bool:
    """Within the prompt limit, and with room for the longest rollout in the policy's window."""
    tokenizer = load_tokenizer(config.policy.model)
    limit = min(config.data.max_prompt_tokens, tokenizer.context - config.sampling.max_tokens)
    return len(tokenizer.encode_chat(messages, think=config.policy.thinking)) <= limit


def open_run(config: Config) -> Run:
    """Loads no weights. Any number of workers may call it at once."""
    templates = load_templates(config.run.templates)
    files = {"data.path": config.data.path, "data.heldout": config.data.heldout}
    settings = fixed_settings(config) | {key: path and file_digest(path) for key, path in files.items()}
    _check_models(config)

    folder = RunFolder(config.run.dir)
    folder.create()
    with FileLock(folder.path / "setup.lock"):
        engine = open_database(config.store.url, folder.database)
        known = folder.read_identity()
        store = Store(engine, known.run_id if known else _new_run_id(folder))
        with store.transaction() as tx:
            record = runs.find(tx)
        if record:
            _refuse_changes(folder, record.settings, settings)
        elif folder.weights.path.exists():
            raise FatalError(f"{folder.path} holds a run that is not in {public_url(engine)}; restore its store.url")
        folder.write_identity(Identity(store.run_id, public_url(engine) if config.store.url else ""))
        if not record:
            _register(store, config, settings)
        with store.transaction(write=True) as tx:
            return Run(config, folder, store, _plan(tx, config), history.prompt_ids(tx, "heldout"), templates)


def _check_models(config: Config) -> None:
    for model in (config.policy.model, config.judge.model, config.tutor.model):
        model_folder(model, weights=False)
    context = load_tokenizer(config.policy.model).context
    if config.sampling.max_tokens >= context:
        raise FatalError(f"sampling.max_tokens leaves no room for a prompt in the policy's context of {context} tokens")


def _new_run_id(folder: RunFolder) -> str:
    # It becomes part of NATS subjects.
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', folder.path.name)[:40]}-{secrets.token_hex(4)}"


def _register(store: Store, config: Config, settings: dict[str, object]) -> None:
    fits, data = partial(prompt_fits, config), config.data
    training = select_prompts(data.path, fits, data.limit, config.run.seed)
    heldout = select_prompts(data.heldout, fits, None, config.run.seed) if data.heldout else []
    with store.transaction(write=True) as tx:
        runs.register(tx, settings)
        history.add_prompts(tx, "train", training)
        history.add_prompts(tx, "heldout", [replace(prompt, id=f"heldout/{prompt.id}") for prompt in heldout])


def _refuse_changes(folder: RunFolder, recorded: dict[str, object], settings: dict[str, object]) -> None:
    for key, before in recorded.items():
        if settings.get(key, before) != before:
            is_file = key in ("data.path", "data.heldout")
            change = f"the file in {key} has changed" if is_file else f"{key} was {before} and is now {settings[key]}"
            raise FatalError(f"cannot resume {folder.path}: {change}; change it back, or choose a new run.dir")


def _plan(tx: Transaction, config: Config) -> Plan:
    plan = Plan(config, history.prompt_ids(tx, "train"))
    runs.resume(tx, plan.steps, plan.groups)
    return plan
