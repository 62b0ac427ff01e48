import json
from contextlib import aclosing
from pathlib import Path

import pytest
from hypothesis import settings

from streamrl.config_files import URL_VARIABLES, load_config
from streamrl.engines.pool import Engines
from streamrl.engines.remote import replicas, sampler
from streamrl.engines.remote.sglang import ADMIN_KEY
from tests import servers, tiny
from tests.fake_servers import FakeSglang

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

SHARED_DATA = Path(__file__).parents[2] / "shared" / "data"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# With these a tutor of random weights says yes to about half of its pairs, and with the built-in ones to few.
SMOKE_TEMPLATES = Path(__file__).parents[1] / "streamrl" / "presets" / "smoke" / "templates"
JUDGED = [{"criterion": "Is it good?", "weight": 100}]


@pytest.fixture(autouse=True)
def no_servers_from_the_environment(monkeypatch):
    for variable in URL_VARIABLES.values():
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def nats(tmp_path_factory):
    with servers.Nats(tmp_path_factory.mktemp("nats")) as server:
        yield server


@pytest.fixture(scope="session")
def postgres():
    with servers.running_postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def store_url(request):
    return request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else ""


@pytest.fixture
def shared_data():
    if not SHARED_DATA.is_dir():
        pytest.skip(f"the public data sets are not in {SHARED_DATA}")
    return SHARED_DATA


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def prompt_rows(count, rubric=JUDGED):
    return [{"id": f"p{number}", "prompt": f"Prompt {number}.", "rubric": rubric} for number in range(count)]


def heldout_rows(count):
    return [row | {"prompt": f"Unseen {row['id']}."} for row in prompt_rows(count)]


@pytest.fixture
def config_file(tmp_path, model):
    write_rows(tmp_path / "prompts.jsonl", prompt_rows(8))
    path = tmp_path / "tiny.toml"
    path.write_text(f"""
        run.dir = "run"
        run.stall_seconds = 60
        data.path = "prompts.jsonl"
        policy = {{model = "{model}", thinking = false}}
        judge = {{model = "{model}", kind = "logit", thinking = false, reason_chars = 10, guards = false}}
        tutor = {{thinking = false, reason_chars = 10}}
        writer.max_criteria = 2
        sampling = {{group_size = 4, heldout_size = 2, max_tokens = 8}}
        [train]
        epochs = 2
        batch_prompts = 4
        minibatch_prompts = 1
        learning_rate = 1e-3
        warmup_steps = 2
    """)
    return path


@pytest.fixture
def configure(config_file):
    """`configure(train__epochs=3)` is the tiny config with `train.epochs` overridden."""

    def load(**overrides):
        return load_config(str(config_file), [f"{key.replace('__', '.')}={value}" for key, value in overrides.items()])

    return load


@pytest.fixture
async def start_server(model, monkeypatch):
    """Starts fake servers, and afterwards checks that none of them saw a request that breaks its contract."""
    monkeypatch.setenv(ADMIN_KEY, FakeSglang.admin_key)
    monkeypatch.setattr(replicas, "FIRST_PAUSE_SECONDS", 0.02)
    monkeypatch.setattr(sampler, "SETTLE_SECONDS", 0)
    started = []

    async def start(kind, **options):
        started.append(await kind(options.pop("model", model), **options).start())
        return started[-1]

    yield start
    for server in started:
        await server.stop()
    assert [violation for server in started for violation in server.violations] == []


@pytest.fixture
async def engines():
    async with aclosing(Engines()) as opened:
        yield opened


def on_servers(role, *servers):
    return {f"{role}__engine": servers[0].engine, f"{role}__urls": ",".join(server.url for server in servers)}
