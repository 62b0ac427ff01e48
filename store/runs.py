"""A run's own row, and the leases that fence its scheduler and learner."""

from enum import StrEnum
from typing import Any

import msgspec
from sqlalchemy import func

from streamrl.config import Config
from streamrl.config_files import shareable
from streamrl.errors import FatalError
from streamrl.messages import Role
from streamrl.plan import Plan
from streamrl.store.database import Transaction
from streamrl.store.schema import leases, runs, setting_changes


class State(StrEnum):
    RUNNING = "running"
    FINISHED = "finished"
    FAILED = "failed"


class RunRecord(msgspec.Struct, frozen=True):
    settings: dict[str, Any]
    config: dict[str, Any]
    """As of the last start, without secrets."""
    planned_steps: int
    planned_groups: int
    state: State
    reason: str | None


class Lease(msgspec.Struct, frozen=True):
    role: Role
    number: int


def find(tx: Transaction) -> RunRecord | None:
    rows = tx.rows(tx.select(runs))
    return msgspec.convert(rows[0], RunRecord) if rows else None


def get(tx: Transaction) -> RunRecord:
    if record := find(tx):
        return record
    raise FatalError(f"the store does not hold the run {tx.run_id}")


def terms(tx: Transaction) -> object:
    """What all workers must agree on."""
    record = get(tx)
    return record.settings, record.config["train.epochs"], record.config["train.max_steps"]


def register(tx: Transaction, settings: dict[str, Any]) -> None:
    tx.insert(
        runs, [{"settings": settings, "config": {}, "planned_steps": 0, "planned_groups": 0, "state": State.RUNNING}]
    )
    tx.insert(leases, [{"role": role, "number": 0} for role in (Role.SCHEDULER, Role.LEARNER)])


def resume(tx: Transaction, config: Config, plan: Plan) -> None:
    """A finished run stays finished, unless its plan has grown."""
    record = get(tx)
    if record.state is not State.FINISHED or plan.steps > record.planned_steps:
        tx.update(runs, {"config": shareable(config), "state": State.RUNNING, "reason": None})
        set_plan(tx, plan)


def set_plan(tx: Transaction, plan: Plan) -> None:
    tx.update(runs, {"planned_steps": plan.steps, "planned_groups": plan.groups})


def hold_still(tx: Transaction) -> None:
    """Until this transaction ends, no job is issued and no step is committed."""
    tx.values(tx.select(leases, "number").order_by(leases.c.role).with_for_update())


def change_settings(tx: Transaction, changed: dict[str, Any], after_step: int) -> None:
    settings, earlier = get(tx).settings, tx.value(tx.select(setting_changes, func.count()))
    rows = [
        {"number": number, "setting": key, "old_value": settings[key], "new_value": value, "after_step": after_step}
        for number, (key, value) in enumerate(changed.items(), earlier + 1)
    ]
    tx.insert(setting_changes, rows)
    tx.update(runs, {"settings": settings | changed})


def pin_start(tx: Transaction, digest: str) -> None:
    """The starting weights are the KL term's reference, and are loaded anew on each resume."""
    tx.update(runs, {"start_digest": digest}, start_digest=None)
    if tx.value(tx.select(runs, "start_digest")) != digest:
        raise FatalError("the weights of policy.model have changed since the run began; restore them to resume")


def finish(tx: Transaction, lease: Lease) -> None:
    check_lease(tx, lease)
    tx.update(runs, {"state": State.FINISHED})


def fail(tx: Transaction, reason: str) -> None:
    tx.update(runs, {"state": State.FAILED, "reason": reason}, state=State.RUNNING)


def take_lease(tx: Transaction, role: Role) -> Lease:
    """The newest claimant always wins, so a restart never waits for a dead holder."""
    tx.update(leases, {"number": leases.c.number + 1}, role=role)
    return Lease(role, tx.value(tx.select(leases, "number", role=role)))


def check_lease(tx: Transaction, lease: Lease, *, lock: bool = True) -> None:
    query = tx.select(leases, "number", role=lease.role)
    # The row lock makes a takeover wait for this commit, or this commit fail after it.
    if tx.value(query.with_for_update() if lock else query) != lease.number:
        raise FatalError(f"another {lease.role} has taken over this run")
