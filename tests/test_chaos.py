"""`make chaos` runs this with 200 faults. By default each kind of fault happens once."""

import os
import random
import time
from collections import Counter

import msgspec
import pytest
import torch
from safetensors.torch import load_file

from streamrl.cli.adding import add_prompts
from streamrl.config_files import load_config
from streamrl.learning.trainer import Trainer
from streamrl.messages import Job, Role, ScoredGroup
from streamrl.store import schema, training
from streamrl.workers.run import open_run
from tests import servers
from tests.chaos import Cluster
from tests.chaos_worker import DEFAULT_TIMERS, POISON
from tests.conftest import JUDGED, SMOKE_TEMPLATES, prompt_rows, write_rows
from tests.groups import ALONE
from tests.pipeline import assert_each_trained_once, column, query

FAULTS, SEED = int(os.environ.get("CHAOS_FAULTS", 21)), int(os.environ.get("CHAOS_SEED", 0))
RECOVERY_SECONDS = 30
FAULTS_AT_A_TIME = 3


@pytest.fixture
def cluster(config_file, tmp_path):
    write_rows(tmp_path / "prompts.jsonl", [*prompt_rows(23), {"id": POISON, "prompt": "Fail.", "rubric": JUDGED}])
    (folder := tmp_path / "processes").mkdir()
    with servers.running_postgres() as postgres, servers.Nats(tmp_path / "nats") as nats:
        text = config_file.read_text().replace("epochs = 2", "epochs = 0\ncheckpoint_every = 2")
        text = text.replace("stall_seconds = 60", "stall_seconds = 120").replace("tutor = {", "tutor = {every = 18, ")
        bus = f'bus.url = "{nats.url}"\n' + ("" if DEFAULT_TIMERS else "bus.ack_seconds = 1\n")
        places = f'{bus}store.url = "{postgres.new_database()}"\n'
        # The random tutor's constraints are long, so a low limit refuses most of them and keeps the run quick.
        config_file.write_text(f'{places}data.max_prompt_tokens = 1100\nrun.templates = "{SMOKE_TEMPLATES}"\n{text}')
        run = open_run(load_config(str(config_file)))
        cluster = Cluster(run, config_file, folder, nats, postgres, random.Random(SEED))
        try:
            yield cluster
        finally:
            cluster.stop()


def position(cluster):
    """Changes whenever a job moves or a step is trained."""
    cluster.run.store.engine.dispose()
    return query(
        cluster.run, "SELECT (SELECT count(*) FROM steps), stage, count(*) FROM jobs GROUP BY stage ORDER BY stage"
    )


def seconds_until(cluster, condition, limit):
    started = time.monotonic()
    while not condition():
        assert time.monotonic() - started < limit, (position(cluster), cluster.workers)
        cluster.supervise(0.1)
    return time.monotonic() - started


def assert_nothing_stored_was_bought_again(diary):
    stored, received_late = set(), set()
    for event, *work, pid in map(str.split, diary.read_text().splitlines()):
        if event == "stored":
            stored.add(tuple(work))
        elif event == "received" and tuple(work) in stored:
            received_late.add((*work, pid))
        elif event == "bought":
            assert (*work, pid) not in received_late
    assert received_late


@pytest.mark.timeout(300 + 10 * FAULTS)
@pytest.mark.slow
def test_nothing_is_lost(cluster, tmp_path):
    run, faults, done, recoveries, steps = cluster.run, cluster.faults(), Counter(), [], []
    for role in Role:
        cluster.start(role)

    def step():
        return position(cluster)[0][0] if position(cluster) else 0

    seconds_until(cluster, step, 120)
    order = [name for _ in range(FAULTS) for name in cluster.draw.sample(list(faults), len(faults))][:FAULTS]
    for number, name in enumerate(order, 1):
        act, *arguments = faults[name]
        act(*arguments)
        done[name] += 1
        cluster.supervise(cluster.draw.uniform(0, 0.4))
        if number % FAULTS_AT_A_TIME == 0:
            before, trained = position(cluster), step()
            recoveries.append(seconds_until(cluster, lambda old=before: position(cluster) != old, RECOVERY_SECONDS))
            steps.append(seconds_until(cluster, lambda old=trained: step() > old, 60))
            seconds_until(cluster, cluster.has_no_rivals, RECOVERY_SECONDS)
            with run.store.transaction() as tx:
                rows = tx.rows(tx.select(schema.jobs).order_by(schema.jobs.c.updated_at.desc()).limit(12))
            cluster.recent_jobs = msgspec.convert(rows, list[Job])
        if number == FAULTS // 2:
            position(cluster)
            add_prompts(run.folder.path, write_rows(tmp_path / "more.jsonl", prompt_rows(27)))

    cluster.stop()
    position(cluster)
    last = column(run, "SELECT max(step) FROM jobs")[0]
    cluster.config_file.write_text(cluster.config_file.read_text() + f"\nmax_steps = {last}\n")
    for role in Role:
        cluster.start(role)
    seconds_until(cluster, lambda: not cluster.workers, 180)
    print(f"\n{FAULTS} faults of {len(done)} kinds over {last} steps; exit codes {dict(cluster.exits)}")
    print(f"slowest return to work {max(recoveries):.1f} s; slowest to a new step {max(steps):.1f} s")

    assert column(run, "SELECT state FROM runs") == ["finished"]
    assert set(query(run, "SELECT prompt_id, reason FROM jobs WHERE stage = 'dropped'")) == {
        (POISON, "rollout: this job always fails")
    }
    dropped = column(run, "SELECT count(*) FROM jobs WHERE stage = 'dropped' AND purpose = 'train'")[0]
    assert_each_trained_once(run, dropped)
    constraints = query(
        run,
        "SELECT prompt_id, revision + 1, constraint_text FROM examinations WHERE outcome IN ('modified', 'retired')",
    )
    revisions = query(run, "SELECT prompt_id, revision, constraint_text FROM prompt_revisions WHERE revision > 0")
    assert sorted(constraints) == sorted(revisions) != []
    assert_nothing_stored_was_bought_again(cluster.folder / "diary")
    assert any("cannot write" in log.read_text() for log in cluster.folder.glob("learner-*.log")) or FAULTS < 100
    assert len(list(run.folder.checkpoints.path.iterdir())) == 2

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    unbroken = Trainer(run.config, ALONE)
    for number in range(1, last + 1):
        unbroken.step(
            number, msgspec.msgpack.decode((cluster.folder / f"batch-{number}").read_bytes(), type=list[ScoredGroup])
        )
    torch.set_num_threads(threads)
    with run.store.transaction() as tx:
        [latest] = training.published(tx, 1)
    published = load_file(run.folder.weights.path / latest.folder / "model.safetensors")
    assert all(torch.equal(published[name], tensor) for name, tensor in unbroken.serving_weights().items())
