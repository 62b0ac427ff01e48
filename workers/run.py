"""Opening a run: checking what it needs, then registering it or picking it up again."""

import re
import secrets
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from pathlib import Path

from filelock import FileLock
from msgspec.structs import replace
from tenacity import Retrying, retry_if_exception_type, stop_after_delay, wait_fixed

from streamrl.config import MODEL_ROLES, Config
from streamrl.config_files import FUNCTION_KEYS, SETTINGS, fixed_settings
from streamrl.data import file_digest
from streamrl.data.configured import heldout_prompts, training_prompts
from streamrl.errors import FatalError
from streamrl.hub import model_folder
from streamrl.plan import Plan
from streamrl.plugins import is_function, load_function
from streamrl.rewards.rubrics import REWARD_VERSION
from streamrl.run_folder import Identity, RunFolder, this_machine
from streamrl.seeds import digest
from streamrl.store import history, importing, jobs, runs, training, upgrades
from streamrl.store.database import Store, Transaction, open_database, public_url
from streamrl.templating import PromptTemplate, load_templates, templates_in_use
from streamrl.tokenizer import load_tokenizer

JOIN_SECONDS = 120

Settings = dict[str, object]


@dataclass
class Run:
    config: Config
    folder: RunFolder
    store: Store
    plan: Plan
    heldout: list[str]
    templates: dict[str, PromptTemplate]

    def current_plan(self, tx: Transaction) -> Plan:
        """Takes in prompts that were added. They never join a step that may be under way."""
        if history.prompt_count(tx, "train") > len(self.plan.prompt_ids):
            self.plan = Plan(self.config, history.first_epochs(tx))
        return self.plan


def open_run(config: Config) -> Run:
    """Register the run, or resume it. This is the scheduler's part, and loads no weights."""
    templates = load_templates(config.run.templates)
    files = {key: path and file_digest(path) for key, path in _data_files(config).items()}
    settings = _settings(config, templates) | files

    folder = RunFolder(config.run.dir)
    folder.create()
    with FileLock(folder.locks / "setup.lock"):
        engine = open_database(config.store.url, folder.database)
        known, url = folder.read_identity(), public_url(engine) if config.store.url else ""
        if url and known and known.store_url == url and (original := folder.copied_from()):
            raise FatalError(
                f"{folder.path} is a copy of {original}, and would write to its store; "
                "branch off with `streamrl fork`, or remove the original"
            )
        store = Store(engine, known.run_id if known else _new_run_id(folder))
        with store.transaction() as tx:
            registered = runs.find(tx)
        if not registered and folder.weights.path.exists():
            raise FatalError(f"{folder.path} holds a run that is not in {public_url(engine)}; restore its store.url")
        folder.write_identity(Identity(store.run_id, url, this_machine(), str(folder.path)))
        if not registered:
            _register(store, config, settings)
        with store.transaction(write=True) as tx:
            runs.hold_still(tx)
            plan = Plan(config, history.first_epochs(tx))
            _resume(tx, config, settings, plan, templates)
            return Run(config, folder, store, plan, history.prompt_ids(tx, "heldout"), templates)


def join_run(config: Config) -> Run:
    """Wait for the scheduler to open the run. A worker that cannot see its folder must not start one of its own."""
    templates = load_templates(config.run.templates)
    settings, folder = _settings(config, templates), RunFolder(config.run.dir)
    for attempt in Retrying(
        retry=retry_if_exception_type(_NotOpenError),
        stop=stop_after_delay(JOIN_SECONDS),
        wait=wait_fixed(0.5),
        reraise=True,
    ):
        with attempt:
            run = _join(config, folder, settings, templates)
    return run


class _NotOpenError(FatalError):
    pass


def _join(config: Config, folder: RunFolder, settings: Settings, templates: dict[str, PromptTemplate]) -> Run:
    if not (identity := folder.read_identity()):
        raise _NotOpenError(f"no scheduler has opened a run in {folder.path}; every worker needs the same run.dir")
    if identity.machine != this_machine() and not config.store.url.startswith("postgres"):
        # Its locks and shared memory do not cross a network file system, and it would be corrupted.
        raise _NotOpenError("SQLite works on one machine only, and the scheduler is not on this one; set store.url")
    with FileLock(folder.locks / "setup.lock"):
        store = Store(open_database(config.store.url, folder.database), identity.run_id)
        with store.transaction() as tx:
            record, first_epochs, heldout = (
                runs.find(tx),
                history.first_epochs(tx),
                history.prompt_ids(tx, "heldout"),
            )
        store.engine.dispose()
    if not record:
        raise _NotOpenError(f"the run in {folder.path} is not in this store; every worker needs the same store.url")
    if record.state is runs.State.FAILED:
        raise _NotOpenError(f"the run has stopped, and no scheduler has resumed it: {record.reason}")
    plan = Plan(config, first_epochs)
    if changed := [*_changes(record.settings, settings), *(["train.epochs"] * (plan.steps != record.planned_steps))]:
        raise _NotOpenError(f"{changed[0]} is not what the scheduler has; every worker needs the same config")
    return Run(config, folder, store, plan, heldout, templates)


def _data_files(config: Config) -> dict[str, str]:
    return {"data.path": config.data.path, "data.heldout": config.data.heldout}


def _settings(config: Config, templates: dict[str, PromptTemplate]) -> Settings:
    """What shapes the result. Files go by their digest."""
    for settings in (getattr(config, role) for role in MODEL_ROLES):
        if settings.engine != "openai":
            model_folder(settings.model, weights=False)
    context = load_tokenizer(config.policy.model).context
    if config.sampling.max_tokens >= context:
        raise FatalError(f"sampling.max_tokens leaves no room for a prompt in the policy's context of {context} tokens")
    for name in filter(is_function, attrgetter(*FUNCTION_KEYS)(config)):
        load_function(name)
    digests = {f"template.{use}": digest(templates[name].source) for use, name in templates_in_use(config).items()}
    # A folder may move, as a fork's does with its run. The learner holds the run to its starting weights.
    policy = {"policy.model": "a folder"} if Path(config.policy.model).is_dir() else {}
    policy["policy.tokenizer"] = load_tokenizer(config.policy.model).digest()
    return fixed_settings(config) | digests | policy | {"reward": REWARD_VERSION}


def _new_run_id(folder: RunFolder) -> str:
    # It becomes part of NATS subjects.
    return f"{re.sub(r'[^A-Za-z0-9_-]', '_', folder.path.name)[:40]}-{secrets.token_hex(4)}"


def _register(store: Store, config: Config, settings: Settings) -> None:
    heldout = heldout_prompts(config)
    prompts = training_prompts(config, heldout)
    # Any download or sampling is over by the first prompt, and so holds no lock on the store.
    first = next(prompts)
    with store.transaction(write=True) as tx:
        runs.register(tx, settings)
        importing.add_training_prompts(tx, chain([first], prompts))
        history.add_prompts(tx, "heldout", [replace(prompt, id=f"heldout/{prompt.id}") for prompt in heldout])


def _changes(recorded: Settings, settings: Settings) -> Settings:
    return {key: settings[key] for key, before in recorded.items() if settings.get(key, before) != before}


def _resume(
    tx: Transaction, config: Config, settings: Settings, plan: Plan, templates: dict[str, PromptTemplate]
) -> None:
    record, logged = runs.get(tx), training.last_logged_step(tx)
    changed = _changes(record.settings, settings)
    # What an upgrade changes is not the user's to accept, and is only recorded.
    shipped = (f"template.{use}" for use, name in templates_in_use(config).items() if templates[name].shipped)
    upgraded = {"reward", *shipped} if "reward" in changed else set()
    for key, value in changed.items():
        if key in upgraded:
            continue
        # The schedule of rounds is part of the plan, from which jobs have been issued.
        acceptable = key.startswith(("judge.", "tutor.", "writer.", "template.")) and key not in (
            "tutor.every",
            "tutor.start",
        )
        if not (acceptable and config.run.accept_changes):
            by_value = key in SETTINGS and SETTINGS[key].fixed
            change = f"{key} was {record.settings[key]} and is now {value}" if by_value else f"{key} has changed"
            remedy = "pass --set run.accept_changes=true" if acceptable else "choose a new run.dir"
            raise FatalError(f"cannot resume {config.run.dir}: {change}; change it back, or {remedy}")
    if plan.steps < logged:
        raise FatalError(f"cannot resume {config.run.dir}: it has reached step {logged}, and the plan has {plan.steps}")
    if changed.keys() <= upgraded and record.state is runs.State.FINISHED and plan.steps <= record.planned_steps:
        return
    if upgraded and not (config.judge.paper_reward or is_function(config.tutor.edit)):
        upgrades.rescale_constraints(tx)
    runs.change_settings(tx, changed, logged)
    if record.state is runs.State.FAILED:
        jobs.forget_drops(tx, logged + 1 if logged else 0)
    runs.resume(tx, config, plan)
