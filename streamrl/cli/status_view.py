"""`streamrl status`."""

import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from streamrl.cli.reporting import heldout_line, ledger_line, open_store, round_line
from streamrl.cli.terminal import console, duration, number, print_json, say
from streamrl.messages import Role, Stage
from streamrl.run_folder import RunFolder
from streamrl.store import heartbeats, jobs, reports, runs
from streamrl.store.database import Transaction
from streamrl.store.runs import State

WATCH_SECONDS = 2
FAILED, NOT_MOVING = 1, 3


class Status(reports.Progress, frozen=True):
    oldest_wait_seconds: dict[Stage, float]
    ledger: reports.Ledger
    heldout: list[reports.Row]
    workers: list[heartbeats.Heartbeat]
    missing_roles: list[Role]
    stalled: bool

    @classmethod
    def read(cls, tx: Transaction) -> "Status":
        progress = reports.progress(tx)
        running = progress.state is State.RUNNING
        workers = heartbeats.alive(tx) if running else []
        missing = [role for role in Role if running and not any(role in worker.roles for worker in workers)]
        waits, deadline = jobs.oldest_waits(tx), runs.get(tx).config["run.job_seconds"]
        stalled = running and progress.blocking_stage is not None and waits.get(progress.blocking_stage, 0) > deadline
        return cls(
            **msgspec.structs.asdict(progress),
            oldest_wait_seconds=waits,
            ledger=reports.ledger(tx),
            heldout=reports.heldout(tx),
            workers=workers,
            missing_roles=missing,
            stalled=stalled,
        )

    @property
    def exit_code(self) -> int:
        if self.state is State.FAILED or not self.ledger.balanced:
            return FAILED
        return NOT_MOVING if self.missing_roles or self.stalled else 0


def show_status(path: Path, as_json: bool, watch: bool) -> int:
    store = open_store(RunFolder(path))
    while True:
        status = store.run(Status.read)
        if as_json:
            print_json(status)
        else:
            if watch:
                console.clear()
            for line in _describe(status):
                say(line)
        if not watch or status.state is not State.RUNNING:
            return status.exit_code
        time.sleep(WATCH_SECONDS)


def _describe(status: Status) -> Iterator[str]:
    state = "stopped" if len(status.missing_roles) == len(Role) else status.state
    yield f"{status.run_id}: {state}, step {status.step}" + (
        f" of {status.planned_steps}" if status.planned_steps else ""
    )
    if status.reason:
        yield f"reason     {status.reason}"
    if state == State.RUNNING:
        blocker = status.blocking_stage
        waited = f", whose oldest job has waited {duration(status.oldest_wait_seconds.get(blocker))}" if blocker else ""
        yield f"waiting    for the {blocker or Role.SCHEDULER}{waited}"
        yield f"jobs       {', '.join(f'{stage} {count}' for stage, count in status.waiting.items())}"
        yield f"time left  {duration(status.seconds_left)}"
        if status.missing_roles:
            yield f"MISSING    {', '.join(status.missing_roles)}"
    yield f"ledger     {ledger_line(status.ledger)}"
    if step := status.last_step:
        reward, variance = number(step["reward_mean"]), number(step["reward_variance"])
        yield f"last step  reward {reward}, variance {variance}, KL {step['kl']:.4f}, {step['seconds']:.1f} s"
    if status.last_round:
        yield f"tutor      {round_line(status.last_round)}"
    for row in status.heldout[:1] + status.heldout[1:][-3:]:
        yield f"held out   {heldout_line(row)}"
    for worker in status.workers:
        engines = "".join(f"; {engine} at version {version}" for engine, version in worker.engines.items())
        yield f"worker     {'+'.join(worker.roles)} ({worker.process}) {worker.metrics_url}{engines}"
