"""Running all five workers inside a test."""

import asyncio
from contextlib import aclosing

from sqlalchemy import text

from streamrl.bus.jetstream import JetStreamBus
from streamrl.bus.memory import MemoryBus
from streamrl.messages import Role
from streamrl.store import reports
from streamrl.workers.hosting import host
from streamrl.workers.run import open_run
from tests.fakes import ScriptedEngines


async def run_to_end(config, engines=None, roles=tuple(Role), bus=None):
    run = open_run(config)
    bus = bus or (await JetStreamBus.connect(config.bus, run.store.run_id) if config.bus.url else MemoryBus())
    async with aclosing(bus):
        await host(run, bus, roles, engines or ScriptedEngines())
    return run


def query(run, statement):
    with run.store.transaction() as tx:
        return [tuple(row) for row in tx.connection.execute(text(statement))]


def column(run, statement):
    return [row[0] for row in query(run, statement)]


def ledger(run):
    with run.store.transaction() as tx:
        return reports.ledger(tx)


def assert_each_trained_once(run, dropped=0):
    counts = ledger(run)
    assert counts.balanced
    assert (counts.trained, counts.dropped, counts.in_flight) == (counts.planned - dropped, dropped, 0)
    turns = query(run, f"SELECT epoch, prompt_id FROM trained_groups WHERE run_id = '{run.store.run_id}'")
    assert len(turns) == len(set(turns)) == counts.trained


async def until(condition, seconds=30):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.02)
