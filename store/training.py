"""The learner's record: the batch log, the steps and the checkpoints. Every write checks its lease."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import msgspec
from sqlalchemy import Double, cast, func

from streamrl.messages import Purpose, ScoredGroup, Stage, UpdateStats, Weights
from streamrl.rewards.groups import mean_and_std
from streamrl.store import results
from streamrl.store.database import Transaction
from streamrl.store.runs import Lease, check_lease
from streamrl.store.schema import batches, checkpoints, jobs, steps, token_payloads, versions


class Checkpoint(msgspec.Struct, frozen=True):
    step: int
    folder: str


def published(tx: Transaction, count: int) -> list[Weights]:
    """The latest versions, newest first."""
    query = tx.select(versions).order_by(versions.c.version.desc()).limit(count)
    return msgspec.convert(tx.rows(query), list[Weights])


def kept_weights(tx: Transaction, latest: int, snapshots: int) -> list[Weights]:
    """The kinds of snapshot are counted apart, so that frequent ones never push out an epoch's."""
    kept = published(tx, latest)
    for kind in ("epoch", "interval"):
        query = tx.select(versions, snapshot=kind).order_by(versions.c.version.desc()).limit(snapshots)
        kept += msgspec.convert(tx.rows(query), list[Weights])
    return kept


def commit_start(tx: Transaction, lease: Lease, folder: str) -> None:
    """Version 0 is the starting model."""
    check_lease(tx, lease)
    if not published(tx, 1):
        tx.insert(versions, [{"version": 0, "folder": folder}])


def version(tx: Transaction) -> int:
    return next((weights.version for weights in published(tx, 1)), 0)


def last_step(tx: Transaction) -> dict[str, Any] | None:
    return next(iter(tx.rows(tx.select(steps).order_by(steps.c.step.desc()).limit(1))), None)


def log_batch(tx: Transaction, lease: Lease, step: int, planned: Sequence[str], max_lag: int) -> None:
    """Fix which of the planned jobs the step trains on. A batch that is logged already stays as it is."""
    check_lease(tx, lease)
    if tx.value(tx.select(batches, "step", step=step)):
        return
    too_old = {"stage": Stage.DROPPED, "reason": f"its rollouts were more than {max_lag} versions old"}
    tx.update(jobs, too_old, jobs.c.policy_version < step - 1 - max_lag, step=step, stage=Stage.LEARNER)
    ready = set(tx.values(tx.select(jobs, "job_key", step=step, stage=Stage.LEARNER)))
    tx.insert(batches, [{"step": step, "job_keys": [key for key in planned if key in ready], "planned": len(planned)}])


def last_logged_step(tx: Transaction) -> int:
    return tx.value(tx.select(batches, func.max(batches.c.step))) or 0


def batch(tx: Transaction, step: int) -> list[ScoredGroup]:
    return [results.scored_group(tx, key) for key in tx.value(tx.select(batches, "job_keys", step=step))]


class StepResult(msgspec.Struct, frozen=True):
    step: int
    epoch: int
    groups: Sequence[ScoredGroup]
    stats: UpdateStats
    seconds: float
    idle_seconds: float
    snapshot: str | None


def commit_step(tx: Transaction, lease: Lease, result: StepResult, weights_folder: str) -> None:
    check_lease(tx, lease)
    if version(tx) >= result.step:
        return
    tx.update(jobs, {"stage": Stage.DONE}, step=result.step, stage=Stage.LEARNER)
    tx.insert(versions, [{"version": result.step, "folder": weights_folder, "snapshot": result.snapshot}])
    row: dict[str, Any] = {"step": result.step, "epoch": result.epoch}
    row |= {"trained_groups": len(result.groups), "seconds": result.seconds, "idle_seconds": result.idle_seconds}
    parts = {
        "base_reward": "base_reward_mean",
        "constraint_reward": "constraint_reward_mean",
        "constraint_depth": "constraints",
        "artefact_fraction": "artefact_fraction",
    }
    means = [cast(func.avg(jobs.c[column]), Double).label(name) for name, column in parts.items()]
    row |= tx.rows(tx.select(jobs, *means, step=result.step, purpose=Purpose.TRAIN, stage=Stage.DONE))[0]
    tx.insert(steps, [row | msgspec.structs.asdict(result.stats) | _describe(result.step, result.groups)])
    tx.note_growth(result.step)


def kept_checkpoints(tx: Transaction) -> list[Checkpoint]:
    """Newest first."""
    return msgspec.convert(tx.rows(tx.select(checkpoints).order_by(checkpoints.c.step.desc())), list[Checkpoint])


def commit_checkpoint(tx: Transaction, lease: Lease, checkpoint: Checkpoint, keep: int) -> list[Checkpoint]:
    """Returns the checkpoints that stay. No replay can need the tokens behind them, so those go too."""
    check_lease(tx, lease)
    if not tx.value(tx.select(checkpoints, "step", step=checkpoint.step)):
        tx.insert(checkpoints, [msgspec.structs.asdict(checkpoint)])
    kept = kept_checkpoints(tx)[:keep]
    for table, stale in (
        (checkpoints, checkpoints.c.step < kept[-1].step),
        (token_payloads, token_payloads.c.step <= kept[-1].step),
    ):
        tx.connection.execute(table.delete().where(*tx.matching(table), stale))
    return kept


def _describe(step: int, groups: Sequence[ScoredGroup]) -> dict[str, float]:
    if not groups:
        return {}
    means, stds = zip(*(mean_and_std(scored.rewards) for scored in groups), strict=True)
    return {
        "reward_mean": fmean(means),
        "reward_variance": fmean(std**2 for std in stds),
        "flat_fraction": fmean(std == 0 for std in stds),
        "truncated_fraction": fmean(rollout.truncated for scored in groups for rollout in scored.group.rollouts),
        "lag": fmean(step - 1 - scored.group.version for scored in groups),
    }
